"""The log never gets ahead of a standby in `synchronized_standby_slots`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.source import read_ahead, standbys
from airflow_provider_pglogical.steps.check import check
from dev import tools
from dev.postgres import Server
from dev.process import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def primary():
    with Server(tools.postgres_bin(17)) as server:
        server.query("SELECT pg_create_physical_replication_slot('far_away', true)")
        yield server


def heed(server, slots):
    server.script(
        f"ALTER SYSTEM SET synchronized_standby_slots = '{slots}'; SELECT pg_reload_conf()"
    )
    wait_for(lambda: server.query("SHOW synchronized_standby_slots") == [(slots,)], "the reload")


def receive(server):
    """What the standby's feedback would do."""
    server.query("SELECT pg_replication_slot_advance('far_away', pg_current_wal_flush_lsn())")


@pytest.mark.parametrize("transport", ["sql", "stream"])
def test_capture_stops_at_the_standby_and_names_it(
    make_rig, primary, monkeypatch, caplog, transport
):
    heed(primary, "")
    rig = make_rig(primary, failover=True, transport=transport, encoding="SQL_ASCII")
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    heed(primary, "far_away")
    monkeypatch.setattr(read_ahead, "MIN_BACKLOG", 1)
    # The standby has all of a pair's first window, but not of its second.
    rig.sql("INSERT INTO t SELECT generate_series(1, 5000)")
    receive(primary)
    at_standby = rig.lsn()
    rig.sql("INSERT INTO t VALUES (0)")

    with monkeypatch.context() as patch:
        patch.setattr(standbys, "PATIENCE_SECONDS", 0)
        with pytest.raises(TransientError, match=r"slot far_away \(at .*, not connected\)"):
            rig.capture()
    assert rig.log.head().end.lsn <= at_standby

    with ThreadPoolExecutor(1) as pool:
        capturing = pool.submit(rig.capture)
        wait_for(lambda: "waits for the standby of slot far_away" in caplog.text, "the warning")
        if transport == "sql":
            receive(primary)
        else:
            heed(primary, "")
        capturing.result(120)
    assert len(rig.changes()) == 5001


def test_check_warns_if_no_standby_is_waited_for(make_rig, primary, caplog):
    rig = make_rig(primary, failover=True, sinks=[])
    for slots in ("far_away", ""):
        heed(primary, slots)
        assert check(rig.bound) == []
        assert ("synchronized_standby_slots is empty" in caplog.text) == (not slots)


def test_only_a_failover_slot_waits(make_rig, primary):
    heed(primary, "far_away")
    rig = make_rig(primary)
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    assert rig.capture("INSERT INTO t VALUES (1)").changes == {"public.t": 1}
