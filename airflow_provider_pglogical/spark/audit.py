"""Notice that a sink has lost what was written to it, even in tables that have no changes."""

import logging
from collections.abc import Collection, Iterable
from datetime import UTC, datetime

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.receipts import Receipt
from airflow_provider_pglogical.plan.job_specs import ApplyJob
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.plan import TableState

logger = logging.getLogger(__name__)


class Audit:
    """One job's comparison of a sink with its receipt.

    A job normally opens only the tables that have changes. It opens all of them once a day, and as
    soon as any turns out to be behind its receipt: a restore seldom affects one table alone.
    """

    def __init__(self, log: Log, job: ApplyJob) -> None:
        self._log, self._job = log, job
        self._seen: set[str] = set()
        self._went_back: set[str] = set()
        self.checked_at: datetime | None = None  # set if the job opens all tables

    def doubted(self, receipt: Receipt, tables: Collection[str]) -> set[str]:
        """The tables that the job must open, whatever their receipts say."""
        whole_sink = self._job.tables is None
        if whole_sink and not clock.within_a_day(receipt.checked_at):
            self.checked_at = self.checked_at or datetime.now(UTC)
        cleared = self._seen.difference(receipt.went_back)
        return receipts.to_look_at(receipt, tables, whole_sink=whole_sink) - cleared

    def finds_rollback(self, opened: Iterable[TableState]) -> bool:
        """Whether any of these tables turns out to have gone back. The receipt then says so."""
        states = {state.table_log.name: state for state in opened}
        lost = {
            name: each.watermark
            for name, each in states.items()
            if each.receipt
            and each.receipt.layout.target == each.layout.target
            and receipts.went_back(each.watermark, each.receipt)
            and name not in self._went_back
        }
        if not lost:
            self._seen.update(states)
            return False
        logger.warning(
            "The sink lacks what was written to %s, as after a rollback or a restore. "
            "Checking all its tables.",
            ", ".join(lost),
        )
        self._went_back.update(lost)
        sink = self._job.sink
        receipts.record_rollback(self._log, sink, lost, reloaded=mode_of(sink).rebuildable)
        return True
