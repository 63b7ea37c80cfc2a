"""Snapshots that resume: of large tables with a key.

Each range of blocks is read in a short transaction of its own, and recorded. A row that no change
has touched since the start has not moved either, so exactly one range has it. A last pass reads the
touched keys again under one view of the source, and takes them out of the ranges' rows.
"""

import logging
from collections import defaultdict
from functools import partial

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log import snapshot_progress
from airflow_provider_pglogical.log.snapshot_progress import CopiedRange, SnapshotPlan
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.source.snapshot import last_pass, ranges
from airflow_provider_pglogical.source.snapshot.copying import incarnation
from airflow_provider_pglogical.source.snapshot.export import Export
from airflow_provider_pglogical.source.snapshot.snapshotter import Need, Snapshotter

logger = logging.getLogger(__name__)


def begin(snapshotter: Snapshotter, need: Need) -> None:
    """The start is an export's, which outwaits those who wrote before the table was published."""
    with snapshotter.exported([need.name]) as export:
        pass
    for plan in snapshotter.plans(export, [need]):
        snapshot_progress.begin(snapshotter.log, plan)
        resume(snapshotter, plan)


def resume(snapshotter: Snapshotter, plan: SnapshotPlan) -> bool:
    """Go on to the base, or to a failure. False if the plan was of no use, and is discarded."""
    name, rows_read = plan.definition.name, partial(_rows_read, snapshotter, plan)
    while table_log := snapshotter.table_log(name):
        done = _usable(snapshotter, plan, table_log, incarnation(snapshotter.connection))
        if done is None:
            break
        pending = [e for e in ranges.of(plan) if e.leaf in done and e.number not in done[e.leaf]]
        if pending:
            copying = snapshotter.copying({plan.attempt: table_log.definition}, None)
            results = snapshotter.copy_recorded(plan, copying, pending)
            if not snapshotter.succeeded(name, results):
                # DDL may be the cause, which a capture shows. If not, a later try goes on.
                snapshotter.capture()
                now = snapshotter.table_log(name)
                if now and now.definition == table_log.definition and all(e.error for e in results):
                    return True
            continue
        outcome = last_pass.run(
            snapshotter, table_log, plan.attempt, plan.start, rows_read, partial=plan.partial
        )
        if outcome == "published":
            snapshot_progress.end(snapshotter.log, plan.attempt)
        if outcome != "outdated":
            return True
    logger.warning("%s: it was altered, so its snapshot starts over", name)
    snapshot_progress.discard(snapshotter.log, plan)
    return False


def _rows_read(
    snapshotter: Snapshotter, plan: SnapshotPlan, table_log: TableLog, export: Export
) -> last_pass.Rows | None:
    """None if the ranges turn out not to be complete after all."""
    done = _usable(snapshotter, plan, table_log, export.incarnation)
    if done is None or any(len(done[e.leaf]) < e.count for e in plan.leaves if e.leaf in done):
        return None
    rows = {leaf: [p for n in sorted(done[leaf]) for p in done[leaf][n].parts] for leaf in done}
    if plan.partial:
        return rows
    # The log names every row of a partition that was created since the start.
    older = {leaf.oid for leaf in plan.definition.leaves}
    older |= {event.leaf for event in table_log.entry.leaf_breaks}
    leaves = export.definitions[table_log.name].leaves
    return rows | {leaf.oid: [] for leaf in leaves if leaf.oid not in older}


def _usable(
    snapshotter: Snapshotter, plan: SnapshotPlan, table_log: TableLog, server: str
) -> dict[int, dict[int, CopiedRange]] | None:
    """The finished ranges, by number, of each leaf whose copy can go on. None if none can."""
    table = table_log.definition
    if not (
        table_log.unbroken_since(plan.start, serialization.digest(plan.definition))
        and table_log.kept_since(plan.start)
        and snapshotter.sees_all_changes
        and not any(table.by_attnum[attnum].hashed for attnum in table.key)
    ):
        return None
    span = table_log.span(plan.start, table_log.head.end)
    spoilt = {event.leaf for event in span.leaf_events}
    spoilt |= {event.leaf for event in table_log.entry.leaf_breaks if event.latest > plan.start}
    done: dict[int, dict[int, CopiedRange]] = {each.leaf: {} for each in plan.leaves}
    for copied in _surviving(snapshot_progress.copied_ranges(table_log.log, plan.attempt), server):
        done[copied.leaf][copied.number] = copied
    then, now = ({e.oid: e.filenode for e in each.leaves} for each in (plan.definition, table))
    for each in plan.leaves:  # a rewrite moves rows between ranges, unless all are done
        if now.get(each.leaf) != then[each.leaf] and len(done[each.leaf]) < each.count:
            spoilt.add(each.leaf)
    usable = {leaf: copied for leaf, copied in done.items() if leaf not in spoilt}
    whole_or_apart = usable.keys() == done.keys() or snapshotter.tracks_leaves(table)
    return usable if usable and whole_or_apart and not span.truncations else None


def _surviving(recorded: list[CopiedRange], server: str) -> list[CopiedRange]:
    """A crash or a failover can undo commits that a range saw, unless the log has them."""
    confirmed: dict[str, LSN] = defaultdict(LSN)
    for moment in (each.moment for each in recorded):
        confirmed[moment.server] = max(confirmed[moment.server], moment.confirmed)
    return [
        each
        for each in recorded
        if each.moment.server == server or each.moment.lsn <= confirmed[each.moment.server]
    ]
