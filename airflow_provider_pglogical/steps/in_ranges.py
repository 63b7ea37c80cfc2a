"""Snapshots that resume: of large tables with a key.

Each range of blocks is read in a short transaction of its own, and recorded. A row that no change
has touched since the start has not moved either, so exactly one range has it. A last pass reads the
touched keys again under one view of the source, and takes them out of the ranges' rows.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass

from airflow_provider_pglogical import serialization
from airflow_provider_pglogical.log import under_way
from airflow_provider_pglogical.log.formats import CopiedRange, SnapshotPlan
from airflow_provider_pglogical.log.history import History
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.source import ranges, snapshot
from airflow_provider_pglogical.source.snapshot import Export
from airflow_provider_pglogical.steps import last_pass
from airflow_provider_pglogical.steps.copier import Copier, Need

logger = logging.getLogger(__name__)


def begin(copier: Copier, need: Need) -> SnapshotPlan | None:
    """The start is an export's, which outwaits those who wrote before the table was published."""
    log = copier.runtime.log
    with copier.exported([need.name]) as (export, attempts):
        table, attempt = export.definitions.get(need.name), attempts.get(need.name)
    if not (table and attempt and attempt.position):
        return None
    leaves = ranges.divide(copier.connection, need.among(table))
    plan = SnapshotPlan(table, attempt.position, attempt.id, tuple(leaves), need.partial)
    attempt.begin(log)
    under_way.begin(log, plan)
    return plan


@dataclass
class Snapshot:
    """One table's snapshot, from wherever it stands to its base."""

    copier: Copier
    plan: SnapshotPlan

    def run(self) -> bool:
        """False if it was of no use any more, and has been discarded."""
        copier, plan, name = self.copier, self.plan, self.plan.definition.name
        while history := copier.history(name):
            if (done := self._usable(history, snapshot.server(copier.connection))) is None:
                break
            leaves = (each for each in plan.leaves if each.leaf in done)
            pending = [e for e in ranges.of(name, leaves) if e.number not in done[e.leaf]]
            if not pending:
                if self._finish():
                    return True
                continue
            copying = copier.copying({name: history.definition}, {name: plan.attempt}, None)
            results = copier.copy_large(plan, copying, pending)
            if not copier.succeeded(name, results):
                # DDL may be the cause, which a capture shows. If not, a later try goes on.
                copier.capture()
                unchanged = (now := copier.history(name)) and now.definition == history.definition
                if unchanged and all(each.error for each in results):
                    return True
        logger.warning("%s: it was altered, so its snapshot starts over", name)
        discard(copier, plan)
        return False

    def _finish(self) -> bool:
        """False if the ranges turn out not to be complete after all."""
        complete = True

        def rows_read(history: History, export: Export) -> last_pass.Rows | None:
            nonlocal complete
            done = self._usable(history, export.server)
            counts = {each.leaf: each.count for each in self.plan.leaves}
            complete = done is not None and all(len(done[e]) == counts[e] for e in done)
            if done is None or not complete:
                return None
            rows = {e: [p for n in sorted(done[e]) for p in done[e][n].parts] for e in done}
            return rows | {leaf: [] for leaf in self._born(history, export)}

        attempt = under_way.attempt_of(self.plan)
        if last_pass.run(
            self.copier, attempt, self.plan.start, rows_read, partial=self.plan.partial
        ):
            under_way.end(self.copier.runtime.log, attempt.id)
        return complete

    def _born(self, history: History, export: Export) -> set[int]:
        """The partitions created since the start, all of whose rows the log names."""
        if self.plan.partial:
            return set()
        others = {leaf.oid for leaf in self.plan.definition.leaves}
        others |= {event.leaf for event in history.entry.leaf_breaks}
        return {leaf.oid for leaf in export.definitions[history.name].leaves} - others

    def _usable(self, history: History, server: str) -> dict[int, dict[int, CopiedRange]] | None:
        """The finished ranges, by number, of each leaf whose copy can go on. None if none can."""
        plan, table = self.plan, history.definition
        if not (
            history.unbroken_since(plan.start, serialization.digest(plan.definition))
            and history.kept_since(plan.start)
            and self.copier.sees_all_changes
            and not any(table.by_attnum[attnum].hashed for attnum in table.key)
        ):
            return None
        span = history.span(plan.start, history.head.end)
        spoilt = {event.leaf for event in span.leaf_events}
        spoilt |= {event.leaf for event in history.entry.leaf_breaks if event.before > plan.start}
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
        log, attempt = self.copier.runtime.log, self.plan.attempt
        recorded = under_way.copied_ranges(log, attempt)
        confirmed: dict[str, LSN] = defaultdict(LSN)
        for moment in (each.moment for each in recorded):
            confirmed[moment.server] = max(confirmed[moment.server], moment.confirmed)

        def survives(copied: CopiedRange) -> bool:
            moment = copied.moment
            return moment.server == server or moment.lsn <= confirmed[moment.server]

        return list(filter(survives, recorded))


def discard(copier: Copier, plan: SnapshotPlan) -> None:
    under_way.end(copier.runtime.log, plan.attempt)
    under_way.attempt_of(plan).discard(copier.runtime.log)
