import shutil
import signal
import sys
import threading
from datetime import UTC, datetime, timedelta

import pendulum
import pytest
from airflow import sdk

from airflow_provider_pglogical import ApplyOperator, PglogicalError, PostgresSink
from airflow_provider_pglogical.operators import metrics
from airflow_provider_pglogical.operators.dates import interval
from airflow_provider_pglogical.plan import planner
from airflow_provider_pglogical.source.snapshot.copying import Copying
from airflow_provider_pglogical.spark.launchers.spark_submit import SubmitLauncher
from airflow_provider_pglogical.ui.link import FAILURE_KEY
from airflow_provider_pglogical.wording import moment
from dev import standalone
from tests.support import releases
from tests.support.airflow import asset_events, dag_run, dags_of
from tests.support.tenants import tenant

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE "{{ ds }}" (id int PRIMARY KEY);
    INSERT INTO t SELECT g, 0 FROM generate_series(1, 5) g;
"""
TICK = pendulum.datetime(2030, 1, 1, 12)


def now():
    return datetime.now(UTC)


def test_the_task_group_reports_ranges_counts_assets_and_metrics(rig, dags, monkeypatch):
    sent = {}
    for kind in ("gauge", "timing", "incr"):
        monkeypatch.setattr(
            metrics.Stats, kind, lambda n, v=None, count=None, **_: sent.update({n: v or count})
        )
    rig.sql(TABLES)
    dags.define()
    assert dags.run().xcom("snapshot")["rows"] == {"public.t": 5, 'public."{{ ds }}"': 0}
    rig.sql("UPDATE t SET n = 1 WHERE id < 3")
    date = now()
    rig.sql("DELETE FROM t WHERE id = 5")
    dated = dags.run(date)
    report = dated.xcom("apply_iceberg")
    assert dated.xcom("capture")["changes"] == {"public.t": 3}
    assert dated.xcom("negotiate")["parameters"]["proto_version"] == "1"
    assert (report["tables"]["public.t"]["updates"], report["tables"]["public.t"]["deletes"]) == (
        2,
        0,
    )
    assert sent[f"pglogical.{rig.name}.apply.iceberg.updates"] == 2
    assert sent[f"pglogical.{rig.name}.slot.lag_bytes"] > 0
    ages = {name.split(".", 2)[2] for name in sent if name.endswith("age_seconds")}
    assert ages == {
        "age_seconds",
        "table.iceberg.public.t.age_seconds",
        "table.iceberg.public._x7B_x7B_x20ds_x20_x7D_x7D.age_seconds",
    }
    assert sent[f"pglogical.{rig.name}.capture.duration"] > timedelta(0)

    dags.run()
    rig.assert_equal()
    jobs = rig.launcher.jobs
    assert dags.run(date).xcom("apply_iceberg")["end"] == report["end"]
    assert rig.launcher.jobs == jobs
    events = asset_events(f"pglogical://{rig.name}/")
    assert len(events) == 4
    assert events[2][0] == f"pglogical://{rig.name}/iceberg/public.t"
    assert (events[2][1]["end"], events[2][1]["updates"]) == (report["end"], 2)


def test_the_trigger_form_repairs_a_span_and_takes_new_bases(rig, dags):
    rig.server.query(f"CREATE DATABASE {rig.name}_target")
    rig.configure(sinks=[PostgresSink(conn_id="target")])
    rig.sync(TABLES)
    dags.define()
    start = now()
    rig.sync("UPDATE t SET n = 1 WHERE id = 1")
    end = rig.lsn()
    rig.sync("UPDATE t SET n = 1 WHERE id = 2")
    rig.tamper("DELETE FROM t")
    dags.run(
        now(), range_start=start.isoformat(), range_end=str(end), tables=["T", ""], repair=True
    )
    rig.assert_equal("t", where="id = 1")
    assert dags.run(resnapshot=["t"]).xcom("snapshot")["rows"] == {"public.t": 5}
    rig.assert_equal()


@pytest.mark.slow
def test_a_mistake_in_the_form_fails_the_first_task_and_names_its_field(rig, dags):
    rig.sql(TABLES)
    dags.define()
    assert list(dags.dag.params) == ["repair", "range_start", "range_end", "tables", "resnapshot"]
    past, future = "2026/01/01 10:00", moment(now() + timedelta(hours=1))
    for form, message in [
        (
            {"range_end": "25/12/2026 10:00"},
            "range_end is '25/12/2026 10:00', which lacks the year",
        ),
        ({"repair": True, "range_start": future}, f"range_start is {future}, but this run began"),
        ({"repair": True, "range_start": past, "range_end": "2025-12-31"}, "Swap the two"),
        ({"tables": ["t", "tt"]}, f"tables names public.tt, which pipeline {rig.name} does not"),
        ({"resnapshot": ["tt"]}, "The closest that it has: public.t,"),
        ({"resnapshot": ["t, u"]}, "resnapshot is ['t, u'], which are not all tables. Write one"),
    ]:
        dags.define()  # `dag.test` leaves a run's values in the DAG's parameters
        run = dags.run(expect="failed", **form)
        assert [task for task, state in run.states.items() if state == "failed"] == ["slot"]
        assert message in run.xcom("slot", FAILURE_KEY)["message"]
    assert not rig.files()


def test_one_table_fails_the_run_after_the_others_and_without_retries(rig, dags):
    """Its job goes through a real `spark-submit`."""
    rig.sync(TABLES)
    rig.launcher = SubmitLauncher(rig.pipeline, None)
    retries = "default_args={'retries': 2, 'retry_delay': timedelta(0)}"
    dags.define(options=f"schedule=None, {retries}, params={{'tables': ['of another task']}}")
    rig.sql("CREATE TABLE keyless (a int); UPDATE t SET n = 1")
    run = dags.run(expect="failed")
    assert (run.states["snapshot"], run.states["apply_iceberg"]) == ("failed", "success")
    assert run.instance("snapshot").try_number == 1
    rig.assert_equal("t")


def test_operators_alone(rig, dags):
    rig.start(TABLES)
    rig.sql("UPDATE t SET n = 1")
    edge = rig.lsn()
    rig.sql("DELETE FROM t")
    dags.define(
        """
        capture = CaptureOperator(task_id="capture", pipeline=pipeline, end_lsn="{{ dag_run.conf.edge }}")
        capture >> DropSlotOperator(task_id="drop", pipeline=pipeline)
    """,
        "schedule=None, default_args={'retries': 2, 'retry_delay': timedelta(0)}",
    )
    assert dags.run(expect="failed", edge="soon").instance("capture").try_number == 1
    run = dags.run(edge=str(edge))
    assert (run.xcom("capture")["end"], run.xcom("capture")["changes"]) == (
        f"1:{edge}",
        {"public.t": 5},
    )
    assert (len(run.xcom("drop")), rig.files()) == (3, set())


@pytest.mark.parametrize(
    ("schedule", "length"),
    [
        ("*/5 * * * *", timedelta(minutes=5)),
        (timedelta(hours=2), timedelta(hours=2)),
        (
            sdk.MultipleCronTriggerTimetable("0 12 * * *", "0 9 * * *", timezone="UTC"),
            timedelta(hours=3),
        ),
        (sdk.EventsTimetable([TICK - timedelta(days=1), TICK]), timedelta(days=1)),
        (
            sdk.AssetOrTimeSchedule(
                assets=sdk.Asset("a"), timetable=sdk.CronTriggerTimetable("@hourly", timezone="UTC")
            ),
            timedelta(hours=1),
        ),
    ],
    ids=["cron", "timedelta", "two-crons", "events", "asset-or-time"],
)
def test_a_run_without_width_starts_at_the_previous_tick(schedule, length):
    context = {"dag": sdk.DAG("d", schedule=schedule), "data_interval_end": TICK}
    assert interval(context | {"data_interval_start": TICK}) == (TICK - length, TICK)
    earlier = TICK - timedelta(days=9)
    assert interval(context | {"data_interval_start": earlier}) == (earlier, TICK)
    assert interval({"dag_run": dag_run()}) == (None, None)


def examples_from(files, dags, monkeypatch):
    """The DAGs of these files, by their ids, on a shop of their own."""
    rig = dags.rig
    rig.sql((standalone.DAGS.parent / "dev/shop.sql").read_text())
    monkeypatch.setenv("AIRFLOW_CONN_SHOP_DB", rig.uris["source"])
    monkeypatch.setenv("SHOP_DATA", str(rig.folder))
    monkeypatch.delitem(sys.modules, "shop", raising=False)
    for name, text in files.items():
        (dags.folder / name).write_text(text)
    return {dag.dag_id: dag for name in files for dag in dags_of(str(dags.folder / name))}


def run_each_way_to_replicate(examples, dags):
    """Return the time just before the last."""
    ways = ["shop_cdc"], ["shop_capture", "shop_apply"], ["shop_on_backlog"], ["shop_continuous"]
    for names in (way for way in ways if way[0] in examples):
        dags.rig.sql("INSERT INTO orders (customer_id, amount) VALUES (1, 1)")
        date = now()
        for name in names:
            dags.run(dag=examples.pop(name))
        dags.rig.assert_equal()
    return date


def test_the_example_dags(rig, dags, monkeypatch):
    files = {file.name: file.read_text() for file in standalone.DAGS.glob("shop*.py")}
    examples = examples_from(files, dags, monkeypatch)

    alert = examples.pop("shop_alert")
    run = dags.run(dag=alert, expect="failed")
    assert (run.xcom("unhealthy")["state"], run.states["alert__1"]) == ("missing", "failed")
    date = run_each_way_to_replicate(examples, dags)
    states = dags.run(dag=alert).states
    assert (states.pop("fresh"), set(states.values())) == ("success", {"skipped"})
    for dag in examples.values():
        dags.run(date, dag=dag)

    # As if half an hour had passed, in which nothing ran.
    rig.sql("INSERT INTO orders (customer_id, amount) VALUES (1, 1)")
    alert.get_task("late").age = timedelta(0)
    states = dags.run(dag=alert, expect="failed", run_after=now() + timedelta(minutes=30)).states
    assert (states["alert"], states["alert__1"], states["fresh"]) == ("failed", "skipped", "failed")


def test_the_example_of_shards(make_rig, rig, dags, monkeypatch):
    for region, shard in {"EU": rig, "US": make_rig()}.items():
        shard.sql(tenant("a", rows=1) + tenant(region, rows=1))
        monkeypatch.setenv(f"AIRFLOW_CONN_SAAS_{region}_DB", shard.uris["source"])
    monkeypatch.setenv("SAAS_DATA", str(rig.folder))
    file = shutil.copy(standalone.DAGS / "saas_cdc.py", dags.folder)
    for dag in dags_of(file):
        dags.run(dag=dag)
    rows = rig.rows("orders", "saas").select(["_cdc_pipeline", "note"]).to_pylist()
    found = sorted(" ".join(row.values()) for row in rows)
    assert found == ["saas_eu EU1", "saas_eu a1", "saas_us US1", "saas_us a1"]


@pytest.mark.slow
@pytest.mark.parametrize("release", releases.COMMITS)
def test_the_exampledags_of_earlier_releases(rig, dags, monkeypatch, release):
    examples = examples_from(releases.files(release, "dags"), dags, monkeypatch)
    date = run_each_way_to_replicate(examples, dags)
    for dag in examples.values():
        dags.run(date, dag=dag)


@pytest.mark.slow
def test_each_change_is_announced_whatever_else_fails(rig, dags):
    seen = []

    def announced():
        events = asset_events(f"pglogical://{rig.name}/")[len(seen) :]
        seen.extend(events)
        return {uri.rpartition(".")[2]: extra["updates"] for uri, extra in events}

    rig.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0)")
    dags.define()
    dags.run()
    assert announced() == {"t": 0}

    rig.sql(
        "CREATE TABLE bad (d date PRIMARY KEY); INSERT INTO bad VALUES ('infinity'); UPDATE t SET n = 1"
    )
    assert dags.run(expect="failed").states["apply_iceberg"] == "failed"
    assert announced() == {"t": 1}

    rig.sql("DROP TABLE bad; UPDATE t SET n = 2")
    receipt = rig.log.store.get("receipts/iceberg.json")
    rig.sync()
    rig.log.store.put("receipts/iceberg.json", receipt)  # as if the job had died after its commit
    dags.run()
    assert list(announced()) == ["t"]

    rig.sql("UPDATE t SET n = 3")
    dags.define('VerifyOperator(task_id="verify", pipeline=pipeline)')
    for expected in ({"t": 1}, {}):
        dags.run()
        assert announced() == expected


def test_a_backfill_without_a_start_fails_until_it_is_given_one(pipeline):
    dag = sdk.DAG("d", schedule="@once")
    operator = ApplyOperator(task_id="apply", pipeline=pipeline, dag=dag)
    run = dag_run(run_type="backfill", run_after=TICK, start_date=TICK)
    context = {"dag": dag, "dag_run": run, "logical_date": TICK}
    with pytest.raises(PglogicalError, match="This backfill has no start"):
        operator._request(context)
    for params in ({"range_start": "2029-12-31"}, {"repair": True}):
        assert operator._request(context | {"params": params}).repair


@pytest.mark.parametrize(
    ("task", "hanging"),
    [
        ('SnapshotOperator(resnapshot=["t"], {})', (Copying, "copy")),
        ("ApplyOperator({})", (planner, "require_ours")),  # on one of the job's threads
    ],
    ids=["snapshot", "job"],
)
def test_execution_timeout_ends_a_task_that_hangs(rig, dags, monkeypatch, task, hanging):
    rig.sync(TABLES)
    rig.capture("UPDATE t SET n = 1")
    dags.define(task.format('task_id="t", pipeline=pipeline, execution_timeout=timedelta(hours=1)'))
    release, ended = threading.Event(), []

    def hang(*_):
        signal.setitimer(signal.ITIMER_REAL, 0.05)  # Airflow's timer, as if the hour were up
        ended.append(release.wait(120))
        raise TimeoutError

    monkeypatch.setattr(*hanging, hang)
    assert "execution_timeout" in dags.run(expect="failed").xcom("t", FAILURE_KEY)["message"]
    assert ended == []
    release.set()
