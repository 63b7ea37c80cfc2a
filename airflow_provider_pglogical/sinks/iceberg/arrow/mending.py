"""Find the data files of earlier releases that hide rows from filtered reads, or keep a column."""

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg import transforms, types
from pyiceberg.table.metadata import TableMetadata

from airflow_provider_pglogical.sinks.iceberg.arrow import metrics
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import DataFiles, LiveFile
from airflow_provider_pglogical.sinks.lake import leftovers

_FLOATS = (types.FloatType, types.DoubleType)
_TEXTS = (types.StringType, types.BinaryType)


def may_be_faulty(file: LiveFile) -> bool:
    return not leftovers.is_tagged(file.data.file_path)


def decimal_buckets(metadata: TableMetadata) -> set[int]:
    """The ids of the decimal columns by whose buckets the table is partitioned."""
    return {
        field.source_id
        for field in metadata.spec().fields
        if isinstance(field.transform, transforms.BucketTransform)
        and isinstance(metadata.schema().find_type(field.source_id), types.DecimalType)
    }


def is_faulty(files: DataFiles, bucketed: set[int], file: LiveFile) -> bool:
    """Reads the columns that may be at fault. `bucketed` is the table's `decimal_buckets`."""
    if (file.data.column_sizes or {}).keys() - files.schema.field_ids:
        return True  # it has a column that the table has lost, perhaps by an exclusion
    # Only the bounds of several row groups were merged, and so could be wrong.
    kinds = _FLOATS + _TEXTS if len(file.data.split_offsets or ()) > 1 else _FLOATS
    fields = [
        field
        for field in files.schema.fields
        if isinstance(field.field_type, kinds) or field.field_id in bucketed
    ]
    batches = files.read(file, [field.name for field in fields]) if fields else ()
    return any(
        _is_hidden(batch[field.name], field, file) for _, batch in batches for field in fields
    )


def _is_hidden(values: pa.Array, field: types.NestedField, file: LiveFile) -> bool:
    if isinstance(field.field_type, _FLOATS):
        return metrics.nan_count(values) > 0
    if values.null_count == len(values):
        return False
    if isinstance(field.field_type, types.DecimalType):
        return bool(pc.min(values).as_py() < 0)  # PyIceberg 0.11 put some in other buckets
    least, most = pc.min_max(values.cast(pa.large_binary())).as_py().values()
    low = (file.data.lower_bounds or {}).get(field.field_id, least)
    high = (file.data.upper_bounds or {}).get(field.field_id, most)
    return bool(least < low or most > high)
