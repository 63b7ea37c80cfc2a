"""The status page, without a browser: from made-up facts, and from what real tasks leave."""

import runpy
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from airflow.models.xcom import XComModel
from airflow.sdk.exceptions import AirflowTaskTimeout
from airflow.sdk.log import mask_secret
from airflow.utils.session import create_session

from airflow_provider_pglogical.operators import reporting
from airflow_provider_pglogical.steps import capture, snapshot, status
from airflow_provider_pglogical.ui import facts as known
from airflow_provider_pglogical.ui import page
from airflow_provider_pglogical.ui.link import STATUS_KEY
from dev.process import wait_for
from tests.support.airflow import write_file
from tests.support.status_page import NOW, attempt, facts, table, words

TABLE = "CREATE TABLE t (id serial PRIMARY KEY);"
STOPPED = table("public.keyless", None, state="stopped", detail="It has no key.")
OLD = table(age=27)
VERDICTS = {
    "a busy table": (facts(table(age=9)), "Fresh The oldest data is 9 min old"),
    "a stuck apply": (
        facts(OLD, longest_active=attempt("running", 26)),
        "Stalled The oldest data is 27 min old",
        "do not reach iceberg public.orders is late",
        "Log of shop.apply_iceberg , running for 26 min",
    ),
    "no worker": (facts(OLD, longest_active=attempt("queued", 26)), "Stalled", "workers are up"),
    "continuous": (
        facts(table(age=0.2), captured=0.15, continuous=True),
        "Fresh The oldest data is 3 s old",
    ),
    "continuous, but silent": (
        facts(table(age=6), captured=6, cron="@daily", continuous=True),
        "Stalled The oldest data is 6 min old",
    ),
    "no slot": (facts(OLD, longest_active=attempt("scheduled", 9)), "Stalled", "have room"),
    "no runs": (facts(OLD, captured=27), "Stalled", "Runs have stopped coming"),
    "just paused": (facts(paused=True), "Paused The oldest data is 4 min old", "Unpause"),
    "long paused": (facts(OLD, captured=27, paused=True), "Paused", "Unpause"),
    "daily": (facts(table(age=15 * 60 + 4), captured=15 * 60, cron="@daily"), "Fresh"),
    "daily, missed": (facts(table(age=39 * 60), captured=39 * 60, cron="@daily"), "Stalled"),
    "weekends": (facts(table(age=87 * 60), captured=87 * 60, cron="0 0 * * 0,6"), "Fresh"),
    "unscheduled": (facts(OLD, cron=None), "Fresh", "if it is over 1 h old"),
    "unscheduled, old": (facts(table(age=61), cron=None), "Stalled"),
    "a wide max_age": (facts(OLD, max_age=1800), "Fresh"),
    "a narrow max_age": (facts(max_age=200), "Stalled"),
    "a killed task": (facts(failures=[attempt("failed", 1)]), "Failing", "probably killed"),
    "a retry": (facts(failures=[attempt("up_for_retry", 1, cause="Busy.")]), "Retrying", "Busy."),
    "a past failure": (
        facts(failures=[attempt("failed", 9, cause="Busy.", superseded=True)]),
        "Fresh",
        "9 min ago , and has succeeded since Busy.",
    ),
    "a repair that was never made": (
        facts(failures=[attempt("failed", 9, cause="Typo.", superseded=True, request="repair")]),
        "Fresh",
        "9 min ago , in a run that asked for a repair. Ordinary runs do not make up for that. Typo.",
    ),
    "a lost slot": (
        facts(
            slot={"state": "lost", "detail": "Run `airflow pglogical check FILE`."},
            file="/dags/my shop.py",
        ),
        "Stopped",
        "1 stopped Table",
        "Run airflow pglogical check '/dags/my shop.py' .",
        "run airflow pglogical resnapshot '/dags/my shop.py' .",
    ),
    "a stopped table": (facts(table(), STOPPED), "Partly stopped", "1 stopped, 1 fresh"),
    "a first load": (facts(table(age=None, loading=True)), "Loading", "yet to be loaded"),
    "a dropped table": (facts(table(), table("public.u", None, state="dropped")), "Fresh"),
    "little headroom": (facts(slot={"headroom_bytes": 10**6}), "At risk", "after 1.0 MB more"),
    "no run yet": (facts(statuses=[]), "Not started", "No task has reported yet"),
}


@pytest.mark.parametrize("case", VERDICTS)
def test_the_verdict(case):
    given, verdict, *phrases = VERDICTS[case]
    text = words(page.render(given, NOW, "nonce"))
    assert text[2:].startswith(verdict), text  # after its sign
    assert [phrase for phrase in phrases if phrase not in text] == [], text
    assert "`" not in text
    assert ("What to do." in text) == (not verdict.startswith("Fresh"))


def test_the_worst_of_several_pipelines_leads_and_names_stay_text():
    odd = '<img src=x> "`<b>`"'
    well, stopped = facts(), facts(replace(STOPPED, table=odd, detail=odd)).statuses[0]
    both = replace(well, statuses=[*well.statuses, replace(stopped, pipeline="till")])
    html = page.render(replace(both, failures=[attempt("failed", 1, cause=odd)]), NOW, "nonce")
    assert words(html).startswith("! Stopped")
    assert f"till: {odd} has stopped {odd}" in words(html)
    assert "<img" not in html


def shown(dags, dag_id=None):
    with create_session() as session:
        facts = known.read(session, dag_id or dags.dag.dag_id)
    return words(page.render(facts, datetime.now(UTC), "nonce"))


def unpause(dags, dag_id=None):
    from airflow.models.dag import DagModel

    with create_session() as session:
        session.get(DagModel, dag_id or dags.dag.dag_id).is_paused = False


@pytest.mark.slow
def test_the_page_follows_a_gap_its_way_out_and_a_dead_source(rig, dags, monkeypatch):
    rig.sync(TABLE)
    rig.capture("INSERT INTO t SELECT generate_series(1, 1234)")  # by no task
    dags.define()
    dags.run()
    unpause(dags)
    assert shown(dags).startswith("✓ Fresh")
    assert " UTC 1,234 0/" in shown(dags)

    rig.query("SELECT pg_drop_replication_slot(%s)", rig.name)
    dags.run(datetime.now(UTC), expect="failed")
    assert "The replication slot is missing" in shown(dags)
    assert f"airflow pglogical resnapshot {dags.dag.fileloc} " in shown(dags)
    assert [word for word in ("`", "FILE", "1 fresh") if word in shown(dags)] == []
    assert shown(dags).count(f"Log of {rig.name}.slot") == shown(dags).count("What to do.") == 1

    dags.run(datetime.now(UTC), resnapshot=["*"])  # without a date, `dag.test` clears all runs
    assert shown(dags).startswith("✓ Fresh")
    assert "and has succeeded since" in shown(dags)

    monkeypatch.setenv("AIRFLOW_CONN_SOURCE", rig.server.uri("no_such_database"))
    dags.run(expect="failed")
    assert "The source cannot be reached" in shown(dags)
    assert shown(dags).count("What to do.") == 1


def test_a_repair_with_a_mistyped_table_is_not_made_up_for(rig, dags):
    rig.sync(TABLE)
    dags.define(apply := 'ApplyOperator(task_id="apply", pipeline=pipeline)')
    dags.run(datetime.now(UTC), expect="failed", repair=True, tables=["tt"])
    unpause(dags)
    assert "ask for the repair again" in shown(dags)
    rig.capture()
    dags.define(apply)  # `dag.test` leaves a run's configuration in the DAG's parameters
    dags.run(rig.log.head().reached)
    assert "in a run that asked for a repair" in shown(dags)
    assert "succeeded since" not in shown(dags)


def test_a_dag_that_shares_a_pipeline_leads_to_the_one_that_replicates_it(rig, dags):
    rig.sync(TABLE)
    tasks = {
        "main": 'CaptureOperator(task_id="capture", pipeline=pipeline)',
        "spare": 'CaptureOperator(task_id="capture", pipeline=pipeline)',
        "report": 'VerifyOperator(task_id="verify", pipeline=pipeline, tables=["tt"])',
        "alert": 'SlotHealthSensor(task_id="s", pipeline=pipeline, timeout=0, soft_fail=True)',
    }
    ids = {name: f"{rig.name}_{name}" for name in tasks}
    body = "".join(f"with DAG({ids[n]!r}) as {n}:\n    {task}\n" for n, task in tasks.items())
    defined = runpy.run_path(write_file(rig, dags.folder, body))
    dags.run(dag=defined["alert"])
    assert f"uses the pipeline {rig.name} , but does not replicate it" in shown(dags, ids["alert"])
    assert f"airflow pglogical status {dags.folder}/{rig.name}.py" in shown(dags, ids["alert"])

    dags.run(dag=defined["main"])
    dags.run(dag=defined["report"], expect="failed")
    assert shown(dags, ids["spare"]).startswith("! Paused")  # as nothing else captures
    unpause(dags, ids["main"])
    assert shown(dags, ids["main"]).startswith("✓ Fresh")
    for name, verdict in [
        ("alert", "… Replicated"),
        ("spare", "… Replicated"),
        ("report", "! Failing"),
    ]:
        text = shown(dags, ids[name])
        assert text.startswith(verdict), text
        assert f"see {ids['main']} ." in text
        assert "WAL" not in text and "npause" not in text


def test_a_dag_without_our_operators_replicates_nothing(rig, dags):
    dags.define("task(lambda: None, task_id='other')()")
    dags.run()
    assert shown(dags).startswith("This DAG replicates nothing")


@pytest.mark.parametrize("error", [OSError("No room"), AirflowTaskTimeout()])
def test_the_status_cannot_fail_a_task(rig, dags, monkeypatch, caplog, error):
    def fail(*_):
        raise error

    rig.start(TABLE)
    monkeypatch.setattr(status, "status", fail)
    monkeypatch.setattr(status, "windows", fail)
    dags.define('CaptureOperator(task_id="capture", pipeline=pipeline)')
    assert dags.run().xcom("capture")["windows"] == 1
    assert caplog.text.count("The status page was not updated") == 2


def test_an_unexpected_error_is_shown_without_its_secrets(rig, dags, monkeypatch):
    def fail(*_):
        mask_secret("swordfish-2030")
        raise OSError("The store refused the key swordfish-2030.")

    rig.start(TABLE)
    monkeypatch.setattr(capture, "capture", fail)
    dags.define('CaptureOperator(task_id="capture", pipeline=pipeline)')
    dags.run(expect="failed")
    assert "Task capture has failed OSError: The store refused the key ***." in shown(dags)


def test_a_long_snapshot_keeps_the_page_up_to_date(rig, dags, monkeypatch):
    def published():
        with create_session() as session:
            return session.query(XComModel).filter_by(dag_id=rig.name, key=STATUS_KEY).count()

    def slow(*_):
        wait_for(published, "a status while the task runs", 30)
        return snapshot.SnapshotReport()

    rig.start(TABLE)
    monkeypatch.setattr(reporting, "_SECONDS_BETWEEN_UPDATES", 0.05)
    monkeypatch.setattr(snapshot, "take_missing", slow)
    dags.define('SnapshotOperator(task_id="snapshot", pipeline=pipeline)')
    assert dags.run().states == {"snapshot": "success"}
