"""How Spark finds the sinks' JARs."""

import json
import os
import subprocess

import pytest
from airflow.sdk import Connection

from airflow_provider_pglogical import Pipeline, SparkOptions
from airflow_provider_pglogical.spark.launchers import dependencies
from airflow_provider_pglogical.spark.launchers.spark_submit import SubmitLauncher

POM = "<project><modelVersion>4.0.0</modelVersion><groupId>g</groupId><artifactId>{}</artifactId><version>1</version></project>"


@pytest.mark.slow
def test_a_pom_without_its_jar_is_no_obstacle_and_a_local_jar_needs_no_server(tmp_path):
    local, remote = tmp_path / ".m2/repository", tmp_path / "remote"
    for repository, name, has_jar in [(local, "a", False), (remote, "a", True), (local, "b", True)]:
        (folder := repository / "g" / name / "1").mkdir(parents=True)
        (folder / f"{name}-1.pom").write_text(POM.format(name))
        if has_jar:
            (folder / f"{name}-1.jar").write_bytes(b"PK\x05\x06" + bytes(18))
    (tmp_path / "nothing.py").touch()
    env = os.environ | {
        "DEFAULT_ARTIFACT_REPOSITORY": f"{remote.as_uri()}/",
        "SPARK_SUBMIT_OPTS": f"-Duser.home={tmp_path}",
    }

    def resolves(*options):
        command = [dependencies.find_program("spark-submit"), "--packages", "g:a:1,g:b:1", *options]
        return not subprocess.run(
            [*command, tmp_path / "nothing.py"], env=env, capture_output=True, timeout=120
        ).returncode

    assert not resolves()  # and it leaves its cache behind
    assert resolves("--conf", f"{dependencies.IVY_SETTINGS}={dependencies.OUR_IVY_SETTINGS}")


@pytest.mark.parametrize(
    ("conf", "defaults", "extra", "expected"),
    [
        ({}, "# spark.jars.ivySettings /theirs", {}, str(dependencies.OUR_IVY_SETTINGS)),
        ({dependencies.IVY_SETTINGS: "/theirs"}, "", {}, "/theirs"),
        ({}, "spark.jars.ivySettings  /theirs", {}, "/theirs"),
        ({}, "spark.submit.deployMode=cluster", {}, None),
        ({}, "", {"deploy-mode": "cluster"}, None),
    ],
)
def test_our_settings_yield_to_the_users(tmp_path, monkeypatch, conf, defaults, extra, expected):
    (tmp_path / "spark-defaults.conf").write_text(defaults)
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    pipeline = Pipeline(
        name="p", conn_id="c", tables=["t"], log_uri=str(tmp_path), spark=SparkOptions(conf=conf)
    )
    connection = Connection(conn_id="s", conn_type="spark", host="local", extra=json.dumps(extra))
    assert SubmitLauncher(pipeline, connection).conf({}).get(dependencies.IVY_SETTINGS) == expected
