"""Tables with `_cdc_*` columns: mirrors with metadata or with soft deletes, and history tables.

Their rows say more than the log's present rows do, so a new base does not replace them. They are
reconciled with it. Their next step is that of the first row that applies.

| The table in the sink                                         | Step                            |
|---------------------------------------------------------------|---------------------------------|
| Has no watermark, or no `_cdc_*` columns yet                  | Load                            |
| Has NULL for its rescued values, as formats 1 and 2 did       | Convert                         |
| Lacks changes from before its table was dropped or rekeyed    | Merge them in its stored layout |
| Cannot go on from its watermark; is to be repaired or written | Merge what changes the log has, |
| again; or has values to convert                               | and reconcile it                |
| Lacks changes before the goal's end, or has an old layout     | Merge                           |
| Otherwise                                                     | None                            |
"""

from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import UNRECONCILED, Watermark
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.plan.modes import commits, departure, pending, reshaping
from airflow_provider_pglogical.plan.modes.mirror import Mirror, why_not_continued
from airflow_provider_pglogical.plan.plan import Goal, Plan, TableState
from airflow_provider_pglogical.protocol.lsn import Position

_RESHAPED = "its columns, or the table that they come from, have changed"


class Reconciled(Mirror):
    """What these modes share. A watermark's `unbroken_since` is the base last reconciled with."""

    cdc_names: ClassVar[dict[int, str]]
    rebuildable = False

    def layout(self, sink: Sink, definition: Definition, options: Table) -> Layout:
        plain = super().layout(sink, definition, options)
        own = (
            Field(n, name, cdc_columns.TYPES[n][not sink.typed])
            for n, name in self.cdc_names.items()
        )
        if taken := {f.name for f in plain.fields}.intersection(self.cdc_names.values()):
            raise ConfigurationError(
                f"It has a column {min(taken)!r}, a name that sink {sink.name} needs for its own. "
                "Leave it out with Table(exclude_columns=...)."
            )
        fields = (*plain.fields, *own)
        return replace(plain, fields=fields, mode=sink.variant, relation=definition.relation)

    def next_step(self, state: TableState, goal: Goal) -> Plan | None:
        mark = state.watermark
        if state.table_log.departed and (mark is None or mark.layout.mode == "mirror"):
            return departure.purge(state, goal)
        return super().next_step(state, goal)

    def needed_from(self, table_log: TableLog, mark: Watermark | None) -> Position | None:
        if mark is None or mark.log_id != table_log.log.identity.id:
            return super().needed_from(table_log, None)
        if table_log.departed:
            return super().needed_from(table_log, mark)
        return table_log.next_change(mark.position)

    def lacks_last_changes(self, table_log: TableLog, mark: Watermark | None) -> bool:
        if self.rebuildable:
            return False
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
        if _is_rekeyed(mark.layout, layout) and not _own_changes(table_log, mark):
            before, after = map(_key_text, (mark.layout, layout))
            raise PglogicalError(
                f"Its key was {before} and is now {after}, so nothing tells which of the rows in "
                f"the sink its present ones continue. Restore the key, or {way_out}."
            )

    def _why_loaded(self, state: TableState, mark: Watermark, goal: Goal) -> str | None:
        return "it is to have metadata" if mark.layout.mode == "mirror" else None

    def _reconcile(self, state: TableState, position: Position, reason: str) -> Plan:
        assert state.watermark
        return commits.reconcile(state, state.watermark, position, reason)

    def _load_position(self, state: TableState, goal: Goal) -> Position:
        """The first at which the log has the whole table, so later changes keep their times."""
        table_log, receipt = state.table_log, state.of_this_log(state.receipt)
        position = max(table_log.settled, state.base.position, state.start)
        # A table that went back counts as well again once it has reached its receipt.
        reached = min(receipt.position, table_log.next_change(position)) if receipt else position
        return max(position, reached)

    def _go_on(self, state: TableState, mark: Watermark, goal: Goal) -> Plan | None:
        table_log, layout, departed = state.table_log, state.layout, state.table_log.departed
        ends = departed or _is_rekeyed(mark.layout, layout)
        if ends and (span := _own_changes(table_log, mark, goal.end if departed else None)):
            return commits.past_changes(replace(state, layout=mark.layout), span, UNRECONCILED)
        if departed:
            return departure.purge(state, goal)
        old = reshaping.renumbered(mark.layout, layout)
        converts = bool(layout.converted_from(old))
        # A sink can add, drop, rename or widen a column in place, but cannot fill it.
        obstacle = layout.obstacle(old, table_log.definition)
        rewrites = obstacle or goal.reload or old != mark.layout or old.mode != layout.mode
        if reason := _why_reconciled(state, mark) or (_RESHAPED if obstacle and converts else None):
            plan = commits.reconcile(state, mark, self._load_position(state, goal), reason)
        elif reason := goal.reload or _why_repaired(table_log, mark, goal):
            position = max(self._load_position(state, goal), goal.end)
            plan = commits.reconcile(state, mark, position, reason)
        else:
            span = table_log.span(mark.position, max(mark.position, goal.end, table_log.settled))
            if not span and layout == mark.layout:
                return None
            plan = commits.follow(state, span)
        return commits.rewriting(plan) if rewrites or (reason and converts) else plan


class Metadata(Reconciled):
    """A mirror whose rows tell of their last change."""

    cdc_names = cdc_columns.METADATA
    rebuildable = True

    def _why_loaded(self, state: TableState, mark: Watermark, goal: Goal) -> str | None:
        layout, definition = state.layout, state.table_log.definition
        old = reshaping.renumbered(mark.layout, layout)
        if reason := super()._why_loaded(state, mark, goal):
            return reason
        if _is_rekeyed(mark.layout, layout) or old.hash_key_id != layout.hash_key_id:
            return layout.obstacle(old, definition) or "its hash_columns changed"
        return "a column's type changed" if goal.unfit else None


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
        renamed = replace(
            options, rename_to=str(TableName(schema, f"{table}_history")), merge_into=None
        )
        layout = super().layout(sink, definition, renamed)
        return replace(
            layout, key=(*layout.key, cdc_columns.TIME, cdc_columns.LSN) if layout.key else ()
        )

    def carried(
        self, wanted: Layout, old: Layout, definition: Definition, unfit: Collection[int] = ()
    ) -> Layout:
        roomy = super().carried(wanted, old, definition, unfit)
        return reshaping.with_dropped_columns(roomy, reshaping.renumbered(old, wanted), definition)


def _why_reconciled(state: TableState, mark: Watermark) -> str | None:
    """What may have changed the table that the log's changes do not tell, if anything."""
    if mark.unbroken_since == UNRECONCILED:
        return _RESHAPED
    # After a rollback, it goes on from its older watermark, and so misses nothing.
    if reason := why_not_continued(replace(state, receipt=None), mark):
        return reason
    receipt = state.of_this_log(state.receipt)
    undone = receipt and receipt.position > mark.position
    if receipt and undone and not state.table_log.next_span(mark.position, receipt.position):
        return "the sink was rolled back"  # past a commit that no change calls for, like a repair
    return None


def _why_repaired(table_log: TableLog, mark: Watermark, goal: Goal) -> str | None:
    if goal.repair and table_log.next_span(goal.repair[0], min(goal.repair[1], mark.position)):
        return "a repair was asked for"
    return None


def _is_rekeyed(stored: Layout, wanted: Layout) -> bool:
    """Whether nothing tells which of the stored rows the source's present ones continue."""
    old = reshaping.renumbered(stored, wanted)
    pairs = zip(old.key_fields, wanted.key_fields, strict=False)
    return old.key != wanted.key or any(was.hashed and not now.hashed for was, now in pairs)


def _own_changes(table_log: TableLog, mark: Watermark, end: Position | None = None) -> Span:
    """The next changes, up to the last that the watermark's very table had under its very key.

    Of a table that was dropped, those are all.
    """
    start, end = max(mark.position, table_log.floor.end), end or table_log.head.end
    is_ours = mark.log_id == table_log.log.identity.id and mark.table == table_log.name
    while is_ours and (span := table_log.next_span(start, end)):
        if table_log.departed:
            return span
        own = [
            each.chunk.last_lsn
            for each in span.chunks
            if each.definition.relation == mark.layout.relation
            and pending.has_key(each, mark.layout)
        ]
        if own:
            return table_log.span(span.start, min(span.end.at(max(own) + 1), span.end))
        start = span.end
    return Span(end, end)


def _key_text(layout: Layout) -> str:
    fields = (f for f in layout.key_fields if f.attnum in layout.source_key)
    return f"({', '.join(f.name + ' hashed' * f.hashed for f in fields)})"
