"""Which tables of a sink a job works on, and how far a batch goes.

Each table's next step is its mode's to decide. Given receipts in place of the sink's watermarks,
the same functions tell the Airflow task whether Spark is needed at all.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from operator import itemgetter
from typing import NamedTuple

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.plan import collisions
from airflow_provider_pglogical.plan.job_specs import ApplyJob
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.options import layout_of
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, owner
from airflow_provider_pglogical.protocol.lsn import Position

BATCH_BYTES = 4 << 30
# Updates and deletes of a table that keeps its past. One task may have to hold them all, since
# they may be of one key.
BATCH_VERSIONS = 2_000_000


class Layouts(NamedTuple):
    """The tables that a sink can take, and those that it cannot, by their source names."""

    usable: dict[str, Layout]
    problems: dict[str, str]  # why each of the others cannot be written


class NeededChanges(NamedTuple):
    """The position from which a sink still needs a table's changes, so the log keeps them."""

    position: Position
    sink: str
    table: str


def tables_of(log: Log, sink: Sink) -> dict[str, TableLog]:
    """The tables that this sink may have work on."""
    tables = table_logs(log) | mode_of(sink).departed_tables(log, sink)
    return {name: e for name, e in tables.items() if sink.takes(name, e.definition.ancestors)}


def layouts(
    sink: Sink, selection: Selection, definitions: Iterable[Definition], hash_key: str | None = None
) -> Layouts:
    """How these tables are to look in a sink. Those that cannot be followed are left out."""
    wanted, problems, by_target = {}, {}, defaultdict(list)
    for table in (e for e in definitions if not e.problem and sink.takes(e.name, e.ancestors)):
        if misfit := table.misfit or table.sink_misfits.get(sink.name):
            problems[table.name] = misfit
            continue
        try:
            wanted[table.name] = layout_of(sink, selection, table, hash_key)
            by_target[wanted[table.name].target].append(table)
        except PglogicalError as error:
            problems[table.name] = str(error)
    for target, rivals in by_target.items():
        if len(rivals) > 1:
            problem = collisions.problem(sink, selection, rivals, target)
            problems |= dict.fromkeys((each.name for each in rivals), problem)
    return Layouts({name: wanted[name] for name in wanted if name not in problems}, problems)


def ready(job: ApplyJob, tables: Mapping[str, TableLog], hash_key: str | None = None) -> Layouts:
    """`layouts`, for the job's tables that do not wait for a base."""
    selected = {
        name: table_log.definition
        for name, table_log in tables.items()
        if job.selection.options(TableName.parse(name), table_log.definition.ancestors)
    }
    usable, problems = layouts(job.sink, job.selection, selected.values(), hash_key)
    chosen = selected.keys() if job.tables is None else selected.keys() & job.tables
    mode = mode_of(job.sink)
    return Layouts(
        {name: usable[name] for name in usable if name in chosen and mode.is_ready(tables[name])},
        {name: problems[name] for name in problems if name in chosen},
    )


def goal_of(job: ApplyJob) -> Goal:
    """What the job wants of each table at first."""
    reload = "a repair without a start was asked for" if job.reload else None
    return Goal(job.end, (job.start, job.end) if job.repair else None, reload)


def shared_folders(
    pipeline: Pipeline,
    sink: Sink,
    tables: Mapping[str, Layout],
    definitions: Collection[Definition],
) -> dict[str, str]:
    """Those of the tables whose maintenance would delete the log's files, or another sink's."""
    neighbours = {
        layout.table: f"a table of sink {other.name}"
        for other in pipeline.sinks
        if other.name != sink.name and other.shares_warehouse_with(sink)
        for layout in layouts(other, pipeline.selection, definitions).usable.values()
    }
    return {
        name: f"Its folder in sink {sink.name} holds {other}, whose files its maintenance would "
        "delete. Move that, or choose another name with Table(rename_to=...)."
        for name, layout in tables.items()
        if (
            other := neighbours.get(layout.table)
            or pipeline.location_inside(sink, TableName.parse(layout.table))
        )
    }


def require_ours(mark: Watermark, table_log: TableLog, layout: Layout) -> None:
    """Raise unless the sink's table is one that this source table may write."""
    if mark.layout.is_merged:
        raise PglogicalError(
            f"{layout.target} in the sink is a merged table. Join it with Table(merge_into=...), "
            "or choose another name with Table(rename_to=...)."
        )
    ours = mark.log_id == table_log.log.identity.id or mark.owner == owner(table_log.log)
    if not ours or (mark.table != table_log.name and mark.table in table_log.head.tables):
        raise PglogicalError(
            f"{layout.target} in the sink mirrors {mark.table}"
            f"{'' if ours else ' for another pipeline'}. Choose another name with "
            "Table(rename_to=...), or drop that table."
        )
    if (was := mode_of(mark.layout).name) != (wanted := mode_of(layout).name):
        raise PglogicalError(
            f"{layout.target} in the sink was written with mode={was!r}, not {wanted!r}. Choose "
            "another name with Table(rename_to=...), or drop that table."
        )
    _require_still_withheld(mark.layout, layout, table_log.definition)
    mode_of(mark.layout).require_continuable(table_log, mark, layout)


def _require_still_withheld(old: Layout, new: Layout, definition: Definition) -> None:
    """A column must not show its values because it was renamed, or the key for them replaced."""
    for name, attnum in old.withheld.items() if old.relation == new.relation else ():
        column = definition.by_attnum.get(attnum)
        if name in new.withheld and column and column.mirrored and column.name not in new.withheld:
            raise PglogicalError(
                f"Column {name!r}, which this sink hashes or excludes, is now called "
                f"{column.name!r}. Put that name in its hash_columns or exclude_columns."
            )
    other_key = new.hash_key_id and old.hash_key_id not in ("", new.hash_key_id)
    if other_key and (definition.append_only or not mode_of(old).rebuildable):
        raise PglogicalError(
            f"{new.target} was hashed with another key than the one in hash_conn_id, and has rows "
            "that the log cannot give again. Put the old key back, or rename or drop that table "
            "to begin a new one."
        )


def batch_end(plans: Iterable[Plan], end: Position) -> Position:
    """Where a batch ends: after `BATCH_BYTES` of changes, or `BATCH_VERSIONS` of one table."""
    chunks = [
        (span.end.at(logged.chunk.last_lsn + 1), logged.chunk, plan)
        for plan in plans
        if plan.action is not Action.REPAIR
        for span in plan.spans
        for logged in span.chunks
    ]
    size, versions = 0, Counter[str]()
    for after, chunk, plan in sorted(chunks, key=itemgetter(0)):
        size, table = size + chunk.extent.size, plan.table_log.name
        if plan.watermark.layout.mode in ("history", "soft"):
            versions[table] += chunk.updates + chunk.deletes
        if size >= BATCH_BYTES or versions[table] >= BATCH_VERSIONS:
            return min(end, after)
    return end


def oldest_needed(
    log: Log, tables: Mapping[str, TableLog], sinks: Iterable[Sink]
) -> NeededChanges | None:
    needed = []
    for sink in sinks:
        mode, marks = mode_of(sink), receipts.read(log, sink).watermarks
        for name, table_log in {**tables, **mode.departed_tables(log, sink)}.items():
            taken = sink.takes(name, table_log.definition.ancestors)
            position = mode.needed_from(table_log, marks.get(name)) if taken else None
            if position is not None and position < table_log.head.end:
                needed.append(NeededChanges(position, sink.name, name))
    return min(needed, default=None)
