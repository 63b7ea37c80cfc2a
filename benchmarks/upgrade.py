"""`resnapshot` after pg_upgrade of an unchanged database, against one that copies every table."""

import copy
import tempfile
from pathlib import Path

from airflow_provider_pglogical import Pipeline
from airflow_provider_pglogical.steps import sync
from benchmarks import workloads
from benchmarks.checks import check
from benchmarks.report import Figure, count, row, size
from benchmarks.rig import SINK_TITLES, Bench, Rig
from dev import moves, tools
from dev.postgres import Server
from dev.relay import relay

_SMALL_TABLES = 10
_TABLE_BYTES = """
    SELECT sum(pg_table_size(oid)) FROM pg_class
    WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'
"""


def run(bench: Bench) -> None:
    rows = bench.sizes.large_rows // 3
    with tempfile.TemporaryDirectory(prefix="pglogical-bench-") as folder, Server() as target:

        def rig_of(source: Server) -> Rig:
            return Rig(source, target, Path(folder), bench.env, lambda: bench.spark)

        with Server(tools.postgres_bin(17)) as old:
            old.script(workloads.filled("t", rows) + workloads.small_tables(_SMALL_TABLES))
            pipeline = rig_of(old).prepared("shop", *SINK_TITLES)
            old.script(workloads.scatter("t", rows, rows // 100))
            sync.sync(rig_of(old).bound(pipeline))
            moves.upgrade(old, new := Server(tools.postgres_bin(18)))
        with new, relay(new.port) as counter:
            relayed = copy.copy(new)
            relayed.port = counter.port
            proved, copied = (_resnapshot(rig_of(relayed), pipeline, counter.sizes) for _ in "12")
            stored = size(int(new.query(_TABLE_BYTES)[0][0]))
    title = f"Bytes to and from the source in `resnapshot` after an upgrade, {rows:,} rows"
    row(title, proved["bytes"], "The tables' bytes", stored)
    row("The same", proved["bytes"], "Copying every table", copied["bytes"])
    for sink, name in SINK_TITLES.items():
        what = "Rows" if sink == "postgres" else "Data files"
        row(f"{what} written in {name}", proved[sink], "Copying every table", copied[sink])


def _resnapshot(rig: Rig, pipeline: Pipeline, sizes: list[int]) -> dict[str, Figure]:
    """Without a gap, it copies every table."""
    files = {sink: _data_files(rig, pipeline, sink) for sink in ("iceberg", "delta")}
    ((last,),) = rig.target.query("SELECT pg_current_xact_id()::text::bigint")
    sizes.clear()
    sync.resnapshot(rig.bound(pipeline))
    figures = {"bytes": size(sum(sizes))}
    figures |= {sink: count(len(_data_files(rig, pipeline, sink) - files[sink])) for sink in files}
    tables = rig.target.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    written = "SELECT count(*) FROM {} WHERE xmin::text::bigint > %s"
    rows = sum(rig.target.query(written.format(table), last)[0][0] for (table,) in tables)
    check(rig, pipeline)
    return figures | {"postgres": count(rows)}


def _data_files(rig: Rig, pipeline: Pipeline, sink: str) -> set[Path]:
    files = rig.lake(pipeline, sink).rglob("*.parquet")
    return {file for file in files if file.parent.name != "_delta_log"}
