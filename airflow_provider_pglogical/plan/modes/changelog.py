"""Changelogs: tables with one row per change, which only ever grow."""

from dataclasses import replace

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.plan.modes.mode import Mode
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, TableState
from airflow_provider_pglogical.protocol.lsn import Position

# Its columns, with their types in a lake and in PostgreSQL.
_COLUMNS = {
    "_cdc_operation": ("string", "text"),
    "_cdc_epoch": ("int", "integer"),
    "_cdc_commit_lsn": ("bigint", "pg_lsn"),
    "_cdc_position": ("bigint", "bigint"),
    "_cdc_commit_time": ("timestamp", "timestamp with time zone"),
    "_cdc_xid": ("bigint", "bigint"),
    "_cdc_origin": ("string", "text"),
    "_cdc_old": ("map<string,string>", "jsonb"),
    "_cdc_new": ("map<string,string>", "jsonb"),
    "_cdc_unchanged": ("array<string>", "jsonb"),
}


class Changelog(Mode):
    """The mode that keeps a row for each change to a table.

    Its watermark's `unbroken_since` is the last gap that it has a row for.

    It may hold changes that the log has pruned, so it is never replaced, and never repaired.
    """

    name = "changelog"
    only_grows = True
    has_source_columns = False
    needs_base = False
    rebuildable = False
    verifiable = False

    def layout(self, sink: Sink, definition: Definition, options: Table) -> Layout:
        schema, table = options.target(TableName.parse(definition.name))
        target = sink.table_name(TableName(schema, f"{table}_changes"))
        fields = tuple(
            Field(number, name, in_lake if sink.typed else in_postgres)
            for number, (name, (in_lake, in_postgres)) in enumerate(_COLUMNS.items(), 1)
        )
        return Layout(str(target), fields, (), sink.typed, mode="changelog")

    def next_step(self, state: TableState, goal: Goal) -> Plan | None:
        table_log, previous = state.table_log, state.watermark
        mark, gap = state.of_this_log(previous), table_log.entry.last_gap
        start = state.start
        if previous and previous.layout.target != state.layout.target:  # a receipt of another table
            return self.next_step(replace(state, watermark=None), goal)
        span = table_log.next_span(start, max(start, goal.end))
        if mark and _has_last_gap(table_log, mark) and table_log.kept_since(start) and not span:
            return None
        # A new changelog misses nothing by beginning where its table joined the pipeline.
        unmarked = not _has_last_gap(table_log, previous) if previous else not gap.is_join
        unmarked &= not (mark and _missed_nothing(table_log, mark))
        return replace(state.plan(Action.APPEND, span, gap.earliest), gap=gap if unmarked else None)

    def is_ready(self, table_log: TableLog) -> bool:
        """After a gap, the table's next base tells whether it needs a row for that."""
        return super().is_ready(table_log) and table_log.before_gap is None

    def complete_until(self, table_log: TableLog, mark: Watermark) -> Position:
        if table_log.definition.problem or not _has_last_gap(table_log, mark):
            return mark.position
        return table_log.next_change(mark.position)

    def needed_from(self, table_log: TableLog, mark: Watermark | None) -> Position | None:
        start = mark.position if mark else table_log.floor.end
        # A departed table is forgotten once its departure is pruned, so that must wait too.
        return start if table_log.departed else table_log.next_change(start)

    def require_continuable(self, table_log: TableLog, mark: Watermark, layout: Layout) -> None:
        if mark.log_id == table_log.log.identity.id and not table_log.kept_since(mark.position):
            raise PglogicalError(
                f"The changelog ends at {mark.position.lsn}, and the log has been pruned up to "
                f"{table_log.floor.end.lsn}. Rename or drop {mark.layout.target} to begin a "
                "new one."
            )

    def lacks_last_changes(self, table_log: TableLog, mark: Watermark | None) -> bool:
        end = table_log.head.end
        if mark is None:
            return bool(table_log.next_span(table_log.floor.end, end))
        return not _has_last_gap(table_log, mark) or table_log.next_change(mark.position) < end


def _has_last_gap(table_log: TableLog, mark: Watermark) -> bool:
    return mark.unbroken_since == table_log.entry.last_gap.earliest


def _missed_nothing(table_log: TableLog, mark: Watermark) -> bool:
    """Whether the one gap that it has no row for is known to hide no change to the table."""
    base, before = table_log.base, table_log.continued
    return bool(
        base
        and base.verdict == "untouched"
        and before
        and _has_last_gap(before, mark)
        and table_log.entry.last_gap.earliest <= base.snapshot_position
    )
