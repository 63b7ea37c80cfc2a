"""Find the data files of earlier releases that hide rows from filtered reads, or keep a column."""

from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg import transforms, types

from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import IcebergFiles
from airflow_provider_pglogical.sinks.iceberg.arrow.transaction import Transaction
from airflow_provider_pglogical.sinks.lake import leftovers, parquet, scan
from airflow_provider_pglogical.sinks.lake.files import TASK_BYTES, DataFile

_FLOATS = (types.FloatType, types.DoubleType)
_TEXTS = (types.StringType, types.BinaryType)


def faulty_files(transaction: Transaction, tasks: Tasks) -> list[DataFile]:
    """Tasks read the columns that may be at fault."""
    metadata = transaction.metadata
    bucketed = {
        field.source_id
        for field in metadata.spec().fields
        if isinstance(field.transform, transforms.BucketTransform)
        and isinstance(metadata.schema().find_type(field.source_id), types.DecimalType)
    }
    is_faulty = partial(_is_faulty, transaction.files, set(metadata.schema().field_ids), bucketed)
    old = (file for file in transaction.listing if not leftovers.is_tagged(file.path))
    shares = packed(old, lambda file: file.size, TASK_BYTES)
    found = tasks.each(shares, lambda share: list(filter(is_faulty, share))) if shares else []
    return [file for share in found for file in share]


def _is_faulty(files: IcebergFiles, ids: set[int], bucketed: set[int], file: DataFile) -> bool:
    """`ids` are the table's fields, and `bucketed` the decimals whose buckets partition it."""
    if (file.entry.data.column_sizes or {}).keys() - ids:
        return True  # it has a column that the table has lost, perhaps by an exclusion
    # Only the bounds of several row groups were merged, and so could be wrong.
    kinds = _FLOATS + _TEXTS if len(file.entry.data.split_offsets or ()) > 1 else _FLOATS
    fields = [
        field
        for field in files.fields.values()
        if isinstance(field.field_type, kinds) or field.field_id in bucketed
    ]
    batches = scan.read(files, file, [field.name for field in fields]) if fields else ()
    return any(
        _is_hidden(batch[field.name], field, file) for _, batch in batches for field in fields
    )


def _is_hidden(values: pa.Array, field: types.NestedField, file: DataFile) -> bool:
    if isinstance(field.field_type, _FLOATS):
        return parquet.nan_count(values) > 0
    if values.null_count == len(values):
        return False
    if isinstance(field.field_type, types.DecimalType):
        return bool(pc.min(values).as_py() < 0)  # PyIceberg 0.11 put some in other buckets
    least, most = pc.min_max(values.cast(pa.large_binary())).as_py().values()
    low = (file.entry.data.lower_bounds or {}).get(field.field_id, least)
    high = (file.entry.data.upper_bounds or {}).get(field.field_id, most)
    return bool(least < low or most > high)
