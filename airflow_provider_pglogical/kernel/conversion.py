"""A sink's stored rows as records: as they are, or converted to a new layout."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel import money, records
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.records import ORDINAL, RecordSchema
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import RESCUED, Field, Layout
from airflow_provider_pglogical.plan.modes import reshaping
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.spark import executors
from airflow_provider_pglogical.spark.sql import quoted


def schema_of(layout: Layout) -> RecordSchema:
    """Any stored value may be a rescued one, except in a key."""
    others = (f.attnum for f in layout.source_fields if f.attnum not in layout.key)
    return RecordSchema(layout, rescued=tuple(others) if layout.typed else ())


def as_records(rows: DataFrame, layout: Layout) -> DataFrame:
    """`rows` have the layout's names."""
    names = {field.attnum: field.name for field in layout.fields}
    values = (F.col(quoted(name)).alias(records.value(n)) for n, name in names.items())
    texts = (
        F.try_element_at(RESCUED, F.lit(names[n])).alias(records.rescued(n))
        for n in schema_of(layout).rescued
    )
    return rows.select(*values, *texts)


def widened(rows: DataFrame, schema: RecordSchema) -> DataFrame:
    """With all of a schema's values. Those that the records lack are NULL."""
    has, types = set(rows.columns), schema.types
    return rows.select(
        *(n if n in has else F.lit(None).cast(types[n]).alias(n) for n in schema.values)
    )


def live(rows: DataFrame, layout: Layout) -> DataFrame:
    """Those of these records that the source still has."""
    if cdc_columns.VALID_TO in layout.attnums:
        return rows.where(F.col(records.value(cdc_columns.VALID_TO)).isNull())
    if cdc_columns.DELETED in layout.attnums:
        return rows.where(~F.col(records.value(cdc_columns.DELETED)).cast("boolean"))
    return rows


def reshaped(rows: DataFrame, old: Layout, new: Layout, decoder: Decoder) -> DataFrame:
    """Records of the old layout in the new. A value is converted from its text, as any other is."""
    schema, before = schema_of(new), {field.attnum: field for field in old.fields}
    fields = [
        *reshaping.converted(new, old),
        *(f for f in new.source_fields if f.attnum not in before),
    ]
    if cdc_columns.DELETED in new.attnums - old.attnums:
        deleted = records.value(cdc_columns.DELETED)
        rows = rows.withColumn(deleted, F.lit(False).cast(schema.types[deleted]))
    if not fields:
        return rows.select(*schema.values)
    texts = {}
    for field in (each for each in fields if each.attnum in before):
        value, *rescued = map(F.col, schema_of(old).of([field.attnum]))
        kind = before[field.attnum].type if old.typed else "string"
        texts[f"t{field.attnum}"] = F.coalesce(*rescued, _text(value, kind)).cast("binary")
    replaced = schema.of(field.attnum for field in fields)
    kept = [name for name in schema.values if name not in replaced]

    def convert(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            columns = {name: batch[name] for name in kept} | {ORDINAL: pa.nulls(len(batch))}
            for field in fields:
                if (name := f"t{field.attnum}") in batch.schema.names:
                    text = batch[name].cast(pa.large_binary())
                    text = _as_logged(text, before[field.attnum], field) if new.typed else text
                    columns |= decoder.converted(field, text)
                else:
                    columns |= decoder.missing(field, len(batch))
            yield schema.batch(columns, schema.values)

    columns = ", ".join(f"{name} {schema.types[name]}" for name in schema.values)
    return executors.mapped(rows.withColumns(texts).select(*kept, *texts), convert, columns)


def _as_logged(text: pa.LargeBinaryArray, was: Field, field: Field) -> pa.LargeBinaryArray:
    """A lake has money in the source's currency, and the log does not."""
    if field.base_oid == oids.MONEY or (field.hashed and was.base_oid == oids.MONEY):
        return money.as_logged(text, (was if was.base_oid == oids.MONEY else field).currency)
    if (was.base_oid, field.base_oid) == (oids.MONEY, oids.NUMERIC):
        return money.amounts(money.as_logged(text, was.currency), was.currency)
    return text


def _text(value: Column, kind: str) -> Column:
    """A lake's value as PostgreSQL would print it, or near enough to be read as the same."""
    if kind.startswith("array<"):

        def element(each: Column) -> Column:
            escaped = F.regexp_replace(_text(each, kind[6:-1]), r'(["\\])', r"\\$1")
            return F.coalesce(F.concat(F.lit('"'), escaped, F.lit('"')), F.lit("NULL"))

        return F.concat(F.lit("{"), F.array_join(F.transform(value, element), ","), F.lit("}"))
    if kind == "binary":
        return F.concat(F.lit("\\x"), F.lower(F.hex(value)))
    text = value.cast("string")
    if kind == "boolean":
        return F.substring(text, 1, 1)
    return F.concat(text, F.lit("+00")) if kind == "timestamp" else text
