"""Each mode against a plain mirror of the same changes, and against a tenth of them."""

from typing import Any

from benchmarks import workloads
from benchmarks.checks import check
from benchmarks.report import Figure, row
from benchmarks.rig import Bench

MIRROR = "a mirror"
_MODES: dict[str, dict[str, Any]] = {
    MIRROR: {},
    "a history table": {"mode": "history"},
    "soft deletes": {"deletes": "soft"},
    "a changelog": {"mode": "changelog"},
}


def run(bench: Bench) -> None:
    counts = bench.sizes.changes // 10, bench.sizes.changes
    few, many = (
        _syncs(bench, workloads.ORDERS, f"CALL load_orders({count})", count, *_MODES)
        for count in counts
    )
    for mode in list(_MODES)[1:]:
        row(f"Iceberg, {mode}: {counts[0]:,} changes", few[mode], "A mirror", few[MIRROR])
    for mode in _MODES:
        fewer = f"{counts[0]:,} changes"
        row(f"Iceberg, {mode}: {counts[1]:,} changes", many[mode], fewer, few[mode])


def run_rewrite(bench: Bench) -> None:
    rows, modes = bench.sizes.large_rows, list(_MODES)[:3]
    table, update = workloads.filled("orders", rows), "UPDATE orders SET qty = qty + 1"
    took = _syncs(bench, table, update, rows, *modes)
    for mode in modes[1:]:
        row(f"Iceberg, {mode}: all {rows:,} rows updated", took[mode], "A mirror", took[MIRROR])


def _syncs(bench: Bench, table: str, change: str, changes: int, *modes: str) -> dict[str, Figure]:
    took = {}
    with bench.rig() as rig:
        rig.source.script(table)
        pipelines = [rig.prepared(f"p{n}", "iceberg", **_MODES[m]) for n, m in enumerate(modes)]
        rig.source.script(change)
        rig.settle()
        for mode, pipeline in zip(modes, pipelines, strict=True):
            took[mode] = rig.sync(pipeline)
            check(rig, pipeline, changes)
    return took
