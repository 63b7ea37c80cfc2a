"""How old each sink's data is under steady writes, while `sync --continuous` runs."""

import statistics
import time
from dataclasses import replace
from datetime import timedelta

from benchmarks import age_sampler, report
from benchmarks.checks import check
from benchmarks.report import row
from benchmarks.rig import SINK_TITLES, Bench

INTERVAL = timedelta(seconds=1)


def run(bench: Bench) -> None:
    interval = report.seconds(INTERVAL.total_seconds())
    for sink, title in SINK_TITLES.items():
        ages, rate = _ages(bench, sink)
        percentiles = statistics.quantiles(ages, n=100, method="inclusive")
        measure = f"The age of {title} under {rate:,.0f} transactions a second, median"
        row(measure, report.seconds(percentiles[49]), "`commit_interval`", interval)
        row("Its 99th percentile", report.seconds(percentiles[98]), "`commit_interval`", interval)


def _ages(bench: Bench, sink: str) -> tuple[list[float], float]:
    """The samples, and the rate that pgbench kept up meanwhile."""
    seconds = bench.sizes.sampled_seconds
    with bench.rig() as rig:
        age_sampler.create_tables(rig.source)
        pipeline = replace(rig.pipeline(sink, sink), commit_interval=INTERVAL)
        with rig.syncing(pipeline) as command, age_sampler.reading(rig, pipeline) as newest:

            def catch_up() -> None:
                last = age_sampler.write_last(rig.source)
                command.wait_for(lambda: newest() >= last, "`sync --continuous`", 180)

            catch_up()
            with age_sampler.traffic(rig.source):
                time.sleep(seconds / 5)  # to warm up
                newest()
                before = age_sampler.transactions(rig.source)
                with age_sampler.sampling(newest) as ages:
                    time.sleep(seconds)
                rate = (age_sampler.transactions(rig.source) - before) / seconds
            catch_up()
        check(rig, pipeline)
    return ages, rate
