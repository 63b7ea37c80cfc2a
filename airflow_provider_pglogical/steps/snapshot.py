"""Give a base to each table that lacks one, and a copy to each partition that does."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import bases, resnapshots
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.formats import Base
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import table_logs
from airflow_provider_pglogical.plan.job_specs import Failure, SnapshotJob
from airflow_provider_pglogical.postgres.connection import Connection, try_lock
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.source.matching import find_tables
from airflow_provider_pglogical.source.protection.rewriting import Rewriting
from airflow_provider_pglogical.source.snapshot import one_view, scheduling
from airflow_provider_pglogical.source.snapshot.copying import Copied, Copying
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange
from airflow_provider_pglogical.source.snapshot.snapshotter import Need, Snapshotter
from airflow_provider_pglogical.steps import setup
from airflow_provider_pglogical.steps.capture import capture

ALL = "*"
_TAKES = 3


@dataclass
class SnapshotReport:
    """What a snapshot step did. This is its XCom value."""

    rows: dict[str, int] = field(default_factory=dict)
    under_way: list[str] = field(default_factory=list)  # in another run
    failures: dict[str, Failure] = field(default_factory=dict)


def take_missing(bound: BoundPipeline, again: Sequence[str] = ()) -> SnapshotReport:
    """Snapshot the tables that lack a base, and those in `again`, which may be `[ALL]`."""
    log = bound.log
    bound.obey_newest_declaration()
    with bound.source.connect() as connection:
        snapshotter = _snapshotter(bound, connection)
        selected, _ = find_tables(connection, bound.pipeline.selection)
        if selected.keys() != log.head().tables.keys() or _ahead_of_capture(log):
            capture(bound)
        asked = set(log.head().tables if ALL in again else bound.followed(again))
        with resnapshots.unfinished(log, asked) as left:
            elsewhere = _take_until_settled(bound, snapshotter, left)
        if try_lock(connection, "rewrite", log.identity.id):
            Rewriting(log, bound.pipeline.selection, snapshotter.hash_key).run()
    refused = {name: Failure(why) for name, why in log.head().refused.items()}
    return SnapshotReport(dict(snapshotter.rows), elsewhere, _failures(snapshotter) | refused)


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
    bound: BoundPipeline, snapshotter: Snapshotter, asked: set[str]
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
        if takes == _TAKES or not wanted:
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
