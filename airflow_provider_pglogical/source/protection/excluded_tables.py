"""Keep a table out whose entry in `exclude_tables` is misspelt, or no longer has its name."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from airflow_provider_pglogical.config.names import TableName, TablePattern
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.log.protections import Protected, ProtectedRelation
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.source.catalog import all_schemas, find_relations
from airflow_provider_pglogical.source.protection import columns, former_partitions, near_misses
from airflow_provider_pglogical.source.protection.near_misses import Selected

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
    certain: bool  # that the table is meant, so that the log must not keep its changes either


class ExcludedTables:
    """What `exclude_tables` matches now, what it has matched before, and what it may have meant."""

    def __init__(
        self,
        connection: Connection,
        tables: Sequence[Selected],
        selection: Selection,
        record: Protected,
    ) -> None:
        self._tables, self._selection = tables, selection
        self._schemas = all_schemas(connection) if selection.excluded else set()
        patterns = dict(zip(selection.excluded, selection.excluded_patterns, strict=True))
        found = find_relations(connection, patterns.values(), self._schemas) if patterns else {}
        self._matched, self._relations = set(record.matched), dict(record.relations)
        self.names: list[TableName] = []
        self.obstacles: dict[int, Obstacle] = {}
        self._idle: list[str] = []
        lasting: dict[int, TableName] = {}
        for text, pattern in patterns.items():
            own = {n: row for n, row in found.items() if pattern.matches(n)}
            whole = {row.oid: name for name, row in own.items() if not row.is_partition}
            self.names += whole.values()
            if whole:
                self._matched.add(text)
            if not awaits_tables(pattern, self._schemas):
                lasting |= whole
                self._idle += [] if own else [text]
            self.obstacles |= self._near_misses(text, pattern, own)
        selected = {str(table.oid) for table in tables}
        for row in connection.execute(_MEMBERS, [list(lasting)]) if lasting else ():
            if row.oid not in selected:
                name, root = str(TableName(row.nspname, row.relname)), str(lasting[row.root])
                self._relations[row.oid] = ProtectedRelation(
                    name, excluded_as=root, all_columns=tuple(row.columns)
                )
        self._note_former_partitions()
        self.obstacles |= self._moved()

    @property
    def record(self) -> Protected:
        return Protected(self._relations, tuple(sorted(self._matched)))

    def _note_former_partitions(self) -> None:
        roots = former_partitions.roots(self._tables, self._relations)
        for table in (each for each in self._tables if not each.sheds_tables):
            root = former_partitions.likely_root(table, roots)
            if (
                root
                and root.excluded_as
                and (table.is_recent or {*root.all_columns} == {*table.attnums})
            ):
                relation = ProtectedRelation(str(table.name), excluded_as=root.excluded_as)
                self._relations.setdefault(str(table.oid), relation)

    def _moved(self) -> Iterator[tuple[int, Obstacle]]:
        for table in self._tables:
            if (known := self._relations.pop(str(table.oid), None)) is None:
                continue
            doubt, named = self.obstacles.get(table.oid), table.name in self._selection.named
            if known.excluded_as in set(map(str, table.lineage)):  # its entry has been taken out
                if doubt or self._idle:
                    self._relations[str(table.oid)] = known
                if self._idle and not (doubt or named):
                    yield table.oid, Obstacle(_may_mean(self._idle[0], table), certain=True)
            elif not columns.is_released(known, table.name, self._selection):
                waiting = columns.waits_as(table.name, self._selection)
                self._relations[str(table.oid)] = replace(known, waits_as=waiting)
                copied = (
                    "take it out of there again after one run" if named else "list it in tables"
                )
                message = (
                    f"It holds the rows of {known.excluded_as}, which exclude_tables kept out. Put "
                    f"{table.name} in exclude_tables. To have it copied, {copied}."
                )
                yield table.oid, Obstacle(message, certain=True)

    def _near_misses(
        self, text: str, pattern: TablePattern, matching: Mapping[TableName, Any]
    ) -> Iterator[tuple[int, Obstacle]]:
        named = set(self._selection.named)
        tables = [table for table in self._tables if table.name not in named]
        if matching and not pattern.wildcards:
            for table in (e for e in self._tables if pattern.name in e.members.values()):
                message = (
                    f"exclude_tables has its partition {text}, but a table is copied with all its "
                    "partitions. Exclude the whole table, or remove that entry."
                )
                yield table.oid, Obstacle(message, certain=False)
            return
        roots = [table._replace(members={table.oid: table.name}) for table in tables]
        alike = [
            table for table in roots if near_misses.matches_but_for_case(pattern, [table.name])
        ]
        empty_schema = pattern.whole_schemas and any(map(pattern.matches_schema, self._schemas))
        is_right = matching or text in self._matched or empty_schema
        meant = alike
        if not (alike or is_right or awaits_tables(pattern, self._schemas)):
            meant = near_misses.resembling(pattern, roots) or self._new(pattern, roots)
        yield from ((e.oid, Obstacle(_may_mean(text, e), certain=bool(alike))) for e in meant)

    def _new(self, pattern: TablePattern, tables: Sequence[Selected]) -> list[Selected]:
        """A bare word may be meant as a schema, and a schema that is missing may be any."""
        schemas = {e for e in self._schemas if pattern.matches_schema(e) or e == pattern.table}
        return [e for e in tables if e.is_new and (e.name.schema in schemas or not schemas)]


def _may_mean(entry: str, table: Selected) -> str:
    return (
        f"exclude_tables has {entry}, which does not match it, but may mean it. Correct or remove "
        f"that entry. If the table is to be copied, list {table.name} in tables."
    )


def awaits_tables(pattern: TablePattern, schemas: Collection[str]) -> bool:
    """Whether it is like `public.*_tmp`, whose tables come and go, and are renamed into place."""
    partial = not (pattern.whole_schemas or pattern.one_table_per_schema)
    return partial and any(map(pattern.matches_schema, schemas))
