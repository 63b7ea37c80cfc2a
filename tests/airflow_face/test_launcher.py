"""A task group whose jobs go to a launcher of the user's own."""

import json
import os
import subprocess
import sys
from argparse import Namespace

import pytest
from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowTaskTimeout, TaskDeferred

from airflow_provider_pglogical import ApplyOperator, IcebergSink, Pipeline, SparkOptions
from airflow_provider_pglogical.cli import commands
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.operators.users_launcher import UsersLauncher
from airflow_provider_pglogical.plan.job_specs import Secrets
from airflow_provider_pglogical.spark.launchers import dependencies
from airflow_provider_pglogical.ui.link import FAILURE_KEY
from dev import environments
from dev.services import SPARK_HOME
from tests.support.airflow import command
from tests.test_deployments import WIDE


def test_a_subclass_with_its_own_launch_is_told_to_pass_a_launcher():
    class Managed(ApplyOperator):
        def launch(self, job_uri, context):
            pass

    sink = IcebergSink(warehouse="/lake")
    pipeline = Pipeline(name="p", conn_id="c", tables=["t"], log_uri="/log", sinks=[sink])
    with pytest.raises(ConfigurationError, match="Pass a function as launcher="):
        Managed(task_id="apply", pipeline=pipeline, sink="iceberg")


def test_an_operator_that_it_returns_is_run_and_can_be_killed():
    sink, seen = IcebergSink(warehouse="/lake"), []
    options = SparkOptions(conf={"spark.executor.memory": "8g"})
    pipeline = Pipeline(name="p", conn_id="c", tables=["t"], log_uri="/log", spark=options)

    class Managed(BaseOperator):
        def execute(self, context):
            launcher.kill()

        def on_kill(self):
            seen.append("killed")

    def hand_over(job):
        seen.extend([job.uri, json.loads(job.secrets)["catalog"], job.conf("3.5.6")])
        assert "t0ken" not in repr(job)
        return Managed(task_id="managed")

    launcher = UsersLauncher(hand_over, pipeline, {})
    launcher.launch("/log/job.json", Secrets(catalog={"token": "t0ken"}), sink)
    uri, catalog, conf, killed = seen
    assert (uri, catalog, killed) == ("/log/job.json", {"token": "t0ken"}, "killed")
    assert "iceberg-spark-runtime-3.5_2.12" in conf["spark.jars.packages"]
    assert conf["spark.executor.memory"] == "8g"


def test_a_task_gives_its_job_to_its_launcher_and_passes_a_kill_on(rig, dags):
    lake = IcebergSink(warehouse=f"file://{rig.folder}/lake")
    rig.configure(log_uri=f"file://{rig.folder}/log", sinks=[lake])
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    dags.define("""
        class Managed(BaseOperator):
            def execute(self, context):
                context["task"].on_kill()

            def on_kill(self):
                raise PglogicalError("The managed job was killed.")

        ApplyOperator(task_id="apply", pipeline=pipeline, launcher=lambda job: Managed(task_id="m"))
    """)
    failure = dags.run(expect="failed").xcom("apply", FAILURE_KEY)
    assert (failure["message"], rig.launcher.jobs) == ("The managed job was killed.", 0)


@pytest.mark.parametrize(
    ("raised", "seen"),
    [
        (AirflowTaskTimeout(), AirflowTaskTimeout),
        (TaskDeferred(trigger=None, method_name="execute_complete"), ConfigurationError),
    ],
)
def test_an_operator_is_not_left_running_when_the_task_cannot_wait_for_it(raised, seen):
    class Managed(BaseOperator):
        deferrable, killed = True, False

        def execute(self, context):
            raise raised

        def on_kill(self):
            self.killed = True

    operator = Managed(task_id="managed")
    pipeline = Pipeline(name="p", conn_id="c", tables=["t"], log_uri="/log")
    with pytest.raises(seen):
        UsersLauncher(lambda job: operator, pipeline, {}).launch("/log/job.json", Secrets(), None)
    assert (operator.killed, operator.deferrable) == (True, False)


@pytest.mark.parametrize("folder", ["s3://code/pglogical", f"{__file__}/code"])
def test_code_is_packaged_into_a_local_folder_only(folder):
    with pytest.raises(SystemExit, match="Name a local folder"):
        commands.package(Namespace(folder=folder))


def test_a_folder_with_a_pasted_line_break_is_not_made(tmp_path):
    with pytest.raises(SystemExit, match="has a line break"):
        commands.package(Namespace(folder=f"{tmp_path}/code\n"))
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_snapshots_and_sinks_run_from_the_packaged_code(rig, dags, monkeypatch):
    """The platform's nodes lack PyIceberg, which the SQL writer does without."""
    code = rig.folder / "code"
    assert str(code / "main.py") in command("pglogical", "package", code, env=os.environ).stdout
    python, said = str(environments.executor_python()), []

    def submit(job):
        conf = job.conf("4.1") | {"spark.ui.enabled": "false"}
        conf[dependencies.IVY_SETTINGS] = dependencies.OUR_IVY_SETTINGS
        arguments = [part for key, value in conf.items() for part in ("--conf", f"{key}={value}")]
        arguments += [
            "--py-files",
            code / "airflow_provider_pglogical.zip",
            code / "main.py",
            job.uri,
        ]
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        env |= {
            "PGLOGICAL_SECRETS": job.secrets,
            "PYSPARK_PYTHON": python,
            "SPARK_HOME": str(SPARK_HOME),
        }
        done = subprocess.run(
            ["spark-submit", *arguments], env=env, capture_output=True, text=True, timeout=400
        )
        said.append((job.context["ti"].task_id.partition(".")[2], done.stdout))

    monkeypatch.setattr(sys.modules[__name__], "LAUNCHER", submit, raising=False)
    rig.configure(
        log_uri=f"file://{rig.folder}/log",
        sinks=[IcebergSink(warehouse=f"file://{rig.folder}/lake", writer="spark")],
    )
    rig.sql(WIDE)
    dags.define(f"""
        from {__name__} import LAUNCHER
        ReplicationTaskGroup(pipeline=pipeline, launcher=LAUNCHER)
    """)
    dags.run()
    rig.assert_equal()
    assert [task for task, _ in said] == ["snapshot", "apply_iceberg"]
    assert "uses the SQL writer, since it has writer='spark'" in said[1][1]
    assert rig.launcher.jobs == 0
