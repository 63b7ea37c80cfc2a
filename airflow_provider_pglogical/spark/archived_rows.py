"""Load an append-only table, and keep those of its rows that the source no longer has."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Decoder, slices
from airflow_provider_pglogical.kernel.stamping import Stamping
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.table_log import LoggedChunk
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.sinks.interface import Commit, SinkWriter
from airflow_provider_pglogical.spark import counterparts
from airflow_provider_pglogical.spark.edit import Edit
from airflow_provider_pglogical.spark.replay import SparkReplay
from airflow_provider_pglogical.spark.stamped import stored
from airflow_provider_pglogical.spark.tracking import require_unchanged


def load(
    spark: SparkSession,
    writer: SinkWriter,
    plan: Plan,
    commit: Commit,
    decoder: Decoder,
    logged: Edit,
) -> None:
    """`logged` is the whole table as the log has it."""
    schema, old = stored.schema_of(commit.layout), plan.stored_layout
    assert old and logged.add is not None
    present = stored.widened(logged.add, schema)
    # With stamping, a binary value is read as the type that it had then.
    inserts = SparkReplay(spark, replace(decoder, stamping=decoder.stamping or Stamping()))
    earlier = inserts.readable(list(_unapplied(plan)), schema).select(*schema.values)
    with writer.reading(commit.layout.target) as (mark, rows):
        require_unchanged(mark, commit)
        if not any(span.truncations for span in plan.unapplied):
            rows = _stamped(stored.as_records(rows, old), decoder)
            rows = stored.reshaped(rows, old, commit.layout, decoder)
            for replay_ in plan.leaving:
                if (gone := SparkReplay(spark, decoder).table(*replay_).add) is not None:
                    everything = [schema.of(plan.pairing[0])]
                    rows = counterparts.lacking(rows, stored.widened(gone, schema), everything)
            earlier = earlier.unionByName(rows)
        archived = counterparts.lacking(earlier, present, list(map(schema.of, plan.pairing)))
        rows = present.unionByName(archived)
        writer.write(commit.of(Edit(schema, rows, replace=True, statistics=logged.statistics)))


def _unapplied(plan: Plan) -> Iterator[ChunkSlice]:
    """The inserts that the table lacks, from the last truncation on."""
    first = max((n for n, span in enumerate(plan.unapplied) if span.truncations), default=0)
    for span in plan.unapplied[first:]:
        legible = (each for each in span.chunks if plan.table_log.is_legible(each, span.start))
        chunks = tuple(_renumbered(each, plan.table_log.definition) for each in legible)
        yield from slices(replace(span, chunks=chunks))


def _renumbered(logged: LoggedChunk, present: Definition) -> LoggedChunk:
    """The columns of a table that has since been replaced go by their names."""
    if logged.definition.relation == present.relation:
        return logged
    by_name, unused = {c.name: c.attnum for c in present.columns}, itertools.count(-1, -1)
    names = {column.attnum: column.name for column in logged.definition.columns}
    attnums = (by_name.get(names.get(n, "")) or next(unused) for n in logged.chunk.attnums or ())
    return logged._replace(chunk=replace(logged.chunk, attnums=tuple(attnums)))


def _stamped(rows: DataFrame, decoder: Decoder) -> DataFrame:
    """A table that is getting its stamps gives them to its archived rows too."""
    fixed = decoder.stamping.of_rows(decoder.layout, 1) if decoder.stamping else {}
    types = stored.schema_of(decoder.layout).types
    return rows.withColumns({n: F.lit(v[0].as_py()).cast(types[n]) for n, v in fixed.items()})
