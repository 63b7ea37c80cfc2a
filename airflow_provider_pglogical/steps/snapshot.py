"""Give a base to each table that lacks one, and a copy to each partition that does."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import (
    bases,
    erasures,
    resnapshots,
    snapshot_failures,
    snapshot_progress,
)
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.formats import Base, Manifest
from airflow_provider_pglogical.log.leases import RunLease
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.snapshot_progress import SnapshotPlan
from airflow_provider_pglogical.log.table_log import table_logs
from airflow_provider_pglogical.plan.job_specs import Failure, ProofJob, SnapshotJob
from airflow_provider_pglogical.postgres.connection import Connection, try_lock
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.source.matching import find_tables
from airflow_provider_pglogical.source.protection.rewriting import Rewriting
from airflow_provider_pglogical.source.snapshot import one_view, proof, scheduling
from airflow_provider_pglogical.source.snapshot.copying import Copied, Copying
from airflow_provider_pglogical.source.snapshot.logged_rows import LoggedRows
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange
from airflow_provider_pglogical.source.snapshot.snapshotter import Need, Snapshotter
from airflow_provider_pglogical.steps import setup
from airflow_provider_pglogical.steps.capture import capture
from airflow_provider_pglogical.wording import counted

logger = logging.getLogger(__name__)

ALL = resnapshots.ALL
_TAKES = 3
_LOOK_SECONDS, _RETRY_SECONDS, _ROUTINE_SECONDS = 5, 10, 60


@dataclass
class SnapshotReport:
    """What a snapshot step did. This is its XCom value."""

    rows: dict[str, int] = field(default_factory=dict)
    under_way: list[str] = field(default_factory=list)  # in another run
    failures: dict[str, Failure] = field(default_factory=dict)


def take_missing(bound: BoundPipeline, again: Sequence[str] = ()) -> SnapshotReport:
    """Snapshot the tables that lack a base, and those in `again`, which may have `ALL`.

    After a gap, only the tables that `again` names are copied even if the log has their rows.
    """
    with taken(bound, again) as report:
        return report


@contextlib.contextmanager
def taken(bound: BoundPipeline, again: Sequence[str]) -> Iterator[SnapshotReport]:
    """`take_missing`, for which a request for `ALL` counts as unfinished until the block ends."""
    log = bound.log
    bound.obey_newest_declaration()
    if not erasures.index(log).is_finished:
        from airflow_provider_pglogical.steps import erase  # which loads the kernel

        erase.resume(bound)
    with contextlib.ExitStack() as block:
        with bound.source.connect() as connection:
            snapshotter = _snapshotter(bound, connection)
            selected, _ = find_tables(connection, bound.pipeline.selection)
            if selected.keys() != log.head().tables.keys() or _ahead_of_capture(log):
                capture(bound)
            named = set(bound.followed(name for name in again if name != ALL))
            of_all = block.enter_context(resnapshots.unfinished(log, {ALL}.intersection(again)))
            with resnapshots.unfinished(log, named) as left:
                elsewhere = _take_until_settled(bound, snapshotter, of_all | left, named)
            if try_lock(connection, "rewrite", log.identity.id):
                Rewriting(log, bound.pipeline.selection, snapshotter.hash_key).run()
        refused = {name: Failure(why) for name, why in log.head().refused.items()}
        yield SnapshotReport(dict(snapshotter.rows), elsewhere, _failures(snapshotter) | refused)


def snapshot_continuously(
    bound: BoundPipeline, run_at: datetime, stop: threading.Event
) -> SnapshotReport:
    """Take bases as tables come to need them, until `stop` is set or a later run takes over.

    A copy that is under way is finished first. The failures are those that last until the end.
    """
    pause = min(bound.pipeline.commit_interval.total_seconds(), _LOOK_SECONDS)
    watch = _Watch(bound)
    with RunLease(bound.log, "snapshot", run_at) as lease:
        while not stop.is_set():
            try:
                if not lease.take():
                    break
                watch.look()
            except TransientError as error:
                logger.warning("Snapshots are tried again in a moment. %s", error)
                stop.wait(_RETRY_SECONDS)
            stop.wait(pause)
    return watch.report


class _Watch:
    """Tells from the log alone when a table needs a snapshot, and only then goes to the source."""

    def __init__(self, bound: BoundPipeline) -> None:
        self._bound, self.report = bound, SnapshotReport()
        self._head, self._dealt_with = bound.log.head(), object()
        self._tried_at = self._said_at = time.monotonic()

    def look(self) -> None:
        log, now = self._bound.log, time.monotonic()
        if log.head_number() != self._head.number:
            self._head = log.head()
        causes, failures = _causes(self._head), self.report.failures.values()
        is_retried = any(e.transient for e in failures) and now - self._tried_at > _RETRY_SECONDS
        is_routine = now - self._said_at >= _ROUTINE_SECONDS
        if causes != self._dealt_with or is_retried or (is_routine and self._is_unfinished()):
            self._take()
            self._dealt_with = causes
        if is_routine:
            self._said_at = now
            copied, failed = (counted(len(e), "table") for e in (self.report.rows, failures))
            logger.info("Snapshots: %s copied so far, and %s in trouble", copied, failed)

    def _is_unfinished(self) -> bool:
        """A base can also be lost, or be left half done, without a trace in any segment."""
        log = self._bound.log
        lacking = (not each.is_whole for each in table_logs(log).values())
        return bool(self.report.failures or any(lacking) or snapshot_progress.plans(log))

    def _take(self) -> None:
        self._dealt_with, earlier = object(), self.report
        self.report = report = take_missing(self._bound)
        self._tried_at = time.monotonic()
        rows = Counter(earlier.rows)
        rows.update(report.rows)
        report.rows = dict(rows)
        for name, failure in report.failures.items():
            if failure != earlier.failures.get(name):
                logger.warning("%s: %s", name, failure.message)
        lasting = {name: e.message for name, e in report.failures.items() if not e.transient}
        snapshot_failures.record(self._bound.log, lasting)


def _causes(head: Manifest) -> object:
    """All in a segment that can make a table need a snapshot."""
    tables = head.tables.items()
    return head.refused, {
        name: (each.definition, each.last_break, each.last_omission, each.leaf_breaks)
        for name, each in tables
    }


def take(
    bound: BoundPipeline, connection: Connection, names: Sequence[str], failures: dict[str, Failure]
) -> list[tuple[Base, Attempt]]:
    """Copy these tables at one LSN, to compare sinks with. The caller discards the attempts."""
    snapshotter = _snapshotter(bound, connection)
    snapshotter.prepare()
    taken = list(one_view.together(snapshotter, list(map(Need, names)), temporary=True))
    failures |= _failures(snapshotter)
    for base in taken:
        failures.pop(base.definition.name, None)
    return [(base, Attempt(base.attempt)) for base in taken]


def _take_until_settled(
    bound: BoundPipeline, snapshotter: Snapshotter, asked: set[str], named: set[str]
) -> list[str]:
    """DDL during a copy may outdate its base at once. Return the tables that another run has."""
    elsewhere: list[str] = []
    for takes in range(_TAKES + 1):
        # A table or a partition that is newer than the slot step is only unpublished.
        if any(each.problem or each.misfit for each in bound.log.head().definitions.values()):
            changed = setup.publish(bound)
            if setup.wake(bound, snapshotter.outwait_writers) or changed:
                capture(bound)
        wanted = scheduling.claim(snapshotter, asked - snapshotter.rows.keys(), elsewhere)
        if takes == 0 and (gapped := [e.table_log for e in wanted if e.is_first_since_gap]):
            proof.run(snapshotter, gapped, named)
            wanted = scheduling.claim(snapshotter, asked - snapshotter.rows.keys(), elsewhere)
        elif takes == _TAKES or not wanted:
            break
        scheduling.take(snapshotter, wanted)
        bases.update_index(bound.log)
        capture(bound)
    unsettled = TransientError(f"It was altered during each of {_TAKES} snapshots. Retry.")
    for each in wanted:
        snapshotter.failures.setdefault(each.need.name, unsettled)
    return elsewhere


def _ahead_of_capture(log: Log) -> bool:
    """Whether a base lies beyond the head, or the head opens an epoch and has old definitions."""
    return log.head().agreement is None or any(
        (each.newest_base and each.newest_base.position > each.head.end)
        or (each.base and each.settled > each.head.end)
        for each in table_logs(log).values()
    )


def _snapshotter(bound: BoundPipeline, connection: Connection) -> Snapshotter:
    return Snapshotter(_Host(bound), bound.source, connection, bound.log, bound.hash_key())


def _failures(snapshotter: Snapshotter) -> dict[str, Failure]:
    return {
        name: Failure(str(error), isinstance(error, TransientError))
        for name, error in snapshotter.failures.items()
    }


@dataclass
class _Host:
    """Gives snapshots the capture step and Spark."""

    bound: BoundPipeline

    @property
    def pipeline(self) -> Pipeline:
        return self.bound.pipeline

    @property
    def has_executors(self) -> bool:
        return self.bound.launcher.remote

    def capture(self) -> Position:
        return capture(self.bound).end

    def copy_on_executors(self, copying: Copying, ranges: Sequence[BlockRange]) -> list[Copied]:
        conn_id, connections = self.pipeline.conn_id, self.pipeline.snapshot_connections
        job = SnapshotJob(conn_id, copying, tuple(ranges), connections)
        return self.bound.run(job, list[Copied])

    def sum_log(self, plans: Sequence[SnapshotPlan], salt: str) -> list[LoggedRows]:
        return self.bound.run(ProofJob(tuple(plans), salt), list[LoggedRows])
