"""The orders workload: beside the peers, as a snapshot, and at a tenth of the size."""

from collections.abc import Callable

from airflow_provider_pglogical import Pipeline
from benchmarks import decoding, peers, report, timing
from benchmarks.checks import check
from benchmarks.report import Figure, row
from benchmarks.rig import Bench, Rig
from benchmarks.workloads import ORDERS

_SINKS = {"iceberg": "`sync` into Iceberg", "postgres": "`sync` into PostgreSQL"}


class _Contest:
    """The workload, waiting in a slot for each contender."""

    def __init__(self, rig: Rig, changes: int, *slots: str) -> None:
        self.rig, self.changes = rig, changes
        rig.source.script(ORDERS)
        self.log = rig.prepared("log")
        self.pipelines = {sink: rig.prepared(sink, sink) for sink in (*_SINKS, "delta")}
        peers.prepare(rig, *slots)
        rig.source.script(f"CALL load_orders({changes})")
        self.end = rig.settle()

    def capture(self) -> Figure:
        took = self.rig.steps(self.log, "capture")
        log = self.rig.bound(self.log).log
        numbers = range(log.head().number + 1)
        assert sum(log.segment(number).changes for number in numbers) == self.changes
        return took

    def sync(self, sink: str) -> Figure:
        return _checked_sync(self.rig, self.pipelines[sink])


def run(bench: Bench) -> None:
    changes = bench.sizes.changes
    with bench.rig() as rig:
        contest, took = _Contest(rig, changes, "floor", "recv", "debezium", "peer"), {}
        floor, took["Capture"] = peers.floor(rig, contest.end), contest.capture()
        row(f"Capture, {changes:,} changes", took["Capture"], "The server's decoding alone", floor)
        rivals: dict[str, tuple[str, Callable[[], Figure]]] = {
            "iceberg": ("Debezium, only counting", lambda: peers.debezium(rig, changes)),
            "postgres": ("A subscription", lambda: peers.subscription(rig, contest.end)),
        }
        for sink, (rival, race) in rivals.items():
            took[_SINKS[sink]] = contest.sync(sink)
            _beside(f"{_SINKS[sink]}, {changes:,} changes", took[_SINKS[sink]], rival, race)
        delta, iceberg = contest.sync("delta"), took[_SINKS["iceberg"]]
        row(f"`sync` into Delta, {changes:,} changes", delta, "Into Iceberg", iceberg)
        _beside(
            f"Capture, {changes:,} changes",
            took["Capture"],
            "`pg_recvlogical` to a file",
            lambda: peers.recvlogical(rig, contest.end),
        )
        decoding.run(rig, contest.pipelines["iceberg"])
        _snapshot(rig, changes // 2)
    with bench.rig() as rig:
        tenth = _Contest(rig, changes // 10)
        fewer = f"{tenth.changes:,} changes"
        row(f"Capture, {changes:,} changes", took["Capture"], fewer, tenth.capture())
        for sink, title in _SINKS.items():
            row(f"{title}, {changes:,} changes", took[title], fewer, tenth.sync(sink))


def _beside(measure: str, result: Figure, rival: str, race: Callable[[], Figure]) -> None:
    """Our figure is printed even if the rival fails."""
    its = None
    try:
        its = race()
    finally:
        row(measure, result, rival, its)


def _checked_sync(rig: Rig, pipeline: Pipeline) -> Figure:
    took = rig.sync(pipeline)
    check(rig, pipeline)
    return took


def _snapshot(rig: Rig, rows: int) -> None:
    file = rig.folder / "copied"
    copy = timing.stopwatch(rig.source.script, f"\\copy orders TO '{file}'")
    file.unlink()
    full = _checked_sync(rig, rig.pipeline("snapshot", "iceberg"))
    rig.source.script("TRUNCATE orders")
    empty = _checked_sync(rig, rig.pipeline("nothing", "iceberg"))
    row(f"First `sync` into Iceberg, {rows:,} rows", full, "An empty table", empty)
    difference = report.seconds(full.value - empty.value)
    row("The difference of those two", difference, "`COPY` to a file", copy)
