"""Trouble with the source raises an alert, although the alert's sensors have `soft_fail`."""

from datetime import timedelta

import pytest
from airflow.sdk.exceptions import AirflowSkipException, TaskDeferralError

from airflow_provider_pglogical import SlotHealthSensor, SlotLagSensor
from airflow_provider_pglogical.triggers import conditions
from dev import standalone
from tests.airflow_face.test_operators import examples_from

MODES = ["mode='poke'", "mode='reschedule'", "deferrable=True"]
SENSORS = """
    shared = dict(pipeline=pipeline, soft_fail=True, poke_interval=0.1, timeout=120, {})
    SlotLagSensor(task_id="late", age=timedelta(minutes=30), **shared)
    SlotLagSensor(task_id="caught_up", lag_bytes=1, until="below", **shared)
    SlotHealthSensor(task_id="unhealthy", **shared)
"""


def refused_login(rig):
    return rig.uris["source"].replace("//postgres", "//nobody", 1)


@pytest.mark.parametrize(
    "mode", [*(pytest.param(mode, marks=pytest.mark.slow) for mode in MODES[:2]), MODES[2]]
)
@pytest.mark.parametrize("trouble", ["login", pytest.param("slot", marks=pytest.mark.slow)])
def test_trouble_that_comes_during_the_wait_is_never_a_skip(rig, dags, monkeypatch, mode, trouble):
    if trouble == "login":
        monkeypatch.setenv("AIRFLOW_CONN_SOURCE", refused_login(rig))
    seen = set()
    for kind in (conditions.Lag, conditions.Unhealthy):

        def check(condition, connections, real=kind.check):
            if condition in seen:
                return real(condition, connections)
            seen.add(condition)
            return conditions.Reading(None, "All is well")

        monkeypatch.setattr(kind, "check", check)
    dags.define(SENSORS.format(mode))
    run = dags.run(expect="failed")
    assert run.states == {"late": "success", "caught_up": "failed", "unhealthy": "success"}
    for task in ("late", "unhealthy"):
        assert ("nobody" if trouble == "login" else rig.name) in run.xcom(task)["message"]


def test_a_missing_slot_or_connection_is_found(rig, monkeypatch):
    def found():
        shared = {"task_id": "s", "pipeline": rig.pipeline, "soft_fail": True, "timeout": 0}
        sensors = SlotLagSensor(age=timedelta(hours=1), **shared), SlotHealthSensor(**shared)
        return [sensor.poke({}).xcom_value["message"] for sensor in sensors]

    monkeypatch.setattr(
        "airflow_provider_pglogical.sensors.sensors.AirflowConnections.find", lambda *_: None
    )
    assert all("There is no Airflow connection 'source'" in message for message in found())
    monkeypatch.undo()
    monkeypatch.setenv("AIRFLOW_CONN_SOURCE", rig.uris["source"])
    assert found() == [
        f"Slot {rig.name} is missing, and a working one is needed. `airflow pglogical check FILE` says what to do.",
        f"The server has no slot {rig.name}.",
    ]


def test_a_trigger_that_crashes_fails_its_sensor_and_one_that_times_out_skips_it(pipeline):
    sensor = SlotHealthSensor(task_id="s", pipeline=pipeline, soft_fail=True)
    with pytest.raises(TaskDeferralError):
        sensor.resume_execution("__fail__", {"error": "Trigger failure"}, {})
    with pytest.raises(AirflowSkipException):
        sensor.resume_execution("__fail__", {"error": "Trigger timeout"}, {})


def test_the_example_alerts_in_words_on_a_refused_login(rig, dags, monkeypatch):
    files = {name: (standalone.DAGS / name).read_text() for name in ("shop.py", "shop_alert.py")}
    alert = examples_from(files, dags, monkeypatch)["shop_alert"]
    monkeypatch.setenv("AIRFLOW_CONN_SHOP_DB", refused_login(rig))
    run = dags.run(dag=alert, expect="failed")
    assert (run.states["alert"], run.states["alert__1"]) == ("failed", "failed")
    told = r"^Slot shop needs attention\. Could not connect with connection 'shop_db': .*nobody"
    with pytest.raises(Exception, match=told):
        alert.get_task("alert").python_callable(run.xcom("unhealthy"))
