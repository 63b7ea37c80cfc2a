"""Runs that overlap, or follow a failed one, do not repeat long work."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical.log import leases
from airflow_provider_pglogical.log.leases import Leases
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.spark import writing
from dev.process import wait_for
from tests.support.threads import held

pytestmark = pytest.mark.no_spark

LONG = """
    CREATE TABLE t (id int PRIMARY KEY, v text);
    INSERT INTO t SELECT g, repeat(md5(g::text), 30) FROM generate_series(1, 2000) g;
"""


@pytest.mark.parametrize("kind", ["iceberg", pytest.param("postgres", marks=pytest.mark.slow)])
def test_an_apply_waits_for_the_load_that_another_is_at(make_rig, monkeypatch, caplog, kind):
    rig = make_rig(sinks=[kind])
    rig.start(LONG)
    caplog.set_level("INFO", "airflow_provider_pglogical")
    hanging, release, write, steps = threading.Event(), threading.Event(), writing.write, []

    def hang_once(tasks, writer, commits, *more):
        steps.append("load" if commits["public.t"][0].replace else "merge")
        if not hanging.is_set():
            hanging.set()
            release.wait(120)
        return write(tasks, writer, commits, *more)

    monkeypatch.setattr(writing, "write", hang_once)
    with ThreadPoolExecutor(1) as pool:
        with held(rig.apply, hanging, release):
            rig.capture("DELETE FROM t WHERE id = 1")
            second = pool.submit(rig.apply)
            wait_for(lambda: "Another job is writing" in caplog.text, "the second job to wait")
        second.result(120)
    assert steps == ["load", "merge"]
    rig.assert_equal()
    assert not rig.log.list("runs")


def test_a_lease_lasts_while_its_holder_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "TERM", timedelta(seconds=6))
    log = Log(Store(str(tmp_path)))
    one, other = Leases(log, "lake"), Leases(log, "lake")
    with one.holding({"a"}) as theirs, other.holding({"a", "b"}) as others:
        assert (theirs, others) == (set(), {"a"})
        assert not Leases(log, "another sink").is_taken("a")
        first = log.list("runs")
        wait_for(lambda: all(at > first[p] for p, at in log.list("runs").items()), "a renewal")
    assert not log.list("runs")


@pytest.mark.parametrize("age", [timedelta(minutes=1), timedelta(days=-1)], ids=["old", "misdated"])
def test_the_lease_of_a_dead_job_is_taken_over(tmp_path, age):
    log = Log(Store(str(tmp_path)))
    with Leases(log, "lake").holding({"a"}):
        (path,) = log.list("runs")
    log.put(path, leases.Lease("dead", datetime.now(UTC) - age))
    with Leases(log, "lake").holding({"a"}) as theirs:
        assert not theirs
        assert Leases(log, "lake").is_taken("a")
