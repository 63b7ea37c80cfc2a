"""Find the data files that hide rows from filtered reads, or that keep a column which is gone."""

from functools import partial

import pyarrow.compute as pc
from pyiceberg import transforms, types

from airflow_provider_pglogical.kernel.edit import Within
from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import IcebergFiles
from airflow_provider_pglogical.sinks.iceberg.arrow.transaction import Transaction
from airflow_provider_pglogical.sinks.lake import leftovers, scan
from airflow_provider_pglogical.sinks.lake.files import TASK_BYTES, DataFile


def faulty_files(
    transaction: Transaction, layout: Layout, within: Within, tasks: Tasks
) -> list[DataFile]:
    """Those whose statistics are wrong, and those with the other faults of earlier releases."""
    files, listing, schema = transaction.files, transaction.listing, transaction.metadata.schema()
    bucketed = [
        schema.find_column_name(field.source_id) or ""
        for field in transaction.metadata.spec().fields
        if isinstance(field.transform, transforms.BucketTransform)
        and isinstance(schema.find_type(field.source_id), types.DecimalType)
    ]
    is_faulty = partial(_is_faulty, files, set(schema.field_ids), bucketed)
    old = (file for file in listing if not leftovers.is_tagged(file.path))
    shares = packed(old, lambda file: file.size, TASK_BYTES)
    found = tasks.each(shares, lambda share: list(filter(is_faulty, share)))
    found.append(scan.Scan(files, listing, layout).misleading(tasks, within))
    return list({file.path: file for share in found for file in share}.values())


def _is_faulty(files: IcebergFiles, ids: set[int], bucketed: list[str], file: DataFile) -> bool:
    """`ids` are the table's fields, and `bucketed` the decimals whose buckets partition it."""
    if (file.entry.data.column_sizes or {}).keys() - ids:
        return True  # it has a column that the table has lost, perhaps by an exclusion
    batches = scan.read(files, file, bucketed) if bucketed else ()
    # PyIceberg 0.11 put some negative decimals in other buckets.
    return any((pc.min(e).as_py() or 0) < 0 for _, batch in batches for e in batch.values())
