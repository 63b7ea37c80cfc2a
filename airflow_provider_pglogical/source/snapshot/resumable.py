"""Snapshots that resume: of large tables with a key.

Each range of blocks is read in a short transaction of its own, and recorded. A row that no change
has touched since the start has not moved either, so exactly one range has it. A last pass reads the
touched keys again under one view of the source, and takes them out of the ranges' rows.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log import snapshot_progress
from airflow_provider_pglogical.log.formats import CopiedRange, SnapshotPlan
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.source.snapshot import catch_up, ranges
from airflow_provider_pglogical.source.snapshot.copier import Copier, Need
from airflow_provider_pglogical.source.snapshot.copying import Export, server

logger = logging.getLogger(__name__)


def begin(copier: Copier, need: Need) -> SnapshotPlan | None:
    """The start is an export's, which outwaits those who wrote before the table was published."""
    log = copier.bound.log
    with copier.exported([need.name]) as (export, attempts):
        table, attempt = export.definitions.get(need.name), attempts.get(need.name)
    if not (table and attempt and attempt.position):
        return None
    leaves = ranges.divide(copier.connection, need.among(table))
    plan = SnapshotPlan(table, attempt.position, attempt.id, tuple(leaves), need.partial)
    attempt.begin(log)
    snapshot_progress.begin(log, plan)
    return plan


@dataclass
class Snapshot:
    """One table's snapshot, from wherever it stands to its base."""

    copier: Copier
    plan: SnapshotPlan

    def run(self) -> bool:
        """False if it was of no use any more, and has been discarded."""
        copier, plan, name = self.copier, self.plan, self.plan.definition.name
        while table_log := copier.table_log(name):
            if (done := self._usable(table_log, server(copier.connection))) is None:
                break
            leaves = (each for each in plan.leaves if each.leaf in done)
            pending = [e for e in ranges.of(name, leaves) if e.number not in done[e.leaf]]
            if not pending:
                if self._finish():
                    return True
                continue
            copying = copier.copying({name: table_log.definition}, {name: plan.attempt}, None)
            results = copier.copy_large(plan, copying, pending)
            if not copier.succeeded(name, results):
                # DDL may be the cause, which a capture shows. If not, a later try goes on.
                copier.capture()
                unchanged = (
                    now := copier.table_log(name)
                ) and now.definition == table_log.definition
                if unchanged and all(each.error for each in results):
                    return True
        logger.warning("%s: it was altered, so its snapshot starts over", name)
        discard(copier, plan)
        return False

    def _finish(self) -> bool:
        """False if the ranges turn out not to be complete after all."""
        complete = True

        def rows_read(table_log: TableLog, export: Export) -> catch_up.Rows | None:
            nonlocal complete
            done = self._usable(table_log, export.server)
            counts = {each.leaf: each.count for each in self.plan.leaves}
            complete = done is not None and all(len(done[e]) == counts[e] for e in done)
            if done is None or not complete:
                return None
            rows = {e: [p for n in sorted(done[e]) for p in done[e][n].parts] for e in done}
            return rows | {leaf: [] for leaf in self._born(table_log, export)}

        attempt = snapshot_progress.attempt_of(self.plan)
        if catch_up.run(
            self.copier, attempt, self.plan.start, rows_read, partial=self.plan.partial
        ):
            snapshot_progress.end(self.copier.bound.log, attempt.id)
        return complete

    def _born(self, table_log: TableLog, export: Export) -> set[int]:
        """The partitions created since the start, all of whose rows the log names."""
        if self.plan.partial:
            return set()
        others = {leaf.oid for leaf in self.plan.definition.leaves}
        others |= {event.leaf for event in table_log.entry.leaf_breaks}
        return {leaf.oid for leaf in export.definitions[table_log.name].leaves} - others

    def _usable(self, table_log: TableLog, server: str) -> dict[int, dict[int, CopiedRange]] | None:
        """The finished ranges, by number, of each leaf whose copy can go on. None if none can."""
        plan, table = self.plan, table_log.definition
        if not (
            table_log.unbroken_since(plan.start, serialization.digest(plan.definition))
            and table_log.kept_since(plan.start)
            and self.copier.sees_all_changes
            and not any(table.by_attnum[attnum].hashed for attnum in table.key)
        ):
            return None
        span = table_log.span(plan.start, table_log.head.end)
        spoilt = {event.leaf for event in span.leaf_events}
        spoilt |= {event.leaf for event in table_log.entry.leaf_breaks if event.latest > plan.start}
        done: dict[int, dict[int, CopiedRange]] = {each.leaf: {} for each in plan.leaves}
        for copied in self._surviving(server):
            done[copied.leaf][copied.number] = copied
        then, now = ({e.oid: e.filenode for e in each.leaves} for each in (plan.definition, table))
        for each in plan.leaves:  # a rewrite moves rows between ranges, unless all are done
            if now.get(each.leaf) != then[each.leaf] and len(done[each.leaf]) < each.count:
                spoilt.add(each.leaf)
        usable = {leaf: copied for leaf, copied in done.items() if leaf not in spoilt}
        whole_or_apart = usable.keys() == done.keys() or self.copier.tracks_leaves(table)
        return usable if usable and whole_or_apart and not span.truncations else None

    def _surviving(self, server: str) -> list[CopiedRange]:
        """A crash or a failover can undo commits that a range saw, unless the log has them."""
        log, attempt = self.copier.bound.log, self.plan.attempt
        recorded = snapshot_progress.copied_ranges(log, attempt)
        confirmed: dict[str, LSN] = defaultdict(LSN)
        for moment in (each.moment for each in recorded):
            confirmed[moment.server] = max(confirmed[moment.server], moment.confirmed)

        def survives(copied: CopiedRange) -> bool:
            moment = copied.moment
            return moment.server == server or moment.lsn <= confirmed[moment.server]

        return list(filter(survives, recorded))


def discard(copier: Copier, plan: SnapshotPlan) -> None:
    snapshot_progress.end(copier.bound.log, plan.attempt)
    snapshot_progress.attempt_of(plan).discard(copier.bound.log)
