"""Mirrors: tables that equal the source's at their watermark.

`Mirror.next_step` takes the first row that applies. A load reads the log, and never the source.

| The table in the sink                                            | Step                      |
|------------------------------------------------------------------|---------------------------|
| Is to be reloaded: by a repair without a start, or as it diverged| Load                      |
| Has no watermark, or one of another log or source table          | Load                      |
| Was rolled back: it says so, or is behind its receipt            | Load                      |
| Came from another base than the log's present one                | Load                      |
| Lacks changes that have been pruned                              | Load                      |
| Has a layout that cannot be changed in place (`Layout.obstacle`) | Load                      |
| Has NULL for its rescued values, as formats 1 and 2 did          | Convert                   |
| Has an old layout                                                | Merge; a repair follows   |
| Is behind its base, and has partitions to exchange               | Load                      |
| Is to be repaired, over changes that do not name today's keys    | Load                      |
| Is to be repaired, and has applied changes in that range         | Repair; a merge follows   |
| Lacks changes before the goal's end                              | Merge                     |
| Otherwise                                                        | None                      |

A merge also exchanges the rows of the partitions that came, went, were truncated or were copied
again. No step ends before the table is `History.settled`. An append-only table keeps its archived
rows through all of this, as `append_only` describes.

Why a table needs a new base, which does read the source, is decided in `schema.evolution` and
`source.manifest_builder`.
"""

from dataclasses import replace

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log import replay
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base, Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.plan import lake_columns
from airflow_provider_pglogical.plan.modes import append_only, reshaping
from airflow_provider_pglogical.plan.modes.mode import Mode
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, TableState
from airflow_provider_pglogical.protocol.lsn import Position


class Mirror(Mode):
    """The mode that keeps a table's present rows.

    Its watermark's `unbroken_since` is the position of the snapshot that the rows came from.
    """

    name = "mirror"
    needs_base = True
    rebuildable = True
    verifiable = True

    def layout(self, sink: Sink, definition: Definition, options: Table) -> Layout:
        target = sink.table_name(options.target(TableName.parse(definition.name)))
        layout = sink.layout(str(target), definition, options)
        return replace(layout, relation=definition.relation) if definition.append_only else layout

    def carried(self, wanted: Layout, old: Layout, definition: Definition) -> Layout:
        return _carried(wanted, old, definition)

    def next_step(self, state: TableState, goal: Goal) -> Plan | None:
        state = with_stored_types(state)
        table_log, mark, base = state.table_log, state.watermark, state.table_log.base
        assert base
        end = max(goal.end, table_log.settled)

        def plan(action: Action, span: Span, position: Position, reason: str | None = None) -> Plan:
            watermark = state.next_watermark(position, base.snapshot_position)
            return Plan(action, table_log, mark, watermark, span, reason)

        def load(reason: str) -> Plan:
            # Whatever the goal, a watermark never goes back.
            reached = filter(None, map(state.of_this_log, (mark, state.receipt)))
            position = max(end, base.position, *(each.position for each in reached))
            (stored, span), *others = replay.whole_table(table_log, position)
            loading = plan(Action.LOAD, span, position, reason)
            loading = replace(loading, stored=stored, arriving=tuple(others))
            loading = append_only.keeping(loading, state)
            return (loading.pairing and _converting(state)) or loading

        if reason := goal.reload or why_not_continued(state, base):
            return load(reason)
        assert mark
        if reason := state.layout.obstacle(mark.layout, table_log.definition):
            return load(reason)
        if converting := _converting(state):
            return converting
        if goal.repair and mark.layout == state.layout:
            start, stop = goal.repair[0], min(goal.repair[1], mark.position)
            if start < stop and start.epoch < base.position.epoch:
                return load("the range to repair begins before a gap")
            if touched := table_log.span(start, stop):
                if reason := _why_not_repaired_by_key(touched, table_log, mark, base):
                    return load(reason)
                return plan(Action.REPAIR, touched, max(mark.position, base.position))
        span = table_log.span(mark.position, max(mark.position, end))
        if not span and mark.layout == state.layout:
            return None
        if span.leaf_events and table_log.definition.append_only:
            if reason := append_only.copied_rows(table_log, span):
                return load(reason)
            span = append_only.without_departures(span)
        merge = plan(Action.MERGE, span, span.end)
        if span.leaf_events and table_log.span(mark.position, base.position):
            return load("the log no longer has the rows that its partitions had")
        return _exchanging_leaves(merge, base) if span.leaf_events else merge

    def complete_until(self, table_log: TableLog, mark: Watermark) -> Position:
        return table_log.next_change(mark.position) if _on_base(table_log, mark) else mark.position

    def needed_from(self, table_log: TableLog, mark: Watermark | None) -> Position | None:
        # An append-only table's next base may lack rows that those changes have.
        archives = (
            mark and table_log.definition.append_only and mark.log_id == table_log.log.identity.id
        )
        if mark and (archives or _on_base(table_log, mark)):
            return table_log.next_change(mark.position)
        # Without a base, its next one will be newer than all that is in the log.
        return table_log.base.position if table_log.base else None


def with_stored_types(state: TableState) -> TableState:
    """A table's columns keep their types, even if all its rows are written again."""
    if state.watermark is None:
        return state
    old, definition = state.watermark.layout, state.table_log.definition
    return replace(state, layout=_carried(state.layout, old, definition))


def _carried(wanted: Layout, old: Layout, definition: Definition) -> Layout:
    wanted = lake_columns.with_stored_types(wanted, old, definition)
    if append_only.applies(definition, old):
        return reshaping.with_room_for_old_values(wanted, reshaping.renumbered(old, wanted))
    return wanted


def to_convert(state: TableState, mark: Watermark) -> TableState | None:
    """What `Action.CONVERT` makes of a table that needs it.

    It comes before any change, since stored rows are compared with those that the log gives.
    """
    if mark.layout.nearest or not state.layout.nearest:
        return None
    layout = lake_columns.upgraded(mark.layout, state.layout, state.table_log.definition)
    return replace(state, layout=layout)


def _converting(state: TableState) -> Plan | None:
    table_log, mark = state.table_log, state.of_this_log(state.watermark)
    if not (mark and mark.table == table_log.name and (converted := to_convert(state, mark))):
        return None
    watermark = converted.next_watermark(mark.position, mark.unbroken_since)
    return Plan(Action.CONVERT, table_log, mark, watermark, Span(mark.position, mark.position))


def _exchanging_leaves(merge: Plan, base: Base) -> Plan:
    """Each partition with an event loses the rows that it had, and gets those that it has."""
    table_log, span = merge.table_log, merge.span
    changed = {event.leaf for event in span.leaf_events}
    present = {leaf.oid for leaf in table_log.definition.leaves}
    had_rows = set() if span.truncations else replay.attached_before(table_log, span.leaf_events)
    leaving = replay.Leaves(table_log, max(span.start, base.position)).layers(changed & had_rows)
    arriving = replay.Leaves(table_log, span.end).layers(changed & present)
    steady = replace(span, chunks=tuple(e for e in span.chunks if e.chunk.leaf not in changed))
    return replace(merge, span=steady, leaving=tuple(leaving), arriving=tuple(arriving))


def _on_base(table_log: TableLog, mark: Watermark) -> bool:
    """Whether the table's rows came from the base that the log has now."""
    return table_log.base is not None and table_log.base.snapshot_position == mark.unbroken_since


def why_not_continued(state: TableState, base: Base) -> str | None:
    """Why the changes after the table's watermark cannot be merged into it, if they cannot."""
    table_log, mark = state.table_log, state.watermark
    receipt = state.of_this_log(state.receipt)
    if mark is None:
        return "the sink no longer has it" if receipt else "the sink does not have it yet"
    if not state.of_this_log(mark):
        return "the sink has it from an earlier log"
    if mark.table != table_log.name:
        return f"the sink's table mirrored {mark.table}"
    if mark.is_unknown or (receipt and receipt.position > mark.position):
        return "the sink was rolled back"
    if mark.unbroken_since != base.snapshot_position:
        last = table_log.entry.last_break
        broke = last.earliest >= mark.unbroken_since
        return f"it has a new base, since {last.reason}" if broke else "it has a new base"
    if not table_log.kept_since(mark.position):
        return "the changes that it lacks have been pruned"
    return None


def _why_not_repaired_by_key(
    touched: Span, table_log: TableLog, mark: Watermark, base: Base
) -> str | None:
    """Why the keys that these changes touched cannot be set right by themselves, if they cannot."""

    def key(definition: Definition) -> list[object]:
        return [
            definition.relation,
            *((n, definition.by_attnum[n].type_oid) for n in definition.key),
        ]

    if table_log.span(mark.position, base.position):
        return "its base is ahead of it, so the log no longer has its rows at its watermark"
    if not table_log.definition.key:
        return "it has no key to repair by"
    if touched.truncations:
        return "the range to repair holds a TRUNCATE"
    since_base = table_log.span(base.position, mark.position)
    if touched.leaf_events or since_base.leaf_events or table_log.settled > base.position:
        return "its partitions have changed since its base or the range to repair"
    present = key(table_log.definition)
    if not all(each.chunk.attnums and key(each.definition) == present for each in touched.chunks):
        return "its key or its columns have changed since the range to repair"
    return None
