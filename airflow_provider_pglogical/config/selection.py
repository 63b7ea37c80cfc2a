"""Which tables a pipeline follows, and with which options."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from airflow_provider_pglogical.config import spelling
from airflow_provider_pglogical.config.names import TableName, TablePattern
from airflow_provider_pglogical.config.validation import check_types, require, require_literal

EXCLUDE, HASH = "exclude_columns", "hash_columns"  # the options that protect a column
COLUMN_OPTIONS = (EXCLUDE, HASH, "untracked_columns")  # each names columns


@dataclass(frozen=True)
class Table:
    """A source table with options, for ``Pipeline(tables=...)`` or a sink's ``tables``.

    :param name: The table as in SQL, such as ``public.orders``; or a pattern, in which ``*`` stands
        for any characters, such as ``tenant_*.orders``. A table takes the options of the narrowest
        entry that matches it, and otherwise of the first.
    :param rename_to: Its name in every sink. For a pattern it has as many ``*``, and each takes the
        text that its counterpart matched: ``tenant_*.orders`` to ``raw.orders_*``.
    :param exclude_columns: Columns that are not copied. Those of a pattern stay out of every
        matching table that has them, whichever entry gives it its other options.
    :param column_types: Types in lake sinks that replace the usual ones, by column, such as
        ``{"total": "decimal(20,4)"}``. A PostgreSQL sink ignores them.
    :param partition_by: How lake sinks partition it: columns, and in Iceberg also ``year(c)``,
        ``month(c)``, ``day(c)``, ``hour(c)`` and ``bucket(n, c)``.
    :param properties: Table properties in lake sinks.
    :param hash_columns: Columns that are stored as an HMAC-SHA256 of their text, under the key of
        the pipeline's ``hash_conn_id``. Those of a pattern are hashed in every matching table that
        has them.
    :param untracked_columns: Columns that a history table changes in place, without a new version.
    :param append_only: Copy only its inserts. It then needs no key and no replica identity.
    :param where: An SQL condition, by which the source filters its rows (15+).
    :param merge_into: The one table that gets its rows, with those of other schemas and pipelines:
        ``tenant_*.orders`` into ``saas.orders``. A ``*`` takes what the table's own name has in its
        place: ``tenant_*.*`` into ``saas.*``. See ``docs/tenants.md``.
    """

    name: str
    _: KW_ONLY
    rename_to: str | None = None
    exclude_columns: Sequence[str] = ()
    column_types: Mapping[str, str] = field(default_factory=dict)
    partition_by: Sequence[str] = ()
    properties: Mapping[str, str] = field(default_factory=dict)
    hash_columns: Sequence[str] = ()
    untracked_columns: Sequence[str] = ()
    append_only: bool = False
    where: str | None = None
    merge_into: str | None = None

    def __post_init__(self) -> None:
        check_types(self)
        if self.where is not None:
            require_literal(f"where of {self.name}", self.where)
        wildcards = self.pattern.wildcards
        if self.rename_to is not None:
            require(
                TablePattern.parse(self.rename_to).wildcards == wildcards,
                f"{self.name} cannot be renamed to {self.rename_to}. Give both names the same "
                "number of *, as in tenant_*.orders and raw.orders_*, so that each table has a "
                "name of its own. For one table with the rows of all, use merge_into.",
            )
        if self.merge_into is not None:
            self._check_merge(TablePattern.parse(self.merge_into))
        self.partitioning()
        is_one_table = self.merge_into and self.pattern.one_table_per_schema
        require(
            is_one_table or not (self.is_pattern and self.column_types),
            f"{self.name} has column_types, which needs one table. Add a Table(...) for it.",
        )
        types = {
            column: spelling.lake_type(kind, f"column {column!r} of {self.name}")
            for column, kind in self.column_types.items()
        }
        object.__setattr__(self, "column_types", types)
        for column in self.hash_columns:
            require(
                types.get(column, "string") == "string",
                f"Column {column!r} of {self.name} is hashed, and so is a string. Take it out of "
                "column_types.",
            )

    def _check_merge(self, merged: TablePattern) -> None:
        require(
            self.rename_to is None,
            f"{self.name} has both rename_to and merge_into. Leave out rename_to, since merge_into "
            "names the table.",
        )
        require(
            merged.one_schema and merged.wildcards == self.pattern.in_schema("").wildcards,
            f"{self.name} cannot be merged into {self.merge_into}, which takes one table of each "
            "schema. Give it no * before the dot, and as many after it as the tables' name has "
            "there, as in tenant_*.* and saas.*.",
        )

    @cached_property
    def pattern(self) -> TablePattern:
        return TablePattern.parse(self.name)

    @property
    def is_pattern(self) -> bool:
        """Whether its name has a wildcard, and so may match any number of tables."""
        return self.pattern.name is None

    @cached_property
    def protections(self) -> dict[str, str]:
        """The option that protects each column. One that is in both is excluded."""
        return dict.fromkeys(self.hash_columns, HASH) | dict.fromkeys(self.exclude_columns, EXCLUDE)

    def is_wider_than(self, other: "Table") -> bool:
        return self.pattern.matches(other.pattern) and not other.pattern.matches(self.pattern)

    def target(self, name: TableName) -> TableName:
        """What `rename_to` or `merge_into` makes of a source table's name."""
        if (to := self.rename_to or self.merge_into) is None:
            return name
        pattern = self.pattern.in_schema(name.schema) if self.merge_into else self.pattern
        target = pattern.renamed(name, TablePattern.parse(to))
        require(
            all(target),
            f"Renaming {self.name} to {to} leaves {name} without a name. Add a "
            "Table(...) for that table.",
        )
        return target

    def partitioning(self) -> list[spelling.PartitionField]:
        return [spelling.partition_field(text) for text in self.partition_by]


@dataclass(frozen=True)
class Selection:
    """A pipeline's `tables`, and its other arguments that say what is copied of them."""

    tables: tuple[Table, ...]
    excluded: tuple[str, ...] = ()
    type_map: Mapping[str, str] = field(default_factory=dict)
    round_decimals: bool = False
    generated_columns: bool = False
    hash_conn_id: str | None = None

    def entries(self, name: TableName, ancestors: Collection[str] = ()) -> list[Table]:
        """All that match a selected table, or one of the tables that it inherits from."""
        if self.options(name, ancestors) is None:
            return []
        lineage = (name, *map(TableName.parse, ancestors))
        return list({e.name: e for table in lineage for e in self._matching(table)}.values())

    def options(self, name: TableName, ancestors: Collection[str] = ()) -> Table | None:
        """A table's first entry that has no narrower one beside it. None if it is not selected.

        Without an entry, it goes by the nearest of `ancestors` that is selected or excluded.
        """
        for table in (name, *map(TableName.parse, ancestors)):
            if any(pattern.matches(table) for pattern in self.excluded_patterns):
                return None
            if entries := self._matching(table):
                best = _narrowest(entries)
                return best if table == name else replace(best, rename_to=None, merge_into=None)
        return None

    def naming(self, name: TableName) -> Table | None:
        """The entry that renames or merges a table. A narrower one that does neither is no bar to
        merging, so one tenant can have options of its own."""
        entries = self._matching(name)
        if not any(entry.merge_into for entry in entries):
            best = _narrowest(entries) if entries else None
            return best if best and best.rename_to else None
        return _narrowest([entry for entry in entries if entry.merge_into or entry.rename_to])

    def options_of(self, name: str, ancestors: Collection[str] = ()) -> Table:
        """The options of a table that the log has, which may have left the selection since."""
        return self.options(TableName.parse(name), ancestors) or Table(name)

    def excludes(self, name: TableName, ancestors: Collection[str] = ()) -> bool:
        """Whether `exclude_tables` has a table, or one that it inherits from."""
        lineage = (name, *map(TableName.parse, ancestors))
        return any(each.matches(table) for table in lineage for each in self.excluded_patterns)

    def protecting(self, name: TableName) -> list[Table]:
        """The entries that hash or exclude columns of a table of this name, if it is copied."""
        return [entry for entry in self._matching(name) if entry.protections]

    def protections(
        self, name: TableName, ancestors: Collection[str] = ()
    ) -> dict[str, tuple[str, str]]:
        """For each protected column of a table: its option, and the name that its entry matches."""
        found: dict[str, tuple[str, str]] = {}
        for table in (name, *map(TableName.parse, ancestors)):
            for entry in self.protecting(table):
                for column, option in entry.protections.items():
                    if column not in found or (found[column][0], option) == (HASH, EXCLUDE):
                        found[column] = option, str(table)
        return found

    @property
    def protects(self) -> bool:
        """Whether it keeps anything out, or hashes it."""
        return bool(self.excluded) or any(entry.protections for entry in self.tables)

    def _matching(self, name: TableName) -> list[Table]:
        if name not in self.memo:
            own = [self._by_name[name]] if name in self._by_name else []
            self.memo[name] = own + [e for e in self._with_wildcards if e.pattern.matches(name)]
        return list(self.memo[name])

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def named(self) -> Collection[TableName]:
        """The tables that are listed one by one, and so must exist."""
        return dict.fromkeys(name for name in self._by_name if self.entries(name))

    @property
    def patterns(self) -> list[TablePattern]:
        return [table.pattern for table in self.tables]

    @cached_property
    def excluded_patterns(self) -> list[TablePattern]:
        return [TablePattern.parse(text) for text in self.excluded]

    @cached_property
    def memo(self) -> dict[object, Any]:
        """What has been worked out from it, since that is asked again for every table."""
        return {}

    @cached_property
    def _by_name(self) -> dict[TableName, Table]:
        return {name: table for table in self.tables if (name := table.pattern.name)}

    @cached_property
    def _with_wildcards(self) -> list[Table]:
        return [table for table in self.tables if table.is_pattern]


def _narrowest(entries: Sequence[Table]) -> Table:
    if len(entries) == 1:
        return entries[0]
    return min(entries, key=lambda one: any(one.is_wider_than(e) for e in entries))


def as_tables(entries: Sequence[str | Table]) -> tuple[Table, ...]:
    return tuple(each if isinstance(each, Table) else Table(each) for each in entries)
