"""DAGs run through `dag.test()`, and commands through Airflow's parser, both in this process.

Jobs run there too, since what is tested here is the same on any Spark. One test of a DAG and one of
the command go through `spark-submit`.
"""

import logging
import os
import signal
from pathlib import Path

import pytest
import sqlalchemy

from airflow_provider_pglogical import IcebergSink, Pipeline, bound_pipeline
from tests.support import airflow
from tests.support.spark import WithoutSpark


@pytest.fixture
def make_rig(make_rig):
    def make(*arguments, **options):
        rig = make_rig(*arguments, **options)
        rig.launcher = WithoutSpark(rig.spark)
        return rig

    return make


@pytest.fixture(scope="session")
def metadata_database(metadata_database):
    from airflow import settings

    def skip_flushes(connection, *_):
        connection.execute("PRAGMA synchronous = OFF")

    sqlalchemy.event.listen(settings.engine, "connect", skip_flushes)
    settings.engine.dispose()


@pytest.fixture
def connected(rig, monkeypatch):
    """Airflow has the rig's connections, and hands jobs to the rig's launcher."""
    for name, uri in rig.uris.items():
        monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", uri)
    monkeypatch.setattr(bound_pipeline, "for_pipeline", lambda *_: rig.launcher)


@pytest.fixture
def dags(metadata_database, rig, connected, monkeypatch):
    folder = Path(os.environ["AIRFLOW__CORE__DAGS_FOLDER"])
    folder.mkdir(exist_ok=True)
    monkeypatch.syspath_prepend(folder)
    yield airflow.Dags(rig, folder)
    for file in folder.glob("*.py"):
        file.unlink()


@pytest.fixture
def run(rig, connected, monkeypatch, capsys):
    """Run a command on the rig's pipeline, and return what it printed."""
    from airflow.cli.cli_parser import get_parser

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    ours = logging.getLogger("airflow_provider_pglogical")
    for name in ("handlers", "propagate"):  # a command sets these for its process
        monkeypatch.setattr(ours, name, getattr(ours, name))
    levels = {logger: logger.level for logger in (ours, logging.getLogger("airflow"))}

    def run(name, *arguments, status=0):
        file = str(airflow.write_file(rig, rig.folder))
        args, code = get_parser().parse_args(["pglogical", name, file, *arguments]), 0
        capsys.readouterr()
        try:
            args.func(args)
        except SystemExit as exit:
            code = exit.code
        output = capsys.readouterr()
        assert code == status, output
        return output

    yield run
    for logger, level in levels.items():
        logger.setLevel(level)


@pytest.fixture
def pipeline(tmp_path):
    """For tests that need no database."""
    sinks = [IcebergSink(warehouse=str(tmp_path / "lake"))]
    log_uri = str(tmp_path / "log")
    return Pipeline(name="p", conn_id="source", tables=["t"], log_uri=log_uri, sinks=sinks)
