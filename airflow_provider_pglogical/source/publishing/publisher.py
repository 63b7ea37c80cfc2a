"""What makes the server send a table's changes: a publication, or a pglogical replication set."""

import abc
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Identity, Relisted
from airflow_provider_pglogical.log.log import RELISTED, Log
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.source.catalog import CatalogColumn, Class
from airflow_provider_pglogical.source.problems import Problem


class Coverage(NamedTuple):
    """How one leaf is published."""

    version: str = ""
    columns: frozenset[str] | None = None
    row_filter: str | None = None
    via_root: bool = False
    generated: bool = False  # stored generated columns are sent
    listed: bool = False  # by its own name, in a publication
    problem: Problem | None = None
    membership: str = ""  # like `version`, but blind to a change of owner
    unpublished: bool = False  # that is the whole problem
    misfit: str | None = None  # why its `where` is not in force
    filter_columns: frozenset[str] = frozenset()  # of its `where`
    sends_edits: bool = False  # updates or deletes
    sends_truncations: bool = True
    lists_identity: bool = False  # a column list must have the identity, even for inserts only
    allows_full: bool = True  # the plugin can follow REPLICA IDENTITY FULL

    def sends(self, column: CatalogColumn) -> bool:
        listed = self.columns is None or column.name in self.columns
        return listed and (not column.generated or (column.generated == "s" and self.generated))


Cover = Callable[[Sequence[Class], Table], Coverage]  # takes a leaf's ancestry, and the options


class Wanted(NamedTuple):
    """A table to publish, with its column list and its row filter if it is to have them."""

    definition: Definition
    columns: frozenset[str] | None
    where: str | None
    identities: Mapping[str, set[str]]  # the columns of each leaf's replica identity, by its name
    problem: Problem | None = None  # the definition's, in its parts


class Command(NamedTuple):
    """SQL that is run as one transaction."""

    sql: str
    extends: Definition | None = None  # it does nothing but add to this table's column list
    filters: tuple[tuple[int, str], ...] = ()  # the relations that it lists with a `where`

    @classmethod
    def joined(cls, commands: Sequence["Command"]) -> "Command":
        filters = tuple(pair for each in commands for pair in each.filters)
        return cls(";\n".join(each.sql for each in commands), None, filters)


def inserts_name(pipeline: str) -> str:
    """Of the publication or set for append-only tables. No pipeline's name has a hyphen."""
    fitting = (
        pipeline if len(pipeline) <= 55 else f"{pipeline[:46]}-{zlib.crc32(pipeline.encode()):08x}"
    )
    return f"{fitting}-inserts"


class Publisher(abc.ABC):
    """The publications, or the replication sets, that a pipeline reads.

    Unless others are named, the pipeline has its own, which follows its `tables`. Append-only
    tables are in a second one, without updates and deletes, which is made when it is first needed.
    """

    noun: ClassVar[str]
    blocks_writers: ClassVar[bool] = False  # while a table is being added

    def __init__(
        self, connection: Connection, pipeline: Pipeline, named: Sequence[str], log: Log
    ) -> None:
        self.connection, self._log, identity = connection, log, log.find_identity()
        self.names = tuple(named) or (pipeline.name,)
        self.inserts = inserts_name(pipeline.name)
        self._named = bool(named)
        self._all_names = list(named) or [pipeline.name, self.inserts]
        self.owned = not named and (identity.owns_publication if identity else not self.existing())

    def existing(self) -> set[str]:
        """Those of `names` that the database has."""
        return self.present() & set(self.names)

    @abc.abstractmethod
    def present(self) -> set[str]:
        """Like `existing`, but with the one for append-only tables."""

    @abc.abstractmethod
    def problems(self, tables: Sequence[Definition]) -> list[str]:
        """What stands in the way of publishing these tables, with the SQL for a DBA."""

    @abc.abstractmethod
    def cover(self) -> Cover:
        """How tables are published now."""

    @abc.abstractmethod
    def planned(self, ancestry: Sequence[Class], options: Table) -> Coverage:
        """How the pipeline's own would publish a table."""

    @abc.abstractmethod
    def drop(self, name: str, identity: Identity) -> None:
        """Drop one of the pipeline's own."""

    @abc.abstractmethod
    def _members(self) -> list[Any]:
        """The catalog's rows that list a relation.

        Each has its `home`'s name, the `relid`, its xmin as `version`, its `columns`, and the
        `where` that it was made from as `declared`.
        """

    @abc.abstractmethod
    def _preparations(self, with_inserts: bool) -> Iterator[str]:
        """The SQL that makes what is missing of the pipeline's own."""

    @abc.abstractmethod
    def _addition(self, home: str, table: TableName, columns: list[str], where: str | None) -> str:
        """The SQL that lists a relation."""

    @abc.abstractmethod
    def _removal(self, member: Any) -> str:
        """The SQL that takes one of `_members` out."""

    def lacks_node(self) -> bool:
        return False

    def filter_problems(self, tables: Sequence[Wanted]) -> dict[str, str]:
        """Why these tables' `where` must not be published, by table. Nothing is changed."""
        return {}

    def is_dormant(self) -> bool:
        """Whether the one for append-only tables is there, but waits for `wake`."""
        return False

    def wake(self) -> None:  # noqa: B027
        """Call this only if all that the slot has yet to send began after `is_dormant` said so."""

    def commands(self, tables: Sequence[Wanted], leave: Sequence[Definition]) -> list[Command]:
        """The SQL that makes the pipeline's own hold `tables`, and leaves `leave` as they are."""
        with_inserts = any(each.definition.append_only for each in tables)
        commands = [Command(sql) for sql in self._preparations(with_inserts)]
        wanted = {oid for each in tables for oid in each.definition.places.values()}
        # Whatever else is wrong with an append-only table, its updates must not be published.
        left = {oid: table.append_only for table in leave for oid in table.places.values()}
        members = defaultdict(list)
        for row in self._members():
            if row.relid in wanted:
                members[row.relid].append(row)
            elif row.relid not in left or (left[row.relid] and row.home == self.names[0]):
                commands.append(Command(self._removal(row)))
        for each in tables:
            table = each.definition
            leaves = {leaf.oid: leaf.name for leaf in table.leaves}
            if self.blocks_writers:  # so it takes one leaf at a time
                for oid, name in leaves.items():
                    commands += self._listing(each, {oid: name}, members[oid])
            else:  # a root's filter needs publish_via_partition_root, which would hide the leaves
                rows = [row for oid in {table.oid: table.name} | leaves for row in members[oid]]
                names = leaves if each.where else {table.oid: table.name}
                commands += self._listing(each, names, rows)
        return commands

    def _listing(self, wanted: Wanted, names: dict[int, str], members: list[Any]) -> list[Command]:
        """What replaces `members` by rows that list these relations as wanted, unless they do."""
        table, where, home = wanted.definition, wanted.where, self._home(wanted.definition)
        columns = set(wanted.columns or ()) if self._has_column_lists else set()
        alike = [r for r in members if r.relid in names and (r.home, r.declared) == (home, where)]
        kept = {row.relid: row for row in alike if set(row.columns or ()) == columns}
        new = sorted(names.keys() - kept.keys())
        sql = [self._removal(row) for row in members if row is not kept.get(row.relid)]
        sql += [
            self._addition(home, TableName.parse(names[n]), sorted(columns), where) for n in new
        ]
        old = alike[0].columns if len(alike) == len(members) == 1 else None
        extends = table if old and set(old) < columns else None
        filters = tuple((oid, where) for oid in new if where)
        return [Command("; ".join(sql), extends, filters)] if sql else []

    def _home(self, table: Definition) -> str:
        return self.inserts if table.append_only else self.names[0]

    @property
    def _has_column_lists(self) -> bool:
        return True

    def _member_version(self, oid: int) -> str | None:
        return next((row.version for row in self._members() if row.relid == oid), None)

    def run(self, command: Command) -> None:
        """A longer column list is a new row in the catalog, like one for a table that was taken
        out for a time. So the log is told which row it continues, before that can be seen."""
        if (table := command.extends) is None:
            self.connection.execute(command.sql)
            return
        with self.connection.transaction():
            name = TableName.parse(table.name).sql
            self.connection.execute(f"LOCK ONLY {name} IN SHARE UPDATE EXCLUSIVE MODE")
            old = self._member_version(table.oid)
            self.connection.execute(command.sql)
            if old:
                new = f"{table.oid}@{self._member_version(table.oid)}"
                self._first_versions[new] = self._first_version(table.oid, old)
                self._log.put(RELISTED, Relisted(self._first_versions))

    def _first_version(self, oid: int, version: str) -> str:
        """Of the row that listed a table, before the pipeline added columns to it."""
        return self._first_versions.get(f"{oid}@{version}", version)

    @cached_property
    def _first_versions(self) -> dict[str, str]:
        """Ask for these within the catalog's snapshot, and only for a table with a column list."""
        return (self._log.read_replaceable(Relisted, RELISTED) or Relisted()).first_versions
