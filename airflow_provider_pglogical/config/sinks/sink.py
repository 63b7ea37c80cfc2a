"""What the pipeline needs to know of a sink. `sinks.access` reaches it."""

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

from airflow_provider_pglogical.config.locations import folder
from airflow_provider_pglogical.config.names import TableName, TablePattern
from airflow_provider_pglogical.config.selection import Selection, Table, as_tables
from airflow_provider_pglogical.config.serialization import Tagged
from airflow_provider_pglogical.config.validation import (
    check_types,
    require,
    require_literal,
    require_name,
    require_unique,
)

ModeName = Literal["mirror", "changelog", "history"]


@dataclass(frozen=True)
class SparkRequirements:
    """What a Spark session must be started with, to write to a sink."""

    packages: Sequence[str] = ()  # Maven coordinates
    conf: dict[str, str] = field(default_factory=dict)
    no_packages: str | None = None  # why that Spark can have none, and what to do


@dataclass(frozen=True, kw_only=True)
class Sink(Tagged, metaclass=abc.ABCMeta):
    """A destination, as the user declares it.

    A declaration is frozen, does no I/O when it is made, and is stored in the log for jobs to read.
    A subclass therefore has only fields that `serialization` can store, and ends with a field
    `kind`, whose constant value tells it from the others.
    """

    name: str
    mode: ModeName = "mirror"
    metadata: bool = False
    deletes: Literal["hard", "soft"] = "hard"
    tables: Sequence[str | Table] | None = None
    namespace: str | None = None

    if TYPE_CHECKING:

        @property
        def kind(self) -> str: ...

    typed: ClassVar[bool]  # values are converted to a lake's types, and do not stay text
    needs_compaction: ClassVar[bool]  # `maintain` calls its writer's `compact`

    def __post_init__(self) -> None:
        check_types(self)
        require_name("A sink's name", self.name)
        require(
            self.mode == "mirror" or not (self.metadata or self.deletes == "soft"),
            f"Sink {self.name} has mode={self.mode!r}, which already tells when rows changed and "
            "which were deleted. Leave out metadata= and deletes=, which are for mirrors.",
        )
        if self.namespace is not None:
            require_literal("namespace", self.namespace)
            require(
                "." not in self.namespace or '"' in self.namespace,
                f"namespace is {self.namespace!r}, but must be one schema's name, such as 'raw'.",
            )
            TableName.parse(f"{self.namespace}.t")
        if self.tables is not None:
            self._check_tables()

    def _check_tables(self) -> None:
        require(self.tables, f"tables of sink {self.name} is empty. Leave it out to take all.")
        require_unique("table", self.picked.patterns, f"List it once in sink {self.name}.")
        for table in self.picked.tables:
            require(
                not (table.where or table.append_only),
                f"Sink {self.name} gives {table.name} a where or append_only, but those act on the "
                "source, for all sinks. Move them to the pipeline's tables.",
            )

    @property
    def variant(self) -> str:
        """Its mode, refined by its options: the key of its rules in `plan.modes`."""
        if self.deletes == "soft":
            return "soft"
        return "metadata" if self.metadata else self.mode

    @property
    def keeps_past(self) -> bool:
        """Whether its tables hold changes that a new base cannot give again."""
        return self.mode != "mirror" or self.deletes == "soft"

    # Its tables

    @cached_property
    def picked(self) -> Selection:
        """Its own `tables`, which narrow the pipeline's."""
        return Selection(as_tables(self.tables or ()))

    def takes(self, name: str, ancestors: Collection[str] = ()) -> bool:
        """Whether it gets this table, if the pipeline copies that."""
        return self.tables is None or bool(self.picked.options(TableName.parse(name), ancestors))

    def naming(self, selection: Selection, name: TableName) -> Table | None:
        """The entry that renames or merges a table in this sink, if any does."""
        return self.picked.naming(name) or selection.naming(name)

    def merged_into(self, selection: Selection, table: str) -> str | None:
        """The merged table that a source table is a member of, as `merge_into` names it."""
        entry = self.naming(selection, name := TableName.parse(table))
        return str(entry.target(name)) if entry and entry.merge_into else None

    def has_merged(self, selection: Selection, name: TableName) -> bool:
        """Whether some `merge_into` can give this name."""
        merges = (entry.merge_into for entry in (*self.picked.tables, *selection.tables))
        return any(TablePattern.parse(each).matches(name) for each in merges if each)

    def has_own_options(self, entry: Table) -> bool:
        """Whether this one of its entries is a `Table(...)`, and not only a name."""
        return any(
            isinstance(each, Table) and each.name == entry.name for each in self.tables or ()
        )

    def require_fit(self, selection: Selection) -> None:
        """Raise unless the pipeline has the tables that it picks, with options that it can obey."""
        for own in self.picked.tables:
            name = own.pattern.name
            require(
                name is None or selection.options(name),
                f"Sink {self.name} takes {own.name}, which the pipeline does not copy. Correct "
                "that name, or add it to the pipeline's tables.",
            )
            inherited = selection.options(name) if name and not self.has_own_options(own) else None
            self.require_options(inherited or own)
        for table in selection.tables if self.tables is None else ():
            self.require_options(table)

    @abc.abstractmethod
    def table_name(self, wanted: TableName) -> TableName:
        """The name under which it keeps a table. Raises `ConfigurationError` if it has none."""

    def column_names(self, names: list[str]) -> list[str]:
        """The names under which a `typed` sink keeps a table's columns."""
        return names

    def fitted_comment(self, text: str, *, of_column: bool) -> str:
        """A source's comment, as far as the sink can store it."""
        return text

    def require_options(self, options: Table) -> None:
        """Raise `ConfigurationError` for options that it cannot obey, whatever the table."""

    # Where it is

    @property
    def location(self) -> str | None:
        """The path or URI below which it keeps a folder per table, if it does."""
        return None

    @property
    @abc.abstractmethod
    def address(self) -> object:
        """What tells this destination from another of its kind, as plain data without secrets.

        Its digest is stored in the sink's receipt, which is disregarded once that differs.
        """

    def catalog_entry(self, table: TableName) -> tuple[str, str] | None:
        """A table's namespace and name in OpenLineage, if a catalog keeps it."""
        return None

    def shares_warehouse_with(self, other: "Sink") -> bool:
        """Whether both keep their tables below the same folder."""
        own = folder(self.location)
        return own is not None and own == folder(other.location)

    def shares_folders_with(self, other: "Sink") -> bool:
        """Whether both would keep different tables in the same folders, whatever the tables."""
        alike = (self.mode, self.namespace) == (other.mode, other.namespace)
        return alike and self.shares_warehouse_with(other)

    # Reaching it

    @property
    def database_conn_ids(self) -> Sequence[str]:
        """The `postgres` connections that its jobs are given, in `Secrets.databases`."""
        return ()

    @property
    def warehouse_conn_id(self) -> str | None:
        """The storage connection that its jobs are given, in `Secrets.warehouse`."""
        return None

    def secret_properties(self, of_connection: Callable[[str], dict[str, str]]) -> dict[str, str]:
        """What its jobs are given in `Secrets.catalog`."""
        return {}

    def spark_requirements(self, spark_version: str) -> SparkRequirements:
        """`spark_version` is a minor version, such as "4.1"."""
        return SparkRequirements()

    def can_do_without_jars(self, tables: Sequence[Table]) -> bool:
        """Whether only a surprise, such as another program's change to a table, calls for them."""
        return False
