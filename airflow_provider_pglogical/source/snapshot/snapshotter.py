"""What every kind of snapshot does: export a view, plan and copy ranges, and publish a base."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple, Protocol, TypeVar

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.log import bases, snapshot_progress
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base, BasePart, LeafCopy
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.snapshot_progress import Finished, SnapshotPlan
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, Database
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.source import checks
from airflow_provider_pglogical.source.snapshot import ranges
from airflow_provider_pglogical.source.snapshot.copying import Copied, Copying
from airflow_provider_pglogical.source.snapshot.export import Export, exported
from airflow_provider_pglogical.source.snapshot.logged_rows import LoggedRows
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange
from airflow_provider_pglogical.threads import side_by_side
from airflow_provider_pglogical.waiting import wait_until
from airflow_provider_pglogical.wording import counted

logger = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")

_CAPTURE_SECONDS = 60  # how often a long copy lets the slot move
_REPORT_SECONDS = 2
_RANGES_PER_JOB = 256  # for each connection


class Need(NamedTuple):
    """What is to be copied of a table."""

    name: str
    leaves: frozenset[int] | None = None  # None for all
    partial: bool = False  # they go beside its base, and do not replace it

    def among(self, table: Definition) -> list[int]:
        return [e.oid for e in table.leaves if self.leaves is None or e.oid in self.leaves]


class Host(Protocol):
    """What snapshots need of the step that takes them."""

    @property
    def pipeline(self) -> Pipeline:
        """The newest declaration, which may change at any capture."""

    @property
    def has_executors(self) -> bool:
        """Whether Spark has other machines to copy on. A local JVM would only add its start-up."""

    def capture(self) -> Position:
        """Capture up to the present, and return the log's head."""

    def copy_on_executors(self, copying: Copying, ranges: Sequence[BlockRange]) -> list[Copied]:
        """Run one Spark job."""

    def sum_log(self, plans: Sequence[SnapshotPlan], salt: str) -> list[LoggedRows]:
        """Run the Spark job of a `proof`, which writes each table as its plan's attempt."""


@dataclass
class Snapshotter:
    """One step's snapshots, and what has come of them.

    `connection` holds the claims on the tables, so that no other run copies them meanwhile.
    """

    host: Host
    source: Database
    connection: Connection
    log: Log
    hash_key: str | None = field(repr=False)
    rows: Counter[str] = field(default_factory=Counter)  # of the published bases, by table
    failures: dict[str, PglogicalError] = field(default_factory=dict)
    _captured_at: float = field(default_factory=time.monotonic)

    def table_log(self, name: str) -> TableLog | None:
        return table_logs(self.log).get(name)

    def capture(self) -> Position:
        self._captured_at = time.monotonic()
        return self.host.capture()

    def outwait_writers(self) -> None:
        """Let the open transactions end, as an export does, and capture past their commits."""
        with self.exported(()):
            pass

    def prepare(self) -> None:
        """Some minor versions miss a new table's changes while they decode an older writer."""
        if checks.misses_new_tables(self.connection, self.host.pipeline):
            self.outwait_writers()

    @contextlib.contextmanager
    def exported(self, names: Collection[str]) -> Iterator[Export]:
        """A view of the source that the log has reached."""
        with exported(self.source, self.host.pipeline, self.log, names, self.hash_key) as export:
            self.capture_past(export)
            yield export

    def capture_past(self, export: Export) -> None:
        """A failover or a restore is judged by the log's head, so no base may lie beyond that."""
        at = export.position
        if not wait_until(lambda: self.capture() >= at, timeout=10):
            raise TransientError(
                f"The log could not follow the snapshot to {at.lsn}: a commit before it is not "
                "visible yet, as when it waits for a standby. Retry."
            )
        head = self.log.head()
        if (head.source, head.end.epoch) != (export.source, at.epoch):
            raise TransientError("The source failed over just as the snapshot was taken. Retry.")

    def plans(self, export: Export, needs: Iterable[Need]) -> list[SnapshotPlan]:
        """Divide tables into ranges. One is left out if DDL has just made its need pointless."""
        tables = {
            need: table
            for need in needs
            if (table := export.definitions.get(need.name))
            and (need.leaves is None or self.tracks_leaves(table))
        }
        leaves = [leaf for need, table in tables.items() for leaf in need.among(table)]
        divided = {each.leaf: each for each in ranges.divide(self.connection, leaves)}
        plans = []
        for need, table in tables.items():
            own = tuple(divided[leaf] for leaf in need.among(table))
            plans.append(SnapshotPlan(table, export.position, Attempt.new_id(), own, need.partial))
        return plans

    def copying(self, tables: Mapping[str, Definition], export: Export | None) -> Copying:
        """For these tables, each under the id of the attempt that gets its files."""
        return Copying(
            {table.name: table for table in tables.values()},
            {table.name: attempt for attempt, table in tables.items()},
            self.host.pipeline.snapshot_lock_timeout.total_seconds(),
            export.name if export else None,
            hash_key=self.hash_key,
        )

    def in_threads(self, work: Callable[[Database, T], R], items: list[T]) -> Iterator[R]:
        source, at_once = self.source.remembered(), self.host.pipeline.snapshot_connections
        return side_by_side(lambda item: work(source, item), items, at_once)

    def copy(self, copying: Copying, parts: list[BlockRange]) -> Iterator[Copied]:
        """The results in order. After a failure, a table's other ranges are not begun."""
        if self.host.has_executors and len(parts) > len({part.leaf for part in parts}):
            return self._on_executors(copying, parts)
        failed: dict[str, Copied] = {}

        def work(source: Database, part: BlockRange) -> Copied:
            copied = failed.get(part.table) or copying.copy(source, self.log.store, part)
            return failed.setdefault(part.table, copied) if copied.error else copied

        return self.in_threads(work, parts)

    def _on_executors(self, copying: Copying, parts: list[BlockRange]) -> Iterator[Copied]:
        failed: dict[str, Copied] = {}
        size = _RANGES_PER_JOB * self.host.pipeline.snapshot_connections
        for start in range(0, len(parts), size):
            wave = parts[start : start + size]
            some = [part for part in wave if part.table not in failed]
            results = self.host.copy_on_executors(copying, some) if some else []
            failed |= {each.table: each for each in results if each.error}
            done = dict(zip(some, results, strict=True))
            yield from (done.get(part) or failed[part.table] for part in wave)

    def copy_recorded(
        self, plan: SnapshotPlan, copying: Copying, parts: list[BlockRange]
    ) -> list[Copied]:
        """Copy a large table: record each range, tell of the progress, and keep the slot moving."""
        copying = replace(copying, record_for_slot=self.host.pipeline.slot)
        finished = snapshot_progress.finished(self.log, plan.attempt)
        began = min([datetime.now(UTC), *(each.at for each in finished)])
        results, reported_at = [], time.monotonic()
        for part, copied in zip(parts, self.copy(copying, parts), strict=True):
            results.append(copied)
            if not copied.error:
                rows = sum(each.extent.rows for each in copied.parts)
                finished.append(Finished(part.leaf, part.number, rows, datetime.now(UTC)))
            if time.monotonic() - reported_at > _REPORT_SECONDS or part is parts[-1]:
                if self.host.has_executors:  # whose results come long after they were done
                    finished = snapshot_progress.finished(self.log, plan.attempt)
                progress = snapshot_progress.measure(plan, finished, began)
                logger.info("%s: copied %s", part.table, progress, extra={"progress": progress})
                reported_at = time.monotonic()
            self.keep_slot_moving()
        return results

    def keep_slot_moving(self) -> None:
        """Call this often during a long read."""
        if time.monotonic() - self._captured_at > _CAPTURE_SECONDS:
            self._require_claims()
            self.capture()

    def succeeded(self, name: str, results: Iterable[Copied]) -> bool:
        """If not, the table's failure is noted."""
        if failed := next((each for each in results if each.error), None):
            kind = TransientError if failed.transient else PglogicalError
            self.failures[name] = kind(failed.error)
        return failed is None

    def base(self, export: Export, need: Need, attempt: str, parts: Iterable[BasePart]) -> Base:
        """The base that has these parts, of the leaves that `need` names."""
        table, at = export.definitions[need.name], export.position
        digest, leaves = serialization.digest(table), need.among(table)
        base = Base(table, at, at, digest, attempt, tuple(parts), time=export.time)
        base = replace(base, replaced_rows=export.replaced_rows(table))
        if not self.tracks_leaves(table):
            return base
        lacks = {leaf.oid for leaf in table.leaves}.difference(leaves)
        if entry := self.log.head().entry(table.name):  # a leaf may have come after the export
            lacks |= {e.leaf for e in entry.leaf_breaks if e.needs_copy and e.latest > at}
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
        agreement = self.log.head().agreement
        return not (agreement and agreement.dialect.local_only)

    def publish(self, base: Base, *, is_copied: bool = True) -> None:
        name, leaves = base.definition.name, counted(len(base.leaves or ()), "partition")
        self._require_claims()
        bases.add(self.log, base, Attempt(base.attempt))
        self.failures.pop(name, None)
        if not is_copied:
            self.rows[name] = 0
            return
        self.rows[name] = base.rows + (self.rows[name] if base.partial else 0)
        what, rows = f"a copy of {leaves}" if base.partial else "a base", counted(base.rows, "row")
        logger.info("%s: %s, with %s at %s", name, what, rows, base.position.lsn)

    def _require_claims(self) -> None:
        """They end with their connection, after which another run may be at the same work."""
        self.connection.execute("SELECT")

    def rounds(self, sizes: dict[T, int]) -> Iterator[list[T]]:
        """Groups that the connections copy in about the time of one range each."""
        limit = copy.RANGE_BYTES * self.host.pipeline.snapshot_connections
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
