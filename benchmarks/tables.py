"""Many small tables that all changed, against a few."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import report, workloads
from benchmarks.checks import checked_sync
from benchmarks.report import Figure, row
from benchmarks.rig import SINK_TITLES, Bench
from dev.lake import iceberg_version

FEW = 5
_MOST = [("iceberg", "mirror"), ("postgres", "mirror")]
_MANY = [("delta", "mirror"), ("iceberg", "history"), ("postgres", "history")]


class _Window(NamedTuple):
    took: Figure
    commits: Figure  # per table


def run(bench: Bench) -> None:
    few = dict(_windows(bench, FEW, _MOST + _MANY))
    for count, sinks in ((bench.sizes.tables, _MANY), (bench.sizes.most_tables, _MOST)):
        for (sink, mode), many in _windows(bench, count, sinks):
            work = f"{count:,} {mode} tables with {workloads.SMALL_TABLE_CHANGES} changes each"
            its, title = few[sink, mode], SINK_TITLES[sink]
            row(f"`sync` into {title}, {work}", many.took, f"{FEW} tables", its.took)
            if sink != "postgres" and mode == "mirror":
                measure = f"{title} commits per table in that window"
                row(measure, many.commits, f"{FEW} tables", its.commits)


def _windows(
    bench: Bench, count: int, sinks: list[tuple[str, str]]
) -> Iterator[tuple[tuple[str, str], _Window]]:
    with bench.rig() as rig:
        rig.source.script(workloads.small_tables(count))
        pipelines = {(s, mode): rig.prepared(f"{s}_{mode}", s, mode=mode) for s, mode in sinks}
        rig.source.script(workloads.mixed_changes(count))
        rig.settle()
        for (sink, mode), pipeline in pipelines.items():
            lake = rig.lake(pipeline, sink)
            before, took = _commits(lake), checked_sync(rig, pipeline)
            yield (sink, mode), _Window(took, report.count((_commits(lake) - before) / count))


def _commits(lake: Path) -> int:
    """Versions of the tables' metadata, in either format."""
    return sum(map(iceberg_version, lake.glob("*"))) + len(list(lake.glob("*/_delta_log/*.json")))
