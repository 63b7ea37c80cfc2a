"""A cluster, Spark Connect, S3 and a JDBC catalog, through the real command."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version

import pytest
from pyiceberg.table import StaticTable

from airflow_provider_pglogical import IcebergSink, PglogicalError, SparkOptions
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.hooks.binding import bind
from airflow_provider_pglogical.log import clients
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.steps import setup
from dev import environments, services, yarn
from dev.process import free_port, wait_for
from dev.services import conf_for
from tests.sinks.test_contract import SWAP, TOASTED
from tests.support import oracle
from tests.support.airflow import command, environment, write_file

WIDE = """
    CREATE TABLE wide (id int PRIMARY KEY, v text);
    INSERT INTO wide SELECT g, repeat('x', 1500) FROM generate_series(1, 50000) g;
"""


class Deployment:
    """Log and warehouse on S3, a JDBC catalog, and a PostgreSQL sink beside it.

    Spark's nodes lack PyIceberg, so the lake has the SQL writer.
    """

    def __init__(self, rig, s3):
        self.rig, self.s3 = rig, s3
        catalog = {"type": "jdbc", "uri": f"jdbc:postgresql://127.0.0.1:{rig.server.port}/postgres"}
        self.lake = IcebergSink(
            name=rig.name,
            warehouse="s3://lake/tables",
            catalog=catalog,
            conn_id="target",
            writer="spark",
        )
        rig.configure(log_uri="s3://lake/log", storage_conn_id="s3", spark_conn_id="spark")
        rig.configure(sinks=[self.lake, *rig.pipeline.sinks])
        rig.storage_options = s3
        extra = {"endpoint_url": s3["endpoint"], "region_name": s3["region"]}
        login = {"login": s3["access_key_id"], "password": s3["secret_access_key"]}
        rig.uris["s3"] = json.dumps({"conn_type": "aws", "extra": extra, **login})

    def arguments(self, name="sync"):
        return ["pglogical", name, write_file(self.rig, self.rig.folder), "--verbose"]

    def run(self, script="", name="sync"):
        self.rig.sql(script)
        done = command(*self.arguments(name), env=environment(self.rig))
        assert self.s3["secret_access_key"] not in done.stdout + done.stderr
        self.assert_equal()
        return done

    def assert_equal(self):
        rig = self.rig
        access = {f"s3.{key.replace('_', '-')}": value for key, value in self.s3.items()}
        query = """SELECT table_name, metadata_location FROM iceberg_tables
                   WHERE catalog_name = %s AND table_namespace = 'public'"""
        tables = rig.server.query(query, rig.name)
        assert len(tables) == 2
        with rig.connect() as source, rig.server.connect(f"{rig.name}_target") as target:
            for name, location in tables:
                rows = StaticTable.from_metadata(location, access).scan().to_arrow()
                oracle.assert_lake_equal(source, rows, ("public", name))
                oracle.assert_postgres_equal(source, target, ("public", name))


def shuffle_files(rig):
    tree = os.walk(rig.folder / "scratch-worker1")
    return {
        (folder, name) for folder, _, names in tree for name in names if name.startswith("shuffle_")
    }


@pytest.fixture
def deployment(make_rig):
    rig = make_rig(sinks=["postgres"])
    with services.s3(rig.folder) as options:
        yield Deployment(rig, options)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_cluster_that_loses_a_worker_in_the_middle_of_a_job(deployment):
    rig = deployment.rig
    python = environments.executor_python()
    for name in ("airflow", "airflow_provider_pglogical"):
        assert subprocess.run([python, "-Ic", f"import {name}"], capture_output=True).returncode
    conf = {
        "spark.pyspark.python": str(python),
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
    }
    rig.configure(spark=SparkOptions(conf=conf))
    with services.Cluster(rig.folder) as cluster:
        rig.uris["spark"] = f"spark://127.0.0.1:{cluster.port}"
        deployment.run(TOASTED + WIDE)
        assert len(cluster.state()["completedapps"]) == 3  # the snapshot, and each sink
        rig.sql(
            SWAP + "UPDATE wide SET v = 'y' || v WHERE id % 99 > 0; DELETE FROM wide WHERE id < 9"
        )
        earlier = shuffle_files(rig)
        with subprocess.Popen(["airflow", *deployment.arguments()], env=environment(rig)) as sync:
            wait_for(lambda: shuffle_files(rig) - earlier, "the first worker to hold data", 300)
            cluster.workers[0].kill()
            assert sync.wait(600) == 0
        assert cluster.state()["aliveworkers"] == 1
    deployment.assert_equal()


@pytest.mark.slow
def test_spark_connect(deployment):
    rig = deployment.rig
    rig.configure(compact_every=2)
    with services.spark_connect(rig.folder, conf_for(deployment.lake)) as port:
        rig.uris["spark"] = f"spark-connect://127.0.0.1:{port}"
        deployment.run(TOASTED + WIDE)
        assert "Compacting" in deployment.run(SWAP + "UPDATE wide SET v = '' WHERE id < 9").stderr
        assert deployment.run(name="verify").stderr.count("rows, equal at") == 4
    rig.sql(SWAP)
    failed = command(*deployment.arguments()[:-1], env=environment(rig), status=1)
    assert "Check that the server is up" in failed.stderr


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_yarn_in_cluster_mode(make_rig):
    """Its nodes have PyIceberg, but neither Airflow nor this package."""
    rig = make_rig(sinks=["iceberg", "postgres"], spark_conn_id="yarn")
    conf = {
        "spark.pyspark.python": str(
            environments.executor_python(f"pyiceberg=={version('pyiceberg')}")
        ),
        "spark.yarn.jars": f"local:{services.SPARK_HOME}/jars/*",
        "spark.yarn.stagingDir": f"file://{rig.folder}/staging",
        "spark.yarn.appMasterEnv.SPARK_LOCAL_IP": "127.0.0.1",
        "spark.executorEnv.SPARK_LOCAL_IP": "127.0.0.1",
        "spark.executor.instances": "1",
        "spark.ui.enabled": "false",
    }
    sinks = [IcebergSink(warehouse=f"file://{rig.folder}/lake"), rig.pipeline.sinks[1]]
    rig.configure(log_uri=f"file://{rig.folder}/log", sinks=sinks, spark=SparkOptions(conf=conf))
    extra = {"deploy-mode": "cluster"}
    rig.uris["yarn"] = json.dumps({"conn_type": "spark", "host": "yarn", "extra": extra})
    rig.sql(TOASTED)
    with yarn.cluster(rig.folder) as folder:
        env = environment(rig) | {"HADOOP_CONF_DIR": str(folder)}
        command("pglogical", "sync", write_file(rig, rig.folder), env=env)
    rig.assert_equal()
    drivers = rig.folder.glob("containers/*/*_000001/stdout")
    assert any("uses the Arrow writer" in output.read_text() for output in drivers)


def test_a_local_log_with_a_remote_master_is_caught_before_anything_exists(rig, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SOURCE", rig.uris["source"])
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", f"spark://127.0.0.1:{free_port()}")
    rig.configure(spark_conn_id="cluster")
    rig.sql(TOASTED)
    with pytest.raises(PglogicalError, match="is on this machine, but Spark"):
        setup.create(bind(rig.pipeline))
    assert not rig.files()


class IgnoresConditions(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("ETag", '"1"')
        self.end_headers()
        self.wfile.write(b"<DeleteResult><Deleted><Key>any</Key></Deleted></DeleteResult>")

    do_PUT = do_DELETE = do_POST = answer


def test_a_store_without_create_if_absent_is_refused_and_one_that_is_down_is_retried(monkeypatch):
    monkeypatch.setitem(clients.RETRIES, "max_retries", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), IgnoresConditions) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "region": "us-east-1"}
        store = Store("s3://lake/log", options | {"access_key_id": "a", "secret_access_key": "b"})
        try:
            with pytest.raises(PglogicalError, match="need create-if-absent"):
                store.require_create_if_absent()
        finally:
            server.shutdown()
    with pytest.raises(TransientError, match="Could not read s3://lake/log/x"):
        store.get("x")
