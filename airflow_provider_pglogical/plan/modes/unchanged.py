"""Take a table across a gap that has left its rows as they were, as `source.snapshot.proof` found.

The table first gets the changes that it lacks from before the gap. It then has the rows of the new
base, so it goes on from there, with its columns numbered as the source numbers them now. Where
anything else is due as well, it is loaded or reconciled, as after any new base.
"""

from collections.abc import Callable
from dataclasses import replace

from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Break
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.table_log import Span
from airflow_provider_pglogical.plan.modes import commits, reshaping
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, TableState

_UNDONE = "changes that undid one another may have been lost in a gap of the source's history"


def next_step(
    state: TableState, goal: Goal, layout: Layout, go_on: Callable[[TableState, Goal], Plan | None]
) -> Plan | None:
    """None if the table does not cross a gap so. `layout` is the one that it is to have."""
    table_log, base = state.table_log, state.table_log.base
    mark, receipt = state.of_this_log(state.watermark), state.of_this_log(state.receipt)
    if not (base and mark and mark.unbroken_since == base.continues):
        return None
    if (before := table_log.continued) is None:
        return None
    stored = replace(reshaping.by_names(mark.layout, layout), relation=layout.relation)
    pending = before.span(mark.position, before.head.end)
    if (
        goal.reload
        or goal.repair
        or mark.table != table_log.name
        or mark.position.epoch != before.head.end.epoch
        or (receipt and receipt.position > mark.position)
        or not table_log.kept_since(mark.position)
        or pending.leaf_events  # which need the former base
        or not _is_alike(stored, layout)
        or _sources(mark.layout, before.definition) != _sources(layout, table_log.definition)
    ):
        return None
    if pending:
        span = before.span(mark.position, min(goal.end, pending.end)) or pending
        return commits.follow(replace(state, table_log=before, layout=mark.layout), span)
    at = base.snapshot_position
    gaps = [] if base.is_seamless else [Break(_UNDONE, pending.end, at)]
    moved_on = replace(mark, position=at, unbroken_since=at, layout=stored).lacking(gaps)
    crossed = replace(state, watermark=moved_on)
    plan = go_on(crossed, goal) or replace(crossed, layout=layout).plan(Action.MERGE, Span(at, at))
    return replace(plan, previous=replace(mark, layout=stored))


def _is_alike(stored: Layout, wanted: Layout) -> bool:
    """Apart from their comments, and the order of their columns."""
    rest = replace(stored, fields=wanted.fields, comments=wanted.comments)
    return set(stored.fields) == set(wanted.fields) and rest == wanted


def _sources(layout: Layout, definition: Definition) -> dict[str, str]:
    """The name in the source of each of a layout's columns."""
    columns = definition.by_attnum
    return {f.name: columns[f.attnum].name for f in layout.fields if f.attnum in columns}
