"""What `spark-submit` is given in cluster mode, and what is left of it after a SIGKILL."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from airflow_provider_pglogical import SparkOptions
from airflow_provider_pglogical.hooks.binding import bind
from dev.process import Guarded
from dev.services import SPARK_HOME
from tests.support.airflow import environment, write_file


@pytest.mark.slow
def test_the_next_run_removes_the_logins_of_a_killed_task_only(make_rig, monkeypatch):
    options = SparkOptions(conf={"spark.yarn.submit.waitAppCompletion": "false"})
    rig = make_rig(sinks=["postgres"], spark_conn_id="yarn")
    rig.configure(log_uri=f"file://{rig.folder}/log", spark=options)
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.uris["target"] = rig.uris["target"].replace("postgres@", "postgres:pa55word@")
    extra = {"deploy-mode": "cluster"}
    rig.uris["yarn"] = json.dumps({"conn_type": "spark", "host": "yarn", "extra": extra})
    (temporary := rig.folder / "tmp").mkdir()
    (foreign := temporary / "pglogical-job-notes").mkdir()
    (foreign / "notes.txt").touch()
    (submit := rig.folder / "spark-submit").write_text('#!/bin/sh\ntouch "$0.ran"; sleep 120\n')
    submit.chmod(0o755)
    env = environment(rig) | {"TMPDIR": str(temporary), "SPARK_HOME": str(SPARK_HOME)}
    env["PATH"] = os.pathsep.join([str(rig.folder), env["PATH"]])
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    sync = ["airflow", "pglogical", "sync", write_file(rig, rig.folder)]
    task = Guarded(sync, rig.folder / "task.log", env=env)
    try:
        task.wait_for(Path(f"{submit}.ran").exists, "spark-submit", 200)
        bind(rig.pipeline)
        (file,) = temporary.glob("*/spark.properties")
        assert "pa55word" in file.read_text()
        assert "spark.yarn.submit.waitAppCompletion=true\n" in file.read_text()
        assert file.parent.stat().st_mode & 0o077 == 0
    finally:
        task.kill()
    assert file.exists()
    bind(rig.pipeline)
    assert list(temporary.glob("pglogical-*")) == [foreign]
