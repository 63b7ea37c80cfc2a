"""What a task tells its continuous job, through the job's folder in the log.

The job says that it is ready, and the task then writes its instructions, again and again. A job
whose instructions have grown old takes its task for dead, and ends.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan.job_specs import ApplyJob

RENEWAL = timedelta(seconds=10)
TERM = timedelta(minutes=3)  # which leaves room for the two machines' clocks to differ


@dataclass(frozen=True)
class Instructions:
    """The document `instructions.json`."""

    job: ApplyJob  # as the pipeline is declared now; its end counts only if it is the last
    secrets: str  # encrypted, as `plan.credentials` describes
    at: datetime
    is_last: bool = False

    @property
    def age(self) -> timedelta:
        return datetime.now(UTC) - self.at


@dataclass(frozen=True)
class JobFolder:
    """The documents that a continuous job and its task exchange."""

    log: Log
    folder: str

    def say_ready(self) -> None:
        self.log.store.put(f"{self.folder}/ready", b"")

    def is_ready(self) -> bool:
        return self.log.store.get(f"{self.folder}/ready") is not None

    def instruct(self, instructions: Instructions) -> None:
        self.log.put(f"{self.folder}/instructions.json", instructions)

    def instructions(self) -> Instructions | None:
        """None if the task has given none yet, or is gone."""
        found = self.log.read(Instructions, f"{self.folder}/instructions.json")
        return found if found and found.age < TERM else None
