"""A table as the catalog described it at one moment. Manifests and bases store these."""

from dataclasses import dataclass, field
from functools import cached_property

from airflow_provider_pglogical.log.currency import Currency

# What people are told after a `Definition.problem`.
DISCARDED = "Until then its changes are lost: a mirror needs a new base, a changelog gets a gap."


@dataclass(frozen=True)
class Column:
    """A column of a source table. Its attnum identifies it, since names can change."""

    attnum: int
    name: str
    type_oid: int
    type_sql: str
    # The type, or an array's element type, seen through domains. An enum counts as text.
    base_oid: int
    typmod: int
    is_array: bool = False
    version: str = ""  # xmin of the pg_attribute row
    type_versions: tuple[str, ...] = ()  # enum labels and composite fields, which shape the text
    labels: tuple[str, ...] = ()  # if it is a plain enum
    missing: str | None = None  # its value in rows that are older than the column
    mirrored: bool = (
        True  # false if the server sends it, but it is excluded, or generated and unwanted
    )
    comment: str | None = None
    missing_varies: bool = False  # each partition has its own `missing`, so none is given
    hashed: bool = False  # the log has hashes in place of its values, and of `missing`
    currency: Currency | None = None  # of money, unless the source prints it as the C locale does
    shape: str = ""  # a `postgres.type_shapes.Shape`, unless the name of its type says all


@dataclass(frozen=True)
class Leaf:
    """Where rows are stored: a partition, or the plain table itself."""

    oid: int
    name: str
    filenode: int
    order: tuple[int, ...]  # the root's attnums, in the order that this leaf has them
    attachment: str = ""  # xmins of the pg_inherits rows up to the root
    born_attached: bool = False  # it is known never to have held a row outside the table
    publishing: str = ""  # xmins of the rows that publish it
    row_filter: str | None = None  # OIDs of the pg_publication_rel rows whose filters apply
    toast_oid: int = 0  # a rewrite by ALTER TABLE replaces it; VACUUM FULL and TRUNCATE do not
    stays_logged: bool = False  # PostgreSQL sees to that for a table that a publication lists
    version: str = ""  # xmin of the pg_class row
    truncated: bool = False  # its present file is known to come from a TRUNCATE
    membership: str = ""  # like `publishing`, but blind to a change of owner; format 1 lacks it
    sends_truncations: bool = True  # a DBA's publication for an append-only table need not


@dataclass(frozen=True)
class Definition:
    """A source table as the catalog described it at one capture.

    `source.evolution` compares two of them to learn what DDL ran in between.
    """

    name: str
    oid: int
    columns: tuple[Column, ...]  # those that the server sends
    last_attnum: int
    key: tuple[int, ...]  # empty for a table whose rows are told apart by all their values
    leaves: tuple[Leaf, ...]
    key_version: str = ""
    via_root: bool = False
    problem: str | None = None  # why it cannot be mirrored, and what to do
    excluded: dict[str, int] = field(default_factory=dict)  # each excluded name's attnum, or 0
    misfit: str | None = None  # why its options hold it up; the log still keeps its changes
    # The OIDs of the key's index and constraint. While either stays, the key has been enforced.
    key_objects: tuple[int, ...] = ()
    column_list: bool = False  # so a new column is not sent until it is listed
    comment: str | None = None
    append_only: bool = False  # only its inserts are followed, so it has no key here
    # The OIDs of the tables that it inherits from, by their names, nearest first.
    ancestors: dict[str, int] = field(default_factory=dict)

    hash_key_id: str = ""  # of the key that its hashed columns have
    sink_misfits: dict[str, str] = field(default_factory=dict)  # like `misfit`, by sink
    generation: int = 0  # of its OIDs and attnums; see `Segment.generation`
    unique_columns: tuple[int, ...] = ()  # of an append-only table: the key that it does not use

    @property
    def relation(self) -> int:
        """Its OID, made to differ from all OIDs of other servers that the log has followed."""
        return self.generation << 32 | self.oid

    @cached_property
    def by_attnum(self) -> dict[int, Column]:
        return {column.attnum: column for column in self.columns}

    @property
    def mirrored(self) -> list[Column]:
        return [column for column in self.columns if column.mirrored]

    @property
    def places(self) -> dict[int | str, int]:
        """The OIDs and names under which its changes may arrive, each with that relation's OID."""
        members = [(self.oid, self.name), *((leaf.oid, leaf.name) for leaf in self.leaves)]
        return {place: oid for oid, name in members for place in (oid, name)}

    @property
    def partitioned(self) -> bool:
        return all(leaf.oid != self.oid for leaf in self.leaves)

    @property
    def filtered(self) -> bool:
        return any(leaf.row_filter for leaf in self.leaves)
