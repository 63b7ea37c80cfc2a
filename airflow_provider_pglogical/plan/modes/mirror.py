"""Mirrors: tables that equal the source's at their watermark.

`Mirror.next_step` takes the first row that applies. A load reads the log, and never the source.

| The table in the sink                                             | Step                    |
|-------------------------------------------------------------------|-------------------------|
| Is a merged table's member that the source has dropped            | Purge (`departure`)     |
| Lies before a gap that has left rows of it `unchanged`            | Merge, or reconcile     |
| Is to be reloaded: by a repair without a start, or as it diverged | Load                    |
| Cannot go on from its watermark (`why_not_continued`)             | Load                    |
| Has a layout that cannot be changed in place (`Layout.obstacle`)  | Load                    |
| Is to be repaired, over changes that do not name today's keys     | Load                    |
| Has NULL for its rescued values, as formats 1 and 2 did           | Convert                 |
| Has an old layout                                                 | Merge; a repair follows |
| Is to be repaired, and has applied changes in that range          | Repair; a merge follows |
| Lacks changes before the goal's end                               | Merge                   |
| Otherwise                                                         | None                    |

A merge also exchanges the rows of the partitions that came, went, were truncated or were copied
again. No step ends before `TableLog.settled`. An append-only table keeps its archived rows through
all of this, as `append_only` describes.

Why a table needs a new base, which does read the source, is decided in `source.evolution`.
"""

from collections.abc import Collection
from dataclasses import replace

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log import replay
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout, as_text
from airflow_provider_pglogical.log.replay import Replay
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.plan import lake_columns
from airflow_provider_pglogical.plan.lake_columns import lake_layout
from airflow_provider_pglogical.plan.modes import (
    append_only,
    commits,
    departure,
    reshaping,
    unchanged,
)
from airflow_provider_pglogical.plan.modes.mode import Mode
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, TableState
from airflow_provider_pglogical.protocol.lsn import Position


class Mirror(Mode):
    """The mode that keeps a table's present rows.

    Its watermark's `unbroken_since` is the position of the snapshot that the rows came from.
    """

    name = "mirror"
    needs_base = rebuildable = verifiable = True

    def layout(self, sink: Sink, definition: Definition, options: Table) -> Layout:
        target = sink.table_name(options.target(TableName.parse(definition.name)))
        own = lake_layout(sink, definition, options) if sink.typed else as_text(definition)
        fields = (replace(f, base_oid=definition.by_attnum[f.attnum].base_oid) for f in own.fields)
        relation = definition.relation if definition.append_only else 0
        return replace(own, target=str(target), fields=tuple(fields), relation=relation)

    def carried(
        self, wanted: Layout, old: Layout, definition: Definition, unfit: Collection[int] = ()
    ) -> Layout:
        wanted = lake_columns.with_stored_types(wanted, old, definition)
        if self.rebuildable and not append_only.applies(definition, old):
            return wanted
        return reshaping.with_room_for_old_values(wanted, old, unfit)

    def next_step(self, state: TableState, goal: Goal) -> Plan | None:
        mark, definition = state.watermark, state.table_log.definition
        if state.table_log.departed and self.rebuildable:
            return departure.purge(state, goal)
        if mark is None:
            why = "no longer has it" if state.of_this_log(state.receipt) else "does not have it yet"
            return commits.load(state, self._load_position(state, goal), f"the sink {why}")
        layout = self.carried(state.layout, mark.layout, definition, goal.unfit)
        if crossing := unchanged.crossing(state, goal, layout):
            return self._cross(state, goal, layout, crossing)
        state = replace(state, layout=layout)
        reason = self._why_loaded(state, mark, goal)
        if reason and not append_only.keeps_rows(state):
            return commits.load(state, self._load_position(state, goal), reason)
        if converting := commits.convert(state, mark, rewrite=bool(goal.reload)):
            return converting
        if not reason:
            return self._go_on(state, mark, goal)
        plan = commits.reconcile(state, mark, self._load_position(state, goal), reason)
        return commits.rewriting(replace(plan, action=Action.LOAD) if plan.arriving else plan)

    def is_ready(self, table_log: TableLog) -> bool:
        return table_log.departed or table_log.is_whole

    def complete_until(self, table_log: TableLog, mark: Watermark) -> Position:
        return table_log.next_change(mark.position) if _on_base(table_log, mark) else mark.position

    def needed_from(self, table_log: TableLog, mark: Watermark | None) -> Position | None:
        if mark and table_log.departed:  # it is forgotten once its departure is pruned
            is_due = departure.is_due(table_log, mark) or self.lacks_last_changes(table_log, mark)
            return mark.position if is_due else None
        # An append-only table's next base may lack rows that those changes have.
        archives = (
            mark and table_log.definition.append_only and mark.log_id == table_log.log.identity.id
        )
        if mark and (archives or _on_base(table_log, mark)):
            return table_log.next_change(mark.position)
        # Without a base, its next one will be newer than all that is in the log.
        return table_log.base.position if table_log.base else None

    def _cross(
        self, state: TableState, goal: Goal, layout: Layout, crossing: unchanged.Crossing
    ) -> Plan:
        """The next commit of a table that keeps its files across a gap."""
        if crossing.pending:
            return crossing.catch_up(state, goal)
        if state.base.verdict == "partly equal":
            state = replace(state, layout=layout, watermark=crossing.renumbered)
            return self._reconcile(state, self._load_position(state, goal), unchanged.PARTLY)
        state = replace(state, watermark=crossing.at(state.base))
        nothing = replace(state, layout=layout).plan(Action.MERGE, Span(state.start, state.start))
        return replace(self.next_step(state, goal) or nothing, previous=crossing.renumbered)

    def _reconcile(self, state: TableState, position: Position, reason: str) -> Plan:
        """Write only the rows that differ from the log's. It has no use for earlier changes."""
        return replace(commits.load(state, position, reason), action=Action.MERGE)

    def _why_loaded(self, state: TableState, mark: Watermark, goal: Goal) -> str | None:
        """Why the table is to get the log's rows in place of its own, if it is."""
        return (
            goal.reload
            or why_not_continued(state, mark)
            or state.layout.obstacle(mark.layout, state.table_log.definition)
            or (_why_not_repaired(state, mark, goal) if mark.layout == state.layout else None)
        )

    def _load_position(self, state: TableState, goal: Goal) -> Position:
        """Whatever the goal, a watermark never goes back."""
        reached = filter(None, map(state.of_this_log, (state.watermark, state.receipt)))
        whole = max(state.table_log.settled, state.base.position)
        return max(goal.end, whole, *(each.position for each in reached))

    def _go_on(self, state: TableState, mark: Watermark, goal: Goal) -> Plan | None:
        """The next commit of a table that keeps its rows."""
        table_log, same_layout = state.table_log, mark.layout == state.layout
        if goal.repair and same_layout:
            start, stop = goal.repair[0], min(goal.repair[1], mark.position)
            if touched := table_log.span(start, stop):
                return _repair(state, touched, max(mark.position, state.base.position))
        span = table_log.span(mark.position, max(mark.position, goal.end, table_log.settled))
        if not span.leaf_events:
            return state.plan(Action.MERGE, span) if span or not same_layout else None
        if table_log.definition.append_only:
            return commits.follow(state, span)
        return _exchanging_leaves(state, span)


def why_not_continued(state: TableState, mark: Watermark) -> str | None:
    """Why the changes after the table's watermark cannot be merged into it, if they cannot."""
    table_log, base, receipt = state.table_log, state.base, state.of_this_log(state.receipt)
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
    is_behind = table_log.span(mark.position, base.position)
    if not (is_behind or table_log.definition.append_only):
        return None
    rest = table_log.span(mark.position, table_log.head.end)
    if is_behind and rest.leaf_events:
        return "the log no longer has the rows that its partitions had"
    return append_only.copied_rows(table_log, rest) if table_log.definition.append_only else None


def _why_not_repaired(state: TableState, mark: Watermark, goal: Goal) -> str | None:
    """Why the keys that a repair names cannot be set right by themselves, if they cannot."""

    def key(definition: Definition) -> list[object]:
        types = ((n, definition.by_attnum[n].type_oid) for n in definition.key)
        return [definition.relation, *types]

    if not goal.repair:
        return None
    table_log, base = state.table_log, state.base
    start, stop = goal.repair[0], min(goal.repair[1], mark.position)
    if start < stop and start.epoch < base.position.epoch:
        return "the range to repair begins before a gap"
    if not (touched := table_log.span(start, stop)):
        return None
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


def _repair(state: TableState, touched: Span, position: Position) -> Plan:
    rows = Replay(state.base, state.table_log.span(state.base.position, position))
    plan = state.plan(Action.REPAIR, Span(position, position))
    missing = commits.missing_at(state, position, leaves=frozenset())
    return replace(plan, span=touched, removals=(missing,), arriving=(rows,))


def _exchanging_leaves(state: TableState, span: Span) -> Plan:
    """Each partition with an event loses the rows that it had, and gets those that it has."""
    table_log, changed = state.table_log, {event.leaf for event in span.leaf_events}
    present = {leaf.oid for leaf in table_log.definition.leaves}
    had_rows = set() if span.truncations else replay.attached_before(table_log, span.leaf_events)
    before = replay.Leaves(table_log, max(span.start, state.base.position))
    leaving = commits.missing_at(state, span.end, leaves=frozenset())
    steady = replace(span, chunks=tuple(e for e in span.chunks if e.chunk.leaf not in changed))
    return replace(
        state.plan(Action.MERGE, steady),
        removals=(leaving._replace(members=tuple(before.replays(changed & had_rows))),),
        arriving=tuple(replay.Leaves(table_log, span.end).replays(changed & present)),
    )


def _on_base(table_log: TableLog, mark: Watermark) -> bool:
    """Whether the table's rows came from the base that the log has now."""
    return table_log.base is not None and table_log.base.snapshot_position == mark.unbroken_since
