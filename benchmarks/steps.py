"""Time each step over `orders.sql`, beside the server's own decoding of the same WAL."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import pyarrow.compute as pc

from airflow_provider_pglogical import IcebergSink, Pipeline, PostgresSink
from dev import standalone
from dev.lake import iceberg_table
from dev.postgres import Server

FLOOR = """
    SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
        'bench', NULL, NULL, 'proto_version', '1', 'publication_names', 'bench')
"""
TOTALS = "SELECT count(*), sum(id), sum(amount), count(*) FILTER (WHERE paid) FROM orders"


def run_step(pipeline, step):
    """Seconds, and the peak memory of this process, which has Airflow loaded as a task has."""
    from airflow_provider_pglogical.hooks.runtime import runtime_for
    from airflow_provider_pglogical.steps import apply, capture, ranges, sync

    runtime, began = runtime_for(pipeline), time.monotonic()
    if step == "sync":
        sync.sync(runtime)
    elif step == "capture":
        capture.capture(runtime)
    else:
        assert not apply.apply(runtime, pipeline.sink(step), ranges.Request()).failures
    return time.monotonic() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(pipeline, step):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(run_step, (pipeline, step))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=1, help="of changes")
    millions = parser.parse_args().millions
    with tempfile.TemporaryDirectory() as name, Server(max_wal_size="16GB") as server:
        folder = Path(name)
        os.environ |= standalone.environment(folder / "airflow")
        os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "ERROR"
        for database in ("source", "target"):
            server.query(f"CREATE DATABASE {database}")
            os.environ[f"AIRFLOW_CONN_{database.upper()}"] = server.uri(database)
        sinks = [IcebergSink(warehouse=f"{folder}/lake"), PostgresSink(conn_id="target")]
        pipeline = Pipeline(
            name="bench", conn_id="source", tables=["orders"], log_uri=f"{folder}/log", sinks=sinks
        )
        server.script(Path(__file__).with_name("orders.sql").read_text(), "source")
        measure(pipeline, "sync")
        server.script(f"CALL load_orders({millions}); VACUUM; CHECKPOINT", "source")

        began = time.monotonic()
        server.query(FLOOR, database="source")
        floor = time.monotonic() - began
        print(f"{'server decoding alone':24}{floor:6.1f} s")
        for step in ("capture", "iceberg", "postgres"):
            seconds, peak = measure(pipeline, step)
            title = step if step == "capture" else f"apply to {step}"
            print(f"{title:24}{seconds:6.1f} s {seconds / floor:6.1f} x {peak / 1e6:6.0f} MB")

        (want,), rows = (
            server.query(TOTALS, database="source"),
            iceberg_table(folder / "lake/public/orders").scan().to_arrow(),
        )
        assert server.query(TOTALS, database="target") == [want]
        assert (
            len(rows),
            *(pc.sum(rows[name]).as_py() for name in ("id", "amount", "paid")),
        ) == want
        size = sum(file.stat().st_size for file in folder.glob("log/data/*/*"))
        print(f"Both sinks have the source's totals. The log holds {size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
