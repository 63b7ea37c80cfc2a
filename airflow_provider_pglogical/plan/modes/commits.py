"""The kinds of commit that all mirrors and history tables share. Their modes choose among them."""

from collections.abc import Container, Iterator
from dataclasses import replace

from airflow_provider_pglogical.log import cdc_columns, replay
from airflow_provider_pglogical.log.formats import UNRECONCILED, Break, Watermark
from airflow_provider_pglogical.log.table_log import Span
from airflow_provider_pglogical.log.times import time_at
from airflow_provider_pglogical.plan import doubts, lake_columns
from airflow_provider_pglogical.plan.modes import append_only, pending, removals, reshaping
from airflow_provider_pglogical.plan.plan import Action, Plan, Removal, TableState
from airflow_provider_pglogical.protocol.lsn import Position


def load(state: TableState, position: Position, reason: str) -> Plan:
    """Replace all rows by those that the log has at a position."""
    missing = missing_at(state, position)
    plan = state.plan(Action.LOAD, Span(position, position), state.base.snapshot_position)
    watermark = plan.watermark
    if cdc_columns.VALID_TO in state.layout.attnums:
        watermark = replace(watermark, latest=missing.time)
    arriving = tuple(replay.whole_table(state.table_log, position))
    return replace(plan, watermark=watermark, reason=reason, removals=(missing,), arriving=arriving)


def convert(state: TableState, mark: Watermark, *, rewrite: bool) -> Plan | None:
    """Give a table of format 1 or 2 its nearest values, if it lacks them.

    That comes before any change, since stored rows are compared with those that the log gives.
    """
    if mark.layout.nearest or not state.layout.nearest:
        return None
    layout = lake_columns.upgraded(mark.layout, state.layout, state.table_log.definition)
    is_ours = state.of_this_log(mark) and mark.table == state.table_log.name
    plan = replace(state, layout=layout).plan(
        Action.CONVERT, Span(state.start, state.start), None if is_ours else UNRECONCILED
    )
    return replace(plan, stored_layout=layout if rewrite else None)


def follow(state: TableState, span: Span) -> Plan:
    """Apply changes, with the removals among them. Partitions that were copied are reconciled."""
    table_log = state.table_log
    present = {leaf.oid for leaf in table_log.definition.leaves}
    copied = present.intersection(event.leaf for event in span.leaf_events if event.needs_copy)
    if table_log.definition.append_only:
        copied.clear()  # these copies are empty, or the whole table would be reconciled
    if copied:
        span = table_log.span(span.start, table_log.settled)
    if not span.leaf_events:
        plan = state.plan(Action.MERGE, span)
        return replace(plan, removals=tuple(removals.within(table_log, span)))
    plan = past_changes(state, span, None, {e.leaf for e in span.leaf_events if not e.truncation})
    ended = [*plan.removals, *([missing_at(state, span.end, frozenset(copied))] if copied else [])]
    return replace(
        plan,
        removals=tuple(removals.with_members(ended, table_log, span)),
        arriving=tuple(replay.Leaves(table_log, span.end).replays(copied)) if copied else (),
        incomplete=any(event.needs_copy for event in span.leaf_events),
    )


def reconcile(state: TableState, mark: Watermark, position: Position, reason: str) -> Plan:
    """Apply the changes that the log has, then put its rows at a position in the table's place.

    The changes of each earlier epoch take a commit of their own first.
    """
    table_log, start = state.table_log, max(state.start, state.table_log.floor.end)
    span = table_log.next_span(start, position)
    if span.end.epoch < position.epoch:
        plan = past_changes(state, span, UNRECONCILED)
    else:
        span = replace(span, end=position)
        plan = past_changes(state, span, state.base.snapshot_position)
        ended, pairing = plan.removals, append_only.pairing(state)
        # A truncated partition's rows are missing from the log's too, and would count as archived.
        if pairing and any(each.leaves for each in ended) and state.base.position <= start:
            ended = tuple(removals.with_members(ended, table_log, span))
        plan = replace(
            plan,
            reason=reason,
            removals=(*ended, missing_at(state, position)),
            arriving=tuple(replay.whole_table(table_log, position)),
            pairing=pairing,
        )
    return replace(plan, watermark=plan.watermark.lacking(_never_logged(state, mark, span.end)))


def past_changes(
    state: TableState,
    span: Span,
    since: Position | None,
    leaves: Container[int | None] | None = None,
) -> Plan:
    """Apply what can be read of the changes before a break: the table's, or these partitions'.

    `since` is as in `TableState.plan`.
    """
    assert state.watermark
    stored = reshaping.renumbered(state.watermark.layout, state.layout)
    readable, gaps, of_gaps = pending.fitted(state.table_log, span, state.layout, stored, leaves)
    plan = state.plan(Action.MERGE, readable, since)
    ended = tuple(removals.within(state.table_log, span))
    unsure = (
        *doubts.of_breaks(state.table_log, state.start, span),
        *doubts.of_leaves(span),
        *of_gaps,
        *[doubts.of_stored_rows(span)] * _may_be_stale(state, state.watermark, span),
    )
    watermark = plan.watermark.lacking(gaps)
    return replace(plan, watermark=watermark, removals=ended, incomplete=True, doubts=unsure)


def rewriting(plan: Plan) -> Plan:
    """The same commit, but writing all the table's rows again, converted to its layout."""
    assert plan.previous
    stored = reshaping.renumbered(plan.previous.layout, plan.watermark.layout)
    return replace(plan, stored_layout=stored)


def missing_at(
    state: TableState, position: Position, leaves: frozenset[int] | None = None
) -> Removal:
    """The removal after which the log's rows arrive. Only `_cdc_*` columns need its time."""
    removal = Removal("missing", position.lsn - 1, leaves=leaves)
    if cdc_columns.TIME not in state.layout.attnums:
        return removal
    return removal._replace(time=time_at(state.table_log, position))


def _may_be_stale(state: TableState, mark: Watermark, span: Span) -> bool:
    """Whether the stored rows may differ from the source's at the span's start."""
    is_ours = state.of_this_log(mark) and mark.table == state.table_log.name
    is_halfway = mark.unbroken_since == UNRECONCILED and (mark.gaps or not state.table_log.departed)
    lacks_changes = any(_never_logged(state, mark, span.end))
    return bool(not is_ours or mark.is_unknown or is_halfway or lacks_changes)


def _never_logged(state: TableState, mark: Watermark, end: Position) -> Iterator[Break]:
    """The changes between a watermark and a later position that the log does not have."""
    reasons = {
        "changes were lost in a gap of the source's history": mark.position.epoch < end.epoch,
        "changes were pruned from the log": not state.table_log.kept_since(mark.position),
        "the last changes of the table that had its name may be missing": (
            mark.layout.relation not in (0, state.layout.relation)
        ),
    }
    if state.of_this_log(mark) and (reason := next(filter(reasons.get, reasons), None)):
        yield Break(reason, mark.position, end)
