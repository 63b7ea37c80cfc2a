"""A run with nothing to do, on a short log and on a long one."""

from dataclasses import replace
from statistics import median_low

from benchmarks import workloads
from benchmarks.checks import check
from benchmarks.report import row
from benchmarks.rig import Bench

FEW, RUNS = 10, 5


def run(bench: Bench) -> None:
    many, took = bench.sizes.segments, {}
    with bench.rig() as rig:
        rig.source.script(workloads.small_tables(1))
        lake = rig.prepared("lake", "iceberg")
        rig.env["JAVA_HOME"] = str(rig.folder)  # so a run that wants a JVM fails
        for segments in (FEW, many):
            log = rig.bound(lake).log
            head = log.head()
            assert not head.changes
            for number in range(head.number + 1, segments):
                assert log.append(replace(head, number=number, start=head.end))
            took[segments] = median_low(rig.repeated_steps(lake, "sync", times=RUNS))
        check(rig, lake)
    measure = f"The steps of a run with nothing to do, {many:,} segments (median of {RUNS})"
    row(measure, took[many], f"{FEW} segments", took[FEW])
