"""A table after a day of five-minute windows, against a new one that gets the same last windows.

Both run in the standing session, by turns, so that a warmer JVM favours neither.
"""

from collections.abc import Callable
from statistics import mean

from airflow_provider_pglogical import Pipeline
from airflow_provider_pglogical.plan.failures import raise_failures
from airflow_provider_pglogical.steps import apply, capture, maintain, ranges
from benchmarks import report, workloads
from benchmarks.checks import check
from benchmarks.report import Figure, row
from benchmarks.rig import Bench, Rig, bytes_in
from benchmarks.timing import stopwatch
from benchmarks.window import CHANGES
from dev.lake import iceberg_table


def run(bench: Bench) -> None:
    rows, windows, last = (
        bench.sizes.small_rows,
        bench.sizes.day_windows,
        bench.sizes.compared_windows,
    )
    with bench.rig() as rig:
        rig.source.script(workloads.filled("t", rows))
        old = rig.prepared("old", "iceberg")
        for number in range(windows - last):
            rig.source.query(workloads.scatter("t", rows, CHANGES, shift=number))
            _window(rig, old)
        both, turns, reads = (old, rig.prepared("new", "iceberg")), [], []
        for number in range(windows - last, windows):
            rig.source.query(workloads.scatter("t", rows, CHANGES, shift=number))
            turns.append([stopwatch(_window, rig, each) for each in both])
            reads.append([_read(rig, each) for each in both])
        for each in both:
            check(rig, each)
        stored = [report.size(bytes_in(rig.lake(each))) for each in both]

    work = f"{CHANGES:,} updates to {rows:,} rows"
    for measure, (of_old, of_new) in {
        f"{work}, mean of windows {windows - last + 1} to {windows}": _of_each(mean, turns),
        "The slowest of those windows": _of_each(max, turns),
        "The slowest read of the table by PyIceberg, after each": _of_each(max, reads),
        "Bytes in the table's folder at the end": stored,
    }.items():
        row(measure, of_old, f"A new table's first {last}", of_new)


def _window(rig: Rig, pipeline: Pipeline) -> None:
    bound = rig.bound(pipeline)
    capture.capture(bound)
    raise_failures(apply.apply(bound, pipeline.sink("iceberg"), ranges.Request()).failures)
    raise_failures(maintain.maintain(bound).failures)


def _read(rig: Rig, pipeline: Pipeline) -> Figure:
    return stopwatch(lambda: iceberg_table(rig.lake(pipeline) / "t").scan().to_arrow())


def _of_each(summary: Callable[[list[float]], float], pairs: list[list[Figure]]) -> list[Figure]:
    tables = zip(*pairs, strict=True)
    return [report.seconds(summary([figure.value for figure in table])) for table in tables]
