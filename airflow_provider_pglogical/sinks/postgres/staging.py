"""Staging tables: tasks COPY rows into them, and the batch's transaction reads those."""

import secrets
import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, Database, scalar, try_lock
from airflow_provider_pglogical.sinks.postgres.packing import Packing

REMOVED = "removed"  # a column that tells the rows of `Edit.remove` from those of `Edit.add`
_EXISTING = """
    SELECT relname FROM pg_class
    WHERE relnamespace = '_cdc'::regnamespace AND relname ~ '^staging_[0-9a-f]+_[0-9a-f]+$'
      AND pg_has_role(relowner, 'USAGE')
"""


@dataclass(frozen=True)
class Load:
    """The rows that one run of one task has staged. Those of a run that failed are never read."""

    id: int
    rows: int
    removes: bool


@dataclass(frozen=True)
class StagingTable:
    """An unlogged table in `_cdc`, whose name tells the job that it belongs to."""

    name: str
    columns: frozenset[str]
    packing: Packing

    @classmethod
    def create(
        cls, connection: Connection, job: str, types: Mapping[str, str], keys: Collection[str] = ()
    ) -> "StagingTable":
        table = cls(new_name(job), frozenset(types), Packing.of(types, keys))
        columns = ", ".join(f"{name} {kind}" for name, kind in table.packing.types(types).items())
        connection.execute(
            f"CREATE UNLOGGED TABLE {table.name} (load int, {REMOVED} boolean DEFAULT false, "
            f"{columns}) WITH (autovacuum_enabled = off)"
        )
        return table

    def load(self, database: Database, batches: Iterable[pa.RecordBatch]) -> Load:
        """A batch need not have every column."""
        load_id, rows, removes, batches = secrets.randbits(30), 0, False, filter(len, batches)
        if (first := next(batches, None)) is None:
            return Load(load_id, rows, removes)
        with database.connect() as connection:
            connection.execute("SET synchronous_commit = off")  # `require_whole` would show a loss
            for batch in chain([first], batches):
                ids = pa.repeat(load_id, len(batch))
                marked = self.packing.pack(batch).append_column("load", ids)
                names = ", ".join(marked.schema.names)
                command = f"COPY {self.name} ({names}) FROM STDIN (FORMAT csv)"
                with connection.cursor().copy(command) as stream:
                    stream.write(copy.csv_bytes(marked))
                rows += len(batch)
                removes |= REMOVED in batch.schema.names
        return Load(load_id, rows, removes)


@dataclass(frozen=True)
class Staged:
    """The rows that count in a staging table."""

    table: StagingTable
    loads: Collection[Load]

    @property
    def condition(self) -> str:
        return f"load = ANY('{{{','.join(str(each.id) for each in self.loads)}}}')"

    @property
    def rows(self) -> str:
        """For a FROM clause, aliased `s`."""
        return f"(SELECT * FROM {self.table.name} WHERE {self.condition}) s"

    def column(self, name: str) -> str:
        return f"s.{self.table.packing.column(name)}"

    def analyze(self, connection: Connection, keys: Iterable[str] = ()) -> None:
        connection.execute(f"ANALYZE {self.table.name} ({', '.join(['load', REMOVED, *keys])})")

    def require_whole(self, connection: Connection) -> None:
        expected = sum(each.rows for each in self.loads)
        if scalar(connection, f"SELECT count(*) FROM {self.rows}") != expected:
            raise TransientError(
                "The staged rows are incomplete, as after a crash of the target. Retry."
            )


def new_name(job: str) -> str:
    return f"_cdc.staging_{job}_{uuid.uuid4().hex[:8]}"


def reserve(connection: Connection, job: str) -> bool:
    """Take the lock that shows a job to be alive, and so its staging tables to be in use."""
    return try_lock(connection, "staging", job)


def drop_tables(connection: Connection) -> None:
    """Those of the connection's own job, and those of jobs that have died."""
    for (name,) in connection.execute(_EXISTING).fetchall():
        if reserve(connection, name.split("_")[1]):
            connection.execute(f"DROP TABLE IF EXISTS _cdc.{name}")
