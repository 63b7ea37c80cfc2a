"""DAGs run through `dag.test()`, and commands through the real `airflow`."""

import os
from pathlib import Path

import pytest

from tests.support import airflow


@pytest.fixture
def dags(metadata_database, rig, monkeypatch):
    from airflow_provider_pglogical.spark.launchers.spark_submit import SubmitLauncher

    monkeypatch.setenv("AIRFLOW_CONN_SOURCE", rig.uris["source"])
    monkeypatch.setattr(SubmitLauncher, "launch", lambda _, *job: rig.launcher.launch(*job))
    folder = Path(os.environ["AIRFLOW__CORE__DAGS_FOLDER"])
    folder.mkdir(exist_ok=True)
    monkeypatch.syspath_prepend(folder)
    yield airflow.Dags(rig, folder)
    for file in folder.glob("*.py"):
        file.unlink()
