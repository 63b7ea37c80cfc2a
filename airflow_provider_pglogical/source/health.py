"""How a slot is doing, for people and for alerts."""

from dataclasses import dataclass
from datetime import datetime

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.postgres.connection import Database
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.source import slot


@dataclass(frozen=True)
class Health:
    """A slot's state, and how much WAL it holds."""

    name: str
    state: str  # ok, missing, lost or unreachable
    detail: str | None = None
    confirmed_lsn: LSN | None = None
    restart_lsn: LSN | None = None
    lag_bytes: int | None = None
    retained_bytes: int | None = None
    headroom_bytes: int | None = None
    pinned_by: str | None = None
    pinned_since: datetime | None = None


def read(database: Database, name: str) -> Health:
    """A slot is unreachable for whatever reason it cannot be read, a refused login included."""
    try:
        with database.connect() as connection:
            state, writer = slot.read(connection, name), slot.oldest_writer(connection)
    except PglogicalError as error:
        return Health(name, "unreachable", str(error))
    if state is None:
        return Health(name, "missing", f"The server has no slot {name}.")
    if state.lost:
        return Health(name, "lost", f"The server gave up slot {name} ({state.lost}).")
    return Health(
        name,
        "ok",
        confirmed_lsn=state.confirmed_lsn,
        restart_lsn=state.restart_lsn,
        lag_bytes=state.lag_bytes,
        retained_bytes=state.retained_bytes,
        headroom_bytes=state.headroom_bytes,
        pinned_by=writer.description if writer else None,
        pinned_since=writer.since if writer else None,
    )
