"""Servers, pipelines on them, and the ways to run those."""

import compileall
import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from psycopg.conninfo import conninfo_to_dict
from pyspark.sql import SparkSession

import airflow_provider_pglogical
from airflow_provider_pglogical import DeltaSink, IcebergSink, Pipeline, PostgresSink
from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.steps import sync
from benchmarks import report, timing
from benchmarks.report import Figure
from benchmarks.sizes import Sizes
from dev import services, standalone
from dev.postgres import Server
from dev.process import Guarded
from dev.spark import InProcess, local_session

SINK_TITLES = {"iceberg": "Iceberg", "delta": "Delta", "postgres": "PostgreSQL"}


class Bench(contextlib.ExitStack):
    """What the benchmarks of one run share: their sizes, and a standing Spark session."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        # Taken before the session changes it, and with nothing of the user's own Airflow.
        self.env = {key: text for key, text in os.environ.items() if not key.startswith("AIRFLOW")}
        self.env["SPARK_LOCAL_IP"] = "127.0.0.1"
        # As in an installed package, whatever PYTHONDONTWRITEBYTECODE says.
        compileall.compile_dir(airflow_provider_pglogical.__path__[0], quiet=1)

    @cached_property
    def spark(self) -> SparkSession:
        """It idles while another process is timed."""
        os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
        conf = services.conf_for(IcebergSink(warehouse="/lake"))
        return self.enter_context(local_session(Path(self.enter_context(_scratch())), conf))

    @contextlib.contextmanager
    def rig(self, **settings: Any) -> Iterator["Rig"]:
        """New servers, so that no measurement inherits another's slots, WAL or failure."""
        with (
            _scratch() as folder,
            Server(max_wal_size="32GB", **settings) as source,
            Server(max_wal_size="32GB") as target,
        ):
            yield Rig(source, target, Path(folder), self.env, lambda: self.spark)


def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="pglogical-bench-")


class _Connections:
    def __init__(self, uris: dict[str, str]) -> None:
        self._uris = uris

    def postgres(self, conn_id: str) -> dict[str, Any]:
        return conninfo_to_dict(self._uris[conn_id])

    def storage(self, conn_id: str) -> dict[str, Any]:
        return {}

    def password(self, conn_id: str) -> None:
        return None

    def properties(self, conn_id: str) -> dict[str, str]:
        return {}

    def spark(self, conn_id: str) -> None:
        return None


class Rig:
    """A source, a target, and a folder for logs and lakes."""

    def __init__(
        self,
        source: Server,
        target: Server,
        folder: Path,
        env: dict[str, str],
        spark: Callable[[], SparkSession],
    ) -> None:
        self.source, self.target, self.folder = source, target, folder
        uris = {"source": source.uri(), "target": target.uri()}
        self._connections, self._launcher = _Connections(uris), InProcess(spark)
        self.env = env | standalone.environment(folder / "airflow")
        self.env |= {f"AIRFLOW_CONN_{name.upper()}": uri for name, uri in uris.items()}

    def settle(self) -> str:
        """Leave no writing for the contenders to pay for, and return the end of the WAL."""
        for server in (self.source, self.target):
            server.script("VACUUM ANALYZE; CHECKPOINT")
        os.sync()
        return str(self.source.query("SELECT pg_current_wal_flush_lsn()::text")[0][0])

    def pipeline(self, name: str, *sinks: str, **options: Any) -> Pipeline:
        """Of all tables into these kinds of sink, with every default but the sinks' options."""
        home = f"file://{self.folder / name}"
        known: dict[str, Sink] = {
            "iceberg": IcebergSink(warehouse=f"{home}/iceberg"),
            "delta": DeltaSink(warehouse=f"{home}/delta"),
            "postgres": PostgresSink(conn_id="target"),
        }
        chosen = [replace(known[sink], **options) for sink in sinks]
        return Pipeline(
            name=name, conn_id="source", tables=["public.*"], log_uri=f"{home}/log", sinks=chosen
        )

    def lake(self, pipeline: Pipeline, sink: str = "iceberg") -> Path:
        """The folder that holds a lake's tables."""
        return self.folder / pipeline.name / sink / "public"

    def bound(self, pipeline: Pipeline) -> BoundPipeline:
        """For steps in this process, whose jobs go to the standing session."""
        return BoundPipeline(pipeline, self._connections, self._launcher)

    def prepared(self, name: str, *sinks: str, **options: Any) -> Pipeline:
        """A pipeline that has had its first sync."""
        pipeline = self.pipeline(name, *sinks, **options)
        sync.sync(self.bound(pipeline))
        return pipeline

    def sync(self, pipeline: Pipeline) -> Figure:
        return self.command("sync", pipeline)

    def command(self, name: str, pipeline: Pipeline, *flags: str) -> Figure:
        """Time a whole command, as a user runs it."""
        command = ["airflow", "pglogical", name, self._file(pipeline), *flags]
        return timing.run(command, self.env).figure

    def syncing(self, pipeline: Pipeline) -> contextlib.closing[Guarded]:
        """Run `sync` continuously, for as long as the block lasts."""
        command = ["airflow", "pglogical", "sync", self._file(pipeline), "--continuous"]
        return contextlib.closing(Guarded(command, self.folder / "sync.log", env=self.env))

    def steps(self, pipeline: Pipeline, *steps: str) -> Figure:
        """Time only these steps, in a new process that has Airflow loaded as a task has."""
        done = self.module("steps", pipeline, *steps)
        return report.seconds(_times(done)[0], done.peak_bytes)

    def repeated_steps(
        self, pipeline: Pipeline, *steps: str, times: int, change: str = ""
    ) -> list[Figure]:
        """Likewise, several times in one process, each time after the SQL of `change`."""
        done = self.module("steps", pipeline, *steps, f"--times={times}", f"--change={change}")
        return [report.seconds(each) for each in _times(done)]

    def module(self, name: str, pipeline: Pipeline, *arguments: str) -> timing.Finished:
        """Run one of this package's scripts on a pipeline."""
        command = [sys.executable, "-m", f"benchmarks.{name}", self._file(pipeline), *arguments]
        return timing.run(command, self.env)

    def _file(self, pipeline: Pipeline) -> Path:
        file = self.folder / f"{pipeline.name}.py"
        imports = "import datetime\nfrom airflow_provider_pglogical import *\n"
        file.write_text(f"{imports}pipeline = {pipeline!r}\n")
        return file


def _times(done: timing.Finished) -> list[float]:
    return [float(each) for each in re.findall(r"(?m)^seconds (\S+)$", done.output)]


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
