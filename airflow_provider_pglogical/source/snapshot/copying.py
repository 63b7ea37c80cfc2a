"""Read tables from the source into the log: under an exported snapshot, or range by range."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import psycopg
import pyarrow as pa
from psycopg.rows import tuple_row

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.serialization import NEVER_STORED
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.log import bases, masks, snapshot_progress
from airflow_provider_pglogical.log.definition import Definition, Leaf
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.snapshot_progress import CopiedRange, Moment
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import (
    Connection,
    Database,
    answer,
    raw_encoding,
    scalar,
    set_lock_timeout,
)
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.source import slot
from airflow_provider_pglogical.source.snapshot.lookup import Lookup
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange

_ROW_FILTER = """
    SELECT string_agg('(' || pg_get_expr(prqual, prrelid) || ')', ' OR ')
    FROM pg_publication_rel WHERE oid = ANY(%s::oid[]) HAVING count(*) = %s
"""
# The postmaster outlives a backend's crash, but the statistics do not.
_INCARNATION = (
    "SELECT format('%s %s', pg_postmaster_start_time(), pg_stat_get_bgwriter_stat_reset_time())"
)


@dataclass(frozen=True)
class Copied:
    """What came of copying one range."""

    table: str
    parts: tuple[BasePart, ...] = ()
    error: str | None = None
    transient: bool = False


def incarnation(connection: Connection) -> str:
    """Text that differs after every restart, crash or failover of the server."""
    return str(scalar(connection, _INCARNATION))


@dataclass(frozen=True)
class Copying:
    """What a thread or an executor needs to copy rows into the log."""

    definitions: dict[str, Definition]
    attempts: dict[str, str]
    lock_seconds: float
    snapshot: str | None  # an exported one; or else each range has a transaction of its own
    record_for_slot: str | None = None  # have each range recorded in `snapshot_progress`
    # A job's description leaves it out, and the job takes it from its secrets.
    hash_key: str | None = field(default=None, repr=False, metadata=NEVER_STORED)

    def copy(self, database: Database, store: Store, part: BlockRange) -> Copied:
        return self._read(database, store, part, lambda select: f"{select} AND {part.blocks}")

    def look_up(
        self, database: Database, store: Store, part: BlockRange, how: Lookup, keys: Sequence[bytes]
    ) -> Copied:
        return self._read(database, store, part, lambda select: how.query(select, keys))

    def _read(
        self, database: Database, store: Store, part: BlockRange, narrow: Callable[[str], str]
    ) -> Copied:
        table, attempt = self.definitions[part.table], self.attempts[part.table]
        try:
            with database.connect() as connection:
                query = narrow(self.begin(connection, part))
                connection.execute("SET LOCAL client_encoding = %s", [raw_encoding(connection)])
                names = [str(column.attnum) for column in table.mirrored]
                hashed = [column.attnum for column in table.mirrored if column.hashed]
                rows = (
                    masks.masked_part(batch, hashed, (), self.hash_key)
                    for batch in _explaining(copy.text_rows(connection, query, names))
                )
                parts = tuple(bases.write_parts(store, attempt, table, rows, part.leaf))
                if self.record_for_slot:
                    connection.execute("COMMIT")
                    moment = _moment(connection, self.record_for_slot)
                    copied = CopiedRange(part.leaf, part.number, parts, moment)
                    snapshot_progress.record(Log(store), attempt, copied)
                return Copied(table.name, parts)
        except PglogicalError as error:
            return Copied(table.name, error=str(error), transient=isinstance(error, TransientError))

    def begin(self, connection: Connection, part: BlockRange) -> str:
        """Lock a range's leaf, and return the query for all that leaf's published rows."""
        table = self.definitions[part.table]
        leaf = next(leaf for leaf in table.leaves if leaf.oid == part.leaf)
        columns = ", ".join(quote(column.name) for column in table.mirrored)
        select = f"SELECT {columns} FROM ONLY {TableName.parse(leaf.name).sql}"
        set_lock_timeout(connection, timedelta(seconds=self.lock_seconds))
        level = "REPEATABLE READ" if self.snapshot else "READ COMMITTED"
        connection.execute(f"BEGIN ISOLATION LEVEL {level}, READ ONLY")
        if self.snapshot:
            connection.execute("SET TRANSACTION SNAPSHOT %s", [self.snapshot])
        _lock_unchanged(connection, table, leaf, select)
        wanted = published_rows(connection, leaf)
        # A range or a key must never cost a scan of the whole leaf, whatever its statistics say.
        connection.execute("SET LOCAL enable_seqscan = off")
        return f"{select} WHERE ({wanted})"


def published_rows(connection: Connection, leaf: Leaf) -> str:
    """The condition that a leaf's row filters come to."""
    filters = (leaf.row_filter or "").split()
    wanted = scalar(connection, _ROW_FILTER, filters, len(filters)) if filters else "true"
    if wanted is None:  # a longer column list also makes a new row, and costs no new base
        raise TransientError(f"{leaf.name} was published anew while it was read. Retry.")
    return str(wanted)


def _moment(connection: Connection, slot_name: str) -> Moment:
    own = slot.read(connection, slot_name)
    confirmed = own.confirmed_lsn if own else LSN(0)
    return Moment(incarnation(connection), slot.inserted_lsn(connection), confirmed)


def _explaining(rows: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    try:
        yield from rows
    except (psycopg.DataError, psycopg.InternalError, psycopg.errors.ProgramLimitExceeded) as error:
        raise PglogicalError(
            f"The server cannot send one of its rows: {answer(error)}. Correct that row or the "
            "table's row filter, or leave the column out with Table(exclude_columns=...)."
        ) from None


def _lock_unchanged(connection: Connection, table: Definition, leaf: Leaf, select: str) -> None:
    """A query goes by today's catalog, whatever its snapshot: a rewritten table looks empty."""
    changed = TransientError(f"{leaf.name} was altered or rewritten during its snapshot. Retry.")
    try:
        # Not the usual named tuples, whose fields cannot have every name that a column can.
        result = connection.cursor(row_factory=tuple_row).execute(f"{select} LIMIT 0").pgresult
    except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn):
        raise changed from None
    assert result
    query = "SELECT attname, attnum FROM pg_attribute WHERE attrelid = %s"
    attnums = dict(connection.execute(query, [leaf.oid]).fetchall())
    same_columns = all(
        (result.ftable(i), result.ftablecol(i))
        == (leaf.oid, attnums.get((result.fname(i) or b"").decode()))
        for i in range(result.nfields)
    )
    query = "SELECT attnum, attname, atttypid FROM pg_attribute WHERE attrelid = %s"
    of_root = set(connection.execute(query, [table.oid]))
    same_columns &= all((c.attnum, c.name, c.type_oid) in of_root for c in table.mirrored)
    filenode = scalar(connection, "SELECT pg_relation_filenode(%s)", leaf.oid)
    if not same_columns or filenode != leaf.filenode:
        raise changed
