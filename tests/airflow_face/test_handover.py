"""Continuous runs under a real scheduler. Their jobs go through a launcher, and need no JVM."""

from datetime import timedelta

import psutil
import pytest

from dev import standalone
from dev.process import wait_for
from tests.support.airflow import environment, write_file
from tests.support.status_page import words

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
DAGS = """
    def in_this_task(job):
        from airflow_provider_pglogical.config import serialization
        from airflow_provider_pglogical.kernel.tasks import InProcess
        from airflow_provider_pglogical.plan.job_specs import Secrets
        from airflow_provider_pglogical.spark.job import run_on

        run_on(InProcess, job.uri, serialization.loads(Secrets, job.secrets))

    with DAG("cdc", schedule=timedelta(days=1)):
        ReplicationTaskGroup(pipeline=pipeline, group_id="g", continuous=True, launcher=in_this_task)
"""
STEPS = ("capture", "snapshot", "apply_postgres")


class Site:
    def __init__(self, airflow, rig):
        self.airflow, self.api, self.rig = airflow, airflow.api, rig

    def trigger(self, **conf):
        return self.api("POST", "/dags/cdc/dagRuns", logical_date=None, conf=conf)["dag_run_id"]

    def tasks(self, run):
        found = self.api("GET", f"/dags/cdc/dagRuns/{run}/taskInstances")["task_instances"]
        return {each["task_id"].removeprefix("g."): each for each in found}

    def wait(self, run, state, *names):
        def reached():
            states = {name: each["state"] for name, each in self.tasks(run).items()}
            assert state == "failed" or "failed" not in states.values(), states
            return all(states.get(name) == state for name in names or STEPS)

        wait_for(reached, f"{names or STEPS} of {run} to be {state}", 400, pause=2)

    def tries(self, run):
        return {name: self.tasks(run)[name]["try_number"] for name in STEPS}

    def clear(self, run, **which):
        options = {"dry_run": False, "only_failed": False, "dag_run_id": run}
        self.api("POST", "/dags/cdc/clearTaskInstances", **options, **which)

    def page(self):
        login = {"Authorization": f"Bearer {self.airflow.token}"}
        return words(self.airflow.client.get("/pglogical/dags/cdc", headers=login).text)

    def flows(self, table="t"):
        """A row that is written now reaches the sink."""
        key = self.rig.value(f"INSERT INTO {table} DEFAULT VALUES RETURNING id")
        wait_for(lambda: self.has(table, key), f"row {key} of {table}", 200, pause=0.5)

    def has(self, table, key):
        exists = self.rig.target("SELECT FROM pg_tables WHERE tablename = %s", table)
        return exists and self.rig.target(f"SELECT FROM {table} WHERE id = {key}")


def test_handovers_clearing_and_pausing(make_rig):
    rig = make_rig(sinks=["postgres"], commit_interval=timedelta(seconds=1))
    rig.configure(log_uri=f"file://{rig.folder}/log")
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY)")
    home = rig.folder / "airflow"
    write_file(rig, home / "dags", DAGS)
    env = environment(rig) | standalone.environment(home, home / "dags")

    with standalone.Standalone(env, rig.server) as airflow:
        site = Site(airflow, rig)
        airflow.unpause("cdc")
        runs = wait_for(lambda: site.api("GET", "/dags/cdc/dagRuns")["dag_runs"], "a run", 200, 1)
        first = runs[0]["dag_run_id"]
        site.wait(first, "running")
        site.flows()
        rig.sql("CREATE TABLE later (id serial PRIMARY KEY)")
        site.flows("later")
        wait_for(lambda: site.page().startswith("✓ Fresh"), "the status page", 100, 2)

        second = _hand_over_with_another_declaration(site, first)
        _run_others_beside(site, first, second)

        site.clear(second, task_ids=["g.apply_postgres"])
        wait_for(lambda: site.tries(second)["apply_postgres"] == 2, "the next try", 200, 2)
        site.flows()

        site.api("PATCH", "/dags/cdc", is_paused=True)
        site.wait(second, "up_for_reschedule")
        head = rig.log.head().number
        rig.sql("INSERT INTO t DEFAULT VALUES; SELECT pg_sleep(3)")
        assert (rig.log.head().number, rig.log.store.list("jobs")) == (head, {})
        site.api("PATCH", "/dags/cdc", is_paused=False)
        site.flows()

        rig.sql("CREATE TABLE keyless (n int)")
        wait_for(lambda: "Partly stopped" in site.page(), "the status page", 100, 2)
        path = f"/dags/cdc/dagRuns/{second}/taskInstances/g.apply_postgres"
        site.api("PATCH", path, new_state="success")
        wait_for(lambda: not rig.log.store.list("jobs"), "the job to end", 100, 1)
        third = site.trigger()
        site.wait(second, "failed", "snapshot")
        site.flows()
        rig.assert_equal("t", "later")
        _kill_the_supervisors(site, third)


def _hand_over_with_another_declaration(site, first):
    rig = site.rig
    rig.sql("CREATE SCHEMA other; CREATE TABLE other.added (id serial PRIMARY KEY)")
    rig.configure(tables=["public.*", "other.*"])
    write_file(rig, site.airflow.home / "dags", DAGS)
    second = site.trigger()
    site.wait(first, "success", *STEPS, "maintain", "done")
    site.wait(second, "running")
    site.flows()
    wait_for(lambda: "other.added" in rig.states(), "the added table", 100, 1)
    old, new = site.tasks(first), site.tasks(second)
    assert all(new[name]["start_date"] < old[name]["end_date"] for name in STEPS)
    events = site.api("GET", "/assets/events")["asset_events"]
    assert f"pglogical://{rig.name}/postgres/public.t" in {each["uri"] for each in events}
    return second


def _run_others_beside(site, old, present):
    site.clear(old)
    site.wait(old, "success", "done")
    site.rig.tamper("DELETE FROM t")
    repair = site.trigger(repair=True)
    site.wait(repair, "success", "done")
    assert site.tasks(repair)["continuous"]["state"] == "skipped"
    site.flows()
    site.rig.assert_equal()
    site.wait(present, "running")
    assert set(site.tries(present).values()) == {1}


def _kill_the_supervisors(site, run):
    site.wait(run, "running")
    tasks = [psutil.Process(site.tasks(run)[name]["pid"]) for name in STEPS]
    for task in tasks:
        task.parent().kill()
    _, alive = psutil.wait_procs(tasks, timeout=120)
    assert not alive
