"""What every kind of snapshot does: export a view of the source, copy ranges, and make a base."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple, TypeVar

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import bases, snapshot_progress
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base, BasePart, LeafCopy, SnapshotPlan
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.plan.job_specs import Failure, SnapshotJob
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, Database
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.source import checks, slot
from airflow_provider_pglogical.source.snapshot import copying
from airflow_provider_pglogical.source.snapshot.copying import Copied, Copying, Export
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange
from airflow_provider_pglogical.steps.capture import capture
from airflow_provider_pglogical.steps.wording import counted
from airflow_provider_pglogical.threads import side_by_side
from airflow_provider_pglogical.waiting import wait_until

logger = logging.getLogger(__name__)
T = TypeVar("T")

CAPTURE_SECONDS = 60  # how often a long copy lets the slot move
_REPORT_SECONDS = 2
_RANGES_PER_JOB = 256  # for each connection


class Need(NamedTuple):
    """What is to be copied of a table."""

    name: str
    leaves: frozenset[int] | None = None  # None for all
    partial: bool = False  # they go beside its base, and do not replace it

    def among(self, table: Definition) -> list[int]:
        return [e.oid for e in table.leaves if self.leaves is None or e.oid in self.leaves]


@dataclass
class Copier:
    """One step's snapshots, and what has come of them.

    `connection` holds the claims on the tables, so that no other run copies them meanwhile.
    """

    bound: BoundPipeline
    connection: Connection
    failures: dict[str, Failure]
    rows: Counter[str] = field(default_factory=Counter)
    _captured_at: float = field(default_factory=time.monotonic)
    _export_times: dict[Position, datetime] = field(default_factory=dict)

    @cached_property
    def hash_key(self) -> str | None:
        return self.bound.hash_key()

    def table_log(self, name: str) -> TableLog | None:
        return table_logs(self.bound.log).get(name)

    def capture(self) -> Position:
        self._captured_at = time.monotonic()
        return capture(self.bound).end

    def prepare(self) -> None:
        bound = self.bound
        if checks.misses_new_tables(self.connection, bound.pipeline):
            # Making a snapshot outwaits the open writers. Once a capture has passed their commits,
            # no later read decodes them, and so none after the real snapshot can miss a change.
            with copying.exported(bound.source, bound.pipeline, bound.log, ()):
                self.capture()

    @contextlib.contextmanager
    def exported(self, names: Collection[str]) -> Iterator[tuple[Export, dict[str, Attempt]]]:
        """A view of the source that the log has reached, and an attempt for each table in it."""
        bound, log = self.bound, self.bound.log
        epoch = log.head().end.epoch
        source, pipeline = bound.source, bound.pipeline
        with copying.exported(source, pipeline, log, names, self.hash_key) as export:
            at = Position(epoch, export.lsn)
            self._export_times[at] = slot.read_clocks(self.connection).source
            self.anchor(export, at)
            yield (
                export,
                {n: Attempt(Attempt.new_id(), None, n, at, at) for n in export.definitions},
            )

    def anchor(self, export: Export, at: Position) -> None:
        """Capture past a snapshot, on its own server, before it is stored.

        A failover or a restore is judged by the log's head, so no base may lie beyond that.
        """
        if not wait_until(lambda: self.capture() >= at, timeout=10):
            raise TransientError(
                f"The log could not follow the snapshot to {at.lsn}: a commit before it is not "
                "visible yet, as when it waits for a standby. Retry."
            )
        head = self.bound.log.head()
        if (head.source, head.end.epoch) != (export.source, at.epoch):
            raise TransientError("The source failed over just as the snapshot was taken. Retry.")

    def copying(
        self, tables: dict[str, Definition], attempts: dict[str, str], export: Export | None
    ) -> Copying:
        seconds = self.bound.pipeline.snapshot_lock_timeout.total_seconds()
        name = export.name if export else None
        return Copying(tables, attempts, seconds, name, hash_key=self.hash_key)

    def in_threads(self, work: Callable[[Database, T], Copied], items: list[T]) -> Iterator[Copied]:
        source = self.bound.source.remembered()
        at_once = self.bound.pipeline.snapshot_connections
        return side_by_side(lambda item: work(source, item), items, at_once)

    def copy(self, copying: Copying, ranges: list[BlockRange]) -> Iterator[Copied]:
        """The results in order. After a failure, a table's other ranges are not begun."""
        store, failed = self.bound.log.store, dict[str, Copied]()
        if self.bound.launcher.remote and len(ranges) > len({part.leaf for part in ranges}):
            return self._on_executors(copying, ranges)

        def work(source: Database, part: BlockRange) -> Copied:
            copied = failed.get(part.table) or copying.copy(source, store, part)
            return failed.setdefault(part.table, copied) if copied.error else copied

        return self.in_threads(work, ranges)

    def copy_large(
        self, plan: SnapshotPlan, copying: Copying, ranges: list[BlockRange]
    ) -> list[Copied]:
        """Record each range as it is done, tell of the progress, and keep the slot moving."""
        log, reported_at = self.bound.log, time.monotonic()
        copying = replace(copying, record_for_slot=self.bound.pipeline.slot)
        began, finished = datetime.now(UTC), snapshot_progress.finished(log, plan.attempt)
        began = min([began, *(each.at for each in finished)])
        results, remote = [], self.bound.launcher.remote
        for part, copied in zip(ranges, self.copy(copying, ranges), strict=True):
            results.append(copied)
            if not copied.error:
                rows = sum(each.extent.rows for each in copied.parts)
                finished.append(
                    snapshot_progress.Finished(part.leaf, part.number, rows, datetime.now(UTC))
                )
            if time.monotonic() - reported_at > _REPORT_SECONDS or part is ranges[-1]:
                if remote:  # whose results come all at once, long after they were done
                    finished = snapshot_progress.finished(log, plan.attempt)
                progress, reported_at = (
                    snapshot_progress.measure(plan, finished, began),
                    time.monotonic(),
                )
                logger.info("%s: copied %s", part.table, progress, extra={"progress": progress})
            if time.monotonic() - self._captured_at > CAPTURE_SECONDS:
                self.require_claims()
                self.capture()
        return results

    def _on_executors(self, copying: Copying, ranges: list[BlockRange]) -> Iterator[Copied]:
        """For a remote Spark. A local JVM would only add its start-up."""
        pipeline, failed = self.bound.pipeline, dict[str, Copied]()
        connections = pipeline.snapshot_connections
        for start in range(0, len(ranges), size := _RANGES_PER_JOB * connections):
            wave = ranges[start : start + size]
            some = tuple(part for part in wave if part.table not in failed)
            job = SnapshotJob(pipeline.conn_id, copying, some, connections)
            results = self.bound.run(job, list[Copied]) if some else []
            failed |= {each.table: each for each in results if each.error}
            done = dict(zip(some, results, strict=True))
            yield from (done.get(part) or failed[part.table] for part in wave)

    def succeeded(self, name: str, results: Iterable[Copied]) -> bool:
        """If not, the table's failure is noted."""
        if failed := next((each for each in results if each.error), None):
            self.failures[name] = Failure(failed.error or "", failed.transient)
        return failed is None

    def base(
        self, need: Need, table: Definition, attempt: str, at: Position, parts: Iterable[BasePart]
    ) -> Base:
        """The base that has these parts, of the leaves that `need` names."""
        head, leaves = self.bound.log.head(), need.among(table)
        digest, time = serialization.digest(table), self._export_times[at]
        base = Base(table, at, at, digest, attempt, tuple(parts), time=time)
        if not self.tracks_leaves(table):
            return base
        lacks = {leaf.oid for leaf in table.leaves}.difference(leaves)
        if entry := head.entry(table.name):  # a leaf may have come just after the export
            events = (each for each in entry.leaf_breaks if each.needs_copy and each.latest > at)
            lacks |= {event.leaf for event in events}
        return replace(
            base,
            parts=tuple(part for part in base.parts if part.leaf not in lacks),
            leaves=tuple(LeafCopy(leaf, at) for leaf in leaves if leaf not in lacks),
            lacks=() if need.partial else tuple(sorted(lacks)),
            partial=need.partial,
        )

    def tracks_leaves(self, table: Definition) -> bool:
        """Whether a table's partitions can be copied, and then followed, each by itself."""
        return table.partitioned and not table.via_root and self.sees_all_changes

    @property
    def sees_all_changes(self) -> bool:
        agreement = self.bound.log.head().agreement
        return not (agreement and agreement.dialect.local_only)

    def publish(self, base: Base, attempt: Attempt) -> None:
        name, log = base.definition.name, self.bound.log
        self.require_claims()
        bases.add(log, base, attempt)
        self.failures.pop(name, None)
        self.rows[name] = base.rows + (self.rows[name] if base.partial else 0)
        what = (
            f"a copy of {counted(len(base.leaves or ()), 'partition')}"
            if base.partial
            else "a base"
        )
        logger.info(
            "%s: %s, with %s at %s", name, what, counted(base.rows, "row"), base.position.lsn
        )

    def require_claims(self) -> None:
        """They end with their connection, after which another run may be at the same work."""
        self.connection.execute("SELECT")

    def rounds(self, sizes: dict[T, int]) -> Iterator[list[T]]:
        """Groups that the connections copy in about the time of one range each."""
        limit = copy.RANGE_BYTES * self.bound.pipeline.snapshot_connections
        group: list[T] = []
        total = 0
        for item, size in sizes.items():
            if group and total + size > limit:
                yield group
                group, total = [], 0
            group.append(item)
            total += size
        if group:
            yield group
