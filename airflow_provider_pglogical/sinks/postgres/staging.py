"""Executors COPY an edit into a staging table."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.memory_fold import MemoryEdit
from airflow_provider_pglogical.kernel.records import COPIES, TOMBSTONE, RecordSchema
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, Database
from airflow_provider_pglogical.sinks.interface import Commit, Write
from airflow_provider_pglogical.sinks.postgres import references
from airflow_provider_pglogical.sinks.postgres.packing import Packing
from airflow_provider_pglogical.sinks.postgres.target import Target
from airflow_provider_pglogical.spark import executors
from airflow_provider_pglogical.spark.edit import Edit

_BUILT_IN = """
    SELECT name, format_type(t.oid, -1)
    FROM unnest(%s::text[]) name JOIN pg_type t ON t.oid = to_regtype(name)
    WHERE typnamespace = 'pg_catalog'::regnamespace
"""


@dataclass(frozen=True)
class StagingTable:
    """An unlogged table in `_cdc`, whose name tells the job that it belongs to."""

    name: str
    columns: frozenset[str]
    packing: Packing

    def column(self, name: str) -> str:
        """SQL for a column of the records, where the table is aliased `s`."""
        return f"s.{self.packing.column(name)}"


@dataclass(frozen=True)
class Staging:
    """A staging table, and what kind of edit it holds."""

    table: StagingTable
    rows: int
    record_schema: RecordSchema
    replace: bool
    removes: bool


def stage(database: Database, connection: Connection, job: str, write: Write) -> Staging:
    """Have many tasks fill one staging table."""
    edit, rows = write.edit, 0
    table = _create_for(connection, job, write, edit.record_schema)
    for tombstones, frame in ((False, edit.add), (True, edit.remove)):
        if frame is not None:
            rows += sum(executors.consume(frame, _Loader(database, table, tombstones).load))
    return _finish(connection, table, rows, edit)


def stage_small(database: Database, job: str, commit: Commit, edit: MemoryEdit) -> Staging:
    """Make and fill a staging table, within one task."""
    with database.connect() as connection, connection.transaction():
        connection.execute("SET LOCAL synchronous_commit = off")  # the count would show a loss
        table, rows = _create_for(connection, job, commit, edit.record_schema), 0
        for tombstones, part in ((False, edit.add), (True, edit.remove)):
            if part is not None:
                rows += _copy(connection, table, part.to_batches(), tombstones, task=0)
        return _finish(connection, table, rows, edit)


def stage_moves(
    database: Database, connection: Connection, job: str, moves: DataFrame
) -> StagingTable | None:
    """Stage the rows of `spark.key_changes.moves`, if there are any."""
    types = dict.fromkeys(moves.columns, "text") | {TOMBSTONE: "boolean"}
    table = _create(connection, job, types, [])
    rows = sum(executors.consume(moves, _Loader(database, table, tombstones=False).load))
    connection.execute(f"ANALYZE {table.name} ({TOMBSTONE})")
    return table if rows else None


def new_name(job: str) -> str:
    return f"_cdc.staging_{job}_{uuid.uuid4().hex[:8]}"


def _create_for(
    connection: Connection, job: str, commit: Commit, record_schema: RecordSchema
) -> StagingTable:
    types = {TOMBSTONE: "boolean", COPIES: "bigint"} | _value_types(connection, commit)
    if record_schema.unchanged:
        types |= dict.fromkeys(map(records.unchanged, record_schema.unchanged), "boolean")
        types |= dict.fromkeys(map(records.start_key, record_schema.layout.key), "text")
    return _create(connection, job, types, record_schema.keys)


def _create(
    connection: Connection, job: str, types: Mapping[str, str], keys: list[str]
) -> StagingTable:
    table = StagingTable(
        new_name(job), frozenset(types), Packing.of(types, [TOMBSTONE, COPIES, *keys])
    )
    columns = ", ".join(f"{name} {kind}" for name, kind in table.packing.types(types).items())
    connection.execute(
        f"CREATE UNLOGGED TABLE {table.name} (task int, {columns}) WITH (autovacuum_enabled = off)"
    )
    return table


def _finish(
    connection: Connection, table: StagingTable, rows: int, edit: Edit | MemoryEdit
) -> Staging:
    connection.execute(f"ANALYZE {table.name} ({', '.join([TOMBSTONE, *edit.record_schema.keys])})")
    return Staging(table, rows, edit.record_schema, edit.replace, edit.remove is not None)


def _value_types(connection: Connection, commit: Commit) -> dict[str, str]:
    """Values keep their type if the target's is the same, so they are parsed as they arrive."""
    fields, target = commit.layout.fields, Target(connection, commit.layout)
    kinds = sorted({field.type for field in fields if not references.is_reference(field.type)})
    built_in: dict[str, str] = dict(connection.execute(_BUILT_IN, [kinds]).fetchall())
    columns = target.columns() if target.exists else {}
    old_names = {f.attnum: f.name for f in commit.previous.layout.fields} if commit.previous else {}
    types = {}
    for field in fields:
        own, names = built_in.get(field.type, "text"), {field.name, old_names.get(field.attnum, "")}
        same = all(columns[name].bare_type == own for name in names & columns.keys())
        types[records.value(field.attnum)] = own if same else "text"
    return types


@dataclass(frozen=True)
class _Loader:
    database: Database
    table: StagingTable
    tombstones: bool

    def load(self, batches: Iterable[pa.RecordBatch]) -> int:
        """A retried task replaces its rows. Any other repetition fails the count at the commit."""
        context = TaskContext.get()
        assert context
        name, task = self.table.name, 2 * context.partitionId() + self.tombstones
        with self.database.connect() as connection, connection.transaction():
            connection.execute(
                "SELECT pg_advisory_xact_lock(%s::regclass::oid::int, %s)", [name, task]
            )
            if context.attemptNumber():
                connection.execute(f"DELETE FROM {name} WHERE task = %s", [task])
            return _copy(connection, self.table, batches, self.tombstones, task)


def _copy(
    connection: Connection,
    table: StagingTable,
    batches: Iterable[pa.RecordBatch],
    tombstones: bool,
    task: int,
) -> int:
    batches, rows = map(table.packing.pack, batches), 0
    if (first := next(batches, None)) is None:
        return 0
    marks = {
        n: v
        for n, v in {TOMBSTONE: tombstones, "task": task}.items()
        if n not in first.schema.names
    }
    names = [*first.schema.names, *marks]
    command = f"COPY {table.name} ({', '.join(names)}) FROM STDIN (FORMAT csv)"
    with connection.cursor().copy(command) as sink:
        for batch in chain([first], batches):
            repeated = [pa.repeat(value, len(batch)) for value in marks.values()]
            sink.write(copy.csv_bytes(pa.record_batch([*batch.columns, *repeated], names)))
            rows += len(batch)
    return rows
