"""Entries of any `tables` and of `exclude_tables` that match nothing, and so may be misspelt."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.selection import COLUMN_OPTIONS, Selection, Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.protocol.identifiers import spell
from airflow_provider_pglogical.source.catalog import all_schemas, find_relations
from airflow_provider_pglogical.source.protection.excluded_tables import awaits_tables


def find(
    connection: Connection, pipeline: Pipeline, selected: Mapping[str, Definition]
) -> list[str]:
    tables = {TableName.parse(name): definition for name, definition in selected.items()}
    selection, schemas = pipeline.selection, all_schemas(connection)
    return [
        *_patterns(selection, tables, schemas),
        *_excluded_tables(connection, selection, tables, schemas),
        *(
            text
            for sink in pipeline.sinks
            for text in _sink_patterns(sink, selection, tables, schemas)
        ),
    ]


def _patterns(
    selection: Selection, tables: Mapping[TableName, Definition], schemas: Collection[str]
) -> Iterator[str]:
    for entry in (each for each in selection.tables if each.is_pattern):
        pattern = entry.pattern
        matching = [definition for name, definition in tables.items() if pattern.matches(name)]
        # One schema may well be empty, and one that is missing is refused.
        if not (
            matching
            or (pattern.one_schema and (pattern.whole_schemas or pattern.schema not in schemas))
        ):
            yield f"tables has {entry.name}, which selects no table. Correct or remove it."
        yield from _columns(entry, entry.name, matching)


def _sink_patterns(
    sink: Sink,
    selection: Selection,
    tables: Mapping[TableName, Definition],
    schemas: Collection[str],
) -> Iterator[str]:
    for entry in (each for each in sink.picked.tables if each.is_pattern):
        pattern = entry.pattern
        matching = [definition for name, definition in tables.items() if pattern.matches(name)]
        # A schema may well be empty, if the pipeline will take the tables that it gets.
        awaited = any(
            each.wildcards and each.matches_schema(pattern.schema) for each in selection.patterns
        )
        if not (matching or (pattern.whole_schemas and pattern.schema in schemas and awaited)):
            yield (
                f"tables of sink {sink.name} has {entry.name}, which selects none of the "
                "pipeline's tables. Correct or remove it."
            )
        yield from _columns(entry, f"{entry.name} in sink {sink.name}", matching)


def _columns(entry: Table, title: str, matching: Collection[Definition]) -> Iterator[str]:
    copied = {column.name for table in matching for column in table.mirrored}
    known = copied | {name for table in matching for name, n in table.excluded.items() if n}
    names = {column.name for table in matching for column in table.columns}
    for option in COLUMN_OPTIONS if matching else ():
        for column in getattr(entry, option):
            if column not in known:
                yield (
                    f"{option} of {title} names {column!r}, which none of its tables "
                    f"has.{_nearest(column, names)} Correct or remove it."
                )


def _excluded_tables(
    connection: Connection,
    selection: Selection,
    tables: Collection[TableName],
    schemas: Collection[str],
) -> Iterator[str]:
    relations = find_relations(connection, selection.excluded_patterns, schemas)
    for text, pattern in zip(selection.excluded, selection.excluded_patterns, strict=True):
        matching = [row for name, row in relations.items() if pattern.matches(name)]
        if matching and all(row.is_partition for row in matching):
            yield (
                f"exclude_tables has {text}, which matches partitions only. A partition is copied "
                "with its table. Exclude the whole table, or remove this entry."
            )
        elif not matching and not awaits_tables(pattern, schemas):
            names = {f"{spell(n.schema)}.*" if pattern.whole_schemas else str(n) for n in tables}
            yield (
                f"exclude_tables has {text}, which matches no table."
                f"{_nearest(str(pattern), names)} Correct or remove it."
            )


def _nearest(text: str, copied: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(text, sorted(copied), n=1, cutoff=0)
    return f" The nearest that is copied is {nearest[0]}." if nearest else ""
