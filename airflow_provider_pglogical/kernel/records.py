"""Records: rows as the kernel holds them, with columns named by attnum.

So a column stays the same through a rename, and no name from the source is ever parsed. A column
that a batch lacks counts as NULL, or as false if it is a flag.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.values import nested
from airflow_provider_pglogical.kernel.values.lake_types import arrow_type
from airflow_provider_pglogical.log.layout import RESCUED, Field, Layout
from airflow_provider_pglogical.protocol import arrays

Columns = dict[str, pa.Array]
RESCUED_TYPE = "map<string,string>"


def value(attnum: int) -> str:
    return f"c{attnum}"


def rescued(attnum: int) -> str:
    """The text of a value that its type cannot hold."""
    return f"r{attnum}"


def unchanged(attnum: int) -> str:
    """True where the server left out an unchanged TOAST value."""
    return f"u{attnum}"


def other(name: str) -> str:
    """A column that someone else has added to a sink's table."""
    return f"x{name}"


def of(attnums: Iterable[int]) -> list[str]:
    """The columns that hold these fields' values, rescued or not."""
    return [name for attnum in attnums for name in (value(attnum), rescued(attnum))]


def unchanged_in(names: Iterable[str]) -> list[int]:
    """The attnums that have an `unchanged` flag among these columns."""
    return [int(name[1:]) for name in names if name.startswith("u")]


def rescued_in(names: Iterable[str]) -> list[int]:
    return [int(name[1:]) for name in names if name.startswith("r") and name[1:].isdigit()]


def flag(columns: Columns, name: str, size: int) -> arrays.Mask:
    return arrays.mask(columns[name]) if name in columns else np.zeros(size, np.bool_)


def is_set(columns: Columns, name: str, size: int) -> arrays.Mask:
    return arrays.mask(columns[name].is_valid()) if name in columns else np.zeros(size, np.bool_)


def lacks_any(columns: Columns, size: int) -> arrays.Mask:
    """Which records have an unchanged value."""
    lacking = np.zeros(size, np.bool_)
    for attnum in unchanged_in(columns):
        lacking |= arrays.mask(columns[unchanged(attnum)])
    return lacking


def columns_of(batch: pa.RecordBatch) -> Columns:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def type_of(field: Field, layout: Layout) -> pa.DataType:
    return arrow_type(field.type) if layout.typed else pa.string()


def column_types(layout: Layout) -> dict[str, str]:
    """A lake table's own columns, in Spark's spelling of their types."""
    return {field.name: field.type for field in layout.fields} | {RESCUED: RESCUED_TYPE}


def from_rows(rows: pa.RecordBatch, layout: Layout) -> Columns:
    """The records of a sink's rows, as far as those have the layout's columns."""
    names, columns = set(rows.schema.names), {}
    texts = rows[RESCUED] if layout.typed and RESCUED in names else pa.nulls(0)
    for field in (each for each in layout.fields if each.name in names):
        columns[value(field.attnum)] = rows[field.name].cast(type_of(field, layout))
        if texts.null_count < len(texts):
            own = pc.map_lookup(texts, pa.scalar(field.name, texts.type.key_type), "first")
            if own.null_count < len(own):
                columns[rescued(field.attnum)] = own.cast(pa.string())
    return columns


def to_rows(columns: Mapping[str, pa.Array], layout: Layout, size: int) -> pa.RecordBatch:
    """Records as rows of a sink's table."""
    rows = {}
    for field in layout.fields:
        kind, name = type_of(field, layout), value(field.attnum)
        rows[field.name] = columns[name].cast(kind) if name in columns else pa.nulls(size, kind)
    if not layout.typed:
        return pa.record_batch(rows)
    texts = {f.name: columns[n] for f in layout.fields if (n := rescued(f.attnum)) in columns}
    if not texts:
        return pa.record_batch(rows | {RESCUED: pa.nulls(size, arrow_type(RESCUED_TYPE))})
    present = np.stack([arrays.mask(text.is_valid()) for text in texts.values()], 1)
    maps = nested.maps(pa.array(list(texts)), list(texts.values()), present, present.sum(1) == 0)
    return pa.record_batch(rows | {RESCUED: maps})
