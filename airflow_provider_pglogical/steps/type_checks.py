"""What `check` says of the types that lakes will get."""

import logging
from collections.abc import Container, Iterator

import psycopg

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.plan import planner
from airflow_provider_pglogical.plan.lake_columns import roomy_decimal, with_stored_types
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.postgres.connection import Connection, one_snapshot, scalar
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.source import table_reader

logger = logging.getLogger(__name__)


def problems(bound: BoundPipeline) -> Iterator[str]:
    pipeline, head = bound.pipeline, bound.log.find_head()
    with bound.source.connect() as connection:
        for name in pipeline.type_map:
            if not _is_type(connection, name):
                yield f"type_map has {name!r}, which is not a type of the source. Correct it."
        with one_snapshot(connection):
            cover = table_reader.publisher(connection, pipeline, bound.log).planned
            tables = table_reader.read(connection, pipeline, bound.log, cover).definitions
    texts: dict[str, dict[str, None]] = {}
    for sink in (
        each for each in pipeline.sinks if each.typed and mode_of(each).has_source_columns
    ):
        marks = receipts.read(bound.log, sink).watermarks if head else {}
        wanted = planner.layouts(sink, pipeline.selection, tables.values()).usable
        for name, layout in wanted.items():
            mark, table = marks.get(name), tables[name]
            stored = with_stored_types(layout, mark.layout, table) if mark else layout
            if columns := _numbers_as_text(stored, table):
                texts.setdefault(name, {}).update(dict.fromkeys(columns))
    for name, numbers in texts.items():
        logger.warning(
            "%s: Its columns %s are numbers that a lake has as strings, where 9.5 exceeds 10.25. "
            "To have decimals, use Table(%r, column_types=%r). That rewrites the table.",
            *(name, ", ".join(numbers), name, _as_decimals(tables[name], numbers)),
        )


def _numbers_as_text(layout: Layout, table: Definition) -> list[str]:
    """A key is spared, since it is rather joined on than added up, and must stay exact."""
    return [
        table.by_attnum[field.attnum].name
        for field in layout.source_fields
        if field.base_oid in (oids.NUMERIC, oids.MONEY)
        and field.natural
        and "string" in field.type
        and field.attnum not in layout.key
    ]


def _as_decimals(table: Definition, names: Container[str]) -> dict[str, str]:
    return {c.name: roomy_decimal(c) for c in table.mirrored if c.name in names}


def _is_type(connection: Connection, name: str) -> bool:
    """A name without a schema may be of any."""
    query = "SELECT to_regtype(%s) IS NOT NULL OR EXISTS (SELECT FROM pg_type WHERE typname = %s)"
    try:
        return bool(scalar(connection, query, name, name.lower()))
    except (psycopg.ProgrammingError, psycopg.DataError):
        return False
