"""Which of an apply job's plans are its own to carry out, while other jobs write the same sink."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from airflow_provider_pglogical.log.leases import Leases
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.waiting import wait_until

logger = logging.getLogger(__name__)

LONG_BYTES = 1 << 20  # a smaller plan costs less to repeat than to wait for
_PATIENCE_SECONDS = 600  # between two plans, and two lines in the log


@dataclass(frozen=True)
class Turns:
    """A job leaves a long write to the job that is at it, and then goes on from there."""

    leases: Leases
    atomic: bool  # the sink commits all its tables at once, so one lease stands for all

    @contextlib.contextmanager
    def taken(self, plans: list[Plan]) -> Iterator[tuple[list[Plan], set[str]]]:
        """Give the plans that no other job is at, and the leases that keep the rest."""
        long = {self._lease(plan) for plan in plans if plan.size >= LONG_BYTES}
        with self.leases.holding(long) as theirs:
            yield [plan for plan in plans if self._lease(plan) not in theirs], theirs

    def wait_for(self, theirs: set[str]) -> None:
        """Wait until one of these leases is free."""
        logger.info("Another job is writing %s, so this one waits", ", ".join(sorted(theirs)))
        wait_until(lambda: not all(map(self.leases.is_taken, theirs)), _PATIENCE_SECONDS)

    def _lease(self, plan: Plan) -> str:
        return "the sink" if self.atomic else plan.table_log.name
