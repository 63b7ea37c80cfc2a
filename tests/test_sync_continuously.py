"""`sync --continuous`, in threads of this process."""

import contextlib
import threading
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from airflow_provider_pglogical import PglogicalError
from airflow_provider_pglogical.errors import GapError
from airflow_provider_pglogical.plan import freshness
from airflow_provider_pglogical.steps.status import status
from airflow_provider_pglogical.steps.sync_continuously import sync_continuously
from airflow_provider_pglogical.threads import in_background
from dev.process import wait_for

pytestmark = pytest.mark.no_spark


@pytest.fixture
def rig(make_rig):
    rig = make_rig(sinks=["postgres"], commit_interval=timedelta(seconds=0.2))
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY)")
    return rig


@contextlib.contextmanager
def syncing(rig):
    stop = threading.Event()
    command = in_background(lambda: sync_continuously(rig.bound, stop))
    try:
        yield command
    finally:
        stop.set()
        command.exception(120)


def flows(rig, table="t"):
    key = rig.value(f"INSERT INTO {table} DEFAULT VALUES RETURNING id")
    wait_for(lambda: rig.target("SELECT FROM pg_tables WHERE tablename = %s", table), table, 120)
    wait_for(lambda: rig.target(f"SELECT FROM {table} WHERE id = {key}"), "a row", 120)


def test_it_takes_new_tables_hands_over_and_fails_for_trouble_that_lasts(rig):
    with syncing(rig) as first:
        flows(rig)
        rig.sql("CREATE TABLE later (id serial PRIMARY KEY)")
        flows(rig, "later")
        with syncing(rig) as second:
            first.result(120)
            rig.sql("CREATE TABLE keyless (n int)")
            wait_for(lambda: rig.states().get("public.keyless") == "stopped", "the trouble")
            rig.sql("CREATE TABLE last (id serial PRIMARY KEY)")
            flows(rig, "last")
    with pytest.raises(PglogicalError, match="keyless"):
        second.result()
    rig.assert_equal("t", "later", "last")


def test_the_tables_of_an_idle_source_stay_fresh(rig):
    def is_fresh(target):
        return freshness.measure(rig.log, rig.pipeline.sinks[0], "public.t", target).reached

    with syncing(rig):
        flows(rig)
        rig.sql("SELECT pg_sleep(2)")
        rig.target("CREATE TABLE in_another_database ()")
        now, lsn = datetime.now(UTC), rig.lsn()
        wait_for(lambda: is_fresh(lsn) and is_fresh(now), "the sensor", 30, pause=0.5)
        present = status(rig.bound)
        assert min(present.complete_at, present.log.captured_at) >= now
        assert not is_fresh(now + timedelta(hours=1))


def test_a_gap_ends_it(rig):
    def dropped():
        rig.query(
            "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = %s",
            rig.pipeline.slot,
        )
        with contextlib.suppress(psycopg.errors.ObjectInUse):
            return rig.query("SELECT pg_drop_replication_slot(%s)", rig.pipeline.slot)

    with syncing(rig) as command:
        flows(rig)
        wait_for(dropped, "the slot to be free")
        assert isinstance(command.exception(120), GapError)
