"""The decoder on one core, on some of the orders' log. Both sides read and decompress it."""

from airflow_provider_pglogical import Pipeline, Table
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Decoder
from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.table_log import table_logs
from airflow_provider_pglogical.plan.lake_columns import lake_layout
from benchmarks.report import row
from benchmarks.rig import Rig
from benchmarks.timing import stopwatch

_EVERY = 20  # chunks


def run(rig: Rig, pipeline: Pipeline) -> None:
    log = rig.bound(pipeline).log
    table_log = table_logs(log)["public.orders"]
    assert table_log.base
    span = table_log.span(table_log.base.position, table_log.head.end)
    layout = lake_layout(pipeline.sinks[0], table_log.definition, Table("orders"))
    decoder, counts = Decoder(log.store, table_log.definition, layout), [0, 0]

    def by_column() -> None:
        for chunk, dialect, _ in span.chunks[::_EVERY]:
            part = ChunkSlice(chunk, dialect, span.start.lsn, span.end.lsn)
            counts[0] += sum(len(columns["ordinal"]) for columns in decoder.decode(part))

    def by_message() -> None:
        for chunk, dialect, _ in span.chunks[::_EVERY]:
            for message in data_files.read(log.store, chunk.extent)["message"].to_pylist():
                counts[1] += bool(dialect.parse(message))

    by_column()  # Arrow imports more on first use
    counts[0] = 0
    slow, fast = stopwatch(by_message), stopwatch(by_column)
    assert counts[0] == counts[1]
    row(f"Decode {counts[0]:,} changes to typed Arrow", fast, "Message by message, to bytes", slow)
