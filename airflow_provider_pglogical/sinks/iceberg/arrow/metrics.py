"""A data file's counts and bounds, by which readers skip it."""

import math
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import conversions, types
from pyiceberg.io.pyarrow import MetricModeTypes
from pyiceberg.manifest import DataFile

from airflow_provider_pglogical.sinks.iceberg.arrow.shapes import FileShape
from airflow_provider_pglogical.sinks.lake import parquet
from airflow_provider_pglogical.sinks.lake.files import Statistics


def of_rows(rows: pa.Table, shape: FileShape) -> dict[str, Any]:
    """The fields of a manifest's entry that describe values, as far as the table wants them."""
    values, nulls, nans, lower, upper = (dict[int, Any]() for _ in range(5))
    for field, column in zip(shape.fields, rows.columns, strict=True):
        number, wanted = field.field_id, shape.metrics.get(field.field_id)
        if wanted is None or wanted.mode.type == MetricModeTypes.NONE:  # lists and maps have none
            continue
        values[number], nulls[number] = len(column), column.null_count
        if pa.types.is_floating(column.type):
            nans[number] = parquet.nan_count(column)
        if wanted.mode.type == MetricModeTypes.COUNTS or isinstance(
            column.type, pa.BaseExtensionType
        ):
            continue
        edges = parquet.statistics(column, wanted.mode.length)[:2]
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


def of_footer(footer: pq.FileMetaData, shape: FileShape) -> dict[str, Any]:
    """The fields of a manifest's entry that describe the file's layout."""
    ids = shape.ids
    sizes, offsets = dict.fromkeys(ids.values(), 0), []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        offsets.append(group.column(0).dictionary_page_offset or group.column(0).data_page_offset)
        for chunk in map(group.column, range(footer.num_columns)):
            sizes[ids[chunk.path_in_schema]] += chunk.total_compressed_size
    return {"column_sizes": sizes, "split_offsets": offsets}


def stated(file: DataFile, field: types.NestedField) -> Statistics:
    """All that a manifest says of a column. Text stays bytes, as a bound may cut a letter."""
    number, kind = field.field_id, field.field_type

    def value(bounds: Mapping[int, bytes] | None) -> Any:
        data = (bounds or {}).get(number)
        assert isinstance(kind, types.PrimitiveType)
        is_raw = data is None or isinstance(kind, types.StringType)
        return data if is_raw else conversions.from_bytes(kind, data or b"")

    low, high = value(file.lower_bounds), value(file.upper_bounds)
    if high is None and (file.nan_value_counts or {}).get(number) == 0:
        high = math.inf
    return Statistics(low, high, (file.null_value_counts or {}).get(number))


def of_column(file: DataFile, field: types.NestedField, *, text: bool) -> Statistics:
    """What a manifest says of a column: its NULLs, and the bounds of integers, or also of text."""
    number = field.field_id
    low, high = ((each or {}).get(number) for each in (file.lower_bounds, file.upper_bounds))
    nulls = (file.null_value_counts or {}).get(number)
    kinds = (types.IntegerType, types.LongType, *([types.StringType] if text else []))
    if low is None or high is None or not isinstance(kind := field.field_type, kinds):
        return Statistics(nulls=nulls)
    return Statistics(conversions.from_bytes(kind, low), conversions.from_bytes(kind, high), nulls)
