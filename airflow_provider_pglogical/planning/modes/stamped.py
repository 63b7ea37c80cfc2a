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

from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError
from airflow_provider_pglogical.log import layers
from airflow_provider_pglogical.log.formats import UNKNOWN, UNRECONCILED, Watermark
from airflow_provider_pglogical.log.history import History, LoggedChunk, Span
from airflow_provider_pglogical.log.times import time_at
from airflow_provider_pglogical.names import TableName
from airflow_provider_pglogical.planning.modes import append_only, endings, reshaping
from airflow_provider_pglogical.planning.modes.mirror import (
    Mirror,
    to_convert,
    why_not_continued,
    with_stored_types,
)
from airflow_provider_pglogical.planning.plan import Action, Ending, Goal, Plan, Standing
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.schema import stamps
from airflow_provider_pglogical.schema.definition import Definition
from airflow_provider_pglogical.schema.layout import Field, Layout
from airflow_provider_pglogical.selection import Table
from airflow_provider_pglogical.sink import Sink

_INSTANT = timedelta(microseconds=1)


class Stamped(Mirror):
    """What these modes share. A watermark's `unbroken_since` is the base last reconciled with."""

    stamp_names: ClassVar[dict[int, str]]
    rebuildable = False

    def layout(self, sink: Sink, definition: Definition, options: Table) -> Layout:
        plain = super().layout(sink, definition, options)
        fields = (
            *(replace(f, base_oid=definition.by_attnum[f.attnum].base_oid) for f in plain.fields),
            *(
                Field(n, name, stamps.TYPES[n][not sink.typed])
                for n, name in self.stamp_names.items()
            ),
        )
        if taken := {f.name for f in plain.fields}.intersection(self.stamp_names.values()):
            raise ConfigurationError(
                f"It has a column {min(taken)!r}, a name that sink {sink.name} needs for its own. "
                "Leave it out with Table(exclude_columns=...)."
            )
        return replace(plain, fields=fields, mode=sink.variant, relation=definition.relation)

    def next_step(self, standing: Standing, goal: Goal) -> Plan | None:
        standing = with_stored_types(standing)
        history, mark = standing.history, standing.watermark
        if mark is None or mark.layout.mode == "mirror":
            why = "it is to have metadata" if mark else "the sink does not have it yet"
            return None if history.departed else self._load(standing, why)
        if reason := self._why_replaced(standing, mark):
            return self._load(standing, reason)
        if converting := to_convert(standing, mark):
            return replace(self._reshape(converting, mark, goal), action=Action.CONVERT)
        if plan := self._left_over(standing, mark, goal):
            return plan
        if history.departed:
            return None
        standing = replace(
            standing, layout=self.carried(standing.layout, mark.layout, history.definition)
        )
        if standing.layout != mark.layout:
            return self._reshape(standing, mark, goal)
        return self._reconcile(standing, mark, goal) or self._follow(standing, mark, goal)

    def carried(self, wanted: Layout, old: Layout, definition: Definition) -> Layout:
        wanted = super().carried(wanted, old, definition)
        return reshaping.with_room_for_old_values(wanted, reshaping.renumbered(old, wanted))

    def is_ready(self, history: History) -> bool:
        return history.departed or history.is_whole

    def needed_from(self, history: History, mark: Watermark | None) -> Position | None:
        if mark is None or mark.log_id != history.log.identity.id:
            return super().needed_from(history, None)
        # A departed table is forgotten once its departure is pruned, so that must wait too.
        return mark.position if history.departed else history.next_change(mark.position)

    def lacks_last_changes(self, history: History, mark: Watermark | None) -> bool:
        return bool(mark and mark.layout.relation and _own_changes(history, mark))

    def require_continuable(self, history: History, mark: Watermark, layout: Layout) -> None:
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
        if (old.key != layout.key or unhashed) and not _own_changes(history, mark):
            before, after = (_key_text(each) for each in (old, layout))
            raise PglogicalError(
                f"Its key was {before} and is now {after}, so nothing tells which of the rows in "
                f"the sink its present ones continue. Restore the key, or {way_out}."
            )

    def _why_replaced(self, standing: Standing, mark: Watermark) -> str | None:
        """Why its stored rows are to be given up, where the mode allows that."""
        return None

    def _plan(
        self, action: Action, standing: Standing, span: Span, since: Position | None = None
    ) -> Plan:
        """Each commit's `_cdc_synced_at` is later than any that a reader may have seen."""
        mark, now = standing.watermark, datetime.now(UTC)
        since = since or (mark.unbroken_since if mark else UNRECONCILED)
        latest = mark.latest if mark else None
        if stamps.SYNCED_AT in self.stamp_names:
            seen = (each.latest for each in (mark, standing.receipt) if each)
            latest = max([now, *(time + _INSTANT for time in seen if time)])
        watermark = replace(standing.next_watermark(span.end, since), latest=latest)
        return Plan(action, standing.history, mark, watermark, span)

    def _load(self, standing: Standing, reason: str) -> Plan:
        """The earliest whole table that the log has. What came after it keeps its own stamps."""
        history = standing.history
        assert history.base
        position = _earliest(standing)
        (stored, span), *others = layers.whole_table(history, position)
        plan = self._plan(Action.LOAD, standing, span, history.base.snapshot_position)
        time = time_at(history, position)
        watermark = replace(plan.watermark, position=position, latest=plan.watermark.latest or time)
        plan = replace(plan, watermark=watermark, reason=reason, time=time)
        return append_only.keeping(replace(plan, stored=stored, arriving=tuple(others)), standing)

    def _left_over(self, standing: Standing, mark: Watermark, goal: Goal) -> Plan | None:
        """The last changes that fit its stored layout, where the next one has no room for them."""
        history, wanted = standing.history, standing.layout
        replaced = (mark.layout.relation, mark.layout.key) != (wanted.relation, wanted.key)
        end = goal.end if history.departed else None
        if not (history.departed or replaced) or not (span := _own_changes(history, mark, end)):
            return None
        plan = self._plan(Action.TRACK, replace(standing, layout=mark.layout), span, UNRECONCILED)
        return replace(plan, endings=tuple(endings.within(history, span)), doubtful=True)

    def _reshape(self, standing: Standing, mark: Watermark, goal: Goal) -> Plan:
        layout, old = standing.layout, reshaping.renumbered(mark.layout, standing.layout)
        obstacle = layout.obstacle(old, standing.history.definition)
        # PostgreSQL adds a column, but does not fill it.
        refilled = obstacle or old is not mark.layout or layout.mode != old.mode
        inexact = obstacle and reshaping.converted(layout, old)
        same_source = standing.of_this_log(mark) and mark.table == standing.history.name
        since = None if same_source and not inexact else UNRECONCILED
        at = mark.position if standing.of_this_log(mark) else standing.history.floor.end
        plan = self._plan(Action.RESHAPE, standing, Span(at, at), since)
        return replace(plan, stored_layout=old) if refilled or goal.reload else plan

    def _reconcile(self, standing: Standing, mark: Watermark, goal: Goal) -> Plan | None:
        """The whole table, if anything may have changed it that the log's changes do not tell."""
        history, base = standing.history, standing.history.base
        assert base
        position = _earliest(standing)
        if not (reason := _why_doubted(standing, mark)):
            if not (reason := goal.reload or _why_repaired(history, mark, goal)):
                return None
            position = max(position, goal.end)
        start = max(mark.position if standing.of_this_log(mark) else UNKNOWN, history.floor.end)
        span = _fitting(history, history.next_span(start, position), mark)
        if span.end.epoch < position.epoch:
            plan = self._plan(Action.TRACK, standing, span, UNRECONCILED)
            return replace(plan, endings=tuple(endings.within(history, span)), doubtful=True)
        span = replace(span, end=position)
        missing = Ending("missing", position.lsn - 1, time_at(history, position))
        ended, pairing = endings.within(history, span), append_only.pairing(standing)
        # A truncated partition's rows are missing from the log's too, and would count as archived.
        if pairing and any(each.leaves for each in ended) and base.position <= start:
            ended = list(endings.with_members(ended, history, span))
        return replace(
            self._plan(Action.TRACK, standing, span, base.snapshot_position),
            reason=reason,
            endings=(*ended, missing),
            arriving=tuple(layers.whole_table(history, position)),
            doubtful=True,
            stored_layout=mark.layout if goal.reload else None,
            pairing=pairing,
        )

    def _follow(self, standing: Standing, mark: Watermark, goal: Goal) -> Plan | None:
        history = standing.history
        if not (span := history.span(mark.position, max(mark.position, goal.end, history.settled))):
            return None
        present = {leaf.oid for leaf in history.definition.leaves}
        copied = present.intersection(e.leaf for e in span.leaf_events if e.needs_copy)
        if history.definition.append_only:
            copied.clear()  # these copies are empty, or it would have been reconciled
        if copied:
            span = history.span(mark.position, history.settled)
        ended, arriving = endings.within(history, span), []
        if copied:
            time = time_at(history, span.end)
            ended.append(Ending("missing", span.end.lsn - 1, time, leaves=frozenset(copied)))
            arriving = layers.Leaves(history, span.end).layers(copied)
        if span.leaf_events:
            ended = list(endings.with_members(ended, history, span))
        elif not ended and self._needs_no_stored_rows(span, history.definition):
            return self._plan(Action.MERGE, standing, span)
        return replace(
            self._plan(Action.TRACK, standing, span),
            endings=tuple(ended),
            arriving=tuple(arriving),
            doubtful=any(event.needs_copy for event in span.leaf_events),
        )

    def _needs_no_stored_rows(self, span: Span, definition: Definition) -> bool:
        return not definition.key and not any(
            p.chunk.updates + p.chunk.deletes for p in span.chunks
        )


class Metadata(Stamped):
    """A mirror whose rows tell of their last change."""

    stamp_names = stamps.METADATA
    rebuildable = True

    def _why_replaced(self, standing: Standing, mark: Watermark) -> str | None:
        layout = standing.layout
        old = reshaping.renumbered(mark.layout, layout)
        obstacle = layout.obstacle(old, standing.history.definition)
        if old.key != layout.key or old.hash_key_id != layout.hash_key_id:
            return obstacle or "its hash_columns changed"
        narrowed = reshaping.with_room_for_old_values(layout, old) != layout
        return "a column's type changed" if narrowed else None

    def _needs_no_stored_rows(self, span: Span, definition: Definition) -> bool:
        return bool(definition.key) or super()._needs_no_stored_rows(span, definition)


class SoftDeletes(Stamped):
    """A mirror with metadata, which keeps the rows that were deleted."""

    stamp_names = stamps.SOFT


class Versions(Stamped):
    """History tables, which have a row for each committed version of each row."""

    name = "history"
    stamp_names = stamps.HISTORY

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
        return replace(layout, key=(*layout.key, stamps.TIME, stamps.LSN) if layout.key else ())

    def carried(self, wanted: Layout, old: Layout, definition: Definition) -> Layout:
        roomy = super().carried(wanted, old, definition)
        return reshaping.with_dropped_columns(roomy, reshaping.renumbered(old, wanted), definition)

    def _needs_no_stored_rows(self, span: Span, definition: Definition) -> bool:
        return False  # its times are held to their order, which takes a pass of its own


def _earliest(standing: Standing) -> Position:
    """The first position at which the log has the whole table. A watermark never goes back."""
    history = standing.history
    assert history.base
    mark, receipt = map(standing.of_this_log, (standing.watermark, standing.receipt))
    position = max(history.settled, history.base.position, mark.position if mark else UNKNOWN)
    # A table that went back counts as well again once it has reached its receipt.
    reached = min(receipt.position, history.next_change(position)) if receipt else position
    return max(position, reached)


def _why_doubted(standing: Standing, mark: Watermark) -> str | None:
    history = standing.history
    assert history.base
    if mark.unbroken_since == UNRECONCILED:
        return "its columns, or the table that they come from, have changed"
    # After a rollback, it goes on from its older watermark, and so misses nothing.
    if reason := why_not_continued(replace(standing, receipt=None), history.base):
        return reason
    receipt = standing.of_this_log(standing.receipt)
    undone = receipt and receipt.position > mark.position
    if receipt and undone and not history.next_span(mark.position, receipt.position):
        return "the sink was rolled back"  # past a commit that no change calls for, like a repair
    behind = history.span(mark.position, history.base.position)
    if behind and history.span(mark.position, history.head.end).leaf_events:
        return "the log no longer has the rows that its partitions had"
    if history.definition.append_only:
        return append_only.copied_rows(history, history.span(mark.position, history.head.end))
    return None


def _why_repaired(history: History, mark: Watermark, goal: Goal) -> str | None:
    if goal.repair and history.next_span(goal.repair[0], min(goal.repair[1], mark.position)):
        return "a repair was asked for"
    return None


def _own_changes(history: History, mark: Watermark, end: Position | None = None) -> Span:
    """The next changes of the very table, with the very key, that the watermark's layout has."""
    start, end = max(mark.position, history.floor.end), end or history.head.end
    if mark.log_id == history.log.identity.id and mark.table == history.name:
        while span := history.next_span(start, end):
            if own := _fitting(history, span, mark).chunks:
                last = span.end.at(max(part.chunk.last_lsn for part in own) + 1)
                stop = span.end if history.departed else min(last, span.end)
                return _fitting(history, history.span(span.start, stop), mark)
            if history.departed and (span.truncations or span.leaf_events):
                return replace(span, chunks=())
            start = span.end
    return Span(end, end)


def _fitting(history: History, span: Span, mark: Watermark) -> Span:
    """Without the chunks that cannot be read as rows of the watermark's layout."""
    layout = mark.layout

    def fits(part: LoggedChunk) -> bool:
        same = (part.definition.relation, part.definition.key) == (
            layout.relation,
            layout.source_key,
        )
        return same and history.is_legible(part, mark.position)

    return replace(span, chunks=tuple(filter(fits, span.chunks)))


def _key_text(layout: Layout) -> str:
    fields = (f for f in layout.key_fields if f.attnum in layout.source_key)
    return f"({', '.join(f.name + ' hashed' * f.hashed for f in fields)})"
