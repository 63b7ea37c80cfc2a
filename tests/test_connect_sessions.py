"""A sink's jobs on Spark Connect use one session, one after another."""

import contextlib
import sys
import textwrap
from dataclasses import replace

import psutil
import pytest

from airflow_provider_pglogical import IcebergSink, SparkOptions, Table
from dev import services
from tests.sinks.test_contract import SWAP, TOASTED
from tests.support.airflow import command, environment, write_file

pytestmark = pytest.mark.slow

# Added to a pipeline's file, these act in place of its job.
IN_THE_JOB = """
import os, signal
from airflow_provider_pglogical.spark import job

def run(spark, *arguments):
{}

job.run = run
"""
DIE = "os.kill(os.getpid(), signal.SIGKILL)"
FAIL = "return False"
EXPIRE = "spark.client.release_session()\nos._exit(1)"
NO_COLLECTION = """
import gc, os, sys
from pyspark.sql.connect.session import SparkSession
from airflow_provider_pglogical.spark import job

SparkSession.__del__ = lambda self, ending=sys.is_finalizing, die=os._exit: ending() or die(7)
job.run = lambda *arguments, run=job.run: (gc.collect(), run(*arguments))[1]
"""


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    jdbc = {"type": "jdbc", "uri": "jdbc:postgresql://127.0.0.1/catalog"}
    conf = services.conf_for(IcebergSink(warehouse="s3://lake/tables", catalog=jdbc))
    with services.spark_connect(tmp_path_factory.mktemp("connect"), conf, sys.executable) as port:
        yield port


@pytest.fixture
def rig(make_rig, port):
    rig = make_rig(spark_conn_id="spark")
    rig.uris["spark"] = f"spark-connect://127.0.0.1:{port}"
    lake = replace(rig.pipeline.sinks[0], warehouse=f"file://{rig.folder}/lake")
    rig.configure(log_uri=f"file://{rig.folder}/log", sinks=[lake])
    rig.sql(TOASTED)
    return rig


def sessions():
    """Each one that has run Python has a process, with its id."""
    found = set()
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "pyspark.daemon" in each.cmdline():
                found.add(each.environ().get("SPARK_JOB_ARTIFACT_UUID"))
    return found - {None}


def sync(rig, job="", status=0):
    body = job and IN_THE_JOB.format(textwrap.indent(job, "    "))
    rig.sql(SWAP)
    file = write_file(rig, rig.folder, body)
    return command("pglogical", "sync", file, "--verbose", env=environment(rig), status=status)


def new_sessions(rig):
    before = sessions()
    sync(rig)
    rig.assert_equal()
    return len(sessions() - before)


def test_jobs_share_a_session_until_their_settings_change(rig):
    assert [new_sessions(rig) for _ in range(3)] == [1, 0, 0]
    rig.configure(spark=SparkOptions(conf={"spark.sql.shuffle.partitions": "3"}))
    assert [new_sessions(rig) for _ in range(2)] == [1, 0]


def test_no_job_gets_a_session_that_is_in_use_or_has_ended(rig):
    assert new_sessions(rig) == 1
    for job, status in [(DIE, -9), (FAIL, 1), (EXPIRE, 1)]:
        sync(rig, job, status)
        assert [new_sessions(rig) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(("writer", "expected"), [("arrow", [0, 0]), ("spark", [1, 0])])
def test_other_keys_cost_a_session_only_where_it_keeps_them(rig, writer, expected):
    rig.configure(sinks=[replace(rig.pipeline.sinks[0], writer=writer, conn_id="keys")])
    rig.uris["keys"] = "generic://?token=first"
    sync(rig)
    sync(rig)
    rig.uris["keys"] = "generic://?token=second"
    assert [new_sessions(rig) for _ in range(2)] == expected


def test_no_session_is_collected_while_a_later_job_runs(rig):
    (lake,) = rig.pipeline.sinks
    rig.configure(sinks=[lake, *(replace(lake, name=name, namespace=name) for name in "ab")])
    command("pglogical", "sync", write_file(rig, rig.folder, NO_COLLECTION), env=environment(rig))
    assert rig.rows("t", "b").num_rows == rig.value("SELECT count(*) FROM t")


def test_a_table_for_the_sql_writer_does_not_take_the_next_job_from_the_arrow_writer(rig):
    catalog = {
        "type": "jdbc",
        "uri": f"jdbc:postgresql://127.0.0.1:{rig.server.port}/{rig.name}_catalog",
    }
    rig.server.query(f"CREATE DATABASE {rig.name}_catalog")
    lake = replace(rig.pipeline.sinks[0], catalog=catalog, conn_id="source")
    rig.configure(sinks=[lake], tables=[Table("t", properties={"write.format.default": "avro"})])
    for _ in range(3):
        said = sync(rig).stderr
        assert "uses the Arrow writer" in said
        assert "public.t is left to the SQL writer" in said
