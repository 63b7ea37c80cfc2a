"""Many small tables that all changed, against a few."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import report, workloads
from benchmarks.checks import check
from benchmarks.report import Figure, row
from benchmarks.rig import Bench
from dev.lake import iceberg_version

FEW = 5
_TITLES = {"iceberg": "Iceberg", "postgres": "PostgreSQL", "delta": "Delta"}
_SINKS = [*((sink, "mirror") for sink in _TITLES), ("iceberg", "history"), ("postgres", "history")]


class _Window(NamedTuple):
    took: Figure
    commits: Figure  # per table


def run(bench: Bench) -> None:
    count = bench.sizes.tables
    few = dict(_windows(bench, FEW))
    for (sink, mode), many in _windows(bench, count):
        work = f"{count} {mode} tables with {workloads.SMALL_TABLE_CHANGES} changes each"
        its, title = few[sink, mode], _TITLES[sink]
        row(f"`sync` into {title}, {work}", many.took, f"{FEW} tables", its.took)
        if sink != "postgres" and mode == "mirror":
            measure = f"{title} commits per table in that window"
            row(measure, many.commits, f"{FEW} tables", its.commits)


def _windows(bench: Bench, count: int) -> Iterator[tuple[tuple[str, str], _Window]]:
    with bench.rig() as rig:
        rig.source.script(workloads.small_tables(count))
        pipelines = {(s, mode): rig.prepared(f"{s}_{mode}", s, mode=mode) for s, mode in _SINKS}
        rig.source.script(workloads.mixed_changes(count))
        rig.settle()
        for (sink, mode), pipeline in pipelines.items():
            lake = rig.lake(pipeline, sink)
            before, took = _commits(lake), rig.sync(pipeline)
            check(rig, pipeline)
            yield (sink, mode), _Window(took, report.count((_commits(lake) - before) / count))


def _commits(lake: Path) -> int:
    """Versions of the tables' metadata, in either format."""
    return sum(map(iceberg_version, lake.glob("*"))) + len(list(lake.glob("*/_delta_log/*.json")))
