"""Between records and the columns of a lake table."""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.lake_types import arrow_type
from airflow_provider_pglogical.kernel.nested import maps
from airflow_provider_pglogical.kernel.records import COPIES, RecordSchema
from airflow_provider_pglogical.log.layout import RESCUED, Layout
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.sinks.interface import Write
from airflow_provider_pglogical.spark import executors, shuffle_fold
from airflow_provider_pglogical.spark.edit import Edit
from airflow_provider_pglogical.spark.sql import literal, quoted
from airflow_provider_pglogical.spark.stamped import stored

_MAP = "map<string,string>"
_ROW, _COPIES = "_cdc_row", "_cdc_copies"


def set_properties(properties: dict[str, str]) -> str:
    pairs = ", ".join(f"{literal(key)} = {literal(text)}" for key, text in properties.items())
    return f"SET TBLPROPERTIES ({pairs})"


def comment_clauses(write: Write) -> Iterator[str]:
    """For ALTER TABLE, after a commit. Replacing a table's rows may have removed its comments."""
    comments = write.layout.changed_comments(write.previous.layout if write.previous else None)
    for name, text in (comments | (write.layout.comments if write.edit.replace else {})).items():
        if name:
            yield f"ALTER COLUMN {quoted(name)} COMMENT {literal(text or '')}"
        else:
            yield set_properties({"comment": text or ""})


def column_names(layout: Layout) -> list[str]:
    return list(column_types(layout)) if layout.typed else [field.name for field in layout.fields]


def column_types(layout: Layout) -> dict[str, str]:
    return {field.name: field.type for field in layout.fields} | {RESCUED: _MAP}


def present(rows: DataFrame, record_schema: RecordSchema, *kept: str) -> DataFrame:
    """Records under the sink's names."""
    fields = record_schema.layout.fields
    columns = [F.col(records.value(field.attnum)).alias(field.name) for field in fields]
    if not record_schema.layout.typed:
        return rows.select(*columns, *kept)
    texts = {
        f.name: F.col(records.rescued(f.attnum))
        for f in fields
        if f.attnum in record_schema.rescued
    }
    rescued = F.lit(None).cast(_MAP)
    if texts:
        pairs = F.create_map(
            *(part for name, text in texts.items() for part in (F.lit(name), text))
        )
        some = reduce(or_, (text.isNotNull() for text in texts.values()))
        rescued = F.when(some, F.map_filter(pairs, lambda _, text: text.isNotNull()))
    return rows.select(*columns, rescued.alias(RESCUED), *kept)


def present_batch(batch: pa.RecordBatch, record_schema: RecordSchema) -> pa.RecordBatch:
    """`present`, for a lake's records in Arrow."""
    fields = record_schema.layout.fields
    columns = {field.name: batch[records.value(field.attnum)] for field in fields}
    rescued = [field for field in fields if field.attnum in record_schema.rescued]
    if not rescued:
        return pa.record_batch(columns | {RESCUED: pa.nulls(len(batch), arrow_type(_MAP))})
    texts = [batch[records.rescued(field.attnum)].cast(pa.string()) for field in rescued]
    present = np.stack([arrays.mask(text.is_valid()) for text in texts], 1)
    names = pa.array([field.name for field in rescued])
    return pa.record_batch(
        columns | {RESCUED: maps(names, texts, present, present.sum(axis=1) == 0)}
    )


def whole_row(layout: Layout, *table: str) -> str:
    """The fingerprint of a row that has the sink's names."""
    return shuffle_fold.fingerprint(quoted(*table, name) for name in column_names(layout))


def rows_to_add(spark: SparkSession, write: Write, table: Callable[[], DataFrame]) -> DataFrame:
    """What to append once `removal` is done. `table` reads the rows as they were before that.

    A changed row keeps its values of any columns that someone else has added to the table.
    """
    rows, layout = _own_rows(spark, write, table), write.layout
    if write.edit.replace or write.edit.remove is None or not layout.key:
        return rows
    before = table()
    if not (theirs := [name for name in before.columns if name not in column_types(layout)]):
        return rows
    keys = [field.name for field in layout.key_fields]
    return rows.join(before.select(*map(quoted, keys + theirs)).dropDuplicates(keys), keys, "left")


def _own_rows(spark: SparkSession, write: Write, table: Callable[[], DataFrame]) -> DataFrame:
    edit, record_schema = write.edit, write.edit.record_schema
    layout = record_schema.layout
    if edit.add is None:
        nulls = (F.lit(None).cast(kind).alias(name) for name, kind in column_types(layout).items())
        rows = spark.range(0).select(*nulls)
    elif record_schema.unchanged:
        return present(
            shuffle_fold.fill(edit.add, record_schema, _as_records(_rekeyed(table(), write), edit)),
            record_schema,
        )
    else:
        rows = present(edit.add, record_schema)
    if layout.key or edit.remove is None:
        return rows
    # A lake can only delete all equal rows, so those that stay are written again.
    before = _rekeyed(table(), write)
    equal = before.withColumn(_ROW, F.expr(whole_row(layout))).join(_removed_rows(edit), _ROW)
    number = F.row_number().over(Window.partitionBy(_ROW).orderBy(_ROW))
    staying = equal.withColumn(_COPIES, number - F.col(_COPIES)).where(F.col(_COPIES) > 0)
    return rows.unionByName(staying.select(*map(quoted, rows.columns)))


def removal(edit: Edit) -> tuple[DataFrame, str]:
    """The source and the condition of a MERGE that deletes from a table aliased `t`."""
    assert edit.remove is not None
    layout = edit.record_schema.layout
    if layout.key:
        source = edit.remove.toDF(*(f"_cdc_{name}" for name in edit.record_schema.keys))
        keys = [quoted("t", field.name) for field in layout.key_fields]
        conditions = [f"{key} = {name}" for key, name in zip(keys, source.columns, strict=True)]
        if bounds := edit.key_bounds:  # lets the scan skip files
            conditions.append(f"{keys[0]} >= {bounds[0]} AND {keys[0]} <= {bounds[1]}")
    else:
        source, conditions = _removed_rows(edit), [f"{whole_row(layout, 't')} = {_ROW}"]
    return F.broadcast(source) if edit.few else source, " AND ".join(conditions)


def narrowed(rows: DataFrame, layout: Layout, first_keys: pa.Array | None) -> DataFrame:
    """A table's rows that have one of these values in the first key column, if any are given."""
    if first_keys is None:
        return rows
    field = layout.key_fields[0]
    key, batch = F.col(quoted(field.name)), pa.record_batch([first_keys], ["_cdc_key"])
    wanted = executors.produce(
        rows.sparkSession, [batch], lambda each: [each], f"_cdc_key {field.type}"
    )
    low, high = pc.min_max(first_keys).as_py().values()  # which let the scan skip files
    return rows.where(key.between(low, high)).join(
        F.broadcast(wanted), key == F.col("_cdc_key"), "left_semi"
    )


@contextlib.contextmanager
def view_of(rows: DataFrame) -> Iterator[str]:
    name = f"rows_{uuid.uuid4().hex}"
    rows.createTempView(name)
    try:
        yield name
    finally:
        rows.sparkSession.catalog.dropTempView(name)


def rescued_names(old: Layout, new: Layout) -> dict[str, str] | None:
    """The new name of each column that stays. None unless any was renamed or dropped."""
    names = {field.attnum: field.name for field in new.fields}
    kept = {field.name: names[field.attnum] for field in old.fields if field.attnum in names}
    return None if all(kept.get(field.name) == field.name for field in old.fields) else kept


def renamed_rescued(old: Layout, new: Layout) -> str | None:
    """SQL for the map of rescued values after columns were renamed or dropped, if any were."""
    if (kept := rescued_names(old, new)) is None:
        return None
    renames = f"map({', '.join(literal(name) for pair in kept.items() for name in pair)})"
    left = f"map_filter({RESCUED}, (k, v) -> map_contains_key({renames}, k))"
    return f"CASE WHEN size({left}) > 0 THEN transform_keys({left}, (k, v) -> {renames}[k]) END"


def _rekeyed(table: DataFrame, write: Write) -> DataFrame:
    """The columns have their new names by now, but the keys of the rescued values do not."""
    renamed = write.previous and renamed_rescued(write.previous.layout, write.layout)
    return table.withColumn(RESCUED, F.expr(renamed)) if renamed else table


def _removed_rows(edit: Edit) -> DataFrame:
    assert edit.remove is not None
    rows = present(edit.remove.withColumnRenamed(COPIES, _COPIES), edit.record_schema, _COPIES)
    return rows.select(F.expr(whole_row(edit.record_schema.layout)).alias(_ROW), _COPIES)


def _as_records(table: DataFrame, edit: Edit) -> DataFrame:
    rows = stored.as_records(table, edit.record_schema.layout)
    if edit.key_bounds:
        return rows.where(F.col(edit.record_schema.keys[0]).between(*edit.key_bounds))
    return rows
