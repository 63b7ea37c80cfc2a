"""Steady writes to pgbench's tables, and a sampler of how old a sink's copy of them is.

Each row is stamped with the start of the transaction that wrote it. A table's age is the time since
its newest stamp, and a sink's age is that of its oldest table. The stamps are read from the sink
itself, and cheaply, since the sampler shares the cores with what it measures.
"""

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psycopg
from pyiceberg.manifest import ManifestContent

from airflow_provider_pglogical import Pipeline
from benchmarks.rig import Rig
from dev.lake import iceberg_table, iceberg_version
from dev.postgres import Server
from dev.process import Guarded

RATE = 500  # transactions a second
_TABLES = [f"pgbench_{name}" for name in ("accounts", "tellers", "branches", "history")]
_SCRIPT = Path(__file__).with_name("stamped.sql")
_PAUSE_SECONDS = 0.03


def create_tables(source: Server) -> None:
    source.run("pgbench", "-i", "-q", source.uri())
    source.script("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    for table in _TABLES:
        source.script(f"""
            ALTER TABLE {table} ADD stamp bigint DEFAULT 0;
            ALTER TABLE {table} ALTER stamp SET DEFAULT extract(epoch FROM now()) * 1000;
        """)


def traffic(source: Server) -> contextlib.AbstractContextManager[Guarded]:
    return source.pgbench("postgres", "-f", _SCRIPT, "-M", "prepared", "-c", 2, "-R", RATE)


def transactions(source: Server) -> int:
    """How many `traffic` has committed so far."""
    return int(source.query("SELECT count(*) FROM pgbench_history")[0][0])


def write_last(source: Server) -> float:
    """Stamp a row of each table once more, and return that time."""
    source.query("""
        UPDATE pgbench_accounts SET stamp = DEFAULT WHERE aid = 1;
        UPDATE pgbench_tellers SET stamp = DEFAULT WHERE tid = 1;
        UPDATE pgbench_branches SET stamp = DEFAULT;
        INSERT INTO pgbench_history DEFAULT VALUES;
    """)
    return float(source.query("SELECT stamp FROM pgbench_branches")[0][0] / 1000)


@contextlib.contextmanager
def reading(rig: Rig, pipeline: Pipeline) -> Iterator[Callable[[], float]]:
    """A function that gives the time up to which the one sink has all tables, and at first 0."""
    (sink,) = pipeline.sinks
    if sink.name == "postgres":
        with rig.target.connect() as target:
            yield lambda: _newest_in_postgres(target) / 1000
    else:
        reader = {"iceberg": _newest_in_iceberg, "delta": _newest_in_delta}[sink.name]
        tables = [reader(rig.lake(pipeline, sink.name) / table) for table in _TABLES]
        yield lambda: min(map(next, tables)) / 1000


@contextlib.contextmanager
def sampling(newest: Callable[[], float]) -> Iterator[list[float]]:
    """A list that gains ages in seconds while the block lasts. It needs `newest` to itself."""
    ages, stop = list[float](), threading.Event()

    def sample() -> None:
        while not stop.wait(_PAUSE_SECONDS):
            reached = newest()
            ages.append(time.time() - reached)

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(sample)
        try:
            yield ages
        finally:
            stop.set()
        sampler.result()


def _newest_in_postgres(target: psycopg.Connection[Any]) -> int:
    """One transaction writes all tables, so the smallest speaks for them."""
    with contextlib.suppress(psycopg.errors.UndefinedTable):
        rows = target.execute("SELECT stamp FROM pgbench_branches")
        return max((stamp for (stamp,) in rows), default=0)
    return 0


def _newest_in_iceberg(folder: Path) -> Iterator[int]:
    """At each turn, the highest stamp so far, by the bounds of the table's files."""
    newest, seen = 0, set[str]()
    while not iceberg_version(folder):
        yield newest
    while True:
        version, table = iceberg_version(folder), iceberg_table(folder)
        snapshot, stamp = table.current_snapshot(), table.schema().find_field("stamp").field_id
        for manifest in snapshot.manifests(table.io) if snapshot else ():
            if manifest.content == ManifestContent.DATA and manifest.manifest_path not in seen:
                seen.add(manifest.manifest_path)
                for entry in manifest.fetch_manifest_entry(table.io):
                    bound = entry.data_file.upper_bounds[stamp]
                    newest = max(newest, int.from_bytes(bound, "little"))
        names = [f"metadata/v{version + 1}{codec}.metadata.json" for codec in ("", ".gz")]
        while not any((folder / name).exists() for name in names):
            yield newest


def _newest_in_delta(folder: Path) -> Iterator[int]:
    """Likewise, by the statistics in each entry of the table's log."""
    newest = 0
    for version in itertools.count():
        entry = folder / f"_delta_log/{version:020}.json"
        while not entry.exists():
            yield newest
        for action in map(json.loads, entry.read_text().splitlines()):
            if "add" in action:
                newest = max(newest, json.loads(action["add"]["stats"])["maxValues"]["stamp"])
