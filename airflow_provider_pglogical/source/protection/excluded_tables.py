"""Keep a table out whose entry in `exclude_tables` is misspelt, or no longer has its name."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.log.protections import Protected, ProtectedRelation
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.source.matching import Exclusion
from airflow_provider_pglogical.source.protection import memory, near_misses, provenance
from airflow_provider_pglogical.source.protection.provenance import Selected

_MEMBERS = """
    WITH RECURSIVE tree (root, oid) AS (
        SELECT oid, oid FROM unnest(%s::oid[]) oid
        UNION SELECT root, inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid
    )
    SELECT root, oid::text, nspname, relname,
           ARRAY(SELECT attname::text FROM pg_attribute
                 WHERE relkind = 'p' AND attrelid = oid AND attnum > 0 AND NOT attisdropped
                 ORDER BY attnum) AS columns
    FROM tree JOIN pg_class USING (oid)
    JOIN LATERAL (SELECT nspname FROM pg_namespace n WHERE n.oid = relnamespace) n ON true
"""


class Obstacle(NamedTuple):
    """Why a selected table waits."""

    message: str
    is_certain: bool  # that the table is meant, so that the log must not keep its changes either


def protect(
    connection: Connection,
    tables: Sequence[Selected],
    selection: Selection,
    exclusions: Sequence[Exclusion],
    record: Protected,
) -> tuple[dict[int, Obstacle], Protected]:
    """The selected tables that must wait, by their OIDs, and the new record."""
    matched = {*record.matched, *(each.text for each in exclusions if each.tables)}
    obstacles: dict[int, Obstacle] = {}
    for each in exclusions:
        obstacles.update(_near_misses(each, tables, selection.named, each.text in matched))
    relations, selected = dict(record.relations), {str(table.oid) for table in tables}
    lasting = {n: e for each in exclusions if not each.is_temporary for n, e in each.tables.items()}
    for row in connection.execute(_MEMBERS, [list(lasting)]) if lasting else ():
        if row.oid not in selected:
            name, root = str(TableName(row.nspname, row.relname)), str(lasting[row.root])
            relations[row.oid] = ProtectedRelation(name, (), root, all_columns=tuple(row.columns))
    for table, origin in provenance.origins(tables, relations):
        if origin.excluded_as and (table.is_recent or {*origin.all_columns} == {*table.attnums}):
            inherited = ProtectedRelation(str(table.name), excluded_as=origin.excluded_as)
            relations.setdefault(str(table.oid), inherited)
    idle = next((each.text for each in exclusions if each.is_idle), None)
    for table in (each for each in tables if str(each.oid) in relations):
        known, named = relations.pop(str(table.oid)), table.name in selection.named
        if known.excluded_as in table.lineage:  # its entry has been taken out, or is misspelt now
            if idle and not named:
                obstacles.setdefault(table.oid, Obstacle(_may_mean(idle, table), True))
            if idle or table.oid in obstacles:
                relations[str(table.oid)] = known
        elif not memory.is_released(known, table.name, selection):
            waiting = memory.waits_as(table.name, selection)
            relations[str(table.oid)] = replace(known, waits_as=waiting)
            copied = "take it out of there again after one run" if named else "list it in tables"
            message = (
                f"It holds the rows of {known.excluded_as}, which exclude_tables kept out. Put "
                f"{table.name} in exclude_tables. To have it copied, {copied}."
            )
            obstacles[table.oid] = Obstacle(message, True)
    return obstacles, Protected(relations, tuple(sorted(matched)))


def _near_misses(
    entry: Exclusion, tables: Sequence[Selected], named: Collection[TableName], has_matched: bool
) -> Iterator[tuple[int, Obstacle]]:
    pattern = entry.pattern
    if entry.matches and not pattern.wildcards:
        message = (
            f"exclude_tables has its partition {entry.text}, but a table is copied with all its "
            "partitions. Exclude the whole table, or remove that entry."
        )
        roots = (table for table in tables if pattern.name in table.members.values())
        yield from ((table.oid, Obstacle(message, False)) for table in roots)
        return
    tables = [table for table in tables if table.name not in named]
    names = {table.oid: [table.name] for table in tables}
    meant = alike = near_misses.but_for_case(pattern, names)
    has_schema = any(map(pattern.matches_schema, entry.schemas))
    if entry.is_idle and not (has_matched or (pattern.whole_schemas and has_schema)):
        # A bare word may be meant as a schema, and a schema that is missing may be any.
        schemas = {e for e in entry.schemas if pattern.matches_schema(e) or e == pattern.table}
        new = {e.oid for e in tables if e.is_new and (e.name.schema in schemas or not schemas)}
        meant = near_misses.nearest_tables(pattern, names) or new
    for table in (each for each in tables if each.oid in meant):
        yield table.oid, Obstacle(_may_mean(entry.text, table), bool(alike))


def _may_mean(entry: str, table: Selected) -> str:
    return (
        f"exclude_tables has {entry}, which does not match it, but may mean it. Correct or remove "
        f"that entry. If the table is to be copied, list {table.name} in tables."
    )
