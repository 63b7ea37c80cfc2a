"""Recognise a new table that was a protected one's partition, or had its name, between captures."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log.protections import ProtectedColumn, ProtectedRelation
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.source.protection.near_misses import Selected

# A table's own key is NO INHERIT. One that came from a partitioned table stays inheritable.
_KEY_WAS_INHERITED = """
    SELECT conrelid FROM pg_constraint
    WHERE conrelid = ANY(%s::oid[]) AND contype IN ('p', 'u') AND NOT connoinherit
"""


def detached(connection: Connection, oids: Collection[int]) -> set[int]:
    """Those of these tables that the catalog shows to have been partitions, of whatever table."""
    rows = connection.execute(_KEY_WAS_INHERITED, [list(oids)]) if oids else ()
    return {row.conrelid for row in rows}


def roots(
    tables: Iterable[Selected], relations: Mapping[str, ProtectedRelation]
) -> list[ProtectedRelation]:
    """The tables that a new one may come from. The protected ones come first."""
    others = (table for table in tables if table.sheds_tables and str(table.oid) not in relations)
    return [
        *(relation for relation in relations.values() if relation.all_columns),
        *(ProtectedRelation(str(each.name), all_columns=tuple(each.attnums)) for each in others),
    ]


def likely_root(table: Selected, roots: Iterable[ProtectedRelation]) -> ProtectedRelation | None:
    """The table that it most likely comes from, if there is any sign of one."""

    def likeness(root: ProtectedRelation) -> tuple[int, bool]:
        same_schema = TableName.parse(root.name).schema == table.name.schema
        return -len(table.attnums.keys() ^ root.all_columns), same_schema

    suspected = table.is_recent or table.was_partition
    if not (suspected and (root := max(roots, key=likeness, default=None))):
        return None
    return root if table.was_partition or likeness(root) == (0, True) else None


def inherited(table: Selected, roots: Iterable[ProtectedRelation]) -> ProtectedRelation | None:
    """The protected columns of that table."""
    if (root := likely_root(table, roots)) is None:
        return None
    columns = [column for column in root.columns if column.present_name]
    if table.is_recent:  # its columns may have been renamed since
        found = [_in_its_place(column, root, table) for column in columns]
    else:
        found = [column for column in columns if column.present_name in table.attnums]
    return ProtectedRelation(str(table.name), tuple(found)) if found else None


def _in_its_place(
    column: ProtectedColumn, root: ProtectedRelation, table: Selected
) -> ProtectedColumn:
    if column.present_name in table.attnums:
        return column
    place = (*root.all_columns, column.present_name).index(column.present_name)
    return replace(column, present_name=[*table.attnums][: place + 1][-1])
