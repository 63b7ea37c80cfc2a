"""Few updates, spread over a whole table. File bounds cannot narrow a search for `uuid` keys."""

from airflow_provider_pglogical import Table
from benchmarks import report, workloads
from benchmarks.checks import check
from benchmarks.report import row
from benchmarks.rig import Bench, bytes_in

UPDATES = 10_000
_LAKES = {"iceberg": "Iceberg", "delta": "Delta with deletion vectors"}
_VECTORS = Table("public.*", properties={"delta.enableDeletionVectors": "true"})


def run(bench: Bench) -> None:
    rows = bench.sizes.large_rows
    tables = {"small": (rows // 10, "bigint"), "large": (rows, "bigint"), "random": (rows, "uuid")}
    took, written = {}, {}
    with bench.rig() as rig:
        for table, (count, key) in tables.items():
            rig.source.script(workloads.filled(table, count, key))
        lakes = {
            "iceberg": rig.prepared("iceberg", "iceberg"),
            "delta": rig.prepared("delta", "delta", tables=[_VECTORS]),
        }
        for table, (count, key) in tables.items():
            rig.source.script(workloads.scatter(table, count, UPDATES, key))
            rig.settle()
            for sink, lake in lakes.items():
                before, took[sink, table] = bytes_in(rig.lake(lake, sink)), rig.sync(lake)
                written[sink, table] = report.size(bytes_in(rig.lake(lake, sink)) - before)
        for lake in lakes.values():
            check(rig, lake)
    for sink, title in _LAKES.items():
        work = f"`sync` of {UPDATES:,} scattered updates into {rows:,} rows of {title}"
        for measure, table, other, its in (
            (work, "large", f"{rows // 10:,} rows", "small"),
            ("The same with `uuid` keys", "random", "`bigint` keys", "large"),
        ):
            row(measure, took[sink, table], other, took[sink, its])
            row(
                "Bytes that this adds to the table", written[sink, table], other, written[sink, its]
            )
