"""One PostgreSQL server, one Spark session and one Airflow home serve all of a process's tests."""

import atexit
import contextlib
import gc
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from dev import standalone, tools
from dev.postgres import Server

HOME = Path(tempfile.mkdtemp(prefix="pglogical-airflow-"))
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[name]
os.environ |= standalone.environment(HOME, HOME / "dags") | {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "PYSPARK_PYTHON": sys.executable,
    # Tests run many tiny jobs, for which the optimising compiler only takes the cores away.
    "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=256m -XX:+UseParallelGC",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Or else each process that a test starts would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(50_000)  # by default, the collector takes a fifth of Python's time
# In these folders, a sink only shows what the log has kept.
_WITHOUT_SPARK = ("config", "kernel", "log", "plan", "protocol", "source")
os.fsync = lambda descriptor: None  # tests end processes, and never the machine
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--no-spark", action="store_true", help="run jobs' tasks in this process")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.relative_to(Path(__file__).parent).parts[0] in _WITHOUT_SPARK:
            item.add_marker(pytest.mark.no_spark)
    gc.freeze()  # what has been imported stays


@pytest.fixture(scope="session")
def server():
    settings = {
        "shared_preload_libraries": "pglogical",
        "autovacuum": "off",  # which would visit every earlier test's database each minute
        "wal_writer_delay": "10ms",  # a capture may wait for three times as long
    }
    with Server(tools.pglogical_bin(), **settings) as started:
        yield started


@pytest.fixture(scope="session")
def spark():
    from tests.support.spark import start_session

    session = start_session(HOME)
    yield session
    session.stop()
    logging.getLogger("py4j").disabled = logging.getLogger("py4j.clientserver").disabled = True


@pytest.fixture(scope="session")
def metadata_database():
    from airflow.utils.db import initdb

    initdb()


@pytest.fixture
def make_rig(request, tmp_path):
    from tests.support.rig import Rig
    from tests.support.spark import WithoutSpark

    marks = {mark.name for mark in request.node.iter_markers()} & {"no_spark", "slow"}
    with contextlib.ExitStack() as stack:

        def make(server=None, **options):
            server = server or request.getfixturevalue("server")
            folder = Path(tempfile.mkdtemp(dir=tmp_path))
            rig = Rig(server, folder, lambda: request.getfixturevalue("spark"), **options)
            if request.config.getoption("--no-spark") or marks == {"no_spark"}:
                rig.launcher = WithoutSpark(rig.spark)
            return stack.enter_context(contextlib.closing(rig))

        yield make


@pytest.fixture
def rig(make_rig):
    """A pipeline into Iceberg, on an empty database."""
    return make_rig()


@pytest.fixture
def as_if_large(monkeypatch):
    """No edit counts as small, so each is spread over Spark's tasks."""
    monkeypatch.setattr("airflow_provider_pglogical.kernel.work.ONE_TASK_BYTES", -1)


_SLOW_SINKS = ["iceberg-large", "iceberg-sql", "postgres-large"]


@pytest.fixture(
    params=[
        "iceberg",
        "postgres",
        pytest.param("delta", marks=pytest.mark.no_spark),
        *(pytest.param(sink, marks=pytest.mark.slow) for sink in _SLOW_SINKS),
    ]
)
def any_sink(request, make_rig):
    if request.param.endswith("-large"):
        request.getfixturevalue("as_if_large")
    return make_rig(sinks=[request.param.removesuffix("-large")])


@pytest.fixture
def both(make_rig):
    return make_rig(sinks=["iceberg", "postgres"])
