"""Write DAG files for a rig's pipeline, and run them."""

import os
import runpy
import subprocess
import textwrap
from dataclasses import dataclass

HEADER = """
import datetime
from datetime import timedelta
from airflow.sdk import *
from airflow_provider_pglogical import *

pipeline = {pipeline!r}
"""


def write_file(rig, folder, body=""):
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{rig.name}.py"
    file.write_text(HEADER.format(pipeline=rig.pipeline) + textwrap.dedent(body))
    return file


def environment(rig):
    return os.environ | {f"AIRFLOW_CONN_{name.upper()}": uri for name, uri in rig.uris.items()}


def command(*arguments, env, status=0, timeout=400):
    done = subprocess.run(
        ["airflow", *map(str, arguments)], env=env, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def dag_run(**fields):
    """A run as a task's context has it. By default, a manual one without dates."""
    from airflow.sdk.api.datamodels._generated import DagRun

    usual = {"dag_id": "d", "run_id": "r", "run_type": "manual", "state": "running"}
    usual |= {"run_after": "2030-01-01T00:00:00Z", "consumed_asset_events": []}
    absent = {name: None for name, field in DagRun.model_fields.items() if field.is_required()}
    return DagRun(**absent | usual | fields)


@dataclass
class Run:
    run: object

    @property
    def states(self):
        return {each.task_id.split(".")[-1]: each.state for each in self.run.get_task_instances()}

    def instance(self, task):
        return next(each for each in self.run.get_task_instances() if each.task_id.endswith(task))

    def xcom(self, task, key="return_value"):
        instance = self.instance(task)
        return instance.xcom_pull(task_ids=instance.task_id, key=key)


@dataclass
class Dags:
    rig: object
    folder: object

    def define(self, tasks="ReplicationTaskGroup(pipeline=pipeline)", options="schedule=None"):
        body = f"with DAG({self.rig.name!r}, {options}) as dag:\n"
        body += textwrap.indent(textwrap.dedent(tasks), "    ")
        self.dag = runpy.run_path(write_file(self.rig, self.folder, body))["dag"]

    def run(self, date=None, expect="success", dag=None, run_after=None, **conf):
        run = Run((dag or self.dag).test(run_after, logical_date=date, run_conf=conf))
        assert run.run.state == expect, run.states
        return run


def dags_of(file):
    from airflow.dag_processing.dagbag import DagBag

    bag = DagBag(str(file))
    assert not bag.import_errors
    return bag.dags.values()


def asset_events(prefix):
    from airflow.models.asset import AssetEvent
    from airflow.utils.session import create_session

    with create_session() as session:
        events = session.query(AssetEvent).order_by(AssetEvent.id)
        return [(e.asset.uri, e.extra) for e in events if e.asset.uri.startswith(prefix)]
