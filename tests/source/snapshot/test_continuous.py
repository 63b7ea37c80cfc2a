"""Bases that are taken while a run goes on."""

import contextlib
import threading
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.steps import setup, snapshot, status
from airflow_provider_pglogical.threads import in_background
from dev.process import wait_for

TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2);"


@pytest.fixture
def rig(make_rig):
    rig = make_rig(commit_interval=timedelta(seconds=0.1))
    rig.sql(TABLE)
    setup.create(rig.bound)
    return rig


@contextlib.contextmanager
def running(rig):
    stop = threading.Event()
    task = in_background(lambda: snapshot.snapshot_continuously(rig.bound, datetime.now(UTC), stop))
    try:
        yield task
    finally:
        stop.set()
        task.result(60)


def wait_for_states(rig, **states):
    wanted = {f"public.{name}": state for name, state in states.items()}
    wait_for(lambda: rig.states() == wanted, f"the states {wanted}", pause=0.2)


def test_new_and_altered_tables_get_bases_and_changes_cost_no_look_at_the_source(rig, monkeypatch):
    looks, real = [], snapshot.take_missing

    def take_missing(bound):
        looks.append(datetime.now(UTC))
        return real(bound)

    monkeypatch.setattr(snapshot, "take_missing", take_missing)
    with running(rig) as first:
        wait_for_states(rig, t="behind")
        rig.capture("CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)")
        wait_for_states(rig, t="behind", u="behind")
        before = bases.newest(rig.log)["public.t"]
        rig.capture("ALTER TABLE t ALTER n TYPE text USING n || '!'")
        wait_for(lambda: bases.newest(rig.log)["public.t"] != before, "a new base")
        wait_for(lambda: datetime.now(UTC) - looks[-1] > timedelta(seconds=2), "quiet")
        settled = len(looks)
        for n in range(5):
            rig.capture(f"UPDATE t SET n = '{n}'; SELECT pg_sleep(0.1)")
        assert len(looks) == settled
        with running(rig):
            assert first.result(60).rows == {"public.t": 4, "public.u": 1}
    rig.check()


def test_a_table_that_cannot_be_copied_shows_at_once_and_holds_up_no_other(rig):
    rig.configure(auto_resnapshot_max_bytes=0)
    rig.snapshot()
    with running(rig) as task:
        rig.capture(
            "ALTER TABLE t ALTER n TYPE text USING n || '!'; CREATE TABLE u (id int PRIMARY KEY)"
        )
        wait_for_states(rig, t="stopped", u="behind")
        assert "auto_resnapshot_max_bytes" in status.status(rig.bound).tables[0].detail
    assert task.result().failures.keys() == {"public.t"}
    rig.snapshot("t")
    assert rig.states()["public.t"] == "behind"
