"""Executors COPY an edit into a staging table, as text."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
from pyspark import TaskContext

from airflow_provider_pglogical.source import copy
from airflow_provider_pglogical.source.connection import Connection, Database
from airflow_provider_pglogical.spark import records, tasks
from airflow_provider_pglogical.spark.records import COPIES, GONE
from airflow_provider_pglogical.spark.replay import Edit


@dataclass(frozen=True)
class Staging:
    name: str
    rows: int


def stage(database: Database, connection: Connection, name: str, edit: Edit) -> Staging:
    shape = edit.shape
    types = {GONE: "boolean", COPIES: "bigint"} | dict.fromkeys(shape.values, "text")
    if shape.unsent:
        types |= dict.fromkeys(map(records.unsent, shape.unsent), "boolean")
        types |= dict.fromkeys(map(records.origin, shape.layout.key), "text")
    columns = ", ".join(f"{column} {kind}" for column, kind in types.items())
    connection.execute(
        f"CREATE UNLOGGED TABLE {name} (task int, {columns}) WITH (autovacuum_enabled = off)"
    )
    rows = 0
    for gone, frame in ((False, edit.add), (True, edit.remove)):
        if frame is not None:
            rows += sum(tasks.consume(frame, _Loader(database, name, gone).load))
    connection.execute(f"ANALYZE {name} ({', '.join([GONE, *shape.keys])})")
    return Staging(name, rows)


@dataclass(frozen=True)
class _Loader:
    database: Database
    name: str
    gone: bool

    def load(self, batches: Iterable[pa.RecordBatch]) -> int:
        """A retried task replaces its rows. Any other repetition fails the count at the commit."""
        context, batches = TaskContext.get(), iter(batches)
        assert context
        task, rows = 2 * context.partitionId() + self.gone, 0
        first = next(batches, None)
        if first is None:
            return 0
        with self.database.connect() as connection, connection.transaction():
            connection.execute(
                "SELECT pg_advisory_xact_lock(%s::regclass::oid::int, %s)", [self.name, task]
            )
            if context.attemptNumber():
                connection.execute(f"DELETE FROM {self.name} WHERE task = %s", [task])
            names = [*first.schema.names, GONE, "task"]
            command = f"COPY {self.name} ({', '.join(names)}) FROM STDIN (FORMAT csv)"
            with connection.cursor().copy(command) as sink:
                for batch in chain([first], batches):
                    marks = [pa.repeat(value, len(batch)) for value in (self.gone, task)]
                    sink.write(copy.csv_bytes(pa.record_batch([*batch.columns, *marks], names)))
                    rows += len(batch)
        return rows
