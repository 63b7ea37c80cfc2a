"""Run some steps of a pipeline, and print the seconds that they took."""

import argparse
import os
import time

import psycopg

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.cli.loading import load_pipeline
from airflow_provider_pglogical.hooks.binding import bind
from airflow_provider_pglogical.plan.failures import raise_failures
from airflow_provider_pglogical.steps import apply, capture, ranges, sync


def run(bound: BoundPipeline, step: str) -> None:
    if step == "sync":
        sync.sync(bound)
    elif step == "capture":
        capture.capture(bound)
    else:
        raise_failures(apply.apply(bound, bound.pipeline.sink(step), ranges.Request()).failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("steps", nargs="+", help="sync, capture, or a sink's name")
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--change", help="SQL for the source, before each time")
    args = parser.parse_args()
    pipeline = load_pipeline(args.file)
    for _ in range(args.times):
        if args.change:
            with psycopg.connect(os.environ["AIRFLOW_CONN_SOURCE"]) as source:
                source.execute(args.change)
        bound, began = bind(pipeline), time.monotonic()
        for step in args.steps:
            run(bound, step)
        print(f"\nseconds {time.monotonic() - began}", flush=True)


if __name__ == "__main__":
    main()
