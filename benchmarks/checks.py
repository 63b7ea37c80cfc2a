"""Compare sinks with the source, so that no figure is of wrong work."""

import itertools
from collections import Counter
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from airflow_provider_pglogical import Pipeline
from airflow_provider_pglogical.postgres.connection import Connection
from benchmarks.report import Figure
from benchmarks.rig import Rig
from dev.lake import iceberg_table

_SUFFIXES = {"mirror": "", "history": "_history", "changelog": "_changes"}
_CURRENT = {"history": "_cdc_valid_to IS NULL", "soft": "_cdc_deleted = false"}
_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
_COLUMNS = """
    SELECT attname FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0 ORDER BY attnum
"""


def check(rig: Rig, pipeline: Pipeline, changes: int = 0) -> None:
    """The rows that the source still has, in any mode; and that a changelog has `changes` rows."""
    with rig.source.connect() as source, rig.target.connect() as target:
        tables = source.execute(_TABLES).fetchall()
        assert tables and pipeline.sinks
        for sink, (table,) in itertools.product(pipeline.sinks, tables):
            name, current = table + _SUFFIXES[sink.mode], _CURRENT.get(sink.variant, "true")
            folder = rig.lake(pipeline, sink.name) / name
            if sink.mode == "changelog":
                assert iceberg_table(folder).scan().count() == changes
            elif sink.name == "postgres":
                columns = ", ".join(row[0] for row in source.execute(_COLUMNS, [table]))
                check_copy(source, target, table, f"(SELECT {columns} FROM {name} WHERE {current})")
            elif sink.name == "iceberg":
                scan = iceberg_table(folder).scan(current)
                check_rows(source, table, scan.to_arrow_batch_reader())
            else:
                rows = DeltaTable(folder).to_pyarrow_table(engine="datafusion")
                check_rows(source, table, rows.to_batches())


def checked_sync(rig: Rig, pipeline: Pipeline) -> Figure:
    """The time of the command, without that of the check."""
    took = rig.sync(pipeline)
    check(rig, pipeline)
    return took


def captured_changes(rig: Rig, pipeline: Pipeline) -> int:
    log = rig.bound(pipeline).log
    return sum(log.segment(number).changes for number in range(log.head().number + 1))


def check_copy(source: Connection, target: Connection, table: str, rows: str = "") -> None:
    """By a hash of every row."""
    query = "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {} t"
    found = target.execute(query.format(rows or table)).fetchall()
    assert found == source.execute(query.format(table)).fetchall(), f"{table} differs"


def check_rows(source: Connection, table: str, batches: Iterable[pa.RecordBatch]) -> None:
    """By the count, the sum of each number, and the bytes of each string."""
    totals = Counter({"count(*)": 0})
    for batch in batches:
        totals["count(*)"] += len(batch)
        for name, values in zip(batch.schema.names, batch.columns, strict=True):
            if name.startswith("_cdc_"):
                continue
            if "string" in str(values.type) and not pa.types.is_nested(values.type):
                lengths = pc.binary_length(values.cast(pa.large_string()))
                name, values = f"octet_length(concat({name}))", lengths
            if pa.types.is_integer(values.type) or pa.types.is_decimal(values.type):
                totals[f"coalesce(sum({name}), 0)"] += pc.sum(values, min_count=0).as_py()
    (wanted,) = source.execute(f"SELECT {', '.join(totals)} FROM {table}")
    assert wanted == tuple(totals.values()), f"{table} differs"
