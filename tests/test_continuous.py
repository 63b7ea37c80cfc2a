"""The apply job that follows the log, and the task that directs it."""

import contextlib
import threading
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical import PostgresSink, Table
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.plan import instructions
from airflow_provider_pglogical.spark import continuous as job
from airflow_provider_pglogical.steps import continuous, early_apply, sync
from airflow_provider_pglogical.threads import in_background
from dev.process import wait_for

pytestmark = pytest.mark.no_spark
INTERVAL = timedelta(seconds=0.1)
TABLES = "CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE u (LIKE t INCLUDING ALL);"


@contextlib.contextmanager
def applying(rig):
    """A task for each sink. Their results are in the futures once the block has ended."""
    stop, now = threading.Event(), datetime.now(UTC)
    tasks = [
        in_background(lambda s=sink, b=rig.bound: continuous.apply_continuously(b, s, now, stop))
        for sink in rig.pipeline.sinks
    ]
    try:
        yield tasks
    finally:
        stop.set()
        for task in tasks:
            task.exception(timeout=120)


def arrives(rig, script, table="public.t"):
    start = rig.capture(script).start

    def has_it(sink):
        mark = receipts.read(rig.log, sink).watermarks.get(table)
        return mark and mark.position > start

    wait_for(lambda: all(map(has_it, rig.pipeline.sinks)), f"{table} to be written")


def test_one_job_a_sink_applies_windows_ddl_and_new_tables_and_hands_over(make_rig, caplog):
    rig = make_rig(sinks=["iceberg", "postgres", "delta"], commit_interval=INTERVAL)
    rig.start(TABLES)
    with applying(rig) as first:
        for number in range(3):
            arrives(rig, f"INSERT INTO t VALUES ({number}, 'a'); UPDATE t SET v = v || 'b'")
        arrives(rig, "ALTER TABLE t ADD n int DEFAULT 7; DELETE FROM t WHERE id = 0")
        rig.start("CREATE TABLE new AS SELECT * FROM t; ALTER TABLE new ADD PRIMARY KEY (id)")
        arrives(rig, "DELETE FROM new WHERE id = 1", "public.new")
        rig.assert_equal()
        assert rig.launcher.jobs == 3
        with applying(rig) as second:
            assert all(task.result(timeout=60).tables["public.t"].deletes == 1 for task in first)
            arrives(rig, "UPDATE t SET n = id")
            rig.capture("INSERT INTO u VALUES (1)")  # the last batch takes this
    rig.assert_equal()
    for task in second:
        assert (task.result().tables["public.t"].updates, task.result().failures) == (2, {})
        assert task.result().end == rig.log.head().end
    assert not any(
        "merge up to" in each.getMessage() for each in caplog.records if each.levelno > 10
    )
    assert not rig.log.list("jobs")


def test_a_failed_table_holds_up_no_other_and_is_tried_again(make_rig, monkeypatch, caplog):
    monkeypatch.setattr(job, "RETRY_SECONDS", 0.5)
    monkeypatch.setattr(continuous, "_LINE_SECONDS", 0.1)
    rig = make_rig(sinks=["postgres"], commit_interval=INTERVAL)
    rig.sync(TABLES)
    rig.target("ALTER TABLE u ADD CONSTRAINT small CHECK (id < 5)")
    with applying(rig) as (task,):
        arrives(rig, "INSERT INTO u VALUES (9); INSERT INTO t VALUES (9)")
        errors = lambda: receipts.read(rig.log, rig.pipeline.sinks[0]).errors  # noqa: E731
        wait_for(lambda: "public.u" in errors(), "the error to show")
        wait_for(lambda: "cannot apply public.u: " in caplog.text, "the task to say so")
        arrives(rig, "INSERT INTO t VALUES (10)")
        rig.target("ALTER TABLE u DROP CONSTRAINT small")
        wait_for(lambda: not errors(), "the table to be written")
    assert task.result().failures == {}
    rig.assert_equal()


def test_a_running_job_gets_newer_secrets_and_declarations(make_rig, monkeypatch):
    monkeypatch.setattr(instructions, "RENEWAL", INTERVAL)
    monkeypatch.setattr(continuous, "SECRETS_RENEWAL", INTERVAL)
    rig = make_rig(sinks=["postgres"], commit_interval=INTERVAL)
    rig.sync(TABLES)

    def is_renewed():
        arrives(rig, "INSERT INTO t SELECT count(*), 'a' FROM t")
        return rig.target("SELECT FROM t WHERE by = 'renewed'")

    rig.target("ALTER TABLE t ADD by text DEFAULT current_setting('my.login', true)")
    with applying(rig):
        assert not is_renewed()
        rig.uris["target"] += "?options=-cmy.login%3Drenewed"
        wait_for(is_renewed, "the job to use the new login")
        assert not any(b"my.login" in rig.log.store.get(path) for path in rig.log.list("jobs"))
        sink = PostgresSink(conn_id="target", tables=["t", Table("u", rename_to="renamed")])
        rig.configure(sinks=[sink])
        rig.start()
        wait_for(lambda: rig.target("SELECT to_regclass('renamed')")[0][0], "the new table")
    assert rig.launcher.jobs == 2


def test_a_job_that_dies_is_started_again_and_one_that_never_starts_fails(rig, monkeypatch):
    monkeypatch.setattr(continuous, "RESTART_SECONDS", 0)
    rig.configure(commit_interval=INTERVAL)
    rig.start(TABLES)
    errors, apply = [TransientError("The store is away.")], job.ContinuousApply._apply

    def failing_once(*arguments):
        if errors:
            raise errors.pop()
        apply(*arguments)

    monkeypatch.setattr(job.ContinuousApply, "_apply", failing_once)
    with applying(rig) as (task,):
        arrives(rig, "INSERT INTO t VALUES (1)")
    assert (rig.launcher.jobs, task.result().failures) == (2, {})
    assert receipts.read(rig.log, rig.pipeline.sinks[0]).errors == {}

    rig.launcher.launch = lambda *_: None
    with applying(rig) as (task,), pytest.raises(TransientError, match="without a result"):
        task.result(timeout=60)


def test_a_job_whose_task_has_died_ends(rig, monkeypatch):
    rig.configure(commit_interval=INTERVAL)
    rig.start(TABLES)
    with applying(rig) as (task,):
        arrives(rig, "INSERT INTO t VALUES (1)")
        monkeypatch.setattr(instructions, "TERM", timedelta(0))
        assert task.result(timeout=60).tables["public.t"].loaded


def test_a_sync_with_much_to_capture_applies_meanwhile(make_rig, monkeypatch):
    monkeypatch.setattr(early_apply, "LEAST_CHANGES", 3)
    rig = make_rig(sinks=["iceberg", "postgres"])
    rig.sync(TABLES)
    capture, jobs = sync.capture, rig.launcher.jobs

    def slow_capture(bound):
        start = capture(bound).start
        marks = lambda: receipts.read(rig.log, rig.pipeline.sinks[0]).watermarks  # noqa: E731
        wait_for(lambda: marks()["public.t"].position > start, "the first window to be applied")
        rig.sql("DELETE FROM t WHERE id = 1")
        capture(bound)

    monkeypatch.setattr(sync, "capture", slow_capture)
    rig.sql("INSERT INTO t SELECT generate_series(1, 5)")
    for applied in sync.sync(rig.bound).values():
        assert (applied.tables["public.t"].inserts, applied.tables["public.t"].deletes) == (5, 1)
    rig.assert_equal()
    assert rig.launcher.jobs == jobs + 2
