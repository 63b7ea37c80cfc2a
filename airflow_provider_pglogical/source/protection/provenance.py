"""Where each selected table comes from: the last capture, or another table.

Between two captures, a partition can be made, filled and detached, and a table can be replaced
twice. The result has no record of its own, and takes that of the table that it looks like.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.protections import ProtectedColumn, ProtectedRelation
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.source.catalog import Catalog

# A table's own key is NO INHERIT. One that came from a partitioned table stays inheritable.
_KEY_WAS_INHERITED = """
    SELECT conrelid FROM pg_constraint
    WHERE conrelid = ANY(%s::oid[]) AND contype IN ('p', 'u') AND NOT connoinherit
"""


class Selected(NamedTuple):
    """A selected table, as far as its protection depends on the catalog."""

    oid: int
    name: TableName
    members: Mapping[int, TableName]  # itself and its partitions
    ancestors: Collection[str]
    columns: Mapping[int, Mapping[str, int]]  # each member's attnums, by name
    before: Definition | None  # as of the last capture, if that could follow it
    is_new: bool  # no table of its OID or its name was followed then
    is_recent: bool  # it was made since the last capture
    was_partition: bool  # as far as the catalog shows, and the last capture does not
    is_origin: bool  # other tables may have been its partitions, or have had its name

    @property
    def attnums(self) -> Mapping[str, int]:
        return self.columns[self.oid]

    @property
    def lineage(self) -> list[str]:
        return [str(self.name), *self.ancestors]


def selected(
    connection: Connection, catalog: Catalog, earlier: Mapping[str, Definition], generation: int
) -> Iterator[Selected]:
    """The catalog's tables, beside their `earlier` definitions."""
    followed = {name for name, table in earlier.items() if not table.problem}
    numbered = [table for table in earlier.values() if table.generation == generation]
    by_oid = {table.oid: table for table in numbered if not table.problem}
    seen = {oid for table in numbered for oid in table.places.values()}
    last_oid, unseen = max(seen, default=None), list(catalog.trees.keys() - seen)
    rows = connection.execute(_KEY_WAS_INHERITED, [unseen]) if unseen else ()
    detached = {row.conrelid for row in rows}
    for oid, tree in catalog.trees.items():
        root = catalog.classes[oid]
        is_new = oid not in by_oid and str(root.name) not in followed
        is_recent = last_oid is not None and oid > last_oid
        yield Selected(
            oid,
            root.name,
            {member.oid: member.name for member in tree},
            catalog.inherits_from(root),
            {m.oid: {a.name: a.attnum for a in catalog.attributes[m.oid]} for m in tree},
            by_oid.get(oid),
            is_new,
            is_recent,
            was_partition=oid in detached,
            is_origin=root.kind == "p" or (is_recent and not is_new),
        )


def origins(
    tables: Collection[Selected], relations: Mapping[str, ProtectedRelation]
) -> list[tuple[Selected, ProtectedRelation]]:
    """Each table that shows signs of coming from another, with the record of the likeliest one."""
    unprotected = (table for table in tables if table.is_origin and str(table.oid) not in relations)
    candidates = [  # where two are alike, the first wins
        *(relation for relation in relations.values() if relation.all_columns),
        *(ProtectedRelation(str(e.name), all_columns=tuple(e.attnums)) for e in unprotected),
    ]
    suspects = (e for e in tables if (e.is_recent or e.was_partition) and not e.is_origin)
    return [(table, origin) for table in suspects if (origin := _likeliest(table, candidates))]


def _likeliest(table: Selected, others: Iterable[ProtectedRelation]) -> ProtectedRelation | None:
    def likeness(other: ProtectedRelation) -> tuple[int, bool]:
        same_schema = TableName.parse(other.name).schema == table.name.schema
        return -len(table.attnums.keys() ^ other.all_columns), same_schema

    best = max(others, key=likeness, default=None)
    return best if best and (table.was_partition or likeness(best) == (0, True)) else None


def inherited_columns(table: Selected, origin: ProtectedRelation) -> Iterator[ProtectedColumn]:
    """Those of a table's columns that its origin protects."""
    for column in (each for each in origin.columns if each.present_name):
        if column.present_name in table.attnums:
            yield column
        elif table.is_recent and table.attnums:  # it may have been renamed since, in its place
            place = (*origin.all_columns, column.present_name).index(column.present_name)
            yield replace(column, present_name=[*table.attnums][: place + 1][-1])
