"""Snapshots under one view of the source: of small tables, and of those without a usable key."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from airflow_provider_pglogical.log import snapshot_progress
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base
from airflow_provider_pglogical.log.snapshot_progress import LeafRanges, SnapshotPlan
from airflow_provider_pglogical.source.snapshot import ranges
from airflow_provider_pglogical.source.snapshot.copying import Copied
from airflow_provider_pglogical.source.snapshot.export import Export
from airflow_provider_pglogical.source.snapshot.snapshotter import Need, Snapshotter


def together(
    snapshotter: Snapshotter, needs: Sequence[Need], *, temporary: bool = False
) -> Iterator[Base]:
    """Copy tables at one LSN. Each comes as soon as it is done, to be published or discarded.

    A `temporary` one is not meant to become its table's base, so no newer base ends its attempt.
    """
    with snapshotter.exported([need.name for need in needs]) as export:
        plans = snapshotter.plans(export, needs)
        for attempt in map(snapshot_progress.attempt_of, plans):
            (replace(attempt, table=None) if temporary else attempt).begin(snapshotter.log)
        copying = snapshotter.copying({plan.attempt: plan.definition for plan in plans}, export)
        results = snapshotter.copy(copying, [part for plan in plans for part in ranges.of(plan)])
        for plan in plans:
            own = list(islice(results, sum(leaf.count for leaf in plan.leaves)))
            if base := _base(snapshotter, export, plan, own):
                yield base


def large(snapshotter: Snapshotter, need: Need, table: Definition, sizes: dict[int, int]) -> None:
    """Copy a large table. Partitions go a few at a time, and those that are done stay done."""
    groups = list(snapshotter.rounds(sizes)) if snapshotter.tracks_leaves(table) else []
    needs = [Need(need.name, frozenset(e), need.partial or n > 0) for n, e in enumerate(groups)]
    later, rows, size = dict(sizes), 0, 0
    for some in needs if len(needs) > 1 else [need]:
        with snapshotter.exported([need.name]) as export:
            if not (plans := snapshotter.plans(export, [some])):
                return
            (plan,), size_now = plans, sum(later.pop(leaf) for leaf in some.leaves or sizes)
            # The progress is that of the whole table.
            leaves = (*plan.leaves, *(LeafRanges(*each) for each in later.items()))
            whole = replace(
                plan, leaves=leaves, resumable=False, rows_before=rows, size_before=size
            )
            snapshot_progress.begin(snapshotter.log, whole)
            copying = snapshotter.copying({plan.attempt: plan.definition}, export)
            results = snapshotter.copy_recorded(whole, copying, ranges.of(plan))
        if base := _base(snapshotter, export, plan, results):
            snapshotter.publish(base)
        snapshot_progress.end(snapshotter.log, plan.attempt)
        if base is None:
            return
        rows, size = rows + base.rows, size + size_now


def _base(
    snapshotter: Snapshotter, export: Export, plan: SnapshotPlan, results: list[Copied]
) -> Base | None:
    table, leaves = plan.definition, frozenset(each.leaf for each in plan.leaves)
    is_whole = not plan.partial and len(leaves) == len(table.leaves)
    # The pipeline may have been declared anew during the copy.
    if snapshotter.succeeded(table.name, results) and (
        is_whole or snapshotter.tracks_leaves(table)
    ):
        parts = (part for each in results for part in each.parts)
        return snapshotter.base(export, Need(table.name, leaves, plan.partial), plan.attempt, parts)
    snapshot_progress.attempt_of(plan).discard(snapshotter.log)
    return None
