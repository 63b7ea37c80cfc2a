"""Servers, pipelines on them, and a stopwatch for other processes."""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical import IcebergSink, Pipeline, PostgresSink
from dev import standalone
from dev.lake import iceberg_table

TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
_numbers = itertools.count(1)


class Timed(NamedTuple):
    seconds: float
    peak_bytes: int = 0
    output: str = ""


def show(title, timed, **others):
    """One line, with the ratio of this time to each of the others."""
    memory = f"{timed.peak_bytes / 1e6:6.0f} MB" if timed.peak_bytes else " " * 9
    ratios = (f"{timed.seconds / other.seconds:.2f} x {name}" for name, other in others.items())
    print(f"  {title:44}{timed.seconds:8.2f} s {memory}  {', '.join(ratios)}", flush=True)


def stopwatch(action, *arguments, **options):
    began = time.monotonic()
    action(*arguments, **options)
    return Timed(time.monotonic() - began)


class Rig:
    """A fresh database on the source's server and on the target's."""

    def __init__(self, source, target, folder):
        self.source, self.target, self.name = source, target, f"bench_{next(_numbers)}"
        self.folder = folder / self.name
        self.folder.mkdir()
        self.env = os.environ | standalone.environment(self.folder / "airflow")
        for conn_id, server in {"source": source, "target": target}.items():
            server.query(f"CREATE DATABASE {self.name}")
            self.env[f"AIRFLOW_CONN_{conn_id.upper()}"] = server.uri(self.name)

    def close(self):
        slots = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"
        self.source.query(slots)
        for server in (self.source, self.target):
            server.query(f"DROP DATABASE {self.name} WITH (FORCE)")

    def sql(self, script):
        self.source.script(script, self.name)

    def query(self, text, *values):
        return self.source.query(text, *values, database=self.name)

    def settle(self):
        """Leave no writing for the contenders to pay for, and return the end of the WAL."""
        self.sql("VACUUM ANALYZE; CHECKPOINT")
        os.sync()
        return self.query("SELECT pg_current_wal_flush_lsn()::text")[0][0]

    def pipeline(self, name, *sinks, **options):
        home = self.folder / name
        known = {
            "iceberg": IcebergSink(warehouse=f"file://{home}/lake"),
            "postgres": PostgresSink(conn_id="target"),
        }
        pipeline = Pipeline(
            name=name, conn_id="source", tables=["public.*"], log_uri=f"file://{home}/log"
        )
        return replace(pipeline, sinks=[known[sink] for sink in sinks], **options)

    def sync(self, pipeline):
        """The whole command, as a user runs it."""
        return self.run("airflow", "pglogical", "sync", self._file(pipeline))

    def steps(self, pipeline, *steps):
        """Only these steps, in a process that has Airflow loaded as a task has."""
        timed = self.run(sys.executable, "-m", "benchmarks.steps", self._file(pipeline), *steps)
        return timed._replace(seconds=float(timed.output.split()[-1]))

    def run(self, *command, given="", seconds=3600):
        """Memory is the largest sum over the command and its descendants."""
        log, began, peak = self.folder / "output", time.monotonic(), 0
        with log.open("w") as out:
            streams = {"stdin": subprocess.PIPE, "stdout": out, "stderr": out}
            process = psutil.Popen([*map(str, command)], env=self.env, text=True, **streams)
        process.stdin.write(given)
        process.stdin.close()
        while process.poll() is None:
            if time.monotonic() - began > seconds:
                process.kill()
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
                process.wait(0.2)
        timed = Timed(time.monotonic() - began, peak, log.read_text())
        if process.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{timed.output[-3000:]}")
        return timed

    def check(self, pipeline):
        for sink, (table,) in itertools.product(pipeline.sinks, self.query(TABLES)):
            if isinstance(sink, PostgresSink):
                self.check_copy(table)
            else:
                self._check_lake(self.lake(pipeline) / table, table)

    def check_copy(self, table):
        query = f"SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {table} t"
        assert self.target.query(query, database=self.name) == self.query(query), table

    def lake(self, pipeline):
        return Path(self.folder, pipeline.name, "lake/public")

    def _check_lake(self, folder, table):
        """The count, the sum of each number, and the bytes of each string."""
        batches, totals = iceberg_table(folder).scan().to_arrow_batch_reader(), {"count(*)": 0}
        for batch in batches:
            totals["count(*)"] += len(batch)
            for name, values in zip(batch.schema.names, batch.columns, strict=True):
                if "string" in str(values.type) and not pa.types.is_nested(values.type):
                    name, values = f"octet_length(concat({name}))", pc.binary_length(values)
                if pa.types.is_integer(values.type) or pa.types.is_decimal(values.type):
                    key = f"coalesce(sum({name}), 0)"
                    totals[key] = totals.get(key, 0) + pc.sum(values, min_count=0).as_py()
        (wanted,) = self.query(f"SELECT {', '.join(totals)} FROM {table}")
        assert wanted == tuple(totals.values()), table

    def _file(self, pipeline):
        file = self.folder / f"{pipeline.name}.py"
        imports = "import datetime\nfrom airflow_provider_pglogical import *\n"
        file.write_text(f"{imports}pipeline = {pipeline!r}\n")
        return file
