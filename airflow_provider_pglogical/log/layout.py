"""How a table looks in a sink: its name there, and its columns' names and types."""

import dataclasses
import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.currency import Currency
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.protocol import oids

RESCUED = "_cdc_rescued"
_MEMBER = re.compile(r'((?:[^" ]|"[^"]*")+) \((.+)\)', re.DOTALL)
_LAKE_TYPES = {
    oids.BOOL: "boolean",
    oids.INT2: "int",
    oids.INT4: "int",
    oids.INT8: "bigint",
    oids.OID: "bigint",
    oids.FLOAT4: "float",
    oids.FLOAT8: "double",
    oids.BYTEA: "binary",
    oids.DATE: "date",
    oids.TIMESTAMP: "timestamp_ntz",
    oids.TIMESTAMPTZ: "timestamp",
}


@dataclass(frozen=True)
class Field:
    """A column of a sink's table. It is known by the source column's attnum, whatever its name."""

    attnum: int
    name: str
    type: str  # Spark's spelling in a lake, PostgreSQL's in PostgreSQL
    # The type is the default one. If it can widen, it has rescued no value for its size.
    natural: bool = dataclasses.field(default=False, compare=False)
    hashed: bool = False
    rounded: bool = False  # a decimal with too many places is rounded without being rescued
    # The source's type, where the field may outlive the column that tells it.
    base_oid: int = dataclasses.field(default=oids.TEXT, compare=False)
    currency: Currency | None = None  # in which a lake has money
    shape: str = dataclasses.field(default="", compare=False)  # as in `Column`, in PostgreSQL


class Place(NamedTuple):
    """Where rows go in a sink: a table, or one member's part of a merged table."""

    table: str
    member: str | None = None  # its schema in the source

    def __str__(self) -> str:
        return self.table if self.member is None else f"{self.table} ({self.member})"

    @classmethod
    @functools.lru_cache(maxsize=1 << 16)
    def parse(cls, target: str) -> "Place":
        found = _MEMBER.fullmatch(target) if target.endswith(")") else None
        return cls(*found.groups()) if found else cls(target)


@dataclass(frozen=True)
class Layout:
    """A sink table's name and columns. Each watermark stores the layout that its rows have."""

    target: str  # a `Place`
    fields: tuple[Field, ...]
    key: tuple[int, ...]
    typed: bool  # false where values travel as PostgreSQL's text
    partition_by: tuple[str, ...] = ()
    changelog: bool = False  # how format 1 stores `mode`; read that instead
    # The sink's name of the column in each item of `partition_by`. Older watermarks lack them.
    partition_columns: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    mode: str = ""  # the sink's `variant`
    relation: int = 0  # the OID of the source table, where attnums must hold across a new base
    hash_key_id: str = ""  # tells one key from another, if any column is hashed
    # The attnum of each name that the sink hashes or excludes; 0 if the table lacks it.
    withheld: dict[str, int] = dataclasses.field(default_factory=dict, compare=False)
    comments: dict[str, str] = dataclasses.field(default_factory=dict)  # the table's is under ""
    # Whether a rescued value has the nearest one in its column. Formats 1 and 2 left NULL there.
    nearest: bool = False

    def __post_init__(self) -> None:
        mode = self.mode or ("changelog" if self.changelog else "mirror")
        object.__setattr__(self, "mode", mode)
        object.__setattr__(self, "changelog", mode == "changelog")

    @property
    def table(self) -> str:
        """The sink's table that has its rows, and perhaps those of other members."""
        return Place.parse(self.target).table

    @property
    def member(self) -> str | None:
        return Place.parse(self.target).member

    @property
    def is_merged(self) -> bool:
        """Whether it is that of a whole merged table, and not a member's."""
        return cdc_columns.SCHEMA in self.attnums

    @property
    def first_key(self) -> Field | None:
        """The first key column that tells apart the rows of one source table."""
        return next((f for f in self.key_fields if f.attnum not in cdc_columns.MEMBER), None)

    @property
    def key_fields(self) -> list[Field]:
        return [field for attnum in self.key for field in self.fields if field.attnum == attnum]

    @property
    def identifying(self) -> "Layout":
        """With only the fields that tell rows apart: the key's, or without one, all."""
        return dataclasses.replace(self, fields=tuple(self.key_fields)) if self.key else self

    @property
    def source_fields(self) -> list[Field]:
        return [field for field in self.fields if field.attnum < cdc_columns.FIRST]

    @property
    def source_key(self) -> tuple[int, ...]:
        return tuple(attnum for attnum in self.key if attnum < cdc_columns.FIRST)

    @property
    def attnums(self) -> set[int]:
        return {field.attnum for field in self.fields}

    def changed_comments(self, old: "Layout | None") -> dict[str, str | None]:
        """The comments to set, and with None those to remove, on a table of the old layout."""
        before = dict(old.comments) if old else {}
        names = {field.attnum: field.name for field in self.fields}
        renamed = {f.name: names.get(f.attnum) for f in old.fields} if old else {}
        had = {name for was in before if (name := renamed.get(was, was)) is not None}
        stale = {name for name in had if not name or name in names.values()} - self.comments.keys()
        changed = {name: text for name, text in self.comments.items() if before.get(name) != text}
        return {**dict.fromkeys(sorted(stale)), **changed}

    def converted_from(self, old: "Layout") -> list[Field]:
        """The fields whose values a table of the old layout has in another form."""

        def form(field: Field) -> object:
            is_text = self.typed and "string" in field.type and not field.hashed
            source = field.base_oid if is_text else None  # which says how that text is spelt
            return field.type, field.hashed, field.rounded, field.currency, source

        before = {field.attnum: form(field) for field in old.source_fields}
        return [f for f in self.source_fields if before.get(f.attnum) not in (None, form(f))]

    def obstacle(self, old: "Layout", definition: Definition) -> str | None:
        """Why a table of the old layout cannot get this one unless its rows are written again."""
        before = {field.attnum: field for field in old.fields}
        owners = {field.name: field.attnum for field in old.fields}
        if self.hash_key_id and old.hash_key_id not in ("", self.hash_key_id):
            return "the key for hash_columns changed"
        for field in self.source_fields:
            was = before.get(field.attnum)
            if owners.get(field.name, field.attnum) != field.attnum:
                return f"another column has taken the name {field.name!r}"
            if was is None and definition.by_attnum[field.attnum].missing is not None:
                return f"column {field.name!r} was added with a default"
            if was and was.hashed != field.hashed:
                return f"column {field.name!r} is {'now' if field.hashed else 'no longer'} hashed"
            if was and was.rounded != field.rounded:
                return "round_decimals changed"
            if was and was.currency != field.currency:
                return f"column {field.name!r} is read by another lc_monetary"
            retyped = was and self.typed and was.type != field.type
            if was and retyped and not (was.natural and wider(was.type, field.type)):
                return f"column {field.name!r} changed from {was.type} to {field.type}"
        names = {field.attnum: field.name for field in self.fields}
        for was in old.source_fields if self.member else ():  # other members may still have it
            if names.get(was.attnum) != was.name:
                return f"column {was.name!r} was dropped or renamed"
        if self.key != old.key:
            return "its key changed"
        return "its partition_by changed" if self.partition_by != old.partition_by else None


def wider(old: str, new: str) -> bool:
    """Whether a decimal has gained precision and kept its scale."""
    before, after = (re.fullmatch(r"decimal\((\d+),(\d+)\)", kind) for kind in (old, new))
    return bool(before and after and before[2] == after[2] and int(before[1]) < int(after[1]))


def lake_type(column: Column) -> str:
    """The lake's equal of a column's type. Whatever has none keeps its text, as a string."""
    kind = _LAKE_TYPES.get(column.base_oid, "string")
    if declared := numeric_digits(column):
        precision, scale = declared
        digits = max(precision, scale, precision - scale)
        if digits <= 38:
            kind = f"decimal({digits},{max(scale, 0)})"
    return f"array<{kind}>" if column.is_array else kind


def numeric_digits(column: Column) -> tuple[int, int] | None:
    """The precision and the scale of a numeric that declares them."""
    if column.base_oid != oids.NUMERIC or column.typmod < 4:
        return None
    precision, packed = divmod(column.typmod - 4, 1 << 16)
    return precision, (packed ^ 1024) - 1024  # since PostgreSQL 15 it may be negative


def as_text(definition: Definition) -> Layout:
    """The table as the log has it."""
    fields = tuple(
        Field(c.attnum, c.name, c.type_sql, shape=c.shape, hashed=c.hashed)
        for c in definition.mirrored
    )
    key_id = definition.hash_key_id
    return Layout(definition.name, fields, definition.key, typed=False, hash_key_id=key_id)
