"""Between Spark's DataFrames and the kernel's batches."""

import contextlib
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructType

from airflow_provider_pglogical.kernel.edit import BATCH_BYTES, DivergedError, Lookup, Reader
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.iceberg.sql.spool import (
    SharedSpool,
    SpoolFile,
    SpoolWriter,
    shares,
)
from airflow_provider_pglogical.sinks.iceberg.sql.text import quoted


def of_files(
    spark: SparkSession, spool: SharedSpool, files: Sequence[SpoolFile], schema: StructType
) -> DataFrame:
    """The rows of these files. A column that they lack is NULL."""
    tasks, wanted = shares(files), to_arrow_schema(schema)
    if not tasks:
        return spark.createDataFrame([], schema)

    def read(indexes: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        own = (file for batch in indexes for n in batch["id"].to_pylist() for file in tasks[n])
        for batch in spool.read(own):
            given = dict(zip(batch.schema.names, batch.columns, strict=True))
            columns = [
                given[f.name].cast(f.type) if f.name in given else pa.nulls(len(batch), f.type)
                for f in wanted
            ]
            yield pa.record_batch(columns, wanted.names)

    return spark.range(0, len(tasks), 1, len(tasks)).mapInArrow(read, schema)


def scan(rows: DataFrame, layout: Layout, spool: SharedSpool, lookup: Lookup) -> list[Reader]:
    """`StoredRows.scan`. A Spark job spools the wanted rows, and the readers read its files."""
    names = list(dict.fromkeys([*lookup.columns, *lookup.tested]))
    if lacking := set(names) - set(rows.columns):
        raise DivergedError(f"{layout.target} lacks column {quoted(min(lacking))}.")
    if lookup.null_column:
        rows = rows.where(F.col(quoted(lookup.null_column)).isNull())
    for name, values in lookup.within.items():
        rows = rows.where(F.col(name).isin(list(values)))
    key, bounds = layout.first_key, lookup.bounds
    if key and bounds and all(type(each) is int for each in bounds):  # skips files
        rows = rows.where(F.col(quoted(key.name)).between(*bounds))
    if lookup.keys is not None:
        keys = lookup.keys.column_names
        files = [spool.write(batches)] if (batches := lookup.keys.to_batches()) else []
        wanted = of_files(rows.sparkSession, spool, files, rows.select(*map(quoted, keys)).schema)
        rows = rows.join(F.broadcast(wanted), keys, "left_semi")
    # PySpark parses the names of the columns that it hands to Python, so those are numbers.
    numbered = rows.select(*(F.col(quoted(name)).alias(f"c{n}") for n, name in enumerate(names)))
    spooling = partial(_spool_matching, spool, lookup, names)
    written = numbered.mapInArrow(spooling, "path string, size bigint")
    return [
        partial(spool.read, share) for share in shares(SpoolFile(*r) for r in written.collect())
    ]


def _spool_matching(
    spool: SharedSpool, lookup: Lookup, names: list[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    writer = SpoolWriter(spool)
    for batch in (each.rename_columns(names) for each in batches):
        rows = batch.select(lookup.columns)
        if lookup.matches:
            rows = rows.filter(lookup.matches(batch.select(lookup.tested)))
        # Spark limits a batch by its rows.
        step = max(1, len(rows) * BATCH_BYTES // max(1, rows.nbytes))
        for start in range(0, len(rows), step):
            writer.add(rows.slice(start, step))
    if files := writer.flush():
        yield pa.RecordBatch.from_pylist([file._asdict() for file in files])


@contextlib.contextmanager
def view_of(rows: DataFrame) -> Iterator[str]:
    name = f"rows_{uuid.uuid4().hex}"
    rows.createTempView(name)
    try:
        yield name
    finally:
        rows.sparkSession.catalog.dropTempView(name)
