"""Apply to one sink while capture goes on, in one Spark job that this task directs."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.leases import RunLease
from airflow_provider_pglogical.plan import instructions, ranges
from airflow_provider_pglogical.plan.instructions import Instructions, JobFolder
from airflow_provider_pglogical.plan.job_specs import ApplyReport, ContinuousJob, Secrets
from airflow_provider_pglogical.source.problems import Problem, summarised
from airflow_provider_pglogical.steps import apply
from airflow_provider_pglogical.steps.apply import Applied
from airflow_provider_pglogical.threads import meanwhile
from airflow_provider_pglogical.wording import counted

logger = logging.getLogger(__name__)

RESTART_SECONDS = 10
# Temporary keys last a quarter of an hour at the least.
SECRETS_RENEWAL = timedelta(minutes=5)
_TICK_SECONDS, _LINE_SECONDS = 0.1, 60
_PATIENCE_SECONDS = 120  # for a job to get ready


def apply_continuously(
    bound: BoundPipeline, sink: Sink, run_at: datetime, stop: threading.Event
) -> Applied:
    """Apply each window as it arrives, until `stop` is set or a later run takes over.

    A job that fails for a reason that may pass is started again, unless it never began to work.
    """
    interval = bound.pipeline.commit_interval
    with RunLease(bound.log, f"apply {sink.name}", run_at) as lease:
        while True:
            director = Director(bound, sink, interval, stop, lease.take)
            try:
                return director.applied(ApplyReport()) if lease.is_lost() else director.run()
            except TransientError as error:
                if stop.is_set():  # as when Ctrl-C has reached Spark too
                    return director.applied(ApplyReport())
                if not director.has_begun:
                    raise
                logger.warning("Sink %s is tried again in a moment. %s", sink.name, error)
                if stop.wait(RESTART_SECONDS):
                    raise
            with contextlib.suppress(TransientError):
                if not lease.take():
                    return director.applied(ApplyReport())


class Director:
    """The task's side of one continuous job.

    Once `stop` is set, the job applies what the log has by then, and ends. Once `is_ours` is
    false, it ends at once. One that `waits` only gets ready, and applies nothing before `stop`.
    """

    def __init__(
        self,
        bound: BoundPipeline,
        sink: Sink,
        interval: timedelta,
        stop: threading.Event,
        is_ours: Callable[[], bool] = lambda: True,
        *,
        waits: bool = False,
    ) -> None:
        self._bound, self._stop, self._is_ours, self._waits = bound, stop, is_ours, waits
        self._interval = interval.total_seconds()
        self._job = apply.describe(bound, apply.as_declared(bound, sink), ranges.Request())
        self._start = self._job.start
        self._told: Instructions | None = None
        self._secrets_at = datetime.min.replace(tzinfo=UTC)
        self._looked_at, self._said_at, self._said = 0.0, time.monotonic(), self._changes()
        self._said_errors: set[tuple[str, str]] = set()

    @property
    def has_begun(self) -> bool:
        return self._told is not None

    def run(self) -> Applied:
        bound, sink = self._bound, self._job.sink
        if not self._waits:
            logger.info("Sink %s: applying each window as it arrives", sink.name)
        with apply.noting_failure(bound.log, sink, unless=self._stop):
            apply.audit(bound, self._job)
            report = bound.run(ContinuousJob(self._interval), ApplyReport, sink, self._directing)
        return self.applied(report)

    def applied(self, report: ApplyReport) -> Applied:
        if self._told and self._told.is_last:
            return apply.concluded(self._bound, self._told.job, report)
        job = replace(self._job, start=self._start, end=self._bound.log.head().end)
        return apply.concluded(self._bound, job, report)

    @contextlib.contextmanager
    def _directing(self, folder: str, first: Secrets) -> Iterator[None]:
        job_folder = JobFolder(self._bound.log, folder)

        def tick() -> bool:
            try:
                self._direct(job_folder, first)
            except Exception as error:  # the job goes on by its last instructions for a while
                logger.warning(
                    "Could not direct the job of sink %s: %s", self._job.sink.name, error
                )
            return False

        with meanwhile(tick, every=_TICK_SECONDS, join=10):
            yield

    def _direct(self, folder: JobFolder, first: Secrets) -> None:
        told, now = self._told, time.monotonic()
        if told and told.is_last:  # a last batch may be long, but reads no more instructions
            if told.age > instructions.RENEWAL:
                self._tell(folder, replace(told, at=datetime.now(UTC)))
            return
        is_early = self._waits or (told and now - self._looked_at < self._interval)
        if is_early and not self._stop.is_set():
            return
        self._looked_at = now
        if not (told or folder.is_ready()):
            if now - self._said_at > _PATIENCE_SECONDS:  # the last run's job may have all executors
                self._is_ours()
            return
        is_ours = self._is_ours()
        if not told:
            receipts.record_outcome(self._bound.log, self._job.sink, None)
        if not told or told.age > instructions.RENEWAL or self._stop.is_set() or not is_ours:
            self._tell(folder, self._instructions(first, is_ours=is_ours))
        if now - self._said_at >= _LINE_SECONDS:
            self._say_progress()

    def _instructions(self, first: Secrets, *, is_ours: bool) -> Instructions:
        bound, told, now = self._bound, self._told, datetime.now(UTC)
        bound.obey_newest_declaration()
        sink = next((e for e in bound.pipeline.sinks if e.name == self._job.sink.name), None)
        job = apply.describe(bound, sink, ranges.Request()) if sink else self._job
        job = replace(job, start=self._start, tables=None if sink and is_ours else ())
        is_same = (job.sink, job.selection) == (self._job.sink, self._job.selection)
        if told and is_same and now - self._secrets_at < SECRETS_RENEWAL:
            secrets = told.secrets
        else:
            secrets, self._secrets_at = first.encrypt(bound.secrets(job, job.sink)), now
        self._job = job
        return Instructions(job, secrets, now, is_last=self._stop.is_set() or job.tables == ())

    def _tell(self, folder: JobFolder, told: Instructions) -> None:
        folder.instruct(told)
        self._told = told

    def _changes(self) -> Counter[str]:
        """Of each table, by all jobs so far."""
        totals = receipts.read(self._bound.log, self._job.sink).totals
        kinds = ("inserts", "updates", "deletes")
        return Counter({name: sum(e.get(k, 0) for k in kinds) for name, e in totals.items()})

    def _say_progress(self) -> None:
        before, self._said, self._said_at = self._said, self._changes(), time.monotonic()
        new = self._said - before
        logger.info(
            "Sink %s: %s to %s in the last minute",
            *(self._job.sink.name, counted(new.total(), "change"), counted(len(new), "table")),
        )
        errors = receipts.read(self._bound.log, self._job.sink).errors.items()
        for line in summarised(
            (n, Problem(text)) for n, text in sorted(errors - self._said_errors)
        ):
            logger.warning("Sink %s cannot apply %s", self._job.sink.name, line)
        self._said_errors = set(errors)
