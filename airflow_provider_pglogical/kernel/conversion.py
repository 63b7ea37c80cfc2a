"""Give a table's stored rows a new layout.

A stored value is turned back into the text that the log had for it. From there it takes the same
way as a new value, so equal values end up equal, and get equal hashes.
"""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import lake_types, money, printing, records
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.log.currency import Currency
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.postgres.type_shapes import Shape
from airflow_provider_pglogical.protocol import oids

_ANY_NUMERIC = pa.decimal128(38, 18)


def reshaped(columns: Columns, size: int, old: Layout, decoder: Decoder) -> Columns:
    """Records of the layout `old`, which has the new one's attnums, in the decoder's layout."""
    new, before = decoder.layout, {field.attnum: field for field in old.source_fields}
    converted = new.converted_from(old)
    replaced = records.of(field.attnum for field in converted)
    result = {name: values for name, values in columns.items() if name not in replaced}
    for field in converted:
        was = before[field.attnum]
        text = _as_logged(columns, size, was)
        if was.hashed:  # no type has a cast for a hash
            result |= decoder.converted(field, text)
        else:
            result |= decoder.retyped(field, text, was.base_oid, was.currency or _currency(was))
    for field in new.source_fields:
        if field.attnum not in before:
            result |= decoder.missing(field, size)
    return result


def with_nearest_values(columns: Columns, size: int, decoder: Decoder) -> Columns:
    """Put the nearest values where formats 1 and 2 left NULL for rescued ones."""
    result = dict(columns)
    for field in decoder.layout.source_fields:
        value, rescued = records.of([field.attnum])
        if rescued not in columns:
            continue
        dropped = Column(field.attnum, field.name, oids.TEXT, "text", oids.TEXT, -1)
        column = decoder.definition.by_attnum.get(field.attnum, dropped)
        text = _unrescued(columns[rescued], column.base_oid)
        column = replace(column, currency=field.currency)
        near, still = lake_types.typed(text, field.type, column, rounded=field.rounded)
        result[value] = pc.coalesce(near, columns.get(value, pa.nulls(size)).cast(near.type))
        result[rescued] = pa.nulls(size, pa.string()) if still is None else still
    return result


def _as_logged(columns: Columns, size: int, field: Field) -> pa.LargeBinaryArray:
    """The text that the log had for a field's stored values."""
    values = columns.get(records.value(field.attnum), pa.nulls(size, pa.string()))
    kind = values.type.value_type if pa.types.is_list(values.type) else values.type
    # A numeric without a precision has had places added to fill its decimal.
    has_own_scale = pa.types.is_decimal(kind) and field.natural and kind != _ANY_NUMERIC
    text = printing.printed(values, field.base_oid, kind.scale if has_own_scale else 0)
    if (rescued := columns.get(records.rescued(field.attnum))) is not None:
        text = pc.coalesce(_unrescued(rescued, field.base_oid), text)
    # A lake has money in the source's currency.
    return money.as_logged(text, field.currency) if field.base_oid == oids.MONEY else text


def _currency(field: Field) -> Currency | None:
    """Of money in a PostgreSQL sink, whose fields know only its places."""
    if field.base_oid != oids.MONEY or not field.shape:
        return None
    shape = Shape.parse(field.shape)
    while shape.parts:  # of an array or a domain
        (shape,) = shape.parts
    return Currency(places=int(shape.words[0]))


def _unrescued(rescued: pa.StringArray, oid: int) -> pa.LargeBinaryArray:
    """The text of rescued values as the log had it. What is not UTF-8 was put in hexadecimal."""

    def original(text: str) -> str | bytes:
        try:
            bytes.fromhex(text[2:] if text.startswith("\\x") else "").decode()
        except UnicodeDecodeError as error:
            return text if oid == oids.BYTEA else error.object
        except ValueError:
            pass
        return text

    return printing.each(rescued, original)
