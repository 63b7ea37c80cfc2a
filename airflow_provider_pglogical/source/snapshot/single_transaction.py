"""Snapshots under one view of the source: of small tables, and of those without a usable key."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from airflow_provider_pglogical.log import snapshot_progress
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base, LeafRanges, SnapshotPlan
from airflow_provider_pglogical.source.snapshot import ranges
from airflow_provider_pglogical.source.snapshot.copier import Copier, Need
from airflow_provider_pglogical.source.snapshot.copying import Copied


def together(
    copier: Copier, needs: Sequence[Need], *, temporary: bool = False
) -> Iterator[tuple[Base, Attempt]]:
    """Copy tables at one LSN. Each comes as soon as it is done, to be published or discarded."""
    log = copier.bound.log
    with copier.exported([need.name for need in needs]) as (export, attempts):
        tables = export.definitions
        needs = [need for need in needs if need.name in tables]
        for name, attempt in attempts.items():
            attempts[name] = replace(attempt, table=None) if temporary else attempt
            attempts[name].begin(log)
        leaves = {need.name: need.among(tables[need.name]) for need in needs}
        every = [leaf for some in leaves.values() for leaf in some]
        divided = {each.leaf: each for each in ranges.divide(copier.connection, every)}
        wanted = {n: ranges.of(n, map(divided.__getitem__, some)) for n, some in leaves.items()}
        copying = copier.copying(tables, {n: each.id for n, each in attempts.items()}, export)
        results = copier.copy(copying, [part for some in wanted.values() for part in some])
        for need in needs:
            own = list(islice(results, len(wanted[need.name])))
            if base := _base(copier, need, tables[need.name], attempts[need.name], own):
                yield base, attempts[need.name]


def by_leaves(copier: Copier, need: Need, table: Definition, sizes: dict[int, int]) -> None:
    """Copy a large table. Partitions go a few at a time, and those that are done stay done."""
    groups = list(copier.rounds(sizes)) if copier.tracks_leaves(table) else []
    if len(groups) < 2:
        _large(copier, need, {}, 0, 0)
        return
    rows, total = 0, sum(sizes.values())
    for number, group in enumerate(groups):
        later = {leaf: sizes[leaf] for each in groups[number + 1 :] for leaf in each}
        some = Need(need.name, frozenset(group), need.partial or number > 0)
        done = total - sum(later.values()) - sum(sizes[leaf] for leaf in group)
        if (base := _large(copier, some, later, rows, done)) is None:
            return
        rows += base.rows


def _large(
    copier: Copier, need: Need, later: dict[int, int], rows_before: int, size_before: int
) -> Base | None:
    log, name = copier.bound.log, need.name
    with copier.exported([name]) as (export, attempts):
        table, attempt = export.definitions.get(name), attempts.get(name)
        if not (table and attempt and attempt.position):
            return None
        if need.leaves is not None and not copier.tracks_leaves(table):
            return None
        leaves = ranges.divide(copier.connection, need.among(table))
        waiting = (LeafRanges(leaf, size) for leaf, size in later.items())
        plan = SnapshotPlan(
            table,
            attempt.position,
            attempt.id,
            (*leaves, *waiting),
            need.partial,
            resumable=False,
            rows_before=rows_before,
            size_before=size_before,
        )
        attempt.begin(log)
        snapshot_progress.begin(log, plan)
        copying = copier.copying({name: table}, {name: attempt.id}, export)
        results = copier.copy_large(plan, copying, ranges.of(name, leaves))
    if base := _base(copier, need, table, attempt, results):
        copier.publish(base, attempt)
    snapshot_progress.end(log, attempt.id)
    return base


def _base(
    copier: Copier, need: Need, table: Definition, attempt: Attempt, results: list[Copied]
) -> Base | None:
    assert attempt.position
    fits = need.leaves is None or copier.tracks_leaves(table)  # unless DDL came just now
    if not (copier.succeeded(need.name, results) and fits):
        attempt.discard(copier.bound.log)
        return None
    parts = (part for each in results for part in each.parts)
    return copier.base(need, table, attempt.id, attempt.position, parts)
