"""Every entry point, under the scheduler and the triggerer of the oldest Airflow that is allowed."""

import json
import os
import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from dev import environments, standalone
from dev.process import wait_for
from tests.support.airflow import command, environment, write_file
from tests.support.scheduler import Driver

DAGS = """
    trigger = BacklogTrigger(pipeline=pipeline, poke_interval=1)
    with DAG("cdc", schedule=Asset("backlog", watchers=[AssetWatcher("slot", trigger)])):
        ReplicationTaskGroup(pipeline=pipeline) >> VerifyOperator(task_id="verify", pipeline=pipeline)

    with DAG("changed", schedule=table_asset(pipeline, "t")):
        CaptureOperator(task_id="capture", pipeline=pipeline)

    with DAG("daily", schedule="@daily", start_date=datetime.datetime(2020, 1, 1), end_date=datetime.datetime(2020, 2, 1)):
        ApplyOperator(task_id="apply", pipeline=pipeline)

    with DAG("drop", schedule=None):
        DropSlotOperator(task_id="drop", pipeline=pipeline)

    MODES = {
        "poke": dict(poke_interval=2),
        "reschedule": dict(mode="reschedule", poke_interval=20),
        "deferred": dict(deferrable=True, poke_interval=1),
    }
    with DAG("wait", schedule=None):
        for mode, options in MODES.items():
            SlotLagSensor(task_id=f"lag_{mode}", pipeline=pipeline, age=timedelta(0), **options)
            FreshnessSensor(task_id=f"fresh_{mode}", pipeline=pipeline, table="t", **options)
            SlotHealthSensor(task_id=f"health_{mode}", pipeline=pipeline, **options)
"""
WAITING = {"poke": "running", "reschedule": "up_for_reschedule", "deferred": "deferred"}


def test_the_package_allows_no_older_airflow_than_is_tested():
    project = tomllib.loads((environments.ROOT / "pyproject.toml").read_text())["project"]
    (allowed,) = (each for each in project["dependencies"] if each.startswith("apache-airflow>"))
    assert allowed.partition(",")[0] == environments.OLDEST_AIRFLOW[0].replace("==", ">=")


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_every_entry_point(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    # Airflow's supervisor is told of each secret, and those requests share a channel.
    login = rig.uris["source"].replace("postgres@", "postgres:pa55word@")
    rig.uris["source"] = f"{login}?sslpassword=s3cret"
    home = rig.folder / "airflow"
    file = write_file(rig, home / "dags", DAGS)
    env = environment(rig) | standalone.environment(home, home / "dags")
    env["PATH"] = os.pathsep.join([str(environments.oldest_airflow()), env["PATH"]])
    del env["PYSPARK_PYTHON"]

    def pglogical(name, *arguments, status=0):
        return command("pglogical", name, file, *arguments, env=env, status=status).stdout

    assert environments.OLDEST_AIRFLOW[0].endswith(command("version", env=env).stdout.split()[-1])
    assert "is ready" in pglogical("check")
    pglogical("sync")
    rig.sql("INSERT INTO t VALUES (2)")
    pglogical("resnapshot", "--table", "t")
    pglogical("verify")
    assert [each["state"] for each in json.loads(pglogical("status", "--json"))["tables"]] == [
        "current"
    ]
    assert "public.t" in pglogical("inspect")
    assert f"slot {rig.name}" in pglogical("drop", status=1)
    command("pglogical", "package", rig.folder / "code", env=env)
    assert (rig.folder / "code/main.py").exists()

    airflow = standalone.Standalone(env, rig.server)
    airflow.env["AIRFLOW__CORE__PARALLELISM"] = "8"
    with airflow:
        _run_the_dags(rig, airflow, Driver(airflow))
    assert "read out of order" not in (home / "standalone.log").read_text()


def _run_the_dags(rig, airflow, driver):
    def sensors_reach(states, *kinds):
        waiting = {f"{kind}_{mode}": states[mode] for kind in kinds for mode in WAITING}

        def reached():
            found = airflow.api("GET", f"/dags/wait/dagRuns/{run['dag_run_id']}/taskInstances")
            now = {each["task_id"]: each["state"] for each in found["task_instances"]}
            assert "failed" not in now.values(), now
            for task in waiting.keys() & now.keys():
                if now[task] == waiting[task]:
                    del waiting[task]
            return not waiting

        wait_for(reached, f"the sensors to be {states}", 400, pause=2)

    succeeded = dict.fromkeys(WAITING, "success")
    airflow.unpause("wait")
    run = airflow.api("POST", "/dags/wait/dagRuns", logical_date=None)
    sensors_reach(WAITING, "lag", "fresh", "health")
    rig.sql("INSERT INTO t VALUES (3)")
    sensors_reach(succeeded, "lag")

    for dag in ("changed", "daily", "drop", "cdc"):
        airflow.unpause(dag)
    (started,) = driver.wait("cdc", 1)
    assert started["logical_date"] is None
    rig.assert_equal()
    driver.wait("changed", 1)
    sensors_reach(succeeded, "fresh")
    assert len(driver.runs("cdc")) == 1  # one backlog, however often the trigger saw it

    day = datetime(2020, 1, 10, tzinfo=UTC)
    dates = {"from_date": day.isoformat(), "to_date": (day + timedelta(hours=1)).isoformat()}
    airflow.api("POST", "/backfills", dag_id="daily", **dates)
    driver.wait("daily", 1, run_type="backfill")

    login = {"Authorization": f"Bearer {airflow.token}"}
    assert "public.t" in airflow.client.get("/pglogical/dags/cdc", headers=login).text

    airflow.api("POST", "/dags/drop/dagRuns", logical_date=None)
    driver.wait("drop", 1)
    assert rig.files() == set()
    sensors_reach(succeeded, "health")
