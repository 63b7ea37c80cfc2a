"""Bases under writes and under DDL."""

import threading

import pytest

from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.source.snapshot import ranges
from airflow_provider_pglogical.steps import snapshot, verify
from dev.process import wait_for
from tests.support.logs import assert_base_equal
from tests.support.threads import held

TABLE = """
    CREATE TABLE t (id int PRIMARY KEY, a text, b text);
    INSERT INTO t SELECT g, 'a', 'b' FROM generate_series(1, 2000) g;
    DELETE FROM t WHERE id % 3 = 0;
"""


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(copy, "RANGE_BYTES", 64 << 10)
    monkeypatch.setattr(ranges, "_RANGES_AT_LEAST", 4)


@pytest.mark.slow
def test_pgbench_during_the_snapshot_and_several_windows(both, monkeypatch):
    monkeypatch.setattr(copy, "RANGE_BYTES", 1 << 20)
    rig = both
    rig.server.run("pgbench", "-i", "-q", rig.uris["source"])
    rig.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    with rig.server.pgbench(rig.name, "-c", 3, "-R", 150):
        wait_for(lambda: rig.value("SELECT count(*) FROM pgbench_history"), "pgbench")
        assert rig.sync()["public.pgbench_accounts"].loaded
        for _ in range(2):
            assert rig.sync()["public.pgbench_accounts"].updates
        reports = verify.verify(rig.bound, tables=["pgbench_tellers", "pgbench_history"])
        assert verify.findings(reports) == {}
        assert [report.tables["public.pgbench_tellers"].rows for report in reports.values()] == [
            10,
            10,
        ]
    rig.check()


@pytest.mark.parametrize(
    "ddl",
    [
        "VACUUM FULL t",
        "TRUNCATE t; INSERT INTO t VALUES (1)",
        "ALTER TABLE t RENAME a TO c; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME c TO b",
        "ALTER TABLE t RENAME TO old; CREATE TABLE t (LIKE old INCLUDING ALL); DROP TABLE old",
    ],
    ids=["vacuum-full", "truncate", "swapped-names", "swapped-table"],
)
def test_ddl_between_two_ranges_is_not_held_up_and_the_base_is_retaken(rig, before_range, ddl):
    before_range(1, lambda: rig.sql(f"SET lock_timeout = '5s'; {ddl}"))
    rig.sync(TABLE)
    assert_base_equal(rig)


def test_the_slot_advances_while_a_snapshot_outlasts_several_runs(make_rig, before_range):
    rig, started, release = make_rig(), threading.Event(), threading.Event()
    before_range(1, lambda: (started.set(), release.wait(120)))
    with held(lambda: rig.start(TABLE), started, release):
        for number in (1, 2):
            rig.sql(f"UPDATE t SET a = '{number}' WHERE id < 9")
            written = rig.lsn()
            assert rig.sync() == {}
            assert rig.confirmed() >= written
            assert rig.snapshot().under_way == ["public.t"]
            assert rig.states() == {"public.t": "waiting"}
        assert rig.value("SELECT count(*) FROM pg_replication_slots WHERE temporary") == 0
    assert_base_equal(rig)


def test_executors_copy_the_ranges_where_spark_has_other_machines(rig):
    rig.launcher.remote = True
    rig.configure(log_uri=f"file://{rig.folder}/log", snapshot_connections=2)
    rig.start(TABLE)
    assert rig.launcher.jobs == 1
    assert_base_equal(rig)


def test_columns_whose_names_are_no_python_names(rig):
    rig.start(
        'CREATE TABLE t (class int PRIMARY KEY, "a b" int, "a.b" int); INSERT INTO t VALUES (1)'
    )
    assert bases.newest(rig.log)["public.t"].rows == 1


def test_no_base_lies_beyond_the_head(rig):
    rig.start(TABLE)
    with rig.bound.source.connect() as connection:
        ((base, _),) = snapshot.take(rig.bound, connection, ["public.t"], {})
    assert base.position <= rig.log.head().end
