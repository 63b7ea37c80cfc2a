"""Put the nearest values where formats 1 and 2 left NULL for rescued ones.

Only the rows that have a rescued value are written. No version begins or ends, since the source's
values are still the same.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel import lake_types, records
from airflow_provider_pglogical.kernel.records import ORDINAL, TOMBSTONE
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.layout import RESCUED, Field, Layout
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.protocol import arrays, oids
from airflow_provider_pglogical.sinks.interface import Commit, SinkWriter
from airflow_provider_pglogical.spark import executors, shuffle_fold
from airflow_provider_pglogical.spark.edit import Edit
from airflow_provider_pglogical.spark.stamped import stored
from airflow_provider_pglogical.spark.tracking import require_unchanged, synced_at


def convert(writer: SinkWriter, plan: Plan, commit: Commit, definition: Definition) -> None:
    layout, schema = commit.layout, stored.schema_of(commit.layout)
    with writer.reading(layout.target) as (mark, rows):
        require_unchanged(mark, commit)
        before = stored.as_records(rows.where(F.col(RESCUED).isNotNull()), layout)
        after = _converted(before, layout, definition)
        if cdc_columns.SYNCED_AT in layout.attnums:
            after = after.withColumn(records.value(cdc_columns.SYNCED_AT), synced_at(commit))
        if plan.stored_layout:
            others = stored.as_records(rows.where(F.col(RESCUED).isNull()), layout)
            edit = Edit(schema, after.unionByName(others), replace=True)
        elif before.isEmpty():
            edit = Edit(schema)
        elif layout.key:
            edit = Edit(schema, after, before.select(*schema.keys))
        else:
            copies = shuffle_fold.net_copies(before.withColumn(TOMBSTONE, F.lit(True)), schema)
            edit = Edit(schema, after, shuffle_fold.removed_copies(copies))
        writer.write(commit.of(edit))


def _converted(rows: DataFrame, layout: Layout, definition: Definition) -> DataFrame:
    schema = stored.schema_of(layout)
    fields = [field for field in layout.fields if field.attnum in schema.rescued]
    columns = {field.attnum: _column(field, definition) for field in fields}

    def mend(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            result = {name: batch[name] for name in schema.values} | {ORDINAL: pa.nulls(len(batch))}
            for field in fields:
                value, rescued = schema.of([field.attnum])
                text = _original(batch[rescued], field)
                near, still = lake_types.typed(
                    text, field.type, columns[field.attnum], rounded=field.rounded
                )
                result[value] = pc.coalesce(near, batch[value].cast(near.type))
                result[rescued] = pa.nulls(len(batch), pa.string()) if still is None else still
            yield schema.batch(result, schema.values)

    types = ", ".join(f"{name} {schema.types[name]}" for name in schema.values)
    return executors.mapped(rows, mend, types)


def _column(field: Field, definition: Definition) -> Column:
    """The source's column. One that has been dropped since counts as text."""
    dropped = Column(field.attnum, field.name, oids.TEXT, "text", oids.TEXT, -1)
    return replace(definition.by_attnum.get(field.attnum, dropped), currency=field.currency)


def _original(rescued: pa.StringArray, field: Field) -> pa.LargeBinaryArray:
    """Of strings, the bytes that were not UTF-8 are in hexadecimal."""
    if "string" not in field.type:
        return rescued.cast(pa.large_binary())
    return arrays.pack(
        [
            text and (bytes.fromhex(text[2:]) if text.startswith("\\x") else text.encode())
            for text in rescued.to_pylist()
        ]
    )
