"""The type of each column in a lake: the default, the user's choice, or the one that it has."""

import re
from dataclasses import replace

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log.currency import Currency
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.layout import Field, Layout, lake_type, numeric_digits
from airflow_provider_pglogical.protocol import oids

# The most digits of a value of these types, all before the point.
_INTEGER_DIGITS = {oids.INT2: 5, oids.INT4: 10, oids.OID: 10, oids.INT8: 19}
# How many decimal digits these types are sure to tell apart.
_FLOAT_DIGITS = {"float": 6, "double": 15}
_TIMESTAMPS = ("timestamp", "timestamp_ntz")
_EXACT_OVERRIDES = {
    oids.BOOL: ("int", "bigint"),
    oids.FLOAT4: ("double",),
    **dict.fromkeys((oids.DATE, oids.TIMESTAMP, oids.TIMESTAMPTZ), _TIMESTAMPS),
}


def lake_layout(sink: Sink, definition: Definition, options: Table) -> Layout:
    """How a typed sink stores a source table's own columns."""
    names = [column.name for column in definition.mirrored]
    partitioned = [field.column for field in options.partitioning()]
    for name in (*options.column_types, *partitioned):
        if name not in names:
            raise ConfigurationError(
                f"Its options name column {name!r}, but it has {names}. Correct its Table(...)."
                + ("(" in name) * " Transforms are year, month, day, hour and bucket."
            )
    stored_names = dict(zip(names, sink.column_names(names), strict=True))
    fields = (
        _field(definition, column, stored_names[column.name], options.column_types.get(column.name))
        for column in definition.mirrored
    )
    return Layout(
        definition.name,
        tuple(fields),
        definition.key,
        typed=True,
        partition_by=tuple(options.partition_by),
        partition_columns=tuple(stored_names[name] for name in partitioned),
        nearest=True,
    )


def _field(definition: Definition, column: Column, name: str, override: str | None) -> Field:
    """A column as a new table gets it. Raises for an override that could make two keys one."""
    exact, in_key = lake_type(column), column.attnum in definition.key
    if override and in_key and override != exact and not _keeps_apart(column, override):
        raise ConfigurationError(
            f"Its key column {column.name!r} is to be {override}, in which two different "
            f"{column.type_sql} values can be equal, so that one row would replace another. Use "
            f"Table({definition.name!r}, column_types={{{column.name!r}: {exact!r}}}), which also "
            "comes before type_map."
        )
    if _is_bare_numeric(column):
        kind = override or (exact if in_key else roomy_decimal(column))
        return Field(column.attnum, name, kind, natural=not override, base_oid=column.base_oid)
    kind = override or exact
    field = Field(column.attnum, name, kind, natural=kind == exact, base_oid=column.base_oid)
    return replace(field, currency=column.currency if column.base_oid == oids.MONEY else None)


def roomy_decimal(column: Column) -> str:
    """The decimal for numbers that none holds exactly, with at least 20 whole digits."""
    _, scale = _digits(column) or (None, 18)
    kind = f"decimal(38,{max(0, min(scale, 18))})"
    return f"array<{kind}>" if column.is_array else kind


def with_stored_types(wanted: Layout, old: Layout, definition: Definition) -> Layout:
    """A numeric without a precision stays a string or a decimal, whichever the table has."""
    if not (stored := _stored_numerics(wanted, old, definition)):
        return wanted
    fields = (replace(f, type=stored.get(f.attnum, f).type) for f in wanted.fields)
    return replace(wanted, fields=tuple(fields))


def upgraded(old: Layout, wanted: Layout, definition: Definition) -> Layout:
    """A layout of format 1 or 2, with what later ones say of rescued values, numerics and money."""
    numerics = _stored_numerics(wanted, old, definition).values()
    sources = {
        f.attnum: f.base_oid
        for f in wanted.fields
        if f.base_oid == oids.MONEY or "string" in f.type
    }

    def known(field: Field) -> Field:
        if field in numerics:
            return replace(field, natural=True, base_oid=oids.NUMERIC)
        return replace(field, base_oid=sources.get(field.attnum, field.base_oid))

    return replace(old, fields=tuple(map(known, old.fields)), nearest=True)


def _stored_numerics(wanted: Layout, old: Layout, definition: Definition) -> dict[int, Field]:
    """The old field of each numeric that has neither a precision nor an override, by attnum."""
    found = {}
    for field in (f for f in wanted.fields if f.natural and f.base_oid == oids.NUMERIC):
        column = definition.by_attnum.get(field.attnum)
        if not (column and old.typed and _is_bare_numeric(column)):
            continue
        defaults = [
            was
            for was in old.source_fields
            if was.type in (lake_type(column), roomy_decimal(column))
            and not was.hashed
            # Formats 1 and 2 do not say what a field came from.
            and (not old.nearest or (was.natural and was.base_oid == oids.NUMERIC))
        ]
        # The name comes first, since another source table may have taken this one's place.
        same = [was for was in defaults if was.name == field.name]
        if same := same or [was for was in defaults if was.attnum == field.attnum]:
            found[field.attnum] = same[0]
    return found


def _is_bare_numeric(column: Column) -> bool:
    return column.base_oid == oids.NUMERIC and not numeric_digits(column)


def _digits(column: Column) -> tuple[int, int] | None:
    """The precision and the scale of an exact number, if its type limits them."""
    if column.base_oid in _INTEGER_DIGITS:
        return _INTEGER_DIGITS[column.base_oid], 0
    if column.base_oid == oids.MONEY:
        return 19, (column.currency or Currency()).places
    return numeric_digits(column)


def _keeps_apart(column: Column, kind: str) -> bool:
    """Whether different values stay different. One that is rescued stops the table instead."""
    if column.is_array and kind.startswith("array<"):
        return _keeps_apart(replace(column, is_array=False), kind[6:-1])
    if kind in ("string", "binary", lake_type(column)):
        return True
    if column.is_array:
        return False
    digits = _digits(column)
    if kind in _FLOAT_DIGITS and digits:
        return max(digits[0], abs(digits[1])) <= _FLOAT_DIGITS[kind]
    exact_number = re.fullmatch(r"int|bigint|decimal\(\d+,(\d+)\)", kind)
    if exact_number and digits:
        return digits[1] <= int(exact_number[1] or 0)
    if exact_number and _is_bare_numeric(column):
        return True
    return kind in _EXACT_OVERRIDES.get(column.base_oid, ())
