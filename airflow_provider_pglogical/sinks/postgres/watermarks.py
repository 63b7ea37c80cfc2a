"""Watermarks in the target's table `_cdc.watermarks`."""

from collections.abc import Collection
from dataclasses import dataclass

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
    SELECT target, state::text, created
    FROM unnest(%s::text[], %s::text[]) AS wanted (target, name) JOIN _cdc.watermarks USING (target)
    WHERE relation = to_regclass(name)
"""
_WRITE = """
    INSERT INTO _cdc.watermarks VALUES (%s, %s::regclass, %s, %s, %s::jsonb)
    ON CONFLICT (target) DO UPDATE SET (relation, created, position, state)
      = (excluded.relation, excluded.created, excluded.position, excluded.state)
    RETURNING state::text
"""


@dataclass(frozen=True)
class Stored:
    """A table's watermark, and whether the pipeline created the table."""

    watermark: Watermark | None = None
    created: bool = False


def set_up(connection: Connection) -> None:
    """IF NOT EXISTS would need the privilege to create them even where they exist."""
    if not scalar(connection, "SELECT count(*) FROM pg_namespace WHERE nspname = '_cdc'"):
        connection.execute("CREATE SCHEMA _cdc")
    if not scalar(connection, "SELECT to_regclass('_cdc.watermarks')"):
        connection.execute(_CREATE)


class Watermarks:
    """Reads and writes them. Decoding one costs more than its query, so the last ones are kept."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, Watermark]] = {}  # by target, with the text that it has

    def read(self, connection: Connection, target: str) -> Watermark | None:
        return self.read_all(connection, [target])[target].watermark

    def read_all(self, connection: Connection, targets: Collection[str]) -> dict[str, Stored]:
        found = dict.fromkeys(targets, Stored())
        names = [TableName.parse(target).sql for target in found]
        for target, state, created in prepared(connection, _READ, [list(found), names]):
            text, mark = self._known.get(target, ("", None))
            if not mark or text != state:
                mark = envelope.unseal_watermark(state, target)
                self._known[target] = state, mark
            found[target] = Stored(mark, created)
        return found

    def write(self, connection: Connection, mark: Watermark, *, created: bool) -> None:
        target, state = mark.layout.target, envelope.seal_watermark(mark).decode()
        values = [target, TableName.parse(target).sql, created, str(mark.position), state]
        self._known[target] = prepared(connection, _WRITE, values).fetchall()[0].state, mark


def read_all(connection: Connection, targets: Collection[str]) -> dict[str, Watermark | None]:
    """In a database that may have none at all."""
    if not scalar(connection, "SELECT to_regclass('_cdc.watermarks')"):
        return dict.fromkeys(targets)
    return {name: e.watermark for name, e in Watermarks().read_all(connection, targets).items()}
