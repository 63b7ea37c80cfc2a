import asyncio
import contextlib
import logging
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from airflow.models import TaskReschedule
from airflow.sdk import Asset, BaseSensorOperator
from airflow.sdk.execution_time.context import AssetStateStoreAccessor, AssetStateStoreAccessors
from airflow.utils.session import create_session

from airflow_provider_pglogical import (
    BacklogTrigger,
    FreshnessSensor,
    SlotHealthSensor,
    SlotLagSensor,
)
from airflow_provider_pglogical.triggers import conditions
from airflow_provider_pglogical.triggers.polling import ConditionTrigger
from dev.process import wait_for

TABLE = "CREATE TABLE t (id serial PRIMARY KEY);"
INSERT = "INSERT INTO t DEFAULT VALUES;"


@pytest.fixture
def poke(rig, connected):
    rig.configure(tables=["t"])
    rig.start(TABLE)
    return lambda kind, **options: (
        kind(task_id="s", pipeline=rig.pipeline, **options).poke({}).xcom_value
    )


def test_an_idle_source_is_not_late(rig, poke):
    age = timedelta(milliseconds=200)
    rig.sql("CREATE TABLE noise AS SELECT generate_series(1, 10000); SELECT pg_sleep(0.3)")
    assert poke(SlotLagSensor, age=age) is None
    assert poke(SlotLagSensor, lag_bytes=100_000)["lag_bytes"] > 100_000
    before = rig.confirmed()
    rig.sql(INSERT + "SELECT pg_sleep(0.3);" + INSERT)
    assert poke(SlotLagSensor, age=age)["age_seconds"] >= 0.3
    assert poke(SlotLagSensor, age=age, until="below") is None
    assert rig.confirmed() == before
    rig.capture()
    assert poke(SlotLagSensor, age=age, lag_bytes=100_000, until="below")["age_seconds"] == 0


def test_health_names_the_transaction_that_pins_the_slot(rig, poke):
    assert poke(SlotHealthSensor, max_retained_bytes=10**12) is None
    with rig.connect(autocommit=False, application_name="stuck") as writer:
        writer.execute(INSERT)
        rig.capture("CREATE TABLE noise AS SELECT generate_series(1, 10000); CHECKPOINT")
        retained, pinned = poke(SlotHealthSensor, max_retained_bytes=100_000)["problems"]
    assert "retains" in retained
    assert "'stuck'" in pinned


def test_freshness_follows_the_watermark(rig, poke):
    rig.sync()
    rig.sql(INSERT)
    targets = [datetime.now(UTC), str(rig.lsn())]
    for step in (rig.capture, rig.apply):
        assert [poke(FreshnessSensor, table="t", target=target) for target in targets] == [
            None,
            None,
        ]
        step()
    assert all(poke(FreshnessSensor, table="t", target=target) for target in targets)
    later = datetime.now(UTC)
    assert poke(FreshnessSensor, table="t", target=later) is None
    rig.capture()  # with no change to the table, no apply is needed
    assert poke(FreshnessSensor, table="t", target=later)


def test_a_sensor_that_finds_nothing_logs_what_it_measured(rig, poke, caplog, monkeypatch):
    monkeypatch.setattr(BaseSensorOperator, "log", logging.getLogger("task"))
    caplog.set_level(logging.INFO)
    assert poke(SlotLagSensor, lag_bytes=10**9, age=timedelta(minutes=30)) is None
    assert poke(SlotHealthSensor, max_retained_bytes=10**10, min_headroom_bytes=10**6) is None
    assert poke(FreshnessSensor, table="t", target="2026/01/31 12:00") is None
    for measured in [
        " of WAL (threshold lag_bytes: 1.0 GB). No change waits (threshold age: 30 min).",
        " of WAL (threshold max_retained_bytes: 10.0 GB).",
        "Headroom: no limit (threshold min_headroom_bytes: 1.0 MB).",
        "public.t in iceberg is not loaded yet (target: 2026-01-31 12:00:00 UTC).",
    ]:
        assert measured in caplog.text


def test_each_sensor_waits_in_each_mode(rig, dags, monkeypatch):
    rig.sync(TABLE)
    looks = Counter()
    for kind in (conditions.Lag, conditions.Unhealthy, conditions.Fresh):

        def check(condition, connections, real=kind.check):
            looks[repr(condition)] += 1
            found = looks[repr(condition)] > 2  # nothing is at first
            return real(condition, connections) if found else conditions.Reading(None, "Not yet")

        monkeypatch.setattr(kind, "check", check)
    triggered, run_trigger = [], ConditionTrigger.run

    def noted(trigger):
        triggered.append(trigger.condition)
        return run_trigger(trigger)

    monkeypatch.setattr(ConditionTrigger, "run", noted)
    rig.sql(INSERT)
    modes = {"poke": {}, "reschedule": {"mode": "reschedule"}, "deferred": {"deferrable": True}}
    dags.define(f"""
        for n, (mode, options) in enumerate({modes}.items()):  # each with a condition of its own
            shared = dict(pipeline=pipeline, poke_interval=0.01, timeout=120, **options)
            SlotLagSensor(task_id=f"lag_{{mode}}", age=timedelta(microseconds=n), **shared)
            SlotHealthSensor(task_id=f"health_{{mode}}", max_retained_bytes=n, **shared)
            FreshnessSensor(task_id=f"fresh_{{mode}}", table="t", target=f"1:0/{{n + 1}}", **shared)
    """)
    run = dags.run()
    assert (list(looks.values()), len(triggered)) == (9 * [3], 3)
    with create_session() as session:
        rescheduled = {each.ti_id for each in session.query(TaskReschedule)}
    for mode in modes:
        for task, found in {
            "lag": "age_seconds",
            "health": "problems",
            "fresh": "watermark",
        }.items():
            assert run.xcom(f"{task}_{mode}")[found]
            assert (run.instance(f"{task}_{mode}").id in rescheduled) == (mode == "reschedule")


class LookedEnough(Exception):
    pass


@pytest.mark.parametrize("assets", ["a", "ab"])
def test_the_backlog_trigger_fires_once_per_backlog(rig, poke, monkeypatch, assets):
    kept = {}
    monkeypatch.setattr(AssetStateStoreAccessor, "get", lambda own, key: kept.get((repr(own), key)))
    monkeypatch.setattr(
        AssetStateStoreAccessor, "set", lambda own, key, lsn: kept.update({(repr(own), key): lsn})
    )
    memory = AssetStateStoreAccessors(inlets=[Asset(name) for name in assets])

    async def events():
        """What a trigger that was just started fires within a few looks."""
        _, arguments = BacklogTrigger(
            pipeline=rig.pipeline, min_changes=3, poke_interval=0
        ).serialize()
        trigger, looks, fired = BacklogTrigger(**arguments), iter(range(3)), []
        trigger.asset_state_store, look = memory, trigger._look

        def limited(connections):
            if next(looks, None) is None:
                raise LookedEnough
            return look(connections)

        trigger._look = limited
        with contextlib.suppress(LookedEnough):
            async for event in trigger.run():
                fired.append(event.payload["changes"])
        return fired

    for script, expected in [(2 * INSERT, []), (INSERT, [3]), (5 * INSERT, [])]:
        rig.sql(script)
        assert asyncio.run(events()) == expected
    rig.capture()
    rig.sql(3 * INSERT)
    assert asyncio.run(events()) == [3]
    assert len(kept) == len(assets)


def test_a_sensor_waits_for_a_free_slot(rig, poke):
    rig.sql(INSERT)
    with rig.connect() as hog:
        hog.execute("""
            SELECT pg_create_physical_replication_slot('hog_' || n, false, true) FROM generate_series(
                1, current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots)) n
        """)
        assert poke(SlotLagSensor, age=timedelta(0)) is None
        assert poke(SlotLagSensor, age=timedelta(0), lag_bytes=0)["lag_bytes"]
    assert wait_for(lambda: poke(SlotLagSensor, age=timedelta(0)), "a free slot")["age_seconds"]
