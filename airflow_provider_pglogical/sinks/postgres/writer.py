"""The writer of a PostgreSQL sink. One transaction applies a batch's tables and watermarks."""

import contextlib
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence

import psycopg

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import DivergedError, StoredRows
from airflow_provider_pglogical.kernel.moves import Moves
from airflow_provider_pglogical.log.formats import Manifest, Watermark
from airflow_provider_pglogical.log.layout import Layout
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
    watermarks,
)
from airflow_provider_pglogical.sinks.postgres.draft import PostgresDraft, StagedCommit
from airflow_provider_pglogical.sinks.postgres.own_columns import OwnColumns
from airflow_provider_pglogical.sinks.postgres.source_server import TargetKind
from airflow_provider_pglogical.sinks.postgres.staging import StagingTable
from airflow_provider_pglogical.sinks.postgres.target import Target

_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('pglogical sink'), hashtext(%s))"


class PostgresWriter(SinkWriter):
    """Tasks stage the edits, and `end_batch` applies them all.

    The catalog is read on the driver's one connection, whose caches are warm. So a task does
    little more than COPY.
    """

    atomic = True

    def __init__(self, database: Database, head: Manifest) -> None:
        self._database, self._job, self._slot = database, uuid.uuid4().hex[:16], head.source.slot
        self._published: list[tuple[Commit, StagedCommit]] = []
        self._moves: dict[str, Moves] = {}  # by target, until its commit begins
        self._snapshot: str | None = None
        self._exporting = threading.Lock()
        with contextlib.ExitStack() as stack:
            self._connection = connection = stack.enter_context(database.connect())
            self._batch = stack.enter_context(contextlib.ExitStack())
            staging.reserve(connection, self._job)
            with connection.transaction():
                connection.execute(_ONE_AT_A_TIME, ["set up"])
                watermarks.set_up(connection)
            connection.execute("SET synchronous_commit = off")  # the rest is for staging alone
            staging.drop_tables(connection)
            self._kind = source_server.target_kind(connection, head)
            leaves = (leaf.name for each in head.definitions.values() for leaf in each.leaves)
            self._sources = {*head.tables, *leaves} if self._kind is TargetKind.SOURCE else set()
            self._open = stack.pop_all()

    def watermark(self, target: str) -> Watermark | None:
        if target in self._sources:
            raise PglogicalError(
                f"Connection {self._database.conn_id!r} leads to the source database, or to its "
                f"primary, where {target} is a source table. Use another database, or "
                f"Table(rename_to=...). If it leads to a restored copy, drop its slot {self._slot} "
                "there."
            )
        return watermarks.read(self._connection, target).watermark

    def follow_keys(self, commit: Commit, moves: Moves) -> None:
        self._moves[commit.layout.target] = moves

    def begin(self, commit: Commit) -> PostgresDraft:
        layout, old = commit.layout, commit.previous.layout if commit.previous else None
        moves, stored = self._moves.pop(layout.target, None), None
        with self._explaining():
            target = Target(self._connection, layout)
            if old:
                if not target.exists:
                    raise interface.lost_race(layout.target)
                stored = scanning.stored_rows(self._database, self._batch_snapshot(), target, old)
            types = {records.value(n): kind for n, kind in target.staging_types(old).items()}
            table = StagingTable.create(self._connection, self._job, types, _keys(layout))
        if not OwnColumns.of(target, old, replace=False):
            moves = None
        return PostgresDraft(self._database, self._job, layout, table, stored, moves)

    def publish(self, commit: Commit, finished: StagedCommit) -> None:
        with self._explaining():
            finished.edits.analyze(self._connection, _keys(commit.layout))
        self._published.append((commit, finished))

    def end_batch(self, failures: Sequence[Exception]) -> dict[str, Exception]:
        published, self._published, self._snapshot = self._published, [], None
        errors: dict[str, Exception] = {}
        try:
            self._batch.close()
            _require_whole_batch(failures)
            with self._database.connect() as connection, connection.transaction():
                quiet = _prepare(connection, [commit for commit, _ in published])
                batch = applying.Batch(connection, self._job, quiet, self._kind)
                for commit, staged in published:
                    try:
                        with self._explaining(), connection.transaction():
                            batch.apply(commit, staged)
                    except PglogicalError as error:
                        errors[commit.watermark.table] = error
                _require_whole_batch(errors.values())
        except PglogicalError as error:
            errors = {commit.watermark.table: error for commit, _ in published} | errors
        staging.drop_tables(self._connection)
        return errors

    @contextlib.contextmanager
    def reading(self, target: str) -> Iterator[tuple[Watermark, StoredRows]]:
        with self._exported() as (connection, snapshot):
            if not (mark := watermarks.read(connection, target).watermark):
                raise interface.never_written(target)
            table = Target(connection, mark.layout)
            yield mark, scanning.stored_rows(self._database, snapshot, table, mark.layout)

    def close(self) -> None:
        with self._open:
            staging.drop_tables(self._connection)

    def _batch_snapshot(self) -> str:
        """The one that a batch's scans share. It is taken after all its watermarks were read."""
        with self._exporting:
            self._snapshot = self._snapshot or self._batch.enter_context(self._exported())[1]
            return self._snapshot

    @contextlib.contextmanager
    def _exported(self) -> Iterator[tuple[Connection, str]]:
        """A connection that keeps one snapshot, and the name by which others import that."""
        with self._database.connect() as connection, one_snapshot(connection):
            yield connection, scalar(connection, "SELECT pg_export_snapshot()")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise explained(error, self._database.conn_id) from None


def _keys(layout: Layout) -> list[str]:
    return list(map(records.value, layout.key))


def _require_whole_batch(errors: Iterable[Exception]) -> None:
    """A table that is about to be planned again is healthy, so the others wait for it."""
    if any(isinstance(error, DivergedError | LostRaceError) for error in errors):
        raise LostRaceError("Another table of the batch must be planned again first. Retry.")


def _prepare(connection: Connection, commits: list[Commit]) -> bool:
    """Fence the batch. Return whether triggers and foreign keys are off, as for a subscriber."""
    connection.execute("SET LOCAL lock_timeout = '1h'")
    for target in sorted(commit.layout.target for commit in commits):
        connection.execute(_ONE_AT_A_TIME, [target])
    connection.execute("SET LOCAL lock_timeout = '1min'; SET LOCAL work_mem = '64MB'")
    if scalar(connection, "SHOW synchronous_commit") == "off":
        connection.execute("SET LOCAL synchronous_commit = local")  # the receipt must not outrun it
    if any(watermarks.read(connection, c.layout.target).watermark != c.previous for c in commits):
        raise LostRaceError("Another job has committed to these tables. Retry.")
    with contextlib.suppress(psycopg.errors.InsufficientPrivilege), connection.transaction():
        connection.execute("SET LOCAL session_replication_role = replica")
    return bool(scalar(connection, "SHOW session_replication_role") == "replica")
