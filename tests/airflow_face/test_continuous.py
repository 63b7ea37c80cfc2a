"""Which runs are continuous, and when their tasks end. `test_handover` has a real scheduler."""

import os
import signal
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest import mock

import pendulum
import pytest
from airflow import sdk
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_pglogical import ReplicationTaskGroup
from airflow_provider_pglogical.cli.terminal import until_signalled
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.operators import shift
from tests.support.airflow import dag_run

TICK = pendulum.datetime(2030, 1, 1, 12)
HOUR, LATE = timedelta(hours=1), timedelta(minutes=10)


def group(pipeline, **options):
    with sdk.DAG("d", start_date=TICK - HOUR, **{"schedule": "@hourly"} | options) as dag:
        ReplicationTaskGroup(pipeline=pipeline, continuous=True)
    return dag


def decide(dag, params=(), **run):
    context = {"dag": dag, "dag_run": dag_run(**{"run_after": TICK} | run), "params": dict(params)}
    decision = dag.get_task("p.continuous").execute(context | {"ti": mock.Mock()})
    return datetime.fromisoformat(decision["until"]) - TICK


LENGTHS = {
    "cron": ({}, HOUR + LATE),
    "timedelta": ({"schedule": 2 * HOUR}, 2 * HOUR + LATE),
    "intervals": ({"schedule": sdk.CronDataIntervalTimetable("@hourly", "UTC")}, HOUR + LATE),
    "events": ({"schedule": sdk.EventsTimetable([TICK, TICK + 3 * HOUR])}, 3 * HOUR + LATE),
    "one run at a time": ({"max_active_runs": 1}, HOUR),
    "one task at a time": ({"default_args": {"max_active_tis_per_dag": 1}}, HOUR),
    "after the past": ({"default_args": {"depends_on_past": True}}, HOUR),
    "no schedule": ({"schedule": None}, 24 * HOUR),
    "assets": ({"schedule": sdk.Asset("a")}, 24 * HOUR),
    "@continuous": ({"schedule": "@continuous", "max_active_runs": 1}, HOUR),
}


@pytest.mark.parametrize("options, length", LENGTHS.values(), ids=LENGTHS)
def test_every_run_has_an_end(pipeline, options, length):
    assert decide(group(pipeline, **options)) == length


@pytest.mark.parametrize(
    "run",
    [
        {"run_type": "backfill"},
        {"run_after": datetime.now(UTC) - 2 * HOUR},
        {"params": {"repair": True}},
        {"params": {"range_end": "2026-01-01"}},
        {"params": {"tables": ["t"]}},
        {"params": {"resnapshot": ["*"]}},
    ],
)
def test_old_runs_and_requests_are_not_continuous(pipeline, run):
    assert decide(group(pipeline), {"repair": False, "tables": [""], "range_end": None})
    with pytest.raises(AirflowSkipException, match="each step once"):
        decide(group(pipeline), **run)


@pytest.mark.parametrize(
    "name, too_little, enough", [("max_active_tasks", 2, 3), ("dagrun_timeout", HOUR, 2 * HOUR)]
)
def test_a_setting_that_cannot_work_is_refused(pipeline, name, too_little, enough):
    with pytest.raises(ConfigurationError, match=f"{name} is .* Raise it"):
        group(pipeline, **{name: too_little})
    assert decide(group(pipeline, **{name: enough}))


def test_a_run_that_is_not_continuous_goes_step_by_step(rig, dags):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    dags.define("ReplicationTaskGroup(pipeline=pipeline, continuous=True)")
    rig.sql("CREATE TABLE later (id int PRIMARY KEY)")
    states = dags.run().states
    assert (states.pop("continuous"), set(states.values())) == ("skipped", {"success"})
    rig.assert_equal()
    rig.sql("CREATE TABLE keyless (n int); INSERT INTO t VALUES (2)")
    states = dags.run(expect="failed").states
    assert (states["snapshot"], states["maintain"]) == ("failed", "success")
    rig.assert_equal("t")


@pytest.mark.parametrize(
    "left, timeout, answer, goes_on",
    [
        (0.1, None, SimpleNamespace(is_paused=False), False),
        (60, 0.15, SimpleNamespace(is_paused=False), True),
        (60, None, SimpleNamespace(is_paused=True), True),
        (60, None, BrokenPipeError(), True),
    ],
    ids=["its run's end", "execution_timeout", "paused", "no supervisor"],
)
def test_what_ends_a_shift(monkeypatch, left, timeout, answer, goes_on):
    monkeypatch.setattr(shift, "_LOOK_SECONDS", 0.01)
    instance = mock.Mock()
    instance.get_dag.side_effect = [OSError("away"), *[answer] * 99]
    task = SimpleNamespace(execution_timeout=timeout and timedelta(seconds=timeout))
    ours = shift.Shift({"ti": instance, "task": task}, datetime.now(UTC) + timedelta(seconds=left))
    with ours.watched():
        assert ours.stop.wait(30)
    assert ours.is_interrupted == goes_on


def test_a_task_that_got_no_worker_is_named(pipeline):
    instance = mock.Mock()
    states = {"p.capture": "running", "p.snapshot": "success", "p.apply_iceberg": "scheduled"}
    instance.get_task_states.return_value = {"r": states}
    capture = group(pipeline).get_task("p.capture")
    with pytest.raises(ConfigurationError, match=r"came free for p\.apply_iceberg .* needs 3"):
        capture._require_the_others_ran({"ti": instance, "run_id": "r"})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_first_signal_stops_the_command_and_the_second_interrupts_it(number):
    before = signal.getsignal(signal.SIGTERM)
    try:
        with until_signalled() as stop:
            os.kill(os.getpid(), number)
            assert stop.wait(30)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(number)
    finally:
        signal.signal(signal.SIGTERM, before)
