"""How a table looks in a sink: its name there, and its columns' names and types."""

import re
from dataclasses import dataclass

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.names import TableName
from airflow_provider_pglogical.pipeline import PostgresSink, Sink, Table
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.schema.definition import Column, Definition

RESCUED = "_cdc_rescued"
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
_RESERVED = re.compile(
    r"(_cdc_.*|_file|_pos|_partition|_spec_id|_deleted|_row_id|_last_updated_sequence_number)_*"
)


@dataclass(frozen=True)
class Field:
    attnum: int
    name: str
    type: str  # Spark's spelling in a lake, PostgreSQL's in PostgreSQL


@dataclass(frozen=True)
class Layout:
    target: str
    fields: tuple[Field, ...]
    key: tuple[int, ...]
    typed: bool  # false where values travel as PostgreSQL's text
    partition_by: tuple[str, ...] = ()

    @property
    def key_fields(self) -> list[Field]:
        return [field for attnum in self.key for field in self.fields if field.attnum == attnum]

    def follows(self, old: "Layout", definition: Definition) -> bool:
        """Whether a table of the old layout gets this one without its rows being written again."""
        before = {field.attnum: field for field in old.fields}
        owners = {field.name: field.attnum for field in old.fields}
        for field in self.fields:
            was = before.get(field.attnum)
            if owners.get(field.name, field.attnum) != field.attnum:
                return False
            if was is None and definition.by_attnum[field.attnum].missing is not None:
                return False
            if was and was.type != field.type and self.typed and not wider(was.type, field.type):
                return False
        return (self.key, self.partition_by) == (old.key, old.partition_by)


def wider(old: str, new: str) -> bool:
    before, after = (re.fullmatch(r"decimal\((\d+),(\d+)\)", kind) for kind in (old, new))
    return bool(before and after and before[2] == after[2] and int(before[1]) < int(after[1]))


def lake_type(column: Column) -> str:
    """The natural type. Whatever has none keeps PostgreSQL's text, as a string."""
    kind = _LAKE_TYPES.get(column.base_oid, "string")
    if column.base_oid == oids.NUMERIC and column.typmod >= 4:
        precision, packed = divmod(column.typmod - 4, 1 << 16)
        scale = (packed ^ 1024) - 1024  # since PostgreSQL 15 it may be negative
        digits = max(precision, scale, precision - scale)
        if digits <= 38:
            kind = f"decimal({digits},{max(scale, 0)})"
    return f"array<{kind}>" if column.is_array else kind


def as_text(definition: Definition) -> Layout:
    """The table as the source has it."""
    fields = tuple(Field(c.attnum, c.name, c.type_sql) for c in definition.mirrored)
    return Layout(definition.name, fields, definition.key, typed=False)


def target_name(sink: Sink, name: TableName, options: Table) -> TableName:
    target = options.target(name)
    return target if isinstance(sink, PostgresSink) else TableName(*map(_path_safe, target))


def _path_safe(name: str) -> str:
    """Catalogs make folders of names, and readers parse those as URIs."""
    return re.sub(r"[^\w-]", lambda found: f"_x{ord(found[0]):02X}", name)


def layout_for(sink: Sink, definition: Definition, options: Table) -> Layout:
    target = str(target_name(sink, TableName.parse(definition.name), options))
    if isinstance(sink, PostgresSink):
        return Layout(target, as_text(definition).fields, definition.key, typed=False)
    names = [column.name for column in definition.mirrored]
    for name in (*options.column_types, *(column for *_, column in options.partitioning())):
        if name not in names:
            raise ConfigurationError(
                f"Its options name column {name!r}, but it has {names}. Correct its Table(...)."
            )
    fields = tuple(
        Field(c.attnum, lake_name(c.name), options.column_types.get(c.name) or lake_type(c))
        for c in definition.mirrored
    )
    return Layout(target, fields, definition.key, True, tuple(options.partition_by))


def lake_name(name: str) -> str:
    return name + "_" if _RESERVED.fullmatch(name) else name
