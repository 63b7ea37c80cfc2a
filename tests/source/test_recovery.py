"""Whatever happens to the source, the pipeline carries on exactly, or says what is missing."""

import shutil
import subprocess
import threading

import pytest

from airflow_provider_pglogical import PglogicalError, PgOutput, SlotHealthSensor, Table
from airflow_provider_pglogical.errors import GapError, TransientError
from airflow_provider_pglogical.log import bases, store
from airflow_provider_pglogical.log.segment_writer import SegmentWriter
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.source import slot
from airflow_provider_pglogical.source.snapshot.snapshotter import Snapshotter
from airflow_provider_pglogical.steps import snapshot, sync
from airflow_provider_pglogical.steps.check import check
from dev import moves, postgres, tools
from dev.postgres import Server
from dev.process import wait_for
from tests.support.logs import assert_base_equal

TABLE = "CREATE TABLE t (id serial PRIMARY KEY, v text);"
INSERT = "INSERT INTO t (v) VALUES (random());"
NOISE = "CREATE TEMP TABLE n (); SELECT pg_logical_emit_message(true, '', repeat('x', 1000000)), pg_switch_wal();"
PARTED = "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p0 PARTITION OF p FOR VALUES IN (0);"
ATTACH = "BEGIN; CREATE TABLE p{0} (LIKE p INCLUDING ALL); INSERT INTO p{0} VALUES ({0}); ALTER TABLE p ATTACH PARTITION p{0} FOR VALUES IN ({0}); COMMIT;"
RANGE = "[0-9A-F]+/[0-9A-F]+"


@pytest.fixture(scope="module")
def own_server():
    with Server() as server:
        yield server


@pytest.fixture
def own(make_rig, own_server):
    """A pipeline on a server that the test may stop, restore or set otherwise."""
    rig = make_rig(own_server, sinks=[])
    rig.start(TABLE + INSERT)
    yield rig
    rig.sql("ALTER SYSTEM RESET ALL; SELECT pg_reload_conf()")


def stops_and_recovers(rig, message):
    head = rig.log.head()
    with pytest.raises(GapError, match=message):
        rig.sync(INSERT)
    assert rig.log.head() == head
    sync.resnapshot(rig.bound)
    assert rig.log.head().end.epoch == 2
    assert_base_equal(rig)
    if rig.pipeline.sinks:
        rig.check("DELETE FROM t WHERE id = 1")
    else:
        assert rig.capture("DELETE FROM t WHERE id = 1").changes == {"public.t": 1}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "SELECT pg_drop_replication_slot('{0}')",
            f"is gone, and with it the changes from {RANGE} on",
        ),
        (
            "SELECT pg_replication_slot_advance('{0}', pg_current_wal_lsn())",
            f"{RANGE} to {RANGE} is missing",
        ),
        (
            "SELECT pg_drop_replication_slot('{0}'); SELECT pg_create_logical_replication_slot('{0}', 'pgoutput')",
            "made again by someone else",
        ),
        ("DROP PUBLICATION {0}", "publication .* does not exist"),
    ],
    ids=["dropped", "advanced", "made-again", "publication-dropped"],
)
def test_a_slot_that_someone_else_touched(make_rig, script, message):
    rig = make_rig(sinks=["iceberg"] if "is gone" in message else [])
    rig.sync(TABLE + INSERT)
    rig.sql(INSERT + script.format(rig.name))
    stops_and_recovers(rig, message)


def test_a_lost_slot(own, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SOURCE", own.uris["source"])
    sensor = SlotHealthSensor(task_id="s", pipeline=own.pipeline, min_headroom_bytes=10**9)
    own.sql("ALTER SYSTEM SET max_slot_wal_keep_size = '16MB'; SELECT pg_reload_conf();")
    assert (
        "will be lost after"
        in wait_for(lambda: sensor.poke({}).xcom_value, "the limit")["problems"][0]
    )
    own.sql(4 * (INSERT + "SELECT pg_switch_wal();") + "CHECKPOINT")
    assert sensor.poke({}).xcom_value["state"] == "lost"
    stops_and_recovers(own, f"gave up slot .* {RANGE} to {RANGE} is missing")


def test_after_a_crash_the_slot_falls_back_and_nothing_comes_twice(own):
    for _ in range(3):
        own.capture(INSERT)
    own.server.stop()
    own.server.start()
    assert own.confirmed() < own.log.head().end.lsn
    own.capture(INSERT)
    assert [change["new"]["id"] for change in own.changes()][:3] == ["2", "3", "4"]
    assert len(own.changes()) == 4


@pytest.mark.parametrize("wal_since", ["", 3 * NOISE], ids=["lower-lsns", "other-transactions"])
def test_a_server_restored_from_a_file_copy(own, wal_since):
    server = own.server
    server.stop()
    subprocess.run(["cp", "-a", server.data, server.folder / "backup"], check=True)
    server.start()
    own.sync(INSERT + NOISE + INSERT)
    server.stop()
    shutil.rmtree(server.data)
    (server.folder / "backup").rename(server.data)
    server.start()
    own.sql(INSERT + wal_since.replace("CREATE TEMP TABLE n ();", ""))
    stops_and_recovers(own, "as after a restore")


@pytest.mark.parametrize("transport", ["sql", "stream"])
def test_a_connection_cut_in_the_middle_of_a_read(make_rig, monkeypatch, transport):
    rig = make_rig(transport=transport)
    rig.start(TABLE)
    rig.sql("INSERT INTO t (v) SELECT repeat('x', 1000) FROM generate_series(1, 60000)")
    before, files, add = rig.confirmed(), rig.files(), SegmentWriter.add
    readers = """
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND query ~ '^(COPY|START_REPLICATION)'
    """
    with monkeypatch.context() as patch, pytest.raises(TransientError):
        patch.setattr(SegmentWriter, "add", lambda *a: (rig.query(readers), add(*a)))
        rig.capture()
    assert (rig.confirmed(), rig.files()) == (before, files)
    assert rig.capture().changes == {"public.t": 60000}


@pytest.mark.parametrize("folder", ["data", "segments"])
def test_a_full_disk_leaves_the_slot_where_it_was(rig, monkeypatch, folder):
    def full(root, path, *rest, real=store._write_durably, **options):
        if path.startswith(folder):
            raise OSError(28, "No space left on device")
        real(root, path, *rest, **options)

    rig.start(TABLE)
    before = rig.confirmed()
    with monkeypatch.context() as patch, pytest.raises(TransientError, match="No space left"):
        patch.setattr(store, "_write_durably", full)
        rig.capture(INSERT)
    assert rig.confirmed() == before
    assert rig.capture().changes == {"public.t": 1}


def test_of_two_captures_that_both_read_a_window_one_stores_it(rig, monkeypatch):
    rig.start(TABLE)
    monkeypatch.setattr(slot, "try_lock", lambda *_: True)
    create = Store.create

    def overtaken(*arguments):
        monkeypatch.setattr(Store, "create", create)
        rig.capture()
        return create(*arguments)

    monkeypatch.setattr(Store, "create", overtaken)
    with pytest.raises(TransientError, match="Another capture wrote segment"):
        rig.capture(INSERT)
    assert len(rig.changes()) == len(rig.log.store.list("data")) == 1


def test_tls_with_verify_full(make_rig):
    server = Server(ssl="on")
    key, certificate = server.data / "server.key", server.data / "server.crt"
    request = f"req -x509 -nodes -subj /CN=127.0.0.1 -keyout {key} -out {certificate}".split()
    subprocess.run(
        ["openssl", *request], user=postgres.USER or None, check=True, capture_output=True
    )
    with server:
        rig = make_rig(server, transport="stream")
        rig.uris["source"] += f"?sslmode=verify-full&sslrootcert={certificate}"
        rig.start(TABLE + INSERT)
        assert rig.capture("INSERT INTO t SELECT generate_series(2, 30000)").changes == {
            "public.t": 29999
        }
        rig.uris["source"] = rig.uris["source"].replace("@127.0.0.1", "@localhost")
        with pytest.raises(PglogicalError, match="does not match host name"):
            rig.capture()


def standby_of(primary, **settings):
    primary.query("SELECT pg_create_physical_replication_slot('standby', true)")
    standby = Server(
        primary.programs,
        copy_of=primary,
        primary_conninfo=f"host=127.0.0.1 port={primary.port} user=postgres dbname=postgres",
        primary_slot_name="standby",
        hot_standby_feedback="on",
        **settings,
    )
    (standby.data / "standby.signal").touch()
    return standby


def catch_up(standby, rig):
    query, lsn = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", str(rig.lsn())
    wait_for(lambda: standby.query(query, lsn)[0][0], "the standby")


def sync_slot(standby, rig):
    def synced():
        rig.capture(INSERT + "SELECT pg_log_standby_snapshot()")
        catch_up(standby, rig)
        standby.query("SELECT pg_sync_replication_slots()")
        return standby.query("SELECT FROM pg_replication_slots WHERE synced AND NOT temporary")

    wait_for(synced, "the slot's copy")


@pytest.mark.slow
@pytest.mark.parametrize("behind", [False, True], ids=["caught-up", "behind"])
def test_a_failover_slot_across_a_promotion(make_rig, behind):
    with Server(tools.postgres_bin(17)) as primary, standby_of(primary) as standby:
        rig = make_rig(primary, failover=True)
        rig.sync(TABLE + INSERT + PARTED)
        sync_slot(standby, rig)
        rig.sync(INSERT)
        rig.sql(ATTACH.format(1) + INSERT)
        catch_up(standby, rig)
        standby.query("SELECT pg_promote()")
        if behind:
            rig.sync(INSERT)
        primary.stop()
        rig.server, rig.uris["source"] = standby, standby.uri(rig.name)
        if behind:
            stops_and_recovers(rig, f"timeline 2, which lacks {RANGE} to {RANGE}")
        else:
            report = rig.check(INSERT)["public.t"]
            assert (report.loaded, report.inserts, rig.log.head().source.timeline) == (False, 2, 2)


@pytest.mark.slow
def test_reading_from_a_standby(make_rig):
    with Server(tools.postgres_bin(16)) as primary, standby_of(primary) as standby:
        rig = make_rig(primary)
        rig.sql(f"{TABLE}{INSERT}{PARTED} CREATE PUBLICATION {rig.name} FOR TABLE t, p")
        rig.uris["source"] = standby.uri(rig.name)
        # A new slot on a standby waits for the primary to list its running transactions.
        (rig.folder / "tick.sql").write_text("SELECT pg_log_standby_snapshot()")
        with primary.pgbench(rig.name, "-R", 5, "-f", rig.folder / "tick.sql"):
            for script in ("", ATTACH.format(1) + INSERT + "DELETE FROM t WHERE id = 1"):
                rig.sql(script)
                catch_up(standby, rig)
                rig.check()
        assert rig.query("SELECT FROM pg_replication_slots WHERE slot_type = 'logical'") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "version", [None, *(pytest.param(n, marks=pytest.mark.slow) for n in (13, 18))]
)
def test_a_table_that_one_transaction_made_filled_and_attached_is_copied(make_rig, version):
    with Server(tools.postgres_bin(version)) as server:
        rig = make_rig(server)
        rig.sync(PARTED)
        rig.sql(ATTACH.format(1))
        server.stop()
        server.start()
        rig.check()
        rig.sql(ATTACH.format(2))
        rig.sql("BEGIN; DROP TABLE p2; ROLLBACK")
        rig.check()

        # The crash casts no doubt on later partitions.
        rig.capture("CREATE TABLE p3 PARTITION OF p FOR VALUES IN (3); INSERT INTO p VALUES (3)")
        assert rig.log.head().tables["public.p"].leaf_events == ()
        rig.check()


def test_a_commit_that_waits_for_a_standby_is_not_captured_before_its_ddl_shows(own):
    own.sync(
        "CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1)"
    )
    own.sql(
        "ALTER SYSTEM SET synchronous_standby_names = 'absent'; SELECT pg_reload_conf(), pg_sleep(0.5)"
    )
    script = "BEGIN; CREATE TABLE p2 PARTITION OF p DEFAULT; INSERT INTO p VALUES (2); COMMIT"
    writer = threading.Thread(target=own.sql, args=[script])
    writer.start()
    wait_for(
        lambda: own.query("SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'"), "the commit"
    )
    assert own.capture().end.lsn < own.lsn()
    own.sql("ALTER SYSTEM RESET synchronous_standby_names; SELECT pg_reload_conf()")
    writer.join(60)
    assert own.capture().changes == {"public.p": 1}
    assert not own.snapshot().rows


def test_resnapshot_does_not_take_the_slot_of_another_database(own, make_rig):
    theirs = make_rig(name=own.name)
    theirs.start(TABLE)
    own.uris["source"], before = theirs.uris["source"], theirs.confirmed()
    with pytest.raises(PglogicalError, match="may be someone else's"):
        sync.resnapshot(own.bound)
    assert theirs.confirmed() == before


def test_resnapshot_gets_past_a_value_that_cannot_be_read(make_rig):
    rig = make_rig(sinks=[], encoding="WIN1252")
    rig.start(TABLE + INSERT)
    rig.sql("UPDATE t SET v = chr(129); UPDATE t SET v = 'mended'")
    stops_and_recovers(rig, "no form in UTF-8")


@pytest.mark.parametrize(
    ("transport", "cause", "mend", "message"),
    [
        ("sql", "ALTER PUBLICATION a SET TABLE t WHERE (1 / (id - 2) < 9)", "", "division by zero"),
        (
            "stream",
            "ALTER PUBLICATION b ADD TABLE t (id)",
            "ALTER PUBLICATION b DROP TABLE t",
            "different column lists",
        ),
    ],
    ids=["row-filter", "column-lists"],
)
def test_an_error_of_the_servers_decoder_is_a_gap(make_rig, transport, cause, mend, message):
    rig = make_rig(sinks=[], plugin=PgOutput(publications=["a", "b"]), transport=transport)
    rig.sync(f"{TABLE}{INSERT} CREATE PUBLICATION a FOR TABLE t; CREATE PUBLICATION b")
    rig.sql(f"{cause}; {INSERT}")
    assert message in check(rig.bound)[-1]
    with pytest.raises(GapError, match=f"{message}.*resnapshot"):
        rig.sync()
    if not mend:
        with pytest.raises(
            PglogicalError, match=r"public\.t: The server cannot send one of its rows"
        ):
            sync.resnapshot(rig.bound)
    rig.sql(mend or "ALTER PUBLICATION a SET TABLE t")
    sync.resnapshot(rig.bound)
    assert (bases.newest(rig.log)["public.t"].rows, check(rig.bound)) == (2, [])
    assert rig.capture(INSERT).changes == {"public.t": 1}


@pytest.mark.slow
def test_a_value_that_the_server_cannot_print(make_rig):
    rig = make_rig(sinks=[])
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, b bytea)")
    with pytest.raises(GapError, match="too large to send"):
        rig.sync("INSERT INTO t VALUES (1, repeat('x', 550000000)::bytea)")
    with pytest.raises(PglogicalError, match="exclude_columns"):
        sync.resnapshot(rig.bound)
    rig.configure(tables=[Table("t", exclude_columns=["b"])])
    rig.sync()
    assert bases.newest(rig.log)["public.t"].rows == 1


@pytest.mark.slow
@pytest.mark.parametrize("as_in_format_1", [False, True])
def test_a_base_beyond_the_fork_is_not_kept(make_rig, monkeypatch, as_in_format_1):
    with Server(tools.postgres_bin(17)) as primary, standby_of(primary) as standby:
        rig = make_rig(primary)
        rig.sync(TABLE + INSERT)
        rig.configure(failover=True)  # on a slot that exists already
        rig.sync()
        sync_slot(standby, rig)
        standby.query("SELECT pg_promote()")
        rig.sql("INSERT INTO t VALUES (-1, 'only on the old primary')")
        with monkeypatch.context() as patch, rig.bound.source.connect() as connection:
            if as_in_format_1:
                patch.setattr(Snapshotter, "capture_past", lambda *_: None)
            for base, attempt in snapshot.take(rig.bound, connection, ["public.t"], {}):
                bases.add(rig.log, base, attempt)
        primary.stop()
        rig.server, rig.uris["source"] = standby, standby.uri(rig.name)
        rig.sql(INSERT + NOISE)
        if as_in_format_1:
            rig.check()
        else:
            stops_and_recovers(rig, "timeline 2, which lacks")


@pytest.mark.slow
def test_an_upgrade_to_18_publishes_generated_columns_of_an_identity(make_rig):
    table = """
        CREATE TABLE {0} (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (2 * n) STORED);
        ALTER TABLE {0} REPLICA IDENTITY FULL; INSERT INTO {0} VALUES (1, 1);
    """
    new = Server(tools.postgres_bin(18))
    with Server(tools.postgres_bin(17)) as old:
        rig = make_rig(old)
        rig.sync(table.format("t"))
        moves.upgrade(old, new)
    with new:
        rig.server, rig.uris["source"] = new, new.uri(rig.name)
        assert "SET (publish_generated_columns = stored);" in check(rig.bound)[0]
        sync.resnapshot(rig.bound)
        assert check(rig.bound) == []
        rig.check("UPDATE t SET n = 2;" + table.format("u"))
        rig.check("UPDATE u SET n = 2")
