"""One transaction per batch applies every staged table, with its watermark."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from functools import partial

import psycopg
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel import lake_types
from airflow_provider_pglogical.log.formats import Manifest, Watermark
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import (
    Connection,
    Database,
    explained,
    one_snapshot,
    raw_encoding,
    scalar,
    try_lock,
)
from airflow_provider_pglogical.postgres.copy import block_ranges
from airflow_provider_pglogical.sinks import interface
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    LostRaceError,
    SinkWriter,
    SmallWrite,
    Write,
)
from airflow_provider_pglogical.sinks.postgres import applying, source_server, watermarks
from airflow_provider_pglogical.sinks.postgres.own_columns import OwnColumns
from airflow_provider_pglogical.sinks.postgres.source_server import Kinship
from airflow_provider_pglogical.sinks.postgres.staging import (
    Staging,
    StagingTable,
    stage,
    stage_moves,
    stage_small,
)
from airflow_provider_pglogical.sinks.postgres.target import Target
from airflow_provider_pglogical.spark import executors

_SET_UP = """
    CREATE TABLE _cdc.watermarks (
        target text PRIMARY KEY,
        relation regclass NOT NULL,  -- a table that was dropped and made again has no watermark
        created boolean NOT NULL,  -- by the pipeline, which then keeps its key in step too
        position text NOT NULL,
        state jsonb NOT NULL
    )
"""
_STAGING = """
    SELECT relname FROM pg_class
    WHERE relnamespace = '_cdc'::regnamespace AND relname ~ '^staging_[0-9a-f]+_[0-9a-f]+$'
      AND pg_has_role(relowner, 'USAGE')
"""
_ONE_AT_A_TIME = "SELECT pg_advisory_xact_lock(hashtext('pglogical sink'), hashtext(%s))"


class PostgresWriter(SinkWriter):
    """Writes PostgreSQL tables: executors stage the edits, and `commit` applies them all."""

    atomic = True

    def __init__(self, spark: SparkSession, database: Database, head: Manifest) -> None:
        self._spark, self._database = spark, database
        self._staged: list[tuple[Commit, Staging]] = []
        self._moves: dict[str, StagingTable | None] = {}  # by target, for this batch
        self._job, self._slot = uuid.uuid4().hex[:16], head.source.slot
        with contextlib.ExitStack() as stack:
            self._connection = connection = stack.enter_context(database.connect())
            # The lock shows that this job is alive, and so that its staging tables are in use.
            try_lock(connection, "staging", self._job)
            self._set_up()
            self._drop_staging()
            self._kinship = source_server.kinship(connection, head)
            leaves = (leaf.name for each in head.definitions.values() for leaf in each.leaves)
            self._sources = {*head.tables, *leaves} if self._kinship is Kinship.SOURCE else set()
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

    def follow_keys(self, commit: Commit, moves: Callable[[], DataFrame]) -> None:
        """Only a table with columns of its own needs them."""
        with self._explaining():
            old = commit.previous.layout if commit.previous else None
            if OwnColumns.of(Target(self._connection, commit.layout), old, replace=False):
                staged = stage_moves(self._database, self._connection, self._job, moves())
                self._moves[commit.layout.target] = staged

    def write(self, write: Write) -> None:
        with self._explaining():
            self._staged.append((write, stage(self._database, self._connection, self._job, write)))

    def small_write(self, commit: Commit) -> SmallWrite:
        return SmallWrite(
            partial(stage_small, self._database, self._job, commit),
            lambda staging: self._staged.append((commit, staging)),
        )

    def commit(self) -> dict[str, Exception]:
        staged, moves = self._staged, self._moves
        self._staged, self._moves = [], {}
        errors: dict[str, Exception] = {}
        try:
            with self._database.connect() as connection, connection.transaction():
                quiet = _prepare(connection, [write for write, _ in staged])
                batch = applying.Batch(connection, self._job, quiet, self._kinship)
                for write, staging in staged:
                    try:
                        with connection.transaction():
                            batch.apply(write, staging, moves.get(write.layout.target))
                    except psycopg.Error as error:
                        errors[write.watermark.table] = explained(error, self._database.conn_id)
                    except PglogicalError as error:
                        errors[write.watermark.table] = error
                _require_whole_batch(errors)
        except PglogicalError as error:
            errors = {
                write.watermark.table: errors.get(write.watermark.table, error)
                for write, _ in staged
            }
        self._drop_staging()
        return errors

    @contextlib.contextmanager
    def reading(
        self, target: str, first_keys: pa.Array | None = None
    ) -> Iterator[tuple[Watermark, DataFrame]]:
        database = self._database
        with database.connect() as connection, one_snapshot(connection):
            if not (watermark := watermarks.read(connection, target).watermark):
                raise interface.never_written(target)
            table, fields = Target(connection, watermark.layout), watermark.layout.fields
            exported = scalar(connection, "SELECT pg_export_snapshot()")
            select = table.read()
            names = [f"c{field.attnum}" for field in fields]

            def read(condition: str) -> Iterator[pa.RecordBatch]:
                with database.connect() as reader, one_snapshot(reader, exported):
                    reader.execute("SET client_encoding = %s", [raw_encoding(reader)])
                    for batch in copy.text_rows(reader, f"{select} WHERE {condition}", names):
                        yield pa.record_batch(
                            [lake_types.untyped(c).values for c in batch.columns], names
                        )

            oid = scalar(connection, "SELECT %s::regclass::oid", table.name.sql)
            schema = ", ".join(f"{name} string" for name in names)
            conditions = (
                block_ranges(connection, oid)
                if first_keys is None
                else [table.first_key_among(first_keys.to_pylist())]
            )
            rows = executors.produce(self._spark, conditions, read, schema)
            yield watermark, rows.toDF(*(field.name for field in fields))

    def close(self) -> None:
        with self._open:
            self._drop_staging()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise explained(error, self._database.conn_id) from None

    def _set_up(self) -> None:
        connection = self._connection
        with connection.transaction():
            connection.execute(_ONE_AT_A_TIME, ["set up"])
            if not scalar(connection, "SELECT count(*) FROM pg_namespace WHERE nspname = '_cdc'"):
                connection.execute("CREATE SCHEMA _cdc")
            if not scalar(connection, "SELECT to_regclass('_cdc.watermarks')"):
                connection.execute(_SET_UP)

    def _drop_staging(self) -> None:
        """This job's staging tables, and those of jobs that have died."""
        for (name,) in self._connection.execute(_STAGING).fetchall():
            if try_lock(self._connection, "staging", name.split("_")[1]):
                self._connection.execute(f"DROP TABLE IF EXISTS _cdc.{name}")


def _prepare(connection: Connection, commits: list[Commit]) -> bool:
    """Fence the batch. Return whether triggers and foreign keys are off, as for a subscriber."""
    connection.execute("SET LOCAL lock_timeout = '1h'")
    for target in sorted(commit.layout.target for commit in commits):
        connection.execute(_ONE_AT_A_TIME, [target])
    connection.execute("SET LOCAL lock_timeout = '1min'; SET LOCAL work_mem = '64MB'")
    if scalar(connection, "SHOW synchronous_commit") == "off":
        connection.execute("SET LOCAL synchronous_commit = local")  # the receipt must not outrun it
    if any(watermarks.read(connection, w.layout.target).watermark != w.previous for w in commits):
        raise LostRaceError("Another job has committed to these tables. Retry.")
    with contextlib.suppress(psycopg.errors.InsufficientPrivilege), connection.transaction():
        connection.execute("SET LOCAL session_replication_role = replica")
    return bool(scalar(connection, "SHOW session_replication_role") == "replica")


def _require_whole_batch(errors: dict[str, Exception]) -> None:
    """A table that is about to be loaded again is healthy, so the others wait for it."""
    if any(isinstance(error, interface.DivergedError) for error in errors.values()):
        raise LostRaceError("Another table of the batch must be loaded again first. Retry.")
