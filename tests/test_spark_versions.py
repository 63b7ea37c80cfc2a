"""Each Spark that jobs run on, behind a real `spark-submit`, and the settings that they get."""

import logging
import os
from dataclasses import replace

import pytest
from airflow.sdk import Connection

from airflow_provider_pglogical import (
    IcebergSink,
    PglogicalError,
    Pipeline,
    SparkOptions,
    Table,
)
from airflow_provider_pglogical.sinks.iceberg import jars
from airflow_provider_pglogical.spark.launchers import installation, settings
from airflow_provider_pglogical.spark.launchers.spark_connect import ConnectLauncher
from airflow_provider_pglogical.spark.launchers.spark_submit import SubmitLauncher
from dev import environments
from tests.sinks.test_contract import SWAP, TOASTED

LAKE = IcebergSink(warehouse="/lake")
VERSIONS = ["3.5.10", "4.0.4", "4.1.3", "4.2.0"]
# What a cluster may have, and jobs must neither lose nor obey.
DEFAULTS = r"""
spark.sql.ansi.enabled false
spark.sql.sources.partitionOverwriteMode=dynamic
spark.sql.extensions : their.Extension,\
    their.Other
spark.redaction.regex (?i)their\\.secret
"""


def submitting(rig):
    """From here on, the rig's jobs go through `spark-submit`."""
    rig.launcher = SubmitLauncher(rig.pipeline, None)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("version", VERSIONS)
def test_every_sink_mirrors(make_rig, monkeypatch, version):
    home = environments.virtualenv(f"pyspark=={version}")
    monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}")
    rig = make_rig(sinks=["iceberg", "delta", "postgres"], tables=[Table("t", partition_by=["n"])])
    (rig.folder / "spark-defaults.conf").write_text(DEFAULTS)
    monkeypatch.setenv("SPARK_CONF_DIR", str(rig.folder))
    assert version.startswith(installation.Installation.find().minor)
    submitting(rig)
    rig.launcher.check()
    rig.check(
        TOASTED + "ALTER TABLE t ADD day date DEFAULT '1500-01-01', ADD tags text[] DEFAULT '{a}'"
    )
    rig.check(SWAP + "UPDATE t SET n = 1 WHERE id > 6; DELETE FROM t WHERE id = 5")

    rig.configure(sinks=[replace(rig.pipeline.sinks[0], writer="spark")])
    submitting(rig)
    if version.startswith("4.2"):
        with pytest.raises(PglogicalError, match=r"has none for it\. Use Spark 4\.1"):
            rig.launcher.check()
    else:
        rig.configure(tables=[Table("t", partition_by=["bucket(2, id)"])])
        rig.check(SWAP)


@pytest.mark.slow
@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
def test_delta_needs_no_jar(make_rig, monkeypatch, version):
    home = environments.virtualenv(f"pyspark=={version}")
    monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}")
    properties = {"delta.enableDeletionVectors": "true", "delta.checkpointInterval": "1"}
    rig = make_rig(sinks=["delta"], tables=[Table("t", properties=properties)], compact_every=None)
    (empty := rig.folder / "empty").mkdir()  # in place of Maven Central, and of every cache
    monkeypatch.setenv("DEFAULT_ARTIFACT_REPOSITORY", empty.as_uri())
    monkeypatch.setenv(
        "JAVA_TOOL_OPTIONS", f"{os.environ['JAVA_TOOL_OPTIONS']} -Duser.home={empty}"
    )
    assert version.startswith(installation.Installation.find().minor)
    submitting(rig)
    rig.launcher.check()
    rig.check(TOASTED)
    rig.check(SWAP)
    assert list(rig.folder.glob("delta/public/t/_delta_log/*1.checkpoint.parquet"))
    assert not list(empty.rglob("*.jar"))


@pytest.mark.slow
def test_a_local_job_gets_icebergs_jar_only_once_it_needs_it(rig, caplog):
    caplog.set_level(logging.INFO)
    submitting(rig)
    rig.check(TOASTED)
    assert "uses the Arrow writer" in caplog.text
    assert "iceberg-spark-runtime" not in caplog.text
    rig.lake_sql("ALTER TABLE t SET TBLPROPERTIES ('write.format.default' = 'avro')")
    assert rig.sync(SWAP)["public.t"].updates == 3
    rows = "SELECT id, n, big FROM t ORDER BY id"  # by Spark, since PyIceberg reads no Avro
    assert list(map(tuple, rig.lake_sql(rows))) == rig.query(rows)
    assert "since it has write.format.default=avro" in caplog.text
    assert jars.STARTING_AGAIN in caplog.text


@pytest.fixture
def fake_spark(tmp_path, monkeypatch):
    """A Spark home of any version, which cannot run anything."""

    def make(version, sinks, connection=None, **options):
        (home := tmp_path / version).joinpath("jars").mkdir(parents=True, exist_ok=True)
        (home / f"jars/spark-core_2.13-{version}.jar").touch()
        monkeypatch.setenv("SPARK_HOME", str(home))
        monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
        options = {"name": "p", "conn_id": "c", "tables": ["t"], "log_uri": "/log"} | options
        return SubmitLauncher(Pipeline(sinks=sinks, **options), connection)

    return make


def test_a_clusters_lists_and_redaction_are_merged_with_ours(fake_spark, tmp_path):
    (tmp_path / "spark-defaults.conf").write_text(DEFAULTS + "spark.jars /theirs.jar\n")
    options = SparkOptions(conf={"spark.redaction.regex": "mine"}, jars=["/mine.jar"])
    launcher = fake_spark("3.5.3-amzn-0", [LAKE], spark=options)
    conf = launcher.conf(settings.of_sink(launcher._pipeline, LAKE, "3.5"))
    assert conf["spark.sql.extensions"].startswith(
        "their.Extension,their.Other,org.apache.iceberg."
    )
    assert conf["spark.jars"] == "/theirs.jar,/mine.jar"
    assert conf["spark.jars.packages"].startswith(
        "org.apache.iceberg:iceberg-spark-runtime-3.5_2.12"
    )
    ours = settings.USUAL["spark.redaction.regex"]
    assert conf["spark.redaction.regex"] == rf"(?:(?i)their\.secret)|(?:{ours})|(?:mine)"


@pytest.mark.parametrize(
    ("version", "sink", "options", "message"),
    [
        ("4.2.0", replace(LAKE, writer="spark"), {}, "since it has writer='spark'"),
        ("4.2.0", IcebergSink(catalog={"catalog-impl": "my.Own"}), {}, "no catalog my.Own"),
        ("4.2.0", LAKE, {"tables": [Table("t", properties={"format-version": "3"})]}, "Use Spark 4.1"),
    ],
)  # fmt: skip
def test_check_names_a_spark_that_a_sink_has_no_jar_for(
    fake_spark, version, sink, options, message
):
    with pytest.raises(PglogicalError, match=message):
        fake_spark(version, [sink], **options).check()
    fake_spark("4.1.0", [sink], **options).check()
    fake_spark(version, [sink], spark=SparkOptions(default_packages=False), **options).check()
    fake_spark(version, [LAKE]).check()


@pytest.mark.parametrize(
    ("master", "message"),
    [
        ("k8s://https://127.0.0.1:1", "pip install apache-airflow-providers-cncf-kubernetes"),
        ("spark://127.0.0.1:1", "cannot run Python in cluster mode"),
    ],
)
def test_check_names_a_cluster_mode_that_cannot_start(fake_spark, master, message):
    connection = Connection(
        conn_id="s", conn_type="spark", host=master, extra='{"deploy-mode": "cluster"}'
    )
    with pytest.raises(PglogicalError, match=message):
        fake_spark("4.1.0", [LAKE], connection).check()


def test_only_spark_connect_minds_two_versions_of_pyspark(fake_spark, monkeypatch):
    versions = {"pyspark": "4.2.1", "pyspark-client": "4.1.1"}
    monkeypatch.setattr(installation.importlib.metadata, "version", versions.get)
    launcher = fake_spark("4.2.1", [LAKE])
    launcher.check()
    with pytest.raises(PglogicalError, match=r"pyspark==4\.1\.1 pyspark-client==4\.1\.1"):
        ConnectLauncher(
            launcher._pipeline, Connection(conn_id="s", conn_type="spark_connect")
        ).check()
