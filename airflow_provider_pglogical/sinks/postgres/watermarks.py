"""Watermarks in the target's table `_cdc.watermarks`."""

from collections.abc import Collection
from dataclasses import dataclass, field

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log import envelope
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.sinks.postgres.pool import prepared

_CREATE = """
    CREATE TABLE _cdc.watermarks (
        target text PRIMARY KEY,
        relation regclass NOT NULL,  -- a table that was dropped and made again has no watermark
        created boolean NOT NULL,  -- by the pipeline, which then keeps its key in step too
        position text NOT NULL,
        state jsonb NOT NULL
    )
"""
_READ = """
    SELECT state::text, created FROM _cdc.watermarks
    WHERE target = %s AND relation = to_regclass(%s)
"""
_WRITE = """
    INSERT INTO _cdc.watermarks VALUES (%s, %s::regclass, %s, %s, %s::jsonb)
    ON CONFLICT (target) DO UPDATE SET (relation, created, position, state)
      = (excluded.relation, excluded.created, excluded.position, excluded.state)
"""


@dataclass(frozen=True)
class Stored:
    """A table's watermark, and whether the pipeline created the table."""

    watermark: Watermark | None = None
    created: bool = False
    state: str = field(default="", repr=False)  # the text that it was read from


def set_up(connection: Connection) -> None:
    """IF NOT EXISTS would need the privilege to create them even where they exist."""
    if not scalar(connection, "SELECT count(*) FROM pg_namespace WHERE nspname = '_cdc'"):
        connection.execute("CREATE SCHEMA _cdc")
    if not scalar(connection, "SELECT to_regclass('_cdc.watermarks')"):
        connection.execute(_CREATE)


def read(connection: Connection, target: str, last: Stored | None = None) -> Stored:
    """`last` is an earlier result, which need not be decoded again."""
    row = prepared(connection, _READ, [target, TableName.parse(target).sql]).fetchone()
    if not row:
        return Stored()
    same = last and last.state == row.state and last.watermark
    return Stored(same or envelope.unseal_watermark(row.state, target), row.created, row.state)


def write(connection: Connection, mark: Watermark, *, created: bool) -> None:
    target, state = mark.layout.target, envelope.seal_watermark(mark).decode()
    relation = TableName.parse(target).sql
    prepared(connection, _WRITE, [target, relation, created, str(mark.position), state])


def read_all(connection: Connection, targets: Collection[str]) -> dict[str, Watermark | None]:
    if not scalar(connection, "SELECT to_regclass('_cdc.watermarks')"):
        return dict.fromkeys(targets)
    return {target: read(connection, target).watermark for target in targets}
