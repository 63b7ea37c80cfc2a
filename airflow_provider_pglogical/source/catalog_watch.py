"""Read the catalog again only if it has changed.

Every change to it makes or deletes a row, and a new row has the xmin of a transaction that was not
visible before. So while the xmins of the rows that were read are the same, those rows are.
"""

import time
from dataclasses import replace
from typing import NamedTuple

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.log import protections
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.postgres.connection import Connection, literal, major, one_snapshot
from airflow_provider_pglogical.protocol.window import Visibility
from airflow_provider_pglogical.source import table_reader
from airflow_provider_pglogical.source.table_reader import Tables

TRUST_SECONDS = 60  # a reading also goes by the time, by receipts and by settings
_PROBE = """
    SELECT pg_current_snapshot()::text, sum(hashtextextended(version::text, 0))
    FROM (SELECT xmin FROM {}) AS rows (version)
"""
_ROWS = (
    "pg_class WHERE relpersistence <> 't'",
    "pg_namespace",
    "pg_inherits",
    "pg_attribute WHERE attrelid = ANY({relations}) AND attnum > 0",
    "pg_index WHERE indrelid = ANY({relations})",
    "pg_constraint WHERE conrelid = ANY({relations})",
    "pg_constraint WHERE contypid = ANY({types})",
    "pg_type WHERE oid = ANY({types})",
    "pg_enum WHERE enumtypid = ANY({types})",
    "pg_description WHERE objoid >= 16384",
    "pg_publication",
    "pg_publication_rel",
)
_PGLOGICAL = """
    SELECT c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = 'pglogical'
      AND relname IN ('local_node', 'replication_set', 'replication_set_table')
      AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
"""


class _Reading(NamedTuple):
    tables: Tables
    beside: dict[str, Definition]  # the head's
    given: tuple[Pipeline, str | None]  # with the hash key
    probe: str  # a query
    answer: object
    at: float


class CatalogWatch:
    """One connection's last reading of the pipeline's tables."""

    def __init__(self, connection: Connection, log: Log) -> None:
        self._connection, self._log = connection, log
        self._last: _Reading | None = None

    def read(self, pipeline: Pipeline, hash_key: str | None, *, replayed: bool = False) -> Tables:
        """Read the tables as the server sends them now, and remember them."""
        connection, log, beside = self._connection, self._log, self._log.head().definitions
        with one_snapshot(connection):
            cover = table_reader.publisher(connection, pipeline, log).cover()
            tables = table_reader.read(
                connection, pipeline, log, cover, hash_key, replayed=replayed
            )
            probe = self._probe(tables)
            _, answer = connection.execute(probe).fetchall()[0]
        self._last = _Reading(tables, beside, (pipeline, hash_key), probe, answer, time.monotonic())
        return tables

    def unchanged(self, pipeline: Pipeline, hash_key: str | None, head: Manifest) -> Tables | None:
        """The last reading, with the present visibility, if another would show the same.

        A reading also goes by the head's definitions. So it counts only once the head has its own.
        """
        last = self._last
        if not last or time.monotonic() - last.at > TRUST_SECONDS:
            return None
        tables = last.tables
        if last.given != (pipeline, hash_key) or tables.taken_out != head.taken_out:
            return None
        if not tables.definitions == last.beside == head.definitions:
            return None
        snapshot, answer = self._connection.execute(last.probe).fetchall()[0]
        if answer != last.answer:
            return None
        return replace(tables, visibility=Visibility.parse(snapshot))

    def check_protections(self) -> None:
        """Call this when another task may have had the slot, and so have changed their record."""
        if self._last and self._last.tables.protections != protections.read(self._log):
            self._last = None

    def _probe(self, tables: Tables) -> str:
        def array(oids: frozenset[int]) -> str:
            return literal(f"{{{','.join(map(str, oids))}}}") + "::oid[]"

        relations, types = array(tables.relations), array(tables.types)
        rows = [each.format(relations=relations, types=types) for each in _ROWS]
        rows += ["pg_publication_namespace"] if major(self._connection) >= 15 else []
        rows += [name for (name,) in self._connection.execute(_PGLOGICAL)]
        return _PROBE.format(" UNION ALL SELECT xmin FROM ".join(rows))
