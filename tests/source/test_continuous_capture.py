"""Capture that follows the source, and shares the slot with the other tasks."""

import contextlib
import logging
import threading
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput, Table
from airflow_provider_pglogical.errors import GapError, TransientError
from airflow_provider_pglogical.log import times
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.source import capture, quiet, table_reader, transports
from airflow_provider_pglogical.source.catalog_watch import CatalogWatch
from airflow_provider_pglogical.steps import capture_continuously as step
from airflow_provider_pglogical.threads import in_background
from dev import tools
from dev.postgres import Server
from dev.process import wait_for
from tests.source.helpers import at_source, definition, logged, run

TABLE = "CREATE TABLE t (id serial PRIMARY KEY, v text);"
INSERT = "INSERT INTO t (v) VALUES ('a');"
OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name ~ 'pglogical'"


@pytest.fixture
def started(make_rig):
    def start(script=TABLE, server=None, **options):
        rig = make_rig(server, sinks=[], commit_interval=timedelta(seconds=0.1), **options)
        rig.start(script)
        return rig

    return start


@contextlib.contextmanager
def capturing(rig, run_at=None):
    stop, bound = threading.Event(), rig.bound
    task = in_background(
        lambda: step.capture_continuously(bound, run_at or datetime.now(UTC), stop)
    )
    try:
        yield task
    finally:
        stop.set()
        task.result(timeout=60)


def arrives(rig, script=INSERT):
    rig.sql(script)
    lsn, now = rig.lsn(), datetime.now(UTC)
    # The WAL may have grown since the window was stored, by nothing that calls for another.
    wait_for(lambda: rig.log.head().end.lsn >= lsn or times.position_at(rig.log, now), "a window")


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(a), real(*a, **k))[1])
    return calls


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transport": "sql"},
        {"plugin": PgLogical()},
        {"plugin": PgOutput(streaming=True, two_phase=True, binary=True)},
    ],
    ids=["stream", "sql", "pglogical", "streaming"],
)
def test_each_change_comes_once_from_one_stream_and_one_reading(started, monkeypatch, options):
    rig = started(**options)
    rig.sql(f"ALTER DATABASE {rig.name} SET logical_decoding_work_mem = '64kB'")
    streams = counting(monkeypatch, transports, "stream")
    readings = counting(monkeypatch, table_reader, "read")
    with capturing(rig) as task, rig.connect() as long, rig.connect() as short:
        long.execute("BEGIN")
        for _ in range(4):
            long.execute("INSERT INTO t (v) SELECT repeat('x', 500) FROM generate_series(1, 200)")
            for _ in range(50):
                short.execute(INSERT)
            arrives(rig, "CREATE TEMPORARY TABLE scratch (id int);" + INSERT)
        long.execute(f"PREPARE TRANSACTION '{rig.name}'")
        arrives(rig)
        arrives(rig, f"COMMIT PREPARED '{rig.name}'")
        end = rig.log.head().end.lsn
        wait_for(lambda: rig.confirmed() >= end, "the slot to follow")
    assert logged(rig, "t") == at_source(rig, "t")
    assert task.result().changes == {"public.t": 1005}
    assert task.result().windows >= 6
    assert task.result().end.lsn == rig.confirmed()
    # The first window may record a new agreement, and the first temporary table makes a schema.
    assert len(streams) in ((0,) if "transport" in options else (1, 2))
    assert len(readings) <= 3


@pytest.mark.parametrize("transport", ["auto", "sql"])
def test_an_idle_source_is_dated_without_segments_and_its_slot_moves(
    started, monkeypatch, transport
):
    monkeypatch.setattr(capture, "QUIET_NOTES", timedelta(seconds=0.3))
    rig = started(TABLE + "CREATE TABLE other (id int)", tables=["public.t"], transport=transport)

    def is_dated():
        rig.query("INSERT INTO other VALUES (1)")
        return times.position_at(rig.log, now)

    with capturing(rig):
        arrives(rig)
        head, now = rig.log.head(), datetime.now(UTC) + timedelta(seconds=1)
        with monkeypatch.context() as patch:
            writes = counting(patch, Store, "_write")
            assert wait_for(is_dated, "a note that nothing has changed") == head.end
        assert {path for _, path, _ in writes if "runs" not in path} == {"head.json"}
        log = rig.log
        assert times.time_of(log, log.head(), log.segment(0), head.end) >= now
        monkeypatch.setattr(quiet, "LONGEST", timedelta(0))
        lsn = rig.lsn()
        wait_for(lambda: rig.confirmed() >= lsn, "the slot to move")


@pytest.mark.parametrize("plugin", [PgOutput(), PgLogical()], ids=["pgoutput", "pglogical"])
def test_ddl_new_tables_declarations_and_other_tasks(started, plugin):
    rig = started(plugin=plugin)
    with capturing(rig) as task:
        arrives(rig)
        arrives(rig, "ALTER TABLE t ADD n int; INSERT INTO t (n) VALUES (1)")
        assert rig.changes()[-1]["new"]["n"] == "1"
        arrives(rig, "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)")
        assert definition(rig, "u").problem is None  # so it has been published
        assert run(rig, INSERT) == {"u"}
        arrives(rig, "INSERT INTO u VALUES (2)")
        run(rig, tables=[Table("public.*", exclude_columns=["v"])])
        arrives(rig, "INSERT INTO t (v) VALUES ('secret')")
        assert definition(rig, "t").excluded == {"v": 2}
        assert "secret" not in str(rig.changes())
        assert not task.done()
    assert [logged(rig, name) for name in "tu"] == [at_source(rig, name) for name in "tu"]


def test_the_probe_notices_all_that_a_reading_does(started):
    rig = started(
        "CREATE TYPE mood AS ENUM ('a'); CREATE TYPE pair AS (x int); CREATE DOMAIN age AS int;"
        "CREATE TABLE t (id int PRIMARY KEY, m mood, p pair, a age, n int NOT NULL);"
        "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE SCHEMA s;"
        "CREATE TABLE s.p1 PARTITION OF p FOR VALUES IN (1); CREATE TABLE s.kid (id int)"
    )
    statements = [
        "ALTER TYPE mood ADD VALUE 'b'",
        "ALTER TYPE mood RENAME TO humour",
        "ALTER TYPE pair ADD ATTRIBUTE y int",
        "ALTER DOMAIN age ADD CHECK (VALUE > 0)",
        "ALTER TABLE t RENAME n TO k",
        "COMMENT ON COLUMN t.k IS 'x'",
        "COMMENT ON COLUMN t.k IS NULL",
        "CREATE UNIQUE INDEX by_k ON t (k)",
        "ALTER TABLE t REPLICA IDENTITY USING INDEX by_k",
        "TRUNCATE t",
        "ALTER SCHEMA s RENAME TO z",
        "ALTER TABLE p DETACH PARTITION z.p1",
        f"ALTER PUBLICATION {rig.name} SET (publish = 'insert')",
        f"ALTER PUBLICATION {rig.name} DROP TABLE t",
        "DROP TABLE p",
    ]
    with rig.bound.source.connect() as connection:
        watch = CatalogWatch(connection, rig.log)
        for statement in statements:
            watch.read(rig.pipeline, None)
            rig.sql("UPDATE t SET id = id WHERE false; SELECT txid_current(); ANALYZE t")
            assert watch.unchanged(rig.pipeline, None, rig.log.head()), statement
            rig.sql(statement)
            assert not watch.unchanged(rig.pipeline, None, rig.log.head()), statement
            rig.capture()


def test_a_later_run_takes_over_and_an_earlier_one_ends_at_once(started, monkeypatch, caplog):
    monkeypatch.setattr(step, "REPORT_SECONDS", 0)
    caplog.set_level(logging.INFO)
    rig, earlier = started(), datetime.now(UTC) - timedelta(hours=1)
    with capturing(rig) as first:
        arrives(rig)
        with capturing(rig, earlier) as stale:
            assert stale.result(timeout=60).windows == 0
        arrives(rig)
        with capturing(rig) as second:
            assert first.result(timeout=60).changes == {"public.t": 2}
            arrives(rig)
    assert second.result().changes == {"public.t": 1}
    assert "Captured 1 change in 1 window" in caplog.text


def test_it_outlasts_lost_connections_a_failing_store_and_a_new_password(started, monkeypatch):
    rig, write, failures = started(), Store._write, iter(["data/", "segments/", "head.json"])
    failing = [next(failures)]

    def flaky(store, path, *arguments, **options):
        if failing[0] and path.startswith(failing[0]):
            failing[0] = next(failures, None)
            raise TransientError("The store is down.")
        return write(store, path, *arguments, **options)

    with capturing(rig):
        for kind in ("walsender", "client backend"):
            arrives(rig)
            assert rig.query(f"SELECT pg_terminate_backend(pid) {OURS} AND backend_type = %s", kind)
        rig.uris["source"] += "?application_name=renewed_pglogical"
        rig.query(f"SELECT pg_terminate_backend(pid) {OURS}")
        arrives(rig)
        assert set(rig.query(f"SELECT application_name {OURS}")) == {("renewed_pglogical",)}
        monkeypatch.setattr(Store, "_write", flaky)
        arrives(rig)
        wait_for(lambda: failing == [None], "each write to have failed")
        arrives(rig)
    assert logged(rig, "t") == at_source(rig, "t") == [1, 2, 3, 4, 5]


def test_a_gap_and_lasting_trouble_fail_the_task(started, monkeypatch):
    rig, never = started(), threading.Event()
    rig.query("SELECT pg_drop_replication_slot(%s)", rig.name)
    with pytest.raises(GapError, match="is gone"):
        step.capture_continuously(rig.bound, datetime.now(UTC), never)
    monkeypatch.setattr(step, "PATIENCE", timedelta(seconds=0.2))
    rig.uris["source"] = f"host={rig.folder}"  # where no server has its socket
    with pytest.raises(TransientError, match="Could not connect"):
        step.capture_continuously(rig.bound, datetime.now(UTC), never)


@pytest.mark.slow
def test_it_is_never_the_synchronous_standby(started):
    with Server(tools.postgres_bin(17), synchronous_commit="local") as server:
        rig = started(server=server, transport="stream")
        server.query("ALTER SYSTEM SET synchronous_standby_names = '*'")
        server.query("SELECT pg_reload_conf()")
        with capturing(rig), rig.connect() as waiting:
            arrives(rig)
            waiting.execute("SET synchronous_commit = on")
            commit = in_background(lambda: waiting.execute("CREATE TEMPORARY TABLE x ();" + INSERT))
            wait_for(
                lambda: rig.query("SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'"), ""
            )
            rig.sql(INSERT)
            with pytest.raises(TimeoutError):
                commit.result(timeout=2)
            assert len(rig.changes()) == 1
            waiting.cancel_safe()
            commit.result(timeout=60)
            arrives(rig)
        assert logged(rig, "t") == at_source(rig, "t")
