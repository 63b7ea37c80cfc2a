"""Bring the log's record of protected relations in line with the catalog."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import EXCLUDE, Selection
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.protections import (
    Protected,
    ProtectedColumn,
    ProtectedRelation,
    Protections,
)
from airflow_provider_pglogical.postgres.connection import Connection

_RELATIONS = """
    SELECT c.oid::text, nspname, relname,
           (SELECT jsonb_object_agg(attname, attnum) FROM pg_attribute
            WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS attnums
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'f') AND (c.oid = ANY(%s::oid[]) OR relname = ANY(%s))
"""


def with_last_capture(
    record: Protected, selection: Selection, earlier: Iterable[Definition], *, exclusions: bool
) -> Protected:
    """Add what the entries say of the tables under the names that the last capture saw.

    So a protection holds even if its table was renamed just before it was declared, or before an
    earlier release had recorded it. `exclusions` says that they made `Definition.excluded`.
    """
    relations, matched = dict(record.relations), set(record.matched)
    for table in earlier:
        matched |= {e.name for e in selection.protecting(TableName.parse(table.name))}
        if not (columns := list(_protected(table, selection, exclusions))):
            continue
        for oid, name in {table.oid: table.name, **{e.oid: e.name for e in table.leaves}}.items():
            known = relations.get(str(oid), ProtectedRelation(name))
            names = {name for each in known.columns for name in (each.name, each.present_name)}
            new = (each for each in columns if names.isdisjoint([each.name, each.present_name]))
            own = (each if oid == table.oid else replace(each, attnum=0) for each in new)
            relations[str(oid)] = replace(known, columns=(*known.columns, *own))
    return Protected(relations, tuple(sorted(matched)))


def with_last_exclusions(
    record: Protected, selection: Selection, earlier: Iterable[Definition]
) -> Protected:
    """Likewise, the tables that `exclude_tables` has under the names that the last capture saw."""
    relations = {
        str(table.oid): ProtectedRelation(table.name, excluded_as=table.name)
        for table in earlier
        if selection.excludes(TableName.parse(table.name))
    }
    return replace(record, relations=relations | record.relations)


def _protected(
    table: Definition, selection: Selection, exclusions: bool
) -> Iterator[ProtectedColumn]:
    declared = selection.protections(TableName.parse(table.name), table.ancestors)
    excluded = table.excluded if exclusions else {}
    attnums = {column.name: column.attnum for column in table.columns} | excluded
    # While a table waits, its definition also excludes the columns that may have been meant.
    undeclared = {} if table.misfit else dict.fromkeys(excluded, (EXCLUDE, table.name))
    for name, (option, matching) in (undeclared | declared).items():
        if attnum := attnums.get(name):
            column = table.by_attnum.get(attnum)
            yield ProtectedColumn(option, name, matching, attnum, column.name if column else name)


def with_columns(
    record: Protections, columns: Iterable[tuple[Definition, ProtectedColumn]]
) -> Protections:
    """Add columns that the pipeline's entries protect."""
    relations = dict(record.pipeline.relations)
    for table, column in columns:
        known = relations.get(str(table.oid), ProtectedRelation(table.name))
        relations[str(table.oid)] = replace(known, columns=(*known.columns, column))
    return replace(record, pipeline=replace(record.pipeline, relations=relations))


def waits_as(table: TableName, selection: Selection) -> str | None:
    """An entry that is there already does not end the wait: it was written for another table."""
    return None if table in selection.named else str(table)


def is_released(relation: ProtectedRelation, table: TableName, selection: Selection) -> bool:
    """Whether an entry has been added for a table that waited for one."""
    return relation.waits_as == str(table) and table in selection.named


def away(relation: ProtectedRelation) -> ProtectedRelation:
    """Mark a table that is not selected. Removing its entry then does not end its protection."""
    return replace(relation, columns=tuple(replace(c, was_away=True) for c in relation.columns))


def located(connection: Connection, record: Protected, *, same_oids: bool) -> Protected:
    """With today's names and numbers. Where an OID is gone or means nothing, the name counts."""
    if not record.relations:
        return record
    names = [TableName.parse(each.name).table for each in record.relations.values()]
    rows = connection.execute(_RELATIONS, [list(record.relations), names]).fetchall()
    by_name = {_name(row): row for row in rows}
    by_oid = {row.oid: row for row in rows if same_oids}
    relations = {}
    for oid, relation in record.relations.items():
        if row := by_oid.get(oid):
            relations[oid] = _updated(relation, row)
        elif row := by_name.get(relation.name):
            unnumbered = tuple(replace(column, attnum=0) for column in relation.columns)
            relations.setdefault(row.oid, _updated(replace(relation, columns=unnumbered), row))
    return replace(record, relations=relations)


def _updated(relation: ProtectedRelation, row: Any) -> ProtectedRelation:
    attnums: Mapping[str, int] = row.attnums or {}
    names = {attnum: name for name, attnum in attnums.items()}
    columns = (
        replace(column, attnum=attnum, present_name=names.get(attnum, ""))
        for column in relation.columns
        if (attnum := column.attnum or attnums.get(column.present_name))
    )
    return replace(relation, name=_name(row), columns=tuple(columns))


def _name(row: Any) -> str:
    return str(TableName(row.nspname, row.relname))
