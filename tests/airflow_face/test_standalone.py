"""A real scheduler, triggerer and API server, with pgbench writing."""

import re
import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from airflow_provider_pglogical.sinks.lake.locking import locked
from dev import standalone
from dev.process import wait_for
from tests.support.airflow import environment, write_file
from tests.support.scheduler import Driver

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
DAGS = """
    with DAG("cdc", schedule="* * * * *", start_date=datetime.datetime(2020, 1, 1), max_active_runs=1):
        ReplicationTaskGroup(pipeline=pipeline)

    with DAG("wait", schedule=None):
        FreshnessSensor(task_id="fresh", pipeline=pipeline, table="pgbench_accounts", deferrable=True, poke_interval=2)

    @task
    def nothing():
        pass

    with DAG("changed", schedule=table_asset(pipeline, "pgbench_accounts")):
        nothing()

    trigger = BacklogTrigger(pipeline=pipeline, min_changes=20, poke_interval=2)
    with DAG("backlog", schedule=Asset("backlog", watchers=[AssetWatcher("slot", trigger)])):
        nothing()
"""


def test_backfills_and_sensors(rig):
    rig.server.run("pgbench", "-i", "-q", "-I", "dtgp", rig.uris["source"])
    rig.configure(tables=["pgbench_accounts"])
    rig.sync()
    home, apply = rig.folder / "airflow", f"{rig.name}.apply_iceberg"
    write_file(rig, home / "dags", DAGS)
    env = environment(rig) | standalone.environment(home, home / "dags")
    first_tick = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(minutes=1)

    with standalone.Standalone(env, rig.server) as airflow:
        driver = Driver(airflow)
        with rig.server.pgbench(rig.name, "-N", "-R", 5):
            for dag in ("backlog", "wait", "changed"):
                airflow.unpause(dag)
            waiting = airflow.api("POST", "/dags/wait/dagRuns", logical_date=None)
            wait_for(
                lambda: driver.task(waiting, "fresh")["state"] == "deferred", "deferral", 200, 1
            )
            driver.wait("backlog", 1)
            time.sleep(10)  # several more looks at the same backlog
            assert len(driver.runs("backlog")) == 1

            airflow.unpause("cdc")
            driver.wait("wait", 1)
            driver.wait("changed", 1)
            last_tick = first_tick + timedelta(minutes=2)
            driver.wait("cdc", 1, logical_date=f"{last_tick:%FT%TZ}")
            touched = rig.query(
                "SELECT aid FROM pgbench_history WHERE mtime AT TIME ZONE 'Asia/Kolkata' < %s",
                last_tick - timedelta(seconds=2),
            )
            keys = ", ".join(str(aid) for (aid,) in touched)
            _damage(rig, keys)
            assert (first_windows := _windows_on_the_page(airflow))

            dates = {
                "from_date": (first_tick - timedelta(minutes=2)).isoformat(),
                "to_date": last_tick.isoformat(),
            }
            options = {
                "run_backwards": True,
                "reprocess_behavior": "completed",
                "max_active_runs": 2,
            }
            airflow.api("POST", "/backfills", dag_id="cdc", **dates, **options)
            backfills = driver.wait("cdc", 5, run_type="backfill")
        reports = [
            driver.task(run, apply, "/xcomEntries/return_value")["value"] for run in backfills
        ]
        assert [each["end"] for each in reports[:-1]] == [each["start"] for each in reports[1:]]
        assert reports[0]["start"] == reports[0]["end"]
        assert reports[-1]["tables"]["public.pgbench_accounts"]["repaired"]
        assert any(
            run["start_date"] > backfills[-1]["start_date"]
            for run in driver.runs("cdc", run_type="scheduled")
        )

        cleared = backfills[-1]
        tries = driver.task(cleared, apply)["try_number"]
        airflow.api(
            "POST",
            "/dags/cdc/clearTaskInstances",
            dry_run=False,
            only_failed=False,
            dag_run_id=cleared["dag_run_id"],
            task_ids=[apply],
        )
        wait_for(lambda: driver.task(cleared, apply)["try_number"] > tries, "the next try", 300, 1)
        driver.wait("cdc", 5, run_type="backfill")
        assert (
            driver.task(cleared, apply, "/xcomEntries/return_value")["value"]["end"]
            == reports[-1]["end"]
        )
        last = airflow.api("POST", "/dags/cdc/dagRuns", logical_date=None)
        driver.wait("cdc", 1, dag_run_id=last["dag_run_id"])
        rig.assert_equal("pgbench_accounts")

        assert first_windows < _windows_on_the_page(airflow)
        _mark_a_stuck_apply_failed(airflow, rig, apply)


def _windows_on_the_page(airflow):
    login = {"Authorization": f"Bearer {airflow.token}"}
    page = airflow.client.get("/pglogical/dags/cdc", headers=login).text
    return set(re.findall(r'<td class="name">(\d.*? UTC)', page))


def _turn(rig):
    """The file-system catalog needs its writers to take turns, a test included."""
    return locked(rig.pipeline.sinks[0].warehouse, "public.pgbench_accounts")


def _mark_a_stuck_apply_failed(airflow, rig, task):
    def drivers():
        processes = psutil.process_iter(["cmdline"])
        return [
            p for p in processes if f"{rig.folder}/log/jobs" in " ".join(p.info["cmdline"] or ())
        ]

    with _turn(rig):
        rig.sql("UPDATE pgbench_accounts SET abalance = 1 WHERE aid = 1")
        wait_for(lambda: len(drivers()) > 1, "a JVM and its Python", 300, 1)
        path = f"/dags/cdc/dagRuns/~/taskInstances?task_id={task}&state=running"
        (stuck,) = airflow.api("GET", path)["task_instances"]
        airflow.api("PATCH", "/dags/cdc", is_paused=True)
        path = f"/dags/cdc/dagRuns/{stuck['dag_run_id']}/taskInstances/{task}"
        airflow.api("PATCH", path, new_state="failed")
        wait_for(lambda: not drivers(), "Spark to end", 120, 1)


def _damage(rig, keys):
    with _turn(rig):
        rig.tamper(
            f"DELETE FROM pgbench_accounts WHERE aid IN ({keys}) AND aid % 2 = 0",
            f"UPDATE pgbench_accounts SET abalance = -1 WHERE aid IN ({keys})",
        )
