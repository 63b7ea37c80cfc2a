from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical.log import leases
from airflow_provider_pglogical.log.leases import RunLease
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.store import Store

EARLIER, LATER = (datetime(2026, 1, day, tzinfo=UTC) for day in (1, 2))


@pytest.fixture
def log(tmp_path):
    return Log(Store(str(tmp_path)))


def test_a_later_run_takes_over_and_an_earlier_one_does_not(log):
    with RunLease(log, "capture", LATER) as new:
        with RunLease(log, "capture", EARLIER) as old:
            assert old.take()
            assert new.take()
            assert not old.take()
        assert not RunLease(log, "capture", EARLIER).take()
        assert RunLease(log, "snapshot", EARLIER).take()
    assert RunLease(log, "capture", EARLIER).take()


def test_a_retry_takes_over_from_the_try_before(log):
    first, retry = RunLease(log, "capture", LATER), RunLease(log, "capture", LATER)
    assert first.take()
    assert retry.take()
    assert not first.take()


def test_a_dead_tasks_lease_is_free(log, monkeypatch):
    assert RunLease(log, "capture", LATER).take()
    monkeypatch.setattr(leases, "TERM", timedelta(0))
    assert RunLease(log, "capture", EARLIER).take()
