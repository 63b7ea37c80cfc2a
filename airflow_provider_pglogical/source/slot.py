"""The replication slot, and where the server's WAL stands."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import psycopg

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.config.pipeline import PgOutput, Pipeline
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.postgres.connection import (
    Connection,
    Database,
    lock_keys,
    major,
    scalar,
    set_lock_timeout,
    try_lock,
)
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.waiting import wait_until

_WAL_END = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE {}() END"
_FLUSHED = _WAL_END.format("pg_current_wal_flush_lsn")
_SLOT = f"""
    SELECT plugin, database, active_pid, restart_lsn::text, confirmed_flush_lsn::text,
           ({_FLUSHED})::text AS wal_end, safe_wal_size, wal_status,
           to_jsonb(s) ->> 'invalidation_reason' AS invalidation,
           (to_jsonb(s) -> 'two_phase')::bool AS two_phase,
           (to_jsonb(s) -> 'failover')::bool AS failover
    FROM pg_replication_slots s WHERE slot_name = %s
"""
_OLDEST_WRITER = """
    SELECT description, since FROM (
        SELECT backend_xid, xact_start,
               format('transaction %s of pid %s (role %s, application %L, open since %s)',
               backend_xid, pid, usename, application_name, coalesce(xact_start::text, 'unknown'))
        FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND pid <> pg_backend_pid()
        UNION ALL
        SELECT transaction, prepared, format('prepared transaction %L (role %s, prepared at %s)',
               gid, owner, prepared)
        FROM pg_prepared_xacts
    ) AS writers (xid, since, description) ORDER BY age(xid) DESC LIMIT 1
"""


@dataclass(frozen=True)
class Slot:
    """A replication slot as it stood at one moment, with the end of the server's WAL."""

    name: str
    plugin: str | None
    database: str | None
    active_pid: int | None
    two_phase: bool
    lost: str | None  # why the server gave it up
    restart_lsn: LSN | None
    confirmed_lsn: LSN
    wal_end: LSN
    headroom_bytes: int | None  # under max_slot_wal_keep_size, if that is set
    failover: bool

    @property
    def lag_bytes(self) -> int:
        return max(0, self.wal_end - self.confirmed_lsn)

    @property
    def retained_bytes(self) -> int:
        return max(0, self.wal_end - self.restart_lsn) if self.restart_lsn else 0


def read(connection: Connection, name: str) -> Slot | None:
    if (row := connection.execute(_SLOT, [name]).fetchone()) is None:
        return None
    return Slot(
        name,
        row.plugin,
        row.database,
        row.active_pid,
        bool(row.two_phase),
        row.invalidation or ("wal_removed" if row.wal_status == "lost" else None),
        LSN.parse(row.restart_lsn) if row.restart_lsn else None,
        LSN.parse(row.confirmed_flush_lsn or "0/0"),
        LSN.parse(row.wal_end),
        row.safe_wal_size,
        bool(row.failover),
    )


def create(connection: Connection, pipeline: Pipeline) -> LSN:
    options = ""
    if isinstance(pipeline.plugin, PgOutput) and pipeline.plugin.two_phase:
        options += ", twophase => true" if major(connection) >= 15 else ""
    options += ", failover => true" if pipeline.failover else ""
    query = f"SELECT lsn::text FROM pg_create_logical_replication_slot(%s, %s{options})"
    with awaiting_writers(connection, connection, pipeline.snapshot_lock_timeout):
        return LSN.parse(scalar(connection, query, pipeline.slot, pipeline.plugin.kind))


def enable_failover(database: Database, name: str) -> None:
    with database.connect(replication=True) as connection:
        connection.execute(f"ALTER_REPLICATION_SLOT {quote(name)} (FAILOVER true)")


def advance(connection: Connection, name: str, lsn: LSN) -> None:
    """Only ever call this with the end of a segment that is in the log."""
    slot, query = released(connection, name), "SELECT pg_replication_slot_advance(%s, %s)"
    if slot and slot.confirmed_lsn < lsn:
        connection.execute(query, [name, str(lsn)])
        # Each read starts at restart_lsn, which only moves to a place that was confirmed already,
        # or to the first one after. If nothing pins it, a second pass brings it up to date.
        after = read(connection, name)
        if after and after.restart_lsn != slot.restart_lsn:
            connection.execute(query, [name, str(lsn)])


def drop(connection: Connection, name: str) -> None:
    if released(connection, name):
        connection.execute("SELECT pg_drop_replication_slot(%s)", [name])


def copy_slot(connection: Connection, name: str) -> str:
    """The copy is not two-phase, and ends with the connection."""
    copy = f"look_{uuid.uuid4().hex}"
    try:
        connection.execute("SELECT pg_copy_logical_replication_slot(%s, %s, true)", [name, copy])
    except psycopg.errors.ConfigurationLimitExceeded:
        raise TransientError(
            f"All replication slots are taken, and a look into slot {name} needs one for a moment. "
            "Retry, drop one that is unused, or raise max_replication_slots."
        ) from None
    return copy


def released(connection: Connection, name: str) -> Slot | None:
    """A reader that has just ended, or was killed, holds the slot a moment longer."""
    if (slot := read(connection, name)) and slot.active_pid:
        wait_until(lambda: not ((now := read(connection, name)) and now.active_pid), timeout=30)
        slot = read(connection, name)
    if slot and slot.active_pid:
        raise TransientError(
            f"Slot {name} is in use by pid {slot.active_pid}. It needs one reader at a time: "
            "stop the other, or retry when it has finished."
        )
    return slot


class SlotLock:
    """The lock by which the pipeline's own tasks take turns at the slot.

    A task that waits for it shares a second lock, by which the holder can tell.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._name = connection, name

    def take(self, timeout: float) -> bool:
        self._call("pg_advisory_lock_shared", "slot wanted")
        taken = wait_until(lambda: try_lock(self._connection, "slot", self._name), timeout)
        self._call("pg_advisory_unlock_shared", "slot wanted")
        return taken

    def release(self) -> None:
        self._call("pg_advisory_unlock", "slot")

    def is_wanted(self) -> bool:
        return not self._call("pg_try_advisory_xact_lock", "slot wanted")

    def _call(self, function: str, lock: str) -> object:
        return scalar(self._connection, f"SELECT {function}(%s, %s)", *lock_keys(lock, self._name))


@contextlib.contextmanager
def exclusively(database: Database, name: str) -> Iterator[Connection]:
    """A connection that has the slot to itself, among the pipeline's own tasks."""
    with database.connect() as connection:
        if not SlotLock(connection, name).take(timeout=1800):
            raise TransientError(f"Another task has held slot {name} for 30 minutes. Retry.")
        yield connection


def flushed_lsn(connection: Connection) -> LSN:
    return LSN.parse(scalar(connection, f"SELECT ({_FLUSHED})::text"))


def inserted_lsn(connection: Connection) -> LSN:
    query = f"SELECT ({_WAL_END.format('pg_current_wal_insert_lsn')})::text"
    return LSN.parse(scalar(connection, query))


def readable_lsn(connection: Connection) -> LSN:
    """The end of the readable WAL, once asynchronous commits made so far have been flushed."""
    wanted = inserted_lsn(connection)
    if (flushed := flushed_lsn(connection)) >= wanted:
        return flushed
    query = "SELECT extract(epoch FROM current_setting('wal_writer_delay')::interval)::float"
    # Records that belong to no commit may stay unflushed, so this is not waited for to the end.
    wait_until(lambda: flushed_lsn(connection) >= wanted, timeout=3 * scalar(connection, query))
    return flushed_lsn(connection)


class Clocks(NamedTuple):
    """The present, by the source's clock and by this machine's."""

    source: datetime
    here: datetime

    @property
    def agree(self) -> bool:
        return abs(self.source - self.here) <= clock.SKEW

    @property
    def now(self) -> datetime:
        """A time that is sure to have passed. Ours, if it can be: runs are dated by Airflow."""
        return self.here if self.agree else min(self)


def read_clocks(connection: Connection) -> Clocks:
    return Clocks(scalar(connection, "SELECT clock_timestamp()"), datetime.now(UTC))


class Writer(NamedTuple):
    """An open transaction that has written."""

    description: str
    since: datetime | None  # the server hides this from other roles, but for pg_read_all_stats


def oldest_writer(connection: Connection) -> Writer | None:
    """The open transaction that holds back `restart_lsn`, and every new slot."""
    row = connection.execute(_OLDEST_WRITER).fetchone()
    return Writer(*row) if row else None


@contextlib.contextmanager
def awaiting_writers(creator: Connection, observer: Connection, limit: timedelta) -> Iterator[None]:
    set_lock_timeout(creator, limit)
    try:
        yield
    except psycopg.errors.LockNotAvailable:
        writer = oldest_writer(observer)
        raise TransientError(
            f"Waited {limit} for {writer.description if writer else 'a transaction'}. A snapshot "
            "needs the transactions that are open at its start to end. End that one and retry, "
            "or raise snapshot_lock_timeout."
        ) from None
