"""Recognise a new table that was a partition of a protected one, though no capture saw that."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from airflow_provider_pglogical.log.protections import ProtectedColumn, ProtectedRelation
from airflow_provider_pglogical.names import TableName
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
    """The partitioned tables that are protected or selected. The protected ones come first."""
    others = (table for table in tables if table.is_partitioned and str(table.oid) not in relations)
    return [
        *(relation for relation in relations.values() if relation.partitioned),
        *(ProtectedRelation(str(each.name), partitioned=tuple(each.attnums)) for each in others),
    ]


def inherited(table: Selected, roots: Iterable[ProtectedRelation]) -> ProtectedRelation | None:
    """The protections of the partitioned table that it most likely comes from, if there is one."""

    def likeness(root: ProtectedRelation) -> tuple[int, bool]:
        same_schema = TableName.parse(root.name).schema == table.name.schema
        return -len(table.attnums.keys() ^ root.partitioned), same_schema

    suspected = table.is_recent or table.was_partition
    if not (suspected and (root := max(roots, key=likeness, default=None))):
        return None
    columns = [column for column in root.columns if column.present_name]
    by_name = [column for column in columns if column.present_name in table.attnums]
    alike = likeness(root) == (0, True)
    if table.is_recent and table.was_partition:  # its columns may have been renamed since
        found = [_in_its_place(column, root, table) for column in columns]
    else:
        found = by_name if table.was_partition or (table.is_recent and alike) else []
    return ProtectedRelation(str(table.name), tuple(found)) if found else None


def _in_its_place(
    column: ProtectedColumn, root: ProtectedRelation, table: Selected
) -> ProtectedColumn:
    if column.present_name in table.attnums:
        return column
    place = (*root.partitioned, column.present_name).index(column.present_name)
    return replace(column, present_name=[*table.attnums][: place + 1][-1])
