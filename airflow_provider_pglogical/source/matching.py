"""What the entries of `tables` and `exclude_tables` match, and which of them match nothing."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from airflow_provider_pglogical.config.names import TableName, TablePattern
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.selection import COLUMN_OPTIONS, Selection, Table
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.protocol.identifiers import spell
from airflow_provider_pglogical.source.catalog import CHUNKS_SCHEMA, inheritance

_RELATIONS = """
    SELECT c.oid, nspname, relname, relkind IN ('r', 'p') AND NOT relispartition AS is_table,
           relispartition AS is_partition
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = ANY(%s) AND relkind IN ('r', 'p', 'v', 'm', 'f')
"""


class Exclusion(NamedTuple):
    """An entry of `exclude_tables`, with what it matches."""

    text: str
    pattern: TablePattern
    matches: bool
    tables: dict[int, TableName]  # by OID: its matches, apart from partitions
    schemas: Collection[str]  # all that the database has

    @property
    def is_temporary(self) -> bool:
        """Whether it is like `public.*_tmp`, whose tables come, go, and are renamed into place."""
        partial = not (self.pattern.whole_schemas or self.pattern.one_table_per_schema)
        return partial and any(map(self.pattern.matches_schema, self.schemas))

    @property
    def is_idle(self) -> bool:
        return not (self.matches or self.is_temporary)


def find_tables(
    connection: Connection, selection: Selection
) -> tuple[dict[str, int], dict[str, str]]:
    """The selected tables' OIDs, and why each of the other listed names is not among them."""
    schemas = _schemas(connection)
    relations = _relations(connection, selection.patterns, schemas)
    found = {name: r.oid for name, r in relations.items() if r.is_table and selection.options(name)}
    for child, ancestors in inheritance(connection).items():
        names = [str(each.name) for each in ancestors]
        if child.name.schema != CHUNKS_SCHEMA and selection.options(child.name, names):
            found[child.name] = child.oid
    refused = {
        str(name): "It is a view, a foreign table or a partition. List a table, or the root."
        if name in relations
        else "There is no such table in this database. Check its spelling and quoting."
        for name in selection.named
        if name not in found
    }
    for pattern in selection.patterns:
        if pattern.wildcards and pattern.one_schema and pattern.schema not in schemas:
            refused[str(pattern)] = "There is no such schema. Check its spelling and quoting."
    return {str(name): oid for name, oid in sorted(found.items())}, refused


def exclusions(connection: Connection, selection: Selection) -> list[Exclusion]:
    if not selection.excluded:
        return []
    schemas, found = _schemas(connection), []
    relations = _relations(connection, selection.excluded_patterns, schemas)
    for text, pattern in zip(selection.excluded, selection.excluded_patterns, strict=True):
        own = {name: row for name, row in relations.items() if pattern.matches(name)}
        tables = {row.oid: name for name, row in own.items() if not row.is_partition}
        found.append(Exclusion(text, pattern, bool(own), tables, schemas))
    return found


def unmatched(
    connection: Connection, pipeline: Pipeline, selected: Mapping[str, Definition]
) -> Iterator[str]:
    """A line for each pattern, exclusion or column that matches nothing, and so may be misspelt."""
    tables = {TableName.parse(name): definition for name, definition in selected.items()}
    selection, schemas = pipeline.selection, _schemas(connection)
    for entry, own in _patterns(selection, tables):
        pattern = entry.pattern
        # One schema may well be empty, and one that is missing is refused.
        excused = pattern.one_schema and (pattern.whole_schemas or pattern.schema not in schemas)
        if not (own or excused):
            yield f"tables has {entry.name}, which selects no table. Correct or remove it."
        yield from _unmatched_columns(entry, entry.name, own)
    for each in exclusions(connection, selection):
        if each.matches and not each.tables:
            yield (
                f"exclude_tables has {each.text}, which matches partitions only. A partition is "
                "copied with its table. Exclude the whole table, or remove this entry."
            )
        elif each.is_idle:
            whole = each.pattern.whole_schemas
            names = {f"{spell(name.schema)}.*" if whole else str(name) for name in tables}
            yield (
                f"exclude_tables has {each.text}, which matches no table."
                f"{_nearest(str(each.pattern), names)} Correct or remove it."
            )
    wide = [pattern for pattern in selection.patterns if pattern.wildcards]
    for sink in pipeline.sinks:
        for entry, own in _patterns(sink.picked, tables):
            # A schema may well be empty, if the pipeline will take the tables that it gets.
            schema = entry.pattern.schema
            awaited = schema in schemas and any(pattern.matches_schema(schema) for pattern in wide)
            if not (own or (entry.pattern.whole_schemas and awaited)):
                yield (
                    f"tables of sink {sink.name} has {entry.name}, which selects none of the "
                    "pipeline's tables. Correct or remove it."
                )
            yield from _unmatched_columns(entry, f"{entry.name} in sink {sink.name}", own)


def _patterns(
    selection: Selection, tables: Mapping[TableName, Definition]
) -> Iterator[tuple[Table, list[Definition]]]:
    for entry in (each for each in selection.tables if each.is_pattern):
        yield entry, [table for name, table in tables.items() if entry.pattern.matches(name)]


def _unmatched_columns(entry: Table, title: str, tables: Collection[Definition]) -> Iterator[str]:
    known = {column.name for table in tables for column in table.mirrored}
    known |= {name for table in tables for name, attnum in table.excluded.items() if attnum}
    for option in COLUMN_OPTIONS if tables else ():
        for name in (each for each in getattr(entry, option) if each not in known):
            names = {column.name for table in tables for column in table.columns}
            yield (
                f"{option} of {title} names {name!r}, which none of its tables "
                f"has.{_nearest(name, names)} Correct or remove it."
            )


def _nearest(text: str, copied: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(text, sorted(copied), n=1, cutoff=0)
    return f" The nearest that is copied is {nearest[0]}." if nearest else ""


def _schemas(connection: Connection) -> set[str]:
    return {row.nspname for row in connection.execute("SELECT nspname FROM pg_namespace")}


def _relations(
    connection: Connection, patterns: Collection[TablePattern], schemas: Iterable[str]
) -> dict[TableName, Any]:
    """The tables, partitions and views in those of `schemas` that these patterns reach."""
    reached = [name for name in schemas if any(each.matches_schema(name) for each in patterns)]
    return {TableName(r.nspname, r.relname): r for r in connection.execute(_RELATIONS, [reached])}
