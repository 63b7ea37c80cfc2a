"""Fold a range's records to one change per key."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import and_, or_

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel.records import (
    COPIES,
    KEY_CHANGED,
    NEW_KEY,
    ORDINAL,
    TOMBSTONE,
    RecordSchema,
    start_key,
    unchanged,
    value,
)
from airflow_provider_pglogical.spark import executors
from airflow_provider_pglogical.spark.sql import literal

NO_EARLIER_ROW = "pglogical: no row to take an unchanged value from"
_EXACT_TIME = "'yyyy-MM-dd HH:mm:ss.SSSSSS'"


def last_rows(
    records: DataFrame, record_schema: RecordSchema, toast_changes_key: bool
) -> DataFrame:
    """The rows that the range leaves behind under the keys that it touched.

    A value that the range never sent stays flagged as unchanged, and the row names its start key.
    """
    # Both halves of a key change can have one key here, as 0.0 and -0.0. The tombstone is older.
    newest_first = Window.partitionBy(*record_schema.keys).orderBy(F.desc(ORDINAL), TOMBSTONE)
    rows = records.withColumn("rank", F.row_number().over(newest_first))
    extra = []
    if record_schema.unchanged:
        rows = look_back(rows, record_schema, toast_changes_key)
        extra = [
            *map(unchanged, record_schema.unchanged),
            *map(start_key, record_schema.layout.key),
        ]
    return rows.where((F.col("rank") == 1) & ~F.col(TOMBSTONE)).select(
        *record_schema.values, *extra
    )


def look_back(rows: DataFrame, record_schema: RecordSchema, toast_changes_key: bool) -> DataFrame:
    """Take each unchanged value from the row's latest record that has one."""
    rows = _with_identity(rows, record_schema) if toast_changes_key else rows
    same_row = ["identity"] if toast_changes_key else record_schema.keys
    so_far = (
        Window.partitionBy(*same_row)
        .orderBy(ORDINAL, F.desc(TOMBSTONE))
        .rowsBetween(Window.unboundedPreceding, Window.currentRow)
    )
    columns = {start_key(n): F.first(value(n)).over(so_far) for n in record_schema.layout.key}
    for attnum in record_schema.unchanged:
        pair = record_schema.of([attnum])
        # A struct tells a NULL that was sent from a value that was not.
        sent = F.when(~F.col(unchanged(attnum)) & ~F.col(TOMBSTONE), F.struct(*pair))
        latest = F.last(sent, ignorenulls=True).over(so_far)
        columns |= {name: latest[name] for name in pair}
        columns[unchanged(attnum)] = latest.isNull() & ~F.col(TOMBSTONE)
    return rows.withColumns(columns)


def _with_identity(rows: DataFrame, record_schema: RecordSchema) -> DataFrame:
    """Give the records of one row the same number, through all its key changes.

    A stay is a row's time under one key. Each key change links a new stay to the one before.
    """
    so_far = Window.partitionBy(*record_schema.keys).orderBy(ORDINAL, F.desc(TOMBSTONE))
    arrival = F.max(F.when(F.col(NEW_KEY), F.col(ORDINAL))).over(so_far)
    rows = rows.withColumn("stay", F.coalesce(arrival, -1 - F.min(ORDINAL).over(so_far)))
    links = rows.where(F.col(TOMBSTONE) & F.col(KEY_CHANGED)).select(ORDINAL, "stay")
    firsts = executors.mapped(links.repartition(1), _first_stays, "stay bigint, first bigint")
    return rows.join(firsts, "stay", "left").withColumn("identity", F.coalesce("first", "stay"))


def _first_stays(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Follow all chains of links at once, doubling the distance in each round."""
    if not (filled := [batch for batch in batches if len(batch)]):
        return
    links = pa.Table.from_batches(filled).sort_by(ORDINAL)
    stays, earlier = links[ORDINAL].to_numpy(), links["stay"].to_numpy().copy()
    while True:
        places = np.minimum(stays.searchsorted(earlier), len(stays) - 1)
        if not (linked := stays[places] == earlier).any():
            break
        earlier[linked] = earlier[places[linked]]
    yield pa.record_batch([stays, earlier], ["stay", "first"])


def fill(
    rows: DataFrame,
    record_schema: RecordSchema,
    before: DataFrame,
    kept: Sequence[str] = (),
    *,
    or_leave_out: bool = False,
) -> DataFrame:
    """Take the values that are still unchanged from the table as it was when the range began."""
    if not record_schema.unchanged:
        return rows
    wanting = reduce(or_, (F.col(unchanged(attnum)) for attnum in record_schema.unchanged))
    names = record_schema.keys + record_schema.of(record_schema.unchanged)
    earlier = before.select(*(F.col(name).alias(f"was_{name}") for name in names))
    same = (F.col(start_key(n)) == F.col(f"was_{value(n)}") for n in record_schema.layout.key)
    lost = F.col(f"was_{record_schema.keys[0]}").isNull()
    columns = {
        name: F.when(~F.col(unchanged(attnum)), F.col(name))
        .when(lost, F.raise_error(NO_EARLIER_ROW))
        .otherwise(F.col(f"was_{name}"))
        for attnum in record_schema.unchanged
        for name in record_schema.of([attnum])
    }
    joined = rows.join(earlier, reduce(and_, same, wanting), "left")
    joined = joined.where(~(wanting & lost)) if or_leave_out else joined
    return joined.withColumns(columns).select(*record_schema.values, *kept)


def exact_json(columns: dict[str, str]) -> str:
    """SQL for a JSON object of these keys and expressions, with no digit left out."""
    row = ", ".join(f"{literal(key)}, {column}" for key, column in columns.items())
    options = f"map('timestampFormat', {_EXACT_TIME}, 'timestampNTZFormat', {_EXACT_TIME})"
    return f"to_json(named_struct({row}), {options})"


def fingerprint(columns: Iterable[str]) -> str:
    """SQL that is equal only for equal rows. Spark's `=` rejects maps, and takes -0.0 for 0.0."""
    return f"sha2({exact_json({str(index): column for index, column in enumerate(columns)})}, 256)"


def net_copies(records: DataFrame, record_schema: RecordSchema) -> DataFrame:
    """For a table without a key: each distinct row, and how many more of it there are."""
    if record_schema.layout.typed:
        same = [F.expr(fingerprint(record_schema.values)).alias("row")]
    else:
        same = [F.col(name).alias(f"row_{name}") for name in record_schema.values]
    change = F.sum(F.when(F.col(TOMBSTONE), -1).otherwise(1)).alias(COPIES)
    values = (F.first(name).alias(name) for name in record_schema.values)
    return records.groupBy(*same).agg(change, *values).select(*record_schema.values, COPIES)


def added_copies(net: DataFrame) -> DataFrame:
    each = F.explode(F.sequence(F.lit(1), F.col(COPIES)))
    return net.where(F.col(COPIES) > 0).withColumn(COPIES, each).drop(COPIES)


def removed_copies(net: DataFrame) -> DataFrame:
    return net.where(F.col(COPIES) < 0).withColumn(COPIES, -F.col(COPIES))
