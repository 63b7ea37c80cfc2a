"""Carry out spooled edits on a table's branch."""

from pyspark.sql import DataFrame, DataFrameWriterV2, Window
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import BATCH_BYTES
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import RESCUED, Layout
from airflow_provider_pglogical.sinks.iceberg.sql import frames
from airflow_provider_pglogical.sinks.iceberg.sql.draft import Spooled
from airflow_provider_pglogical.sinks.iceberg.sql.table import IcebergTable
from airflow_provider_pglogical.sinks.iceberg.sql.text import literal, quoted
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.lake.edits import rescued_names
from airflow_provider_pglogical.sinks.lake.watermarks import as_properties

_ROW, _COPIES = "_cdc_row", "_cdc_copies"
_EXACT_TIME = "'yyyy-MM-dd HH:mm:ss.SSSSSS'"


def apply(table: IcebergTable, branch: str, commit: Commit, edits: Spooled) -> None:
    """The table has the commit's columns by now, and `main` still has the rows from before it."""
    spark, layout, before = table.spark, commit.layout, table.read()
    name = f"{table.name}.branch_{branch}"
    added = frames.of_files(spark, edits.spool, edits.added, before.schema)
    if commit.replace or not commit.previous:
        writer_of(added, name, commit.watermark).overwrite(F.lit(True))
        return
    if renamed := _renamed_rescued(commit.previous.layout, layout):
        spark.sql(f"UPDATE {name} SET {RESCUED} = {renamed} WHERE {RESCUED} IS NOT NULL")
        before = before.withColumn(RESCUED, F.expr(renamed))
    if edits.removed:
        names = [f.name for f in layout.key_fields] or list(records.column_types(layout))
        schema = before.select(*map(quoted, names)).schema
        removed = frames.of_files(spark, edits.spool, edits.removed, schema)
        if layout.key:
            source, condition = removed.distinct(), _same_key(layout, edits)
        else:
            source = removed.groupBy(F.expr(_fingerprint(layout)).alias(_ROW)).agg(
                F.count("*").alias(_COPIES)
            )
            condition = f"{_fingerprint(layout, 't')} = s.{_ROW}"
            added = added.union(_staying(before, source, layout))
        few = sum(file.size for file in edits.removed) <= BATCH_BYTES
        with frames.view_of(F.broadcast(source) if few else source) as view:
            spark.sql(f"MERGE INTO {name} t USING {view} s ON {condition} WHEN MATCHED THEN DELETE")
    writer_of(added, name, commit.watermark).append()


def first_rows(table: IcebergTable, layout: Layout, edits: Spooled) -> DataFrame:
    """The added rows, for a table that is yet to get the layout's columns."""
    columns = (f"{quoted(name)} {kind}" for name, kind in records.column_types(layout).items())
    schema = table.spark.createDataFrame([], ", ".join(columns)).schema
    return frames.of_files(table.spark, edits.spool, edits.added, schema)


def writer_of(rows: DataFrame, name: str, watermark: Watermark) -> DataFrameWriterV2:
    """Its snapshot gets the watermark."""
    summary = {f"snapshot-property.{key}": text for key, text in as_properties(watermark).items()}
    # Older tables lack the property that turns fanout off.
    return rows.writeTo(name).options(**summary).option("fanout-enabled", "false")


def _same_key(layout: Layout, edits: Spooled) -> str:
    keys = [quoted(field.name) for field in layout.key_fields]
    conditions = [f"t.{key} = s.{key}" for key in keys]
    if edits.bounds:  # lets the scan skip files
        conditions.append(f"t.{keys[0]} >= {edits.bounds[0]} AND t.{keys[0]} <= {edits.bounds[1]}")
    return " AND ".join(conditions)


def _staying(rows: DataFrame, removed: DataFrame, layout: Layout) -> DataFrame:
    """SQL can only delete all equal rows, so the copies that stay are written again."""
    equal = rows.withColumn(_ROW, F.expr(_fingerprint(layout))).join(removed, _ROW)
    number = F.row_number().over(Window.partitionBy(_ROW).orderBy(_ROW))
    staying = equal.withColumn(_COPIES, number - F.col(_COPIES)).where(F.col(_COPIES) > 0)
    return staying.drop(_ROW, _COPIES)


def _fingerprint(layout: Layout, *alias: str) -> str:
    """SQL that is equal only for equal rows. Spark's `=` rejects maps, and takes -0.0 for 0.0."""
    names = records.column_types(layout)
    row = ", ".join(f"'{index}', {quoted(*alias, name)}" for index, name in enumerate(names))
    options = f"map('timestampFormat', {_EXACT_TIME}, 'timestampNTZFormat', {_EXACT_TIME})"
    return f"sha2(to_json(named_struct({row}), {options}), 256)"


def _renamed_rescued(old: Layout, new: Layout) -> str | None:
    """SQL for the map of rescued values after columns were renamed or dropped, if any were."""
    if (kept := rescued_names(old, new)) is None:
        return None
    renames = f"map({', '.join(literal(name) for pair in kept.items() for name in pair)})"
    left = f"map_filter({RESCUED}, (k, v) -> map_contains_key({renames}, k))"
    return f"CASE WHEN size({left}) > 0 THEN transform_keys({left}, (k, v) -> {renames}[k]) END"
