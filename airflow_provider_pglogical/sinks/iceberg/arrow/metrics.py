"""A data file's counts and bounds, by which readers skip it.

They come from the rows themselves. Parquet's own statistics leave out long values and NaN, so
bounds made from those would hide rows.
"""

import sys
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import conversions
from pyiceberg.io import pyarrow as arrow_io
from pyiceberg.io.pyarrow import MetricModeTypes
from pyiceberg.schema import Schema
from pyiceberg.utils.truncate import truncate_upper_bound_binary_string

_SURROGATES = range(0xD800, 0xE000)


def of_rows(rows: pa.Table, schema: Schema, properties: Mapping[str, str]) -> dict[str, Any]:
    """The fields of a manifest's entry that describe values, as far as `properties` want them."""
    plan = arrow_io.compute_statistics_plan(schema, {**properties})
    values, nulls, nans, lower, upper = (dict[int, Any]() for _ in range(5))
    for field, column in zip(schema.fields, rows.columns, strict=True):
        number, wanted = field.field_id, plan.get(field.field_id)
        if wanted is None or wanted.mode.type == MetricModeTypes.NONE:  # lists and maps have none
            continue
        values[number], nulls[number] = len(column), column.null_count
        if pa.types.is_floating(column.type):
            nans[number] = nan_count(column)
        if wanted.mode.type == MetricModeTypes.COUNTS or nans.get(number):
            continue
        edges = _bounds(column, wanted.mode.length)
        for bounds, edge in zip((lower, upper), edges, strict=True):
            if edge is not None:
                bounds[number] = conversions.to_bytes(wanted.iceberg_type, edge)
    return {
        "record_count": len(rows),
        "value_counts": values,
        "null_value_counts": nulls,
        "nan_value_counts": nans,
        "lower_bounds": lower,
        "upper_bounds": upper,
    }


def of_footer(footer: pq.FileMetaData, schema: Schema) -> dict[str, Any]:
    """The fields of a manifest's entry that describe the file's layout."""
    ids = arrow_io.parquet_path_to_id_mapping(schema)
    sizes, offsets = dict.fromkeys(ids.values(), 0), []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        offsets.append(group.column(0).dictionary_page_offset or group.column(0).data_page_offset)
        for chunk in map(group.column, range(footer.num_columns)):
            sizes[ids[chunk.path_in_schema]] += chunk.total_compressed_size
    return {"column_sizes": sizes, "split_offsets": offsets}


def parquet_statistics(rows: pa.Table, schema: Schema) -> list[str]:
    """The Parquet columns that may have statistics: all but those with a NaN."""
    columns = zip(schema.fields, rows.columns, strict=True)
    unordered = {field.field_id for field, column in columns if nan_count(column)}
    ids = arrow_io.parquet_path_to_id_mapping(schema)
    return [path for path, number in ids.items() if number not in unordered]


def nan_count(column: pa.Array | pa.ChunkedArray) -> int:
    """SQL engines take NaN for the greatest number, and some do not expect it beyond a bound."""
    return pc.sum(pc.is_nan(column)).as_py() or 0 if pa.types.is_floating(column.type) else 0


def _bounds(column: pa.ChunkedArray, length: int | None) -> tuple[Any, Any]:
    """Times come as integers. Text and bytes are cut to this length."""
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.int32() if pa.types.is_date(column.type) else pa.int64())
    low, high = pc.min_max(column).as_py().values()
    if isinstance(low, float):  # Arrow does not tell the two zeros apart, and Java does
        return low or -0.0, high or 0.0
    if isinstance(low, bytes):
        return low[:length], truncate_upper_bound_binary_string(high, length)
    if isinstance(low, str):
        return low[:length], _text_above(high, length)
    return low, high


def _text_above(text: str, length: int | None) -> str | None:
    """PyIceberg's own function may end in a surrogate, which UTF-8 cannot encode."""
    if (prefix := text[:length]) == text:
        return text
    if not (prefix := prefix.rstrip(chr(sys.maxunicode))):
        return None
    following = ord(prefix[-1]) + 1
    return prefix[:-1] + chr(_SURROGATES.stop if following in _SURROGATES else following)
