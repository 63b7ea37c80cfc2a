"""The writer of a PostgreSQL sink. One transaction applies a batch's tables and watermarks."""

import contextlib
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import psycopg

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel.edit import DivergedError, StoredRows
from airflow_provider_pglogical.kernel.moves import Moves
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.postgres.connection import (
    Connection,
    Database,
    explained,
    one_snapshot,
    scalar,
)
from airflow_provider_pglogical.sinks import interface
from airflow_provider_pglogical.sinks.interface import Commit, LostRaceError, SinkWriter
from airflow_provider_pglogical.sinks.postgres import (
    applying,
    scanning,
    source_server,
    staging,
    vacuum,
    watermarks,
)
from airflow_provider_pglogical.sinks.postgres.draft import PostgresDraft, StagedCommit
from airflow_provider_pglogical.sinks.postgres.own_columns import OwnColumns
from airflow_provider_pglogical.sinks.postgres.pool import Pool
from airflow_provider_pglogical.sinks.postgres.source_server import TargetKind
from airflow_provider_pglogical.sinks.postgres.target import Target

_ONE_AT_A_TIME = """
    SELECT pg_advisory_xact_lock(hashtext('pglogical sink'), hashtext(name))
    FROM unnest(%s::text[]) name
"""


class _Begun(NamedTuple):
    """What the drafts of a batch share."""

    id: str
    snapshot: str  # for their scans. It is taken after all their watermarks were read


class PostgresWriter(SinkWriter):
    """Tasks stage the edits, and `end_batch` applies them all.

    Between two batches it holds nothing on the server but idle connections, which may be lost.
    """

    atomic = True

    def __init__(self, database: Database, log: Log) -> None:
        self._pool, self._log = Pool(database), log
        self._published: list[tuple[Commit, StagedCommit]] = []
        self._moves: dict[str, Moves] = {}  # by target, until its commit begins
        self._watermarks = watermarks.Watermarks()
        self._batch = contextlib.ExitStack()
        self._begun: _Begun | None = None
        self._one_table = threading.Lock()  # or each thread would take a connection
        with self._pool.connection() as connection:
            with connection.transaction():
                connection.execute(_ONE_AT_A_TIME, [["set up"]])
                watermarks.set_up(connection)
            staging.drop_tables(connection)
            self._kind = source_server.target_kind(connection, log.head())

    def watermark(self, target: str) -> Watermark | None:
        if self._kind is TargetKind.SOURCE:
            self._require_no_source_table(target)
        with self._one_table, self._pool.connection() as connection:
            return self._watermarks.read(connection, target)

    def follow_keys(self, commit: Commit, moves: Moves) -> None:
        self._moves[commit.layout.target] = moves

    def begin(self, commit: Commit) -> PostgresDraft:
        layout, old = commit.layout, commit.previous.layout if commit.previous else None
        moves, stored = self._moves.pop(layout.target, None), None
        with self._one_table:
            batch = self._begun = self._begun or self._begin_batch()
            with self._pool.connection() as connection:
                target = Target(connection, layout)
                if old and not target.exists:
                    raise interface.lost_race(layout.target)
                if old:
                    stored = scanning.stored_rows(self._pool, batch.snapshot, target, old)
                if not OwnColumns.of(target, old, replace=False):
                    moves = None
        return PostgresDraft(self._pool, batch.id, layout, stored, moves)

    def publish(self, commit: Commit, finished: StagedCommit) -> None:
        self._published.append((commit, finished))

    def end_batch(self, failures: Sequence[Exception]) -> dict[str, Exception]:
        published, begun, self._published, self._begun = self._published, self._begun, [], None
        errors: dict[str, Exception] = {}
        try:
            _require_whole_batch(failures)
            if begun and published:
                self._apply(begun.id, published, errors)
        except PglogicalError as error:
            errors = {commit.watermark.table: error for commit, _ in published} | errors
        staged = (each for _, commit in published for each in commit if each)
        with contextlib.suppress(PglogicalError):  # a later batch or job cleans up too
            self._batch.close()
            if failures or any(load.table for each in staged for load in each.loads):
                self._drop_staging_tables()
        return errors

    @contextlib.contextmanager
    def reading(self, target: str) -> Iterator[tuple[Watermark, StoredRows]]:
        with self._exported() as (connection, snapshot):
            if not (mark := self._watermarks.read(connection, target)):
                raise interface.never_written(target)
            table = Target(connection, mark.layout)
            yield mark, scanning.stored_rows(self._pool, snapshot, table, mark.layout)

    def erase(self, watermark: Watermark) -> None:
        with self._pool.connection() as connection:
            if self._watermarks.read(connection, target := watermark.layout.target) != watermark:
                raise interface.lost_race(target)
            vacuum.full(connection, TableName.parse(target))

    def close(self) -> None:
        with contextlib.closing(self._pool):
            self._batch.close()
            self._drop_staging_tables()

    def _require_no_source_table(self, target: str) -> None:
        head = self._log.head()
        leaves = (leaf.name for each in head.definitions.values() for leaf in each.leaves)
        if target in head.tables or target in leaves:
            raise PglogicalError(
                f"Connection {self._pool.database.conn_id!r} leads to the source database, or to "
                f"its primary, where {target} is a source table. Use another database, or "
                "Table(rename_to=...). If it leads to a restored copy, drop its slot "
                f"{head.source.slot} there."
            )

    def _begin_batch(self) -> _Begun:
        connection, snapshot = self._batch.enter_context(self._exported())
        staging.reserve(connection, batch_id := uuid.uuid4().hex[:16])
        return _Begun(batch_id, snapshot)

    def _apply(
        self,
        batch_id: str,
        published: Sequence[tuple[Commit, StagedCommit]],
        errors: dict[str, Exception],
    ) -> None:
        """The batch's transaction. Errors that stop only one table are added to `errors`."""
        with self._pool.connection() as connection, connection.transaction():
            targets = [commit.layout.target for commit, _ in published]
            quiet = _prepare(connection, targets)
            batch = applying.Batch(
                connection, self._pool, self._watermarks, batch_id, quiet, self._kind
            )
            found = self._watermarks.read_all(connection, targets).values()
            fenced = [
                (commit.onto(stored.watermark), staged, stored)
                for (commit, staged), stored in zip(published, found, strict=True)
            ]
            for commit, staged, stored in fenced:
                try:
                    batch.apply(commit, staged, stored)
                except psycopg.Error as error:
                    errors[commit.watermark.table] = explained(error, self._pool.database.conn_id)
                except PglogicalError as error:
                    errors[commit.watermark.table] = error
            _require_whole_batch(errors.values())

    def _drop_staging_tables(self) -> None:
        with self._pool.connection() as connection:
            staging.drop_tables(connection)

    @contextlib.contextmanager
    def _exported(self) -> Iterator[tuple[Connection, str]]:
        """A connection that keeps one snapshot, and the name by which others import that."""
        with self._pool.connection() as connection, one_snapshot(connection):
            yield connection, scalar(connection, "SELECT pg_export_snapshot()")


def _require_whole_batch(errors: Iterable[Exception]) -> None:
    """A table that is about to be planned again is healthy, so the others wait for it."""
    if any(isinstance(error, DivergedError | LostRaceError) for error in errors):
        raise LostRaceError("Another table of the batch must be planned again first. Retry.")


def _prepare(connection: Connection, targets: list[str]) -> bool:
    """Lock the tables. Return whether triggers and foreign keys are off, as for a subscriber."""
    connection.execute("SET LOCAL lock_timeout = '1h'")
    connection.execute(_ONE_AT_A_TIME, [sorted(targets)])
    connection.execute("SET LOCAL lock_timeout = '1min'; SET LOCAL work_mem = '64MB'")
    if scalar(connection, "SHOW synchronous_commit") == "off":
        connection.execute("SET LOCAL synchronous_commit = local")  # the receipt must not outrun it
    with contextlib.suppress(psycopg.errors.InsufficientPrivilege), connection.transaction():
        connection.execute("SET LOCAL session_replication_role = replica")
    return bool(scalar(connection, "SHOW session_replication_role") == "replica")
