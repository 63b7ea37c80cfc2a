"""`python -m benchmarks.planning FILE` plans a new sink, and prints its own peak memory."""

import contextlib
import re
import sys
from pathlib import Path
from unittest import mock

from airflow_provider_pglogical.cli.loading import load_pipeline
from airflow_provider_pglogical.hooks.binding import bind
from airflow_provider_pglogical.plan import planner, ranges
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.plan import TableState
from airflow_provider_pglogical.steps import apply


class _SparkWouldStartError(Exception):
    pass


def _print_peak() -> None:
    # `getrusage` would start from the peak of the process that this one was forked from.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(f"\npeak {int(kilobytes) * 1024}", flush=True)


def main(file: str) -> None:
    bound = bind(load_pipeline(file))
    (sink,) = bound.pipeline.sinks
    stopped = mock.patch.object(bound.launcher, "launch", side_effect=_SparkWouldStartError)
    with stopped as launch, contextlib.suppress(_SparkWouldStartError):
        apply.apply(bound, sink, ranges.Request())
    launch.assert_called_once()
    _print_peak()

    job, tables = (
        apply.describe(bound, sink, ranges.Request()),
        planner.tables_of(bound.log, sink),
    )
    plans = [
        mode_of(sink).next_step(TableState(tables[name], layout, None), planner.goal_of(job))
        for name, layout in planner.ready(job, tables).usable.items()
    ]
    _print_peak()
    chunks = sum(len(span.chunks) for plan in plans if plan for span in plan.spans)
    print(f"\nchunks {chunks}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
