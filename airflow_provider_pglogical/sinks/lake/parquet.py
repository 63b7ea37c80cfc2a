"""Write a Parquet file, and describe its values.

Bounds come from the rows themselves. Parquet's own statistics leave out long values and NaN, so
bounds made from those would hide rows.
"""

import sys
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Mask
from airflow_provider_pglogical.sinks.lake.files import ROW_GROUP_BYTES, Statistics

_LONG = 4096  # Parquet keeps no longer bound
_HUGE = 1 << 20  # a dictionary would only be one more copy of such a value
_SURROGATES = range(0xD800, 0xE000)


def write(
    rows: pa.Table, stream: Any, group_bytes: int = ROW_GROUP_BYTES, **options: Any
) -> pq.FileMetaData:
    """`options` are those of PyArrow's `write_table`."""
    flat = {f.name: rows[f.name] for f in rows.schema if not pa.types.is_nested(f.type)}
    longest = {name: _longest(column) for name, column in flat.items()}
    defaults = {
        "compression": "zstd",
        "row_group_size": max(1, len(rows) * group_bytes // max(rows.nbytes, group_bytes)),
        "write_statistics": [n for n in flat if longest[n] <= _LONG and not nan_count(flat[n])],
        "store_decimal_as_integer": True,  # as Spark does, and Iceberg's specification has it
        "store_schema": False,
    }
    if max(longest.values(), default=0) > _HUGE:
        defaults["use_dictionary"] = [name for name in flat if longest[name] <= _HUGE]
    footers: list[pq.FileMetaData] = []
    pq.write_table(rows, stream, metadata_collector=footers, **defaults | options)
    return footers[0]


def statistics(column: pa.ChunkedArray, length: int | None = None) -> Statistics:
    """Of a column that is not nested. Times come as integers, and text is cut to this length.

    A column that has a NaN gets no bounds. SQL engines take NaN for the greatest number, and some
    do not expect it beyond a bound.
    """
    nulls, length = column.null_count, min(length or _LONG, _LONG)
    if nan_count(column):
        return Statistics(nulls=nulls)
    column = as_numbers(column)
    if _longest(column) > _LONG:
        cut = pc.utf8_slice_codeunits if is_text(column.type) else pc.binary_slice
        column = cut(column, 0, length + 1)
    low, high = pc.min_max(column).as_py().values()
    if isinstance(low, float):  # Arrow does not tell the two zeros apart, and Java does
        return Statistics(low or -0.0, high or 0.0, nulls)
    if isinstance(low, str | bytes):
        return Statistics(
            low[:length], high if len(high) <= length else _above(high[:length]), nulls
        )
    return Statistics(low, high, nulls)


def denied(column: pa.Array, stated: Statistics, rows: int) -> Mask:
    """Which of these values a reader would not expect among so many rows."""
    found = arrays.mask(column.is_null()) & (stated.nulls == 0)
    found |= arrays.mask(column.is_valid()) & (stated.nulls == rows)
    column = column.cast(pa.large_binary()) if is_text(column.type) else as_numbers(column)
    for bound, is_within in ((stated.low, pc.greater_equal), (stated.high, pc.less_equal)):
        if bound is not None:  # NaN is within none
            found |= ~arrays.mask(is_within(column, pa.scalar(bound, column.type)).fill_null(True))
    return found


def as_numbers(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Dates and times as Parquet stores them, since Python cannot hold them all."""
    if not pa.types.is_temporal(column.type):
        return column
    return column.cast(pa.int32() if pa.types.is_date(column.type) else pa.int64())


def nan_count(column: pa.Array | pa.ChunkedArray) -> int:
    return pc.sum(pc.is_nan(column)).as_py() or 0 if pa.types.is_floating(column.type) else 0


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def has_lengths(kind: pa.DataType) -> bool:
    return is_text(kind) or kind in (pa.binary(), pa.large_binary())


def _longest(column: pa.ChunkedArray) -> int:
    return pc.max(pc.binary_length(column)).as_py() or 0 if has_lengths(column.type) else 0


def _above(prefix: str | bytes) -> str | bytes | None:
    """A value above all that begin with this one, if there is any."""
    if isinstance(prefix, bytes):
        prefix = prefix.rstrip(b"\xff")
        return prefix[:-1] + bytes([prefix[-1] + 1]) if prefix else None
    if not (prefix := prefix.rstrip(chr(sys.maxunicode))):
        return None
    following = ord(prefix[-1]) + 1  # UTF-8 cannot encode a surrogate
    return prefix[:-1] + chr(_SURROGATES.stop if following in _SURROGATES else following)
