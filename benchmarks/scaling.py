"""Parts of the work on the orders: against a tenth of them, and against the server's own share."""

from airflow_provider_pglogical import Pipeline
from benchmarks import decoding, peers, report, timing
from benchmarks.checks import captured_changes, checked_sync
from benchmarks.report import Figure, row
from benchmarks.rig import Bench, Rig
from benchmarks.workloads import ORDERS


def run(bench: Bench) -> None:
    changes = bench.sizes.changes
    with bench.rig() as rig:
        _, fewer = _work(rig, changes // 10)
    with bench.rig() as rig:
        captured, took = _work(rig, changes)
        for title, figure in took.items():
            row(f"{title}, {changes:,} changes", figure, f"{changes // 10:,} changes", fewer[title])
        floor = peers.floor(rig, rig.settle())
        row(f"Capture, {changes:,} changes", took["Capture"], "The server's decoding alone", floor)
        decoding.run(rig, captured)
        _snapshot(rig, changes // 2)


def _work(rig: Rig, changes: int) -> tuple[Pipeline, dict[str, Figure]]:
    """A lake's pipeline that has only captured, and the times. `modes` has those of a lake."""
    rig.source.script(ORDERS)
    lake, copy = (rig.prepared(sink, sink) for sink in ("iceberg", "postgres"))
    peers.prepare(rig, "floor")
    rig.source.script(f"CALL load_orders({changes})")
    rig.settle()
    took = {
        "Capture": rig.steps(lake, "capture"),
        "`sync` into PostgreSQL": checked_sync(rig, copy),
    }
    assert captured_changes(rig, lake) == changes
    return lake, took


def _snapshot(rig: Rig, rows: int) -> None:
    file = rig.folder / "copied"
    copy = timing.stopwatch(rig.source.script, f"\\copy orders TO '{file}'")
    file.unlink()
    full = checked_sync(rig, rig.pipeline("snapshot", "iceberg"))
    rig.source.script("TRUNCATE orders")
    empty = checked_sync(rig, rig.pipeline("nothing", "iceberg"))
    row(f"First `sync` into Iceberg, {rows:,} rows", full, "An empty table", empty)
    difference = report.seconds(full.value - empty.value)
    row("The difference of those two", difference, "`COPY` to a file", copy)
