"""A history table and soft deletes, against a plain mirror of the same changes."""

from dataclasses import replace

import pyarrow.compute as pc

from airflow_provider_pglogical.steps import sync
from benchmarks.checks import check, check_rows
from benchmarks.report import row
from benchmarks.rig import Bench
from benchmarks.workloads import ORDERS
from dev.lake import iceberg_table

# Each with its sink's options, its table, and which of its rows the source still has.
_VARIANTS = {
    "history": ({"mode": "history"}, "orders_history", pc.field("_cdc_valid_to").is_null()),
    "soft": ({"deletes": "soft"}, "orders", ~pc.field("_cdc_deleted")),
}
_TITLES = {"history": "an Iceberg history table", "soft": "Iceberg with soft deletes"}


def run(bench: Bench) -> None:
    changes = bench.sizes.changes // 10
    with bench.rig() as rig:
        rig.source.script(ORDERS)
        mirror, pipelines = rig.prepared("mirror", "iceberg"), {}
        for name, (options, _, _) in _VARIANTS.items():
            plain = rig.pipeline(name, "iceberg")
            pipelines[name] = replace(plain, sinks=[replace(plain.sinks[0], **options)])  # type: ignore[arg-type]
            sync.sync(rig.bound(pipelines[name]))
        rig.source.script(f"CALL load_orders({changes})")
        rig.settle()
        baseline = rig.sync(mirror)
        check(rig, mirror)
        for name, (_, table, is_current) in _VARIANTS.items():
            took = rig.sync(pipelines[name])
            rows = iceberg_table(rig.lake(pipelines[name]) / table).scan().to_arrow()
            own = [column for column in rows.column_names if not column.startswith("_cdc_")]
            check_rows(rig, "orders", rows.filter(is_current).select(own).to_batches())
            row(f"`sync` into {_TITLES[name]}, {changes:,} changes", took, "A mirror", baseline)
