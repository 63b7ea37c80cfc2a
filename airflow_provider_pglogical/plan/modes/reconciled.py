"""Tables with stamps: mirrors with metadata or with soft deletes, and history tables.

Their rows say more than the log's present rows do, so a new base does not replace them. They are
reconciled with it. `Stamped.next_step` takes the first row that applies.

| The table in the sink                                             | Step                       |
|-------------------------------------------------------------------|----------------------------|
| Has no watermark, or no stamps yet                                | Load                       |
| Has NULL for its rescued values, as formats 1 and 2 did           | Convert                    |
| Has changes left of a source table, or a key, that was replaced   | Track them in its layout   |
| Has an old layout                                                 | Reshape                    |
| Cannot simply go on, for the reasons for which a mirror is loaded;| Track what changes the log |
| is to be repaired; or was reshaped by converting values           | has, then reconcile it     |
| Has partitions that arrived, or were copied again                 | The same, for those alone  |
| Lacks changes that need none of its stored rows                   | Merge                      |
| Lacks other changes before the goal's end                         | Track                      |
| Otherwise                                                         | None                       |
"""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import ClassVar

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError
from airflow_provider_pglogical.log import cdc_columns, replay
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import UNKNOWN, UNRECONCILED, Watermark
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.log.table_log import LoggedChunk, Span, TableLog
from airflow_provider_pglogical.log.times import time_at
from airflow_provider_pglogical.plan.modes import append_only, removals, reshaping
from airflow_provider_pglogical.plan.modes.mirror import (
    Mirror,
    to_convert,
    why_not_continued,
    with_stored_types,
)
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, Removal, TableState
from airflow_provider_pglogical.protocol.lsn import Position

_INSTANT = timedelta(microseconds=1)


class Reconciled(Mirror):
    """What these modes share. A watermark's `unbroken_since` is the base last reconciled with."""

    cdc_names: ClassVar[dict[int, str]]
    rebuildable = False

    def layout(self, sink: Sink, definition: Definition, options: Table) -> Layout:
        plain = super().layout(sink, definition, options)
        fields = (
            *(replace(f, base_oid=definition.by_attnum[f.attnum].base_oid) for f in plain.fields),
            *(
                Field(n, name, cdc_columns.TYPES[n][not sink.typed])
                for n, name in self.cdc_names.items()
            ),
        )
        if taken := {f.name for f in plain.fields}.intersection(self.cdc_names.values()):
            raise ConfigurationError(
                f"It has a column {min(taken)!r}, a name that sink {sink.name} needs for its own. "
                "Leave it out with Table(exclude_columns=...)."
            )
        return replace(plain, fields=fields, mode=sink.variant, relation=definition.relation)

    def next_step(self, state: TableState, goal: Goal) -> Plan | None:
        state = with_stored_types(state)
        table_log, mark = state.table_log, state.watermark
        if mark is None or mark.layout.mode == "mirror":
            why = "it is to have metadata" if mark else "the sink does not have it yet"
            return None if table_log.departed else self._load(state, why)
        if reason := self._why_replaced(state, mark):
            return self._load(state, reason)
        if converting := to_convert(state, mark):
            return replace(self._reshape(converting, mark, goal), action=Action.CONVERT)
        if plan := self._left_over(state, mark, goal):
            return plan
        if table_log.departed:
            return None
        state = replace(state, layout=self.carried(state.layout, mark.layout, table_log.definition))
        if state.layout != mark.layout:
            return self._reshape(state, mark, goal)
        return self._reconcile(state, mark, goal) or self._follow(state, mark, goal)

    def carried(self, wanted: Layout, old: Layout, definition: Definition) -> Layout:
        wanted = super().carried(wanted, old, definition)
        return reshaping.with_room_for_old_values(wanted, reshaping.renumbered(old, wanted))

    def is_ready(self, table_log: TableLog) -> bool:
        return table_log.departed or table_log.is_whole

    def needed_from(self, table_log: TableLog, mark: Watermark | None) -> Position | None:
        if mark is None or mark.log_id != table_log.log.identity.id:
            return super().needed_from(table_log, None)
        # A departed table is forgotten once its departure is pruned, so that must wait too.
        return mark.position if table_log.departed else table_log.next_change(mark.position)

    def lacks_last_changes(self, table_log: TableLog, mark: Watermark | None) -> bool:
        return bool(mark and mark.layout.relation and _own_changes(table_log, mark))

    def require_continuable(self, table_log: TableLog, mark: Watermark, layout: Layout) -> None:
        if self.rebuildable:
            return
        way_out = f"rename or drop {mark.layout.target} to begin a new one"
        if layout.mode != mark.layout.mode:
            raise PglogicalError(
                f"{mark.layout.target} has deleted rows, which would be lost. Set "
                f'deletes="soft" again, or {way_out}.'
            )
        old = reshaping.renumbered(mark.layout, layout)
        unhashed = any(
            a.hashed > b.hashed for a, b in zip(old.key_fields, layout.key_fields, strict=False)
        )
        if (old.key != layout.key or unhashed) and not _own_changes(table_log, mark):
            before, after = (_key_text(each) for each in (old, layout))
            raise PglogicalError(
                f"Its key was {before} and is now {after}, so nothing tells which of the rows in "
                f"the sink its present ones continue. Restore the key, or {way_out}."
            )

    def _why_replaced(self, state: TableState, mark: Watermark) -> str | None:
        """Why its stored rows are to be given up, where the mode allows that."""
        return None

    def _plan(
        self, action: Action, state: TableState, span: Span, since: Position | None = None
    ) -> Plan:
        """Each commit's `_cdc_synced_at` is later than any that a reader may have seen."""
        mark, now = state.watermark, datetime.now(UTC)
        since = since or (mark.unbroken_since if mark else UNRECONCILED)
        latest = mark.latest if mark else None
        if cdc_columns.SYNCED_AT in self.cdc_names:
            seen = (each.latest for each in (mark, state.receipt) if each)
            latest = max([now, *(time + _INSTANT for time in seen if time)])
        watermark = replace(state.next_watermark(span.end, since), latest=latest)
        return Plan(action, state.table_log, mark, watermark, span)

    def _load(self, state: TableState, reason: str) -> Plan:
        """The earliest whole table that the log has. What came after it keeps its own stamps."""
        table_log = state.table_log
        assert table_log.base
        position = _earliest(state)
        (stored, span), *others = replay.whole_table(table_log, position)
        plan = self._plan(Action.LOAD, state, span, table_log.base.snapshot_position)
        time = time_at(table_log, position)
        watermark = replace(plan.watermark, position=position, latest=plan.watermark.latest or time)
        plan = replace(plan, watermark=watermark, reason=reason, time=time)
        return append_only.keeping(replace(plan, stored=stored, arriving=tuple(others)), state)

    def _left_over(self, state: TableState, mark: Watermark, goal: Goal) -> Plan | None:
        """The last changes that fit its stored layout, where the next one has no room for them."""
        table_log, wanted = state.table_log, state.layout
        replaced = (mark.layout.relation, mark.layout.key) != (wanted.relation, wanted.key)
        end = goal.end if table_log.departed else None
        if not (table_log.departed or replaced) or not (span := _own_changes(table_log, mark, end)):
            return None
        plan = self._plan(Action.TRACK, replace(state, layout=mark.layout), span, UNRECONCILED)
        return replace(plan, removals=tuple(removals.within(table_log, span)), incomplete=True)

    def _reshape(self, state: TableState, mark: Watermark, goal: Goal) -> Plan:
        layout, old = state.layout, reshaping.renumbered(mark.layout, state.layout)
        obstacle = layout.obstacle(old, state.table_log.definition)
        # PostgreSQL adds a column, but does not fill it.
        refilled = obstacle or old is not mark.layout or layout.mode != old.mode
        inexact = obstacle and reshaping.converted(layout, old)
        same_source = state.of_this_log(mark) and mark.table == state.table_log.name
        since = None if same_source and not inexact else UNRECONCILED
        at = mark.position if state.of_this_log(mark) else state.table_log.floor.end
        plan = self._plan(Action.RESHAPE, state, Span(at, at), since)
        return replace(plan, stored_layout=old) if refilled or goal.reload else plan

    def _reconcile(self, state: TableState, mark: Watermark, goal: Goal) -> Plan | None:
        """The whole table, if anything may have changed it that the log's changes do not tell."""
        table_log, base = state.table_log, state.table_log.base
        assert base
        position = _earliest(state)
        if not (reason := _why_doubted(state, mark)):
            if not (reason := goal.reload or _why_repaired(table_log, mark, goal)):
                return None
            position = max(position, goal.end)
        start = max(mark.position if state.of_this_log(mark) else UNKNOWN, table_log.floor.end)
        span = _fitting(table_log, table_log.next_span(start, position), mark)
        if span.end.epoch < position.epoch:
            plan = self._plan(Action.TRACK, state, span, UNRECONCILED)
            return replace(plan, removals=tuple(removals.within(table_log, span)), incomplete=True)
        span = replace(span, end=position)
        missing = Removal("missing", position.lsn - 1, time_at(table_log, position))
        ended, pairing = removals.within(table_log, span), append_only.pairing(state)
        # A truncated partition's rows are missing from the log's too, and would count as archived.
        if pairing and any(each.leaves for each in ended) and base.position <= start:
            ended = list(removals.with_members(ended, table_log, span))
        return replace(
            self._plan(Action.TRACK, state, span, base.snapshot_position),
            reason=reason,
            removals=(*ended, missing),
            arriving=tuple(replay.whole_table(table_log, position)),
            incomplete=True,
            stored_layout=mark.layout if goal.reload else None,
            pairing=pairing,
        )

    def _follow(self, state: TableState, mark: Watermark, goal: Goal) -> Plan | None:
        table_log = state.table_log
        if not (
            span := table_log.span(mark.position, max(mark.position, goal.end, table_log.settled))
        ):
            return None
        present = {leaf.oid for leaf in table_log.definition.leaves}
        copied = present.intersection(e.leaf for e in span.leaf_events if e.needs_copy)
        if table_log.definition.append_only:
            copied.clear()  # these copies are empty, or it would have been reconciled
        if copied:
            span = table_log.span(mark.position, table_log.settled)
        ended, arriving = removals.within(table_log, span), []
        if copied:
            time = time_at(table_log, span.end)
            ended.append(Removal("missing", span.end.lsn - 1, time, leaves=frozenset(copied)))
            arriving = replay.Leaves(table_log, span.end).layers(copied)
        if span.leaf_events:
            ended = list(removals.with_members(ended, table_log, span))
        elif not ended and self._needs_no_stored_rows(span, table_log.definition):
            return self._plan(Action.MERGE, state, span)
        return replace(
            self._plan(Action.TRACK, state, span),
            removals=tuple(ended),
            arriving=tuple(arriving),
            incomplete=any(event.needs_copy for event in span.leaf_events),
        )

    def _needs_no_stored_rows(self, span: Span, definition: Definition) -> bool:
        return not definition.key and not any(
            p.chunk.updates + p.chunk.deletes for p in span.chunks
        )


class Metadata(Reconciled):
    """A mirror whose rows tell of their last change."""

    cdc_names = cdc_columns.METADATA
    rebuildable = True

    def _why_replaced(self, state: TableState, mark: Watermark) -> str | None:
        layout = state.layout
        old = reshaping.renumbered(mark.layout, layout)
        obstacle = layout.obstacle(old, state.table_log.definition)
        if old.key != layout.key or old.hash_key_id != layout.hash_key_id:
            return obstacle or "its hash_columns changed"
        narrowed = reshaping.with_room_for_old_values(layout, old) != layout
        return "a column's type changed" if narrowed else None

    def _needs_no_stored_rows(self, span: Span, definition: Definition) -> bool:
        return bool(definition.key) or super()._needs_no_stored_rows(span, definition)


class SoftDeletes(Reconciled):
    """A mirror with metadata, which keeps the rows that were deleted."""

    cdc_names = cdc_columns.SOFT


class History(Reconciled):
    """History tables, which have a row for each committed version of each row."""

    name = "history"
    cdc_names = cdc_columns.HISTORY

    def layout(self, sink: Sink, definition: Definition, options: Table) -> Layout:
        if not (definition.key or definition.append_only):
            raise ConfigurationError(
                "It has no key, so nothing tells the versions of one row from other rows. Give it "
                f"a primary key, declare it Table(append_only=True), or leave it out of the tables "
                f"of sink {sink.name}."
            )
        schema, table = options.target(TableName.parse(definition.name))
        renamed = replace(options, rename_to=str(TableName(schema, f"{table}_history")))
        layout = super().layout(sink, definition, renamed)
        return replace(
            layout, key=(*layout.key, cdc_columns.TIME, cdc_columns.LSN) if layout.key else ()
        )

    def carried(self, wanted: Layout, old: Layout, definition: Definition) -> Layout:
        roomy = super().carried(wanted, old, definition)
        return reshaping.with_dropped_columns(roomy, reshaping.renumbered(old, wanted), definition)

    def _needs_no_stored_rows(self, span: Span, definition: Definition) -> bool:
        return False  # its times are held to their order, which takes a pass of its own


def _earliest(state: TableState) -> Position:
    """The first position at which the log has the whole table. A watermark never goes back."""
    table_log = state.table_log
    assert table_log.base
    mark, receipt = map(state.of_this_log, (state.watermark, state.receipt))
    position = max(table_log.settled, table_log.base.position, mark.position if mark else UNKNOWN)
    # A table that went back counts as well again once it has reached its receipt.
    reached = min(receipt.position, table_log.next_change(position)) if receipt else position
    return max(position, reached)


def _why_doubted(state: TableState, mark: Watermark) -> str | None:
    table_log = state.table_log
    assert table_log.base
    if mark.unbroken_since == UNRECONCILED:
        return "its columns, or the table that they come from, have changed"
    # After a rollback, it goes on from its older watermark, and so misses nothing.
    if reason := why_not_continued(replace(state, receipt=None), table_log.base):
        return reason
    receipt = state.of_this_log(state.receipt)
    undone = receipt and receipt.position > mark.position
    if receipt and undone and not table_log.next_span(mark.position, receipt.position):
        return "the sink was rolled back"  # past a commit that no change calls for, like a repair
    behind = table_log.span(mark.position, table_log.base.position)
    if behind and table_log.span(mark.position, table_log.head.end).leaf_events:
        return "the log no longer has the rows that its partitions had"
    if table_log.definition.append_only:
        return append_only.copied_rows(table_log, table_log.span(mark.position, table_log.head.end))
    return None


def _why_repaired(table_log: TableLog, mark: Watermark, goal: Goal) -> str | None:
    if goal.repair and table_log.next_span(goal.repair[0], min(goal.repair[1], mark.position)):
        return "a repair was asked for"
    return None


def _own_changes(table_log: TableLog, mark: Watermark, end: Position | None = None) -> Span:
    """The next changes of the very table, with the very key, that the watermark's layout has."""
    start, end = max(mark.position, table_log.floor.end), end or table_log.head.end
    if mark.log_id == table_log.log.identity.id and mark.table == table_log.name:
        while span := table_log.next_span(start, end):
            if own := _fitting(table_log, span, mark).chunks:
                last = span.end.at(max(part.chunk.last_lsn for part in own) + 1)
                stop = span.end if table_log.departed else min(last, span.end)
                return _fitting(table_log, table_log.span(span.start, stop), mark)
            if table_log.departed and (span.truncations or span.leaf_events):
                return replace(span, chunks=())
            start = span.end
    return Span(end, end)


def _fitting(table_log: TableLog, span: Span, mark: Watermark) -> Span:
    """Without the chunks that cannot be read as rows of the watermark's layout."""
    layout = mark.layout

    def fits(part: LoggedChunk) -> bool:
        same = (part.definition.relation, part.definition.key) == (
            layout.relation,
            layout.source_key,
        )
        return same and table_log.is_legible(part, mark.position)

    return replace(span, chunks=tuple(filter(fits, span.chunks)))


def _key_text(layout: Layout) -> str:
    fields = (f for f in layout.key_fields if f.attnum in layout.source_key)
    return f"({', '.join(f.name + ' hashed' * f.hashed for f in fields)})"
