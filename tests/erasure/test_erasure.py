"""Erasure, judged by searching every byte that the log and the sinks have."""

import itertools
import shutil
import threading
from datetime import timedelta

import pytest

from airflow_provider_pglogical import (
    DeltaSink,
    IcebergSink,
    PgLogical,
    PglogicalError,
    PgOutput,
    PostgresSink,
    Table,
)
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import erasures
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.plan.job_specs import CompactJob
from airflow_provider_pglogical.sinks.iceberg.arrow.folder_catalog import FolderTable
from airflow_provider_pglogical.sinks.lake import compaction
from airflow_provider_pglogical.spark import writing
from airflow_provider_pglogical.steps import erase as erasing
from airflow_provider_pglogical.steps import maintain, sync, verify
from airflow_provider_pglogical.steps.erasure import receipt
from airflow_provider_pglogical.steps.sync_continuously import sync_continuously
from airflow_provider_pglogical.threads import in_background
from dev.postgres import Server
from dev.process import wait_for
from tests.source.test_moves import restore
from tests.support import leaks
from tests.support.dying import dying_at
from tests.support.modes import Reconciled, kinds

pytestmark = pytest.mark.no_spark
MODES = {
    "mirror": {},
    "metadata": {"metadata": True, "namespace": "metadata"},
    "soft": {"deletes": "soft", "namespace": "soft"},
    "history": {"mode": "history", "tables": ["people", "orders"]},
    "changelog": {"mode": "changelog"},
}
# Whatever is Ann's has "secret" in it, or is one of these numbers. They are their tables' bounds.
ANN, ANNS_FIRST_KEY = 907060504, 908070605
PEOPLE = """
    CREATE TABLE people (id bigint PRIMARY KEY, email text, note text);
    ALTER TABLE people ALTER note SET STORAGE EXTERNAL;
    INSERT INTO people VALUES (1, 'bob@x', 'b'), (2, 'secret@x', repeat('secret', 900));
"""
SHOP = f"""
    CREATE TABLE people (id bigint PRIMARY KEY, email text, note text);
    ALTER TABLE people ALTER note SET STORAGE EXTERNAL;
    CREATE TABLE orders (id int, region text, person bigint, item text, days date[],
                         PRIMARY KEY (id, region)) PARTITION BY LIST (region);
    CREATE TABLE north PARTITION OF orders FOR VALUES IN ('n');
    CREATE TABLE south PARTITION OF orders FOR VALUES IN ('s');
    CREATE TABLE visits (person bigint, page text, day date);
    ALTER TABLE visits REPLICA IDENTITY FULL;
    INSERT INTO people VALUES (1, 'bob@x', repeat('b', 5000)), (2, 'cy@x', 'c'),
                              ({ANNS_FIRST_KEY}, 'zsecret@old', repeat('secret', 900));
    INSERT INTO orders VALUES (1, 'n', 1, 'tea', NULL), (3, 's', 2, 'jam', NULL),
                              (2, 'n', NULL, 'asecret', '{{{{infinity}},{{1234-05-06}}}}');
    INSERT INTO visits VALUES (NULL, 'home', NULL), (NULL, 'home', NULL), (1, 'cart', NULL),
                              (NULL, 'secret', NULL);
"""
LIFE = f"""
    UPDATE people SET id = {ANN}, email = 'secret@new' WHERE id = {ANNS_FIRST_KEY};
    UPDATE people SET email = 'bob@y' WHERE id = 1;
    UPDATE orders SET person = {ANN}, item = 'secret pen' WHERE id = 2;
    INSERT INTO orders VALUES (4, 'n', {ANN}, 'secret ink', NULL);
    UPDATE visits SET person = {ANN} WHERE page = 'secret'
        OR ctid = (SELECT min(ctid) FROM visits WHERE page = 'home');
    DELETE FROM people WHERE id = 2;
"""
LEAVING = f"""
    UPDATE orders SET region = 's' WHERE id = 4;
    DELETE FROM orders WHERE person = {ANN}; DELETE FROM visits WHERE person = {ANN};
    DELETE FROM people WHERE id = {ANN};
"""
COLUMNS = {"people": "id", "orders": "person", "visits": "person"}


def erase(rig, columns, *values, dry_run=False):
    return erasing.erase(rig.bound, columns, values, dry_run=dry_run)


def found(rig, *texts):
    """The files that have any of these texts: the log's, the lakes', and those of the target."""
    files = [path for text in texts for path in leaks.files_with(rig.folder, str(text))]
    if any(isinstance(sink, PostgresSink) for sink in rig.pipeline.sinks):
        with rig.server.connect(f"{rig.name}_target") as target:
            files += [name for text in texts for name in leaks.relations_with(target, str(text))]
    return sorted(set(files))


def in_modes(make_rig, kind, *modes, **options):
    tables = Reconciled(make_rig, kind, "mirror", **options)
    tables.rig.configure(sinks=[tables.sink(each, **MODES[each]) for each in modes])
    return tables, tables.rig


def assert_mirrors_equal(rig):
    assert not verify.findings(verify.verify(rig.bound))


def prune(rig):
    retention = rig.pipeline.retention
    rig.configure(retention=timedelta(microseconds=1))
    rig.sync()
    rig.sync()
    assert rig.log.floor() >= rig.log.head().number - 1
    rig.configure(retention=retention)


def files(rig):
    return {path: path.read_bytes() for path in rig.folder.rglob("*") if path.is_file()}


@kinds("iceberg", "delta", "postgres", "iceberg-sql")
@pytest.mark.timeout(2400)  # the SQL writer takes many queries for each table
def test_no_byte_is_left_in_any_mode_and_everybody_else_keeps_their_past(make_rig, kind):
    feed = {"delta.enableChangeDataFeed": "true", "delta.enableDeletionVectors": "true"}
    people = Table("people", properties=feed if kind == "delta" else {})
    tables, rig = in_modes(make_rig, kind, *MODES, tables=[people, "orders", "visits"])
    rig.sync(SHOP)
    rig.sync(LIFE)
    rig.sql(LEAVING)  # which is still in the slot
    secrets = ("secret", ANN, ANNS_FIRST_KEY, "1234-05-06")
    assert all(found(rig, each) for each in secrets)

    done = erase(rig, COLUMNS, f" 0{ANN}", 55)
    assert found(rig, *secrets) == []
    assert (done.number, done.untraced) == (1, [2])
    counts = {(each.table, each.place): each.rows for each in done.found}
    assert counts["public.people", "the log"] == 3
    assert counts["public.people_history", "sink history"] == 2

    rig.sync(f"INSERT INTO people VALUES ({ANN}, 'dee@x', 'd')")
    assert_mirrors_equal(rig)
    past = ["1 bob@x", "1 bob@y", "2 cy@x", f"{ANN} dee@x"]
    assert tables.show("history", "people", "id", "email") == past
    assert tables.show("soft", "people", "id", "_cdc_deleted")[:2] == ["1 false", "2 true"]
    changes = tables.read("public", "people_changes")
    assert sorted(each["_cdc_operation"] for each in changes) == ["delete", "insert", "update"]
    assert found(rig, "secret") == []


def test_nothing_brings_the_rows_back(make_rig, tmp_path):
    tables, rig = in_modes(make_rig, "iceberg", "mirror", "history", hash_conn_id="key")
    rig.sync(f"{PEOPLE}; CREATE TABLE orders (id int PRIMARY KEY)")
    shutil.copytree(rig.folder / "lake", backup := tmp_path / "backup")
    rig.sync("UPDATE people SET id = 3 WHERE id = 2; DELETE FROM people WHERE id = 3")
    erase(rig, {"people": "email"}, "secret@x")
    rig.sync("INSERT INTO people VALUES (2, 'dee@x', 'd')")

    shutil.rmtree(rig.folder / "lake")
    shutil.copytree(backup, rig.folder / "lake")
    rig.hash_key = "another key"
    with pytest.raises(PglogicalError, match="Put that key back for one run"):
        rig.sync()
    rig.hash_key = "a key"
    rig.sync()
    assert found(rig, "secret") == []
    assert tables.show("history", "people", "id", "email") == ["1 bob@x", "2 dee@x"]

    sync.repair(rig.bound)
    new = DeltaSink(name="new", warehouse=str(rig.folder / "delta"), mode="changelog")
    rig.configure(sinks=[*rig.pipeline.sinks, new])
    prune(rig)
    assert found(rig, "secret") == []
    assert_mirrors_equal(rig)


def test_rows_that_the_source_has_are_refused_and_a_dry_run_changes_nothing(make_rig):
    people = Table("people", where="id < 100")
    rig = make_rig(sinks=["delta"], tables=[people])
    rig.sync(PEOPLE)
    with pytest.raises(PglogicalError, match=r"still has 1 row of public.people to erase. The"):
        erase(rig, {"people": "email"}, "secret@x")
    rig.sync("UPDATE people SET email = 'anonymous' WHERE id = 2")
    with pytest.raises(PglogicalError, match="of which 1 had one of the values earlier"):
        erase(rig, {"people": "email"}, "secret@x")
    for columns, value, error in (
        ({"persons": "id"}, 2, "has no table public.persons. It has: public.people"),
        ({"people": "mail"}, 2, "a column 'mail' of public.people. They have: id, email, note"),
        ({"people": "id"}, "secret", r"^Value 1 of 1 is none that column 'id' can have, which is"),
        ({"people": "id"}, None, "Value 1 of 1 is empty"),
    ):
        with pytest.raises(PglogicalError, match=error):
            erase(rig, columns, value)

    rig.sync("UPDATE people SET id = 200 WHERE id = 2")  # which would not be copied again
    before = files(rig)
    text = receipt.text(erase(rig, {"People": "EMAIL"}, "secret@x", dry_run=True))
    assert "- public.people in the log: 3 stored rows." in text
    assert "Cost: time travel to 3 versions since" in text
    assert {p.name for p in before if files(rig).get(p) != before[p]} <= {"head.json"}
    erase(rig, {"people": "email"}, "secret@x")
    assert found(rig, "secret") == []
    assert "Erasure 1, " in rig.log.store.get(erasures.receipt_path(1)).decode()
    assert rig.changes() == []
    rig.check("DELETE FROM people WHERE id = 200")


def test_a_slot_that_falls_back_in_a_crash_finds_no_gap(make_rig):
    rig = make_rig(sinks=["delta"])
    rig.sync(PEOPLE)
    rig.query("SELECT pg_copy_logical_replication_slot(%s, 'before')", rig.pipeline.slot)
    rig.sql("DELETE FROM people WHERE id = 2")
    erase(rig, {"people": "id"}, 2)
    rig.query("SELECT pg_drop_replication_slot(%s)", rig.pipeline.slot)
    rig.query("SELECT pg_copy_logical_replication_slot('before', %s)", rig.pipeline.slot)
    rig.check("UPDATE people SET note = 'c'")
    assert found(rig, "secret") == []


def test_other_holders_of_a_key_stay_and_only_files_with_the_rows_are_written(make_rig):
    tables, rig = in_modes(make_rig, "iceberg", "mirror", "history", tables=["people", "orders"])
    rig.sync(f"{PEOPLE}; CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (2)")
    rig.sync("INSERT INTO people VALUES (7, 'eve@x', 'e')")
    rig.sync("DELETE FROM people WHERE id = 7")
    rig.sync("""
        BEGIN; UPDATE people SET id = 0 WHERE id = 2; UPDATE people SET id = 2 WHERE id = 1;
        UPDATE people SET id = 1 WHERE id = 0; COMMIT;
        UPDATE people SET id = 7, email = 'secret@y' WHERE id = 1; DELETE FROM people WHERE id = 7
    """)
    rig.sync("INSERT INTO people VALUES (7, 'fay@x', 'f')")
    holding = {rig.folder / path for path in found(rig, "secret")}
    live = {rig.folder / task.file.file_path for task in rig.iceberg("people").scan().plan_files()}
    others = {p: data for p, data in files(rig).items() if p.suffix == ".arrows" or p in live}
    erase(rig, {"people": "email"}, "secret@y")
    assert found(rig, "secret") == []
    assert {path for path in others if files(rig).get(path) != others[path]} <= holding
    assert live - holding
    past = ["1 bob@x", "2 bob@x", "7 eve@x", "7 fay@x"]
    assert tables.show("history", "people", "id", "email") == past
    sync.repair(rig.bound, "mirror")
    assert_mirrors_equal(rig)


@pytest.mark.parametrize("kind", [pytest.param("delta", marks=pytest.mark.slow), "iceberg"])
def test_rows_that_only_sinks_remember(make_rig, kind):
    """Those of a dropped table, archived ones, and deleted ones that a file still holds."""
    events = Table("events", append_only=True)
    tables, rig = in_modes(make_rig, kind, "mirror", tables=["public.*", events])
    rig.sync(f"""{PEOPLE};
        INSERT INTO people SELECT n, 'x', 'x' FROM generate_series(10, 30) n;
        CREATE TABLE events (email text, what text); CREATE TABLE old (id int PRIMARY KEY, email text);
        INSERT INTO events VALUES ('secret@y', 'a'), ('bob@x', 'b');
        INSERT INTO old VALUES (1, 'secret@y'), (2, 'bob@x')
    """)
    rig.sync(
        "UPDATE people SET email = 'secret@y' WHERE id = 2; DELETE FROM events; DROP TABLE old"
    )
    rig.sync("DELETE FROM people WHERE id = 2")
    prune(rig)
    done = erase(rig, {"people": "email"}, "secret@y")
    assert "public.old, which left the pipeline" in receipt.text(done)
    erase(rig, {"events": "email", "old": "email"}, "secret@y")
    assert found(rig, "secret") == []
    for name in ("events", "old"):
        assert tables.show("mirror", name, "email") == ["bob@x"]
    rig.sync("INSERT INTO events VALUES ('secret@y', 'a')")
    assert tables.show("mirror", "events", "email") == ["bob@x", "secret@y"]
    rig.assert_equal("people")


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [PgOutput(binary=True), PgLogical()], ids=lambda e: e.kind)
def test_hashed_excluded_and_renamed_columns_and_a_new_key(make_rig, plugin):
    rig = make_rig(
        plugin=plugin, hash_conn_id="key", tables=[Table("people", hash_columns=["email"])]
    )
    lake, own = str(rig.folder / "lake"), [Table("people", hash_columns=["id"])]
    sinks = [
        IcebergSink(name="changes", warehouse=lake, mode="changelog", tables=own),
        IcebergSink(
            name="mirror", warehouse=lake, tables=[Table("people", exclude_columns=["email"])]
        ),
    ]
    rig.configure(sinks=sinks)
    rig.sync(PEOPLE)
    rig.sync(
        "UPDATE people SET note = 'secret too' WHERE id = 2; UPDATE people SET note = 'z' WHERE id = 1"
    )
    rig.sync(
        "ALTER TABLE people RENAME note TO remark; UPDATE people SET email = 'a@y' WHERE id = 2"
    )
    rig.sync("""
        ALTER TABLE people ADD n serial; ALTER TABLE people DROP CONSTRAINT people_pkey;
        ALTER TABLE people ADD PRIMARY KEY (n)
    """)
    rig.sync(
        "UPDATE people SET remark = 'secret again' WHERE id = 2; DELETE FROM people WHERE id = 2"
    )
    erase(rig, {"people": "email"}, "a@y")
    assert found(rig, "secret") == []
    operations = rig.rows("people_changes")["_cdc_operation"].to_pylist()
    assert [each for each in operations if each != "gap"] == ["update"]
    assert_mirrors_equal(rig)


def test_prepared_transactions_renamed_tables_and_what_dead_tasks_have_left(make_rig, monkeypatch):
    rig = make_rig(sinks=["delta"], plugin=PgOutput(two_phase=True))
    rig.sync(PEOPLE)
    rig.sync("ALTER TABLE people RENAME TO persons")
    with monkeypatch.context() as patch:  # a snapshot that has stored its rows, and no base
        patch.setattr("airflow_provider_pglogical.log.bases.add", lambda *_: 1 / 0)
        patch.setattr("airflow_provider_pglogical.log.data_files.Attempt.discard", lambda *_: None)
        with pytest.raises(ZeroDivisionError):
            rig.snapshot("persons")
    for path in (f"tmp/pglogical-{'0' * 32}", f"jobs/{'0' * 32}/{'0' * 32}.rows"):
        rig.log.store.put(path, b"secret")
    rig.sql("DELETE FROM persons WHERE id = 2")
    rig.sql("BEGIN; INSERT INTO persons VALUES (5, 'secret@x'); PREPARE TRANSACTION 'again'")
    with pytest.raises(
        PglogicalError, match=r"A prepared transaction changes rows of public.persons"
    ):
        erase(rig, {"persons": "email"}, "secret@x")
    rig.sql("ROLLBACK PREPARED 'again'")
    rig.sql("BEGIN; INSERT INTO persons VALUES (6, 'gus@x'); PREPARE TRANSACTION 'other'")
    erase(rig, {"persons": "email"}, "secret@x")
    assert found(rig, "secret") == []
    rig.check("COMMIT PREPARED 'other'")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["iceberg", "delta", "postgres"])
def test_one_tenant_of_a_merged_table(make_rig, kind):
    merged = Table("tenant_*.people", merge_into="saas.people")
    tables = Reconciled(make_rig, kind, "mirror", "history", tables=[merged])
    rig = tables.rig
    rig.sync(
        "".join(
            f"CREATE SCHEMA tenant_{n}; SET search_path = tenant_{n}; {PEOPLE}" for n in "12"
        ).replace("secret", "other", 2)
    )
    rig.sync("DELETE FROM tenant_1.people WHERE id = 2; DELETE FROM tenant_2.people WHERE id = 2")
    erase(rig, {"tenant_2.people": "id"}, 2)
    assert found(rig, "secret") == []
    past = sorted(each["email"] for each in tables.read("saas", "people_history"))
    assert past == ["bob@x", "bob@x", "other@x"]
    erase(rig, {"tenant_*.people": "email"}, "other@x")
    assert found(rig, "other@x", "otherother") == []
    assert_mirrors_equal(rig)


@pytest.mark.slow
def test_across_a_restore_that_takes_the_lsns_back_and_numbers_the_columns_anew(make_rig):
    tables, rig = in_modes(make_rig, "delta", "mirror", "soft", "changelog")
    rig.configure(sinks=[*rig.pipeline.sinks, tables.sink("history")])
    rig.sql("CREATE TABLE t (gone int, id int PRIMARY KEY, email text); ALTER TABLE t DROP gone")
    rig.sync(
        "CREATE TABLE sole (id int PRIMARY KEY, email text); INSERT INTO sole VALUES (1, 'secret@y')"
    )
    for _ in range(3):
        rig.sql("SELECT pg_switch_wal(); CREATE TEMP TABLE more (a int)")
    rig.sync(
        "INSERT INTO t VALUES (1, 'eve@x'); DELETE FROM t; INSERT INTO t VALUES (1, 'secret@x')"
    )
    with Server() as elsewhere:
        restore(rig, elsewhere)
        sync.resnapshot(rig.bound)
        rig.sync("UPDATE t SET email = 'secret@y'")
        rig.sync("DELETE FROM t; DELETE FROM sole; INSERT INTO t VALUES (1, 'fay@x')")
        erase(rig, {"t": "email", "sole": "email"}, "secret@y")
        assert found(rig, "secret") == []
        assert tables.show("history", "t", "email") == ["eve@x", "fay@x"]
        sync.repair(rig.bound)
        prune(rig)
        assert_mirrors_equal(rig)


def test_a_compaction_from_before_an_erasure_is_not_committed(make_rig, monkeypatch):
    """The erasure has taken its new files for those of a dead job."""
    rig = make_rig()
    rig.sync(PEOPLE)
    for number in (10, 11):
        rig.sync(f"INSERT INTO people VALUES ({number}, 'x'); DELETE FROM people WHERE id = 2")
    rewritten = compaction.rewritten

    def erasing_meanwhile(own, groups, tasks):
        results = rewritten(own, [[file] for group in groups for file in group], tasks)
        erase(rig, {"people": "id"}, 2)
        return results

    monkeypatch.setattr(compaction, "rewritten", erasing_meanwhile)
    sink = rig.pipeline.sinks[0]
    assert rig.bound.run(CompactJob(sink, ("public.people",)), dict, sink) == {}
    assert erasures.index(rig.log).count
    assert found(rig, "secret") == []
    rig.assert_equal()


def test_a_job_whose_files_another_one_deletes_tries_again(make_rig, monkeypatch):
    rig = make_rig()
    rig.sync(PEOPLE)
    rig.sync("DELETE FROM people WHERE id = 2")
    shared, overtaken = writing._in_shared_tasks, []

    def after_an_apply(*arguments):
        if not overtaken:
            overtaken.append(True)
            rig.apply()
        return shared(*arguments)

    monkeypatch.setattr(writing, "_in_shared_tasks", after_an_apply)
    erase(rig, {"people": "id"}, 2)
    assert overtaken and found(rig, "secret") == []


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_write_is_finished_by_the_next_run(make_rig, step):
    rig = make_rig()
    rig.sync(PEOPLE)
    for point in itertools.count(step // 2, step):
        email = f"hidden{point}@x"
        rig.sync(f"INSERT INTO people VALUES (9, '{email}', repeat('n', 5000))")
        rig.sql("UPDATE people SET email = email WHERE id = 9; DELETE FROM people WHERE id = 9")
        before = erasures.index(rig.log).count
        with dying_at(point, (Store, "_write"), (Store, "delete"), (FolderTable, "publish")):
            erase(rig, {"people": "email"}, email)
            break
        assert not [path for path in found(rig, email) if path.startswith("log/jobs")]
        rig.check("INSERT INTO people VALUES (9, 'dee@x'); DELETE FROM people WHERE id = 9")
        if erasures.index(rig.log).count == before:
            erase(rig, {"people": "email"}, email)
        assert found(rig, email) == [], point
    assert point > 15


def test_a_job_that_has_read_the_log_before_an_erasure_plans_again(make_rig, monkeypatch):
    rig = make_rig(sinks=["iceberg"])
    rig.start(PEOPLE)
    rig.capture("DELETE FROM people WHERE id = 2")
    shared, erased = writing._in_shared_tasks, []

    def erasing_meanwhile(*arguments):
        ready = shared(*arguments)
        if not erased:
            erased.append(True)
            erase(rig, {"people": "id"}, 2)
        return ready

    monkeypatch.setattr(writing, "_in_shared_tasks", erasing_meanwhile)
    rig.apply(end=rig.log.segment(1).end.lsn)
    assert found(rig, "secret") == []
    rig.check()


def test_while_the_log_is_rewritten_nothing_reads_its_earlier_part(make_rig, monkeypatch):
    rig = make_rig(sinks=["delta"], retention=timedelta(microseconds=1))
    rig.sync(PEOPLE)
    rig.sql("DELETE FROM people WHERE id = 2")
    with monkeypatch.context() as patch:
        patch.setattr(erasures, "end_rewriting", lambda log: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            erase(rig, {"people": "id"}, 2)
    with pytest.raises(TransientError, match="Rows are being erased from the log"):
        rig.apply(repair=True)
    bases = rig.log.list("bases").keys()
    maintain.maintain(rig.bound)
    assert rig.log.list("bases").keys() == bases
    rig.check()
    assert found(rig, "secret") == []


@pytest.mark.slow
def test_beside_a_continuous_pipeline(make_rig):
    lake = {"mode": "history", "name": "history"}
    rig = make_rig(sinks=["postgres", "delta", "iceberg"], commit_interval=timedelta(seconds=0.2))
    rig.configure(
        sinks=[IcebergSink(warehouse=str(rig.folder / "lake"), **lake), *rig.pipeline.sinks]
    )
    rig.sync(PEOPLE)
    stop, quiet = threading.Event(), threading.Event()

    def write():
        count = 0
        while not quiet.wait(0.1):
            rig.sql(f"INSERT INTO people VALUES ({(count := count + 1) + 10}, 'x', 'x')")
        return count

    running, writes = (
        in_background(lambda: sync_continuously(rig.bound, stop)),
        in_background(write),
    )
    try:
        rig.sql("UPDATE people SET email = 'secret@y' WHERE id = 2")
        wait_for(lambda: rig.target("SELECT FROM people WHERE email = 'secret@y'"), "the update")
        rig.sql("DELETE FROM people WHERE id = 2")
        erase(rig, {"people": "id"}, 2)
        rig.sql("INSERT INTO people VALUES (2, 'dee@x', 'd')")
        wait_for(lambda: rig.target("SELECT FROM people WHERE email = 'dee@x'"), "the new row")
    finally:
        quiet.set()
        count = writes.result(timeout=60)
        stop.set()
        running.result(timeout=240)
    assert found(rig, "secret") == []
    rig.sync()
    assert_mirrors_equal(rig)
    assert len(rig.iceberg("people_history").scan().to_arrow()) == count + 2
    named = rig.iceberg(f"{rig.name}_versions", "_cdc").scan().to_arrow().to_pylist()
    assert rig.iceberg("people_history").snapshot_by_id(named[0]["version"])
