"""How edits get from the tasks to the batch's transaction: as pieces of compressed Arrow.

A task returns its first pieces as its result. The rest wait in an unlogged table of its own, so a
small batch needs no DDL, and the server parses and stores each row of a large one only once.
"""

import contextlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import psycopg
import pyarrow as pa

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.kernel.edit import Edit
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.sinks.postgres.pool import Pool

RESULT_BYTES = 1 << 20
_LOCK = "SELECT pg_try_advisory_xact_lock(hashtext('pglogical staging'), hashtext(%s))"
_EXISTING = """
    SELECT relname FROM pg_class
    WHERE relnamespace = '_cdc'::regnamespace AND relname ~ '^staging_[0-9a-f]+_[0-9a-f]+$'
      AND pg_has_role(relowner, 'USAGE')
"""
_CREATE = """
    SET LOCAL synchronous_commit = off;  -- a loss would show when the pieces are read
    CREATE UNLOGGED TABLE {table} (number int, piece bytea)
        WITH (autovacuum_enabled = off, toast.autovacuum_enabled = off);
    ALTER TABLE {table} ALTER piece SET STORAGE EXTERNAL
"""

Piece = bytes | int  # a batch of rows, or its number in a staging table


@dataclass
class Load:
    """The edits that one run of one task has staged. Those of a run that failed are never read."""

    added: list[Piece] = field(default_factory=list)
    removed: list[Piece] = field(default_factory=list)
    size: int = 0  # uncompressed
    table: str | None = None

    @classmethod
    def of(cls, edits: Iterable[Edit], pool: Pool, batch_id: str) -> "Load":
        load, total = cls(), 0
        with contextlib.ExitStack() as stack:
            for pieces, rows in load._halves(edits):
                piece = _compressed(rows)
                load.size, total = load.size + rows.nbytes, total + len(piece)
                if total <= RESULT_BYTES:
                    pieces.append(piece.to_pybytes())
                    continue
                if not load.table:
                    connection = stack.enter_context(pool.connection())
                    stack.enter_context(connection.transaction())
                    load.table = new_name(batch_id)
                    connection.execute(_CREATE.format(table=load.table))
                pieces.append(number := len(load.added) + len(load.removed))
                insert = f"INSERT INTO {load.table} VALUES (%s, %b)"
                psycopg.Cursor(connection).execute(
                    insert, [number, memoryview(piece)], prepare=False
                )
        return load

    def _halves(self, edits: Iterable[Edit]) -> Iterator[tuple[list[Piece], pa.RecordBatch]]:
        for edit in edits:
            halves = (self.added, edit.add), (self.removed, edit.remove)
            yield from ((pieces, rows) for pieces, rows in halves if rows)


@dataclass(frozen=True)
class Staged:
    """All the edits of a commit. Their values are text, and a batch need not have every column."""

    columns: Sequence[str]
    loads: Sequence[Load]

    @property
    def size(self) -> int:
        return sum(load.size for load in self.loads)

    @property
    def removes(self) -> bool:
        return any(load.removed for load in self.loads)

    def batches(self, connection: Connection, *, removed: bool) -> Iterator[pa.RecordBatch]:
        """The connection is free between two of them."""
        for load in self.loads:
            for piece in load.removed if removed else load.added:
                data = piece if isinstance(piece, bytes) else _fetched(connection, load, piece)
                yield pa.ipc.open_stream(data).read_next_batch()


def _compressed(rows: pa.RecordBatch) -> pa.Buffer:
    stream = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(stream, rows.schema, options=options) as writer:
        writer.write_batch(rows)
    return stream.getvalue()


def _fetched(connection: Connection, load: Load, number: int) -> bytes:
    query = f"SELECT piece FROM {load.table} WHERE number = %s"
    with contextlib.suppress(psycopg.errors.UndefinedTable):
        for row in psycopg.Cursor(connection).execute(query, [number], prepare=False, binary=True):
            return bytes(row.piece)
    raise TransientError("The staged rows are incomplete, as after a crash of the target. Retry.")


def new_name(batch_id: str) -> str:
    return f"_cdc.staging_{batch_id}_{uuid.uuid4().hex[:8]}"


def reserve(connection: Connection, batch_id: str) -> bool:
    """Show a batch's staging tables to be in use, until the transaction ends."""
    return bool(scalar(connection, _LOCK, batch_id))


def drop_tables(connection: Connection) -> None:
    """Those of all batches that have ended, or whose jobs have died."""
    for (name,) in connection.execute(_EXISTING).fetchall():
        with connection.transaction():
            connection.execute("SET LOCAL synchronous_commit = off")
            if reserve(connection, name.split("_")[1]):
                connection.execute(f"DROP TABLE IF EXISTS _cdc.{name}")
