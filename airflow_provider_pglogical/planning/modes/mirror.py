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

from airflow_provider_pglogical.log import layers
from airflow_provider_pglogical.log.formats import Base, Watermark
from airflow_provider_pglogical.log.history import History, Span
from airflow_provider_pglogical.names import TableName
from airflow_provider_pglogical.planning.modes import append_only, reshaping
from airflow_provider_pglogical.planning.modes.mode import Mode
from airflow_provider_pglogical.planning.plan import Action, Goal, Plan, Standing
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.schema import lake_columns
from airflow_provider_pglogical.schema.definition import Definition
from airflow_provider_pglogical.schema.layout import Layout
from airflow_provider_pglogical.selection import Table
from airflow_provider_pglogical.sink import Sink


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

    def next_step(self, standing: Standing, goal: Goal) -> Plan | None:
        standing = with_stored_types(standing)
        history, mark, base = standing.history, standing.watermark, standing.history.base
        assert base
        end = max(goal.end, history.settled)

        def plan(action: Action, span: Span, position: Position, reason: str | None = None) -> Plan:
            watermark = standing.next_watermark(position, base.snapshot_position)
            return Plan(action, history, mark, watermark, span, reason)

        def load(reason: str) -> Plan:
            # Whatever the goal, a watermark never goes back.
            reached = filter(None, map(standing.of_this_log, (mark, standing.receipt)))
            position = max(end, base.position, *(each.position for each in reached))
            (stored, span), *others = layers.whole_table(history, position)
            loading = plan(Action.LOAD, span, position, reason)
            loading = replace(loading, stored=stored, arriving=tuple(others))
            loading = append_only.keeping(loading, standing)
            return (loading.pairing and _converting(standing)) or loading

        if reason := goal.reload or why_not_continued(standing, base):
            return load(reason)
        assert mark
        if reason := standing.layout.obstacle(mark.layout, history.definition):
            return load(reason)
        if converting := _converting(standing):
            return converting
        if goal.repair and mark.layout == standing.layout:
            start, stop = goal.repair[0], min(goal.repair[1], mark.position)
            if start < stop and start.epoch < base.position.epoch:
                return load("the range to repair begins before a gap")
            if touched := history.span(start, stop):
                if reason := _why_not_repaired_by_key(touched, history, mark, base):
                    return load(reason)
                return plan(Action.REPAIR, touched, max(mark.position, base.position))
        span = history.span(mark.position, max(mark.position, end))
        if not span and mark.layout == standing.layout:
            return None
        if span.leaf_events and history.definition.append_only:
            if reason := append_only.copied_rows(history, span):
                return load(reason)
            span = append_only.without_departures(span)
        merge = plan(Action.MERGE, span, span.end)
        if span.leaf_events and history.span(mark.position, base.position):
            return load("the log no longer has the rows that its partitions had")
        return _exchanging_leaves(merge, base) if span.leaf_events else merge

    def complete_until(self, history: History, mark: Watermark) -> Position:
        return history.next_change(mark.position) if _on_base(history, mark) else mark.position

    def needed_from(self, history: History, mark: Watermark | None) -> Position | None:
        # An append-only table's next base may lack rows that those changes have.
        archives = (
            mark and history.definition.append_only and mark.log_id == history.log.identity.id
        )
        if mark and (archives or _on_base(history, mark)):
            return history.next_change(mark.position)
        # Without a base, its next one will be newer than all that is in the log.
        return history.base.position if history.base else None


def with_stored_types(standing: Standing) -> Standing:
    """A table's columns keep their types, even if all its rows are written again."""
    if standing.watermark is None:
        return standing
    old, definition = standing.watermark.layout, standing.history.definition
    return replace(standing, layout=_carried(standing.layout, old, definition))


def _carried(wanted: Layout, old: Layout, definition: Definition) -> Layout:
    wanted = lake_columns.with_stored_types(wanted, old, definition)
    if append_only.applies(definition, old):
        return reshaping.with_room_for_old_values(wanted, reshaping.renumbered(old, wanted))
    return wanted


def to_convert(standing: Standing, mark: Watermark) -> Standing | None:
    """What `Action.CONVERT` makes of a table that needs it.

    It comes before any change, since stored rows are compared with those that the log gives.
    """
    if mark.layout.nearest or not standing.layout.nearest:
        return None
    layout = lake_columns.upgraded(mark.layout, standing.layout, standing.history.definition)
    return replace(standing, layout=layout)


def _converting(standing: Standing) -> Plan | None:
    history, mark = standing.history, standing.of_this_log(standing.watermark)
    if not (mark and mark.table == history.name and (converted := to_convert(standing, mark))):
        return None
    watermark = converted.next_watermark(mark.position, mark.unbroken_since)
    return Plan(Action.CONVERT, history, mark, watermark, Span(mark.position, mark.position))


def _exchanging_leaves(merge: Plan, base: Base) -> Plan:
    """Each partition with an event loses the rows that it had, and gets those that it has."""
    history, span = merge.history, merge.span
    changed = {event.leaf for event in span.leaf_events}
    present = {leaf.oid for leaf in history.definition.leaves}
    had_rows = set() if span.truncations else layers.attached_before(history, span.leaf_events)
    leaving = layers.Leaves(history, max(span.start, base.position)).layers(changed & had_rows)
    arriving = layers.Leaves(history, span.end).layers(changed & present)
    steady = replace(span, chunks=tuple(e for e in span.chunks if e.chunk.leaf not in changed))
    return replace(merge, span=steady, leaving=tuple(leaving), arriving=tuple(arriving))


def _on_base(history: History, mark: Watermark) -> bool:
    """Whether the table's rows came from the base that the log has now."""
    return history.base is not None and history.base.snapshot_position == mark.unbroken_since


def why_not_continued(standing: Standing, base: Base) -> str | None:
    """Why the changes after the table's watermark cannot be merged into it, if they cannot."""
    history, mark = standing.history, standing.watermark
    receipt = standing.of_this_log(standing.receipt)
    if mark is None:
        return "the sink no longer has it" if receipt else "the sink does not have it yet"
    if not standing.of_this_log(mark):
        return "the sink has it from an earlier log"
    if mark.table != history.name:
        return f"the sink's table mirrored {mark.table}"
    if mark.is_unknown or (receipt and receipt.position > mark.position):
        return "the sink was rolled back"
    if mark.unbroken_since != base.snapshot_position:
        last = history.entry.last_break
        broke = last.after >= mark.unbroken_since
        return f"it has a new base, since {last.reason}" if broke else "it has a new base"
    if not history.kept_since(mark.position):
        return "the changes that it lacks have been pruned"
    return None


def _why_not_repaired_by_key(
    touched: Span, history: History, mark: Watermark, base: Base
) -> str | None:
    """Why the keys that these changes touched cannot be set right by themselves, if they cannot."""

    def key(definition: Definition) -> list[object]:
        return [
            definition.relation,
            *((n, definition.by_attnum[n].type_oid) for n in definition.key),
        ]

    if history.span(mark.position, base.position):
        return "its base is ahead of it, so the log no longer has its rows at its watermark"
    if not history.definition.key:
        return "it has no key to repair by"
    if touched.truncations:
        return "the range to repair holds a TRUNCATE"
    since_base = history.span(base.position, mark.position)
    if touched.leaf_events or since_base.leaf_events or history.settled > base.position:
        return "its partitions have changed since its base or the range to repair"
    present = key(history.definition)
    if not all(each.chunk.attnums and key(each.definition) == present for each in touched.chunks):
        return "its key or its columns have changed since the range to repair"
    return None
