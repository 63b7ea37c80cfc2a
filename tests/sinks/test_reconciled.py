"""History tables, soft deletes and metadata, through all that can happen to a table."""

import re
import shutil
from datetime import timedelta
from unittest import mock

import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput, Table
from airflow_provider_pglogical.cli import text
from airflow_provider_pglogical.steps import maintain, snapshot, status, sync, verify
from tests.support.modes import Reconciled, as_of, kinds

pytestmark = [pytest.mark.no_spark, pytest.mark.timeout(900)]
T = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b');"
STORY = ("id", "v", "_cdc_operation", "_cdc_ended_by")
STATE = ("id", "v", "_cdc_operation", "_cdc_deleted")


def assert_verified(rig):
    reports = verify.verify(rig.bound)
    assert all(report.tables for report in reports.values())
    assert not verify.findings(reports)


@kinds("iceberg", "postgres", "delta", "iceberg-sql")
def test_columns_come_and_go_and_no_version_is_lost(make_rig, kind):
    tables = [Table("t", untracked_columns=["seen"])]
    sinks = Reconciled(
        make_rig, kind, "history", tables=tables, plugin=PgOutput(binary=kind == "delta")
    )
    rig = sinks.rig
    rig.sync(f"{T} ALTER TABLE t ADD seen int, ADD old int, ADD code text DEFAULT 'x'")
    rig.sync("""
        UPDATE t SET seen = 1; UPDATE t SET v = v; UPDATE t SET old = 7 WHERE id = 1;
        ALTER TABLE t DROP old; UPDATE t SET seen = 2 WHERE id = 2;
    """)
    assert sinks.show("history", "t", "id", "seen", "old") == ["1 1 -", "1 1 7", "2 2 -"]
    # Changes on both sides of a rewrite are kept, and the new base adds only what that changed.
    rig.sync("ALTER TABLE t ADD old text DEFAULT 'new'; ALTER TABLE t RENAME v TO w")
    rig.capture("UPDATE t SET w = 'c' WHERE id = 2")
    rig.sync(
        "ALTER TABLE t ALTER code DROP DEFAULT, ALTER code TYPE int USING id; INSERT INTO t (id, code) VALUES (3, 3)"
    )
    assert sinks.show("history", "t", "id", "w", "old_dropped_4", "old", "code", *STORY[2:]) == [
        "1 a - new x snapshot update",
        "1 a 7 new x update snapshot",
        "1 a - new 1 snapshot -",
        "2 b - new x snapshot update",
        "2 c - new x update snapshot",
        "2 c - new 2 snapshot -",
        "3 - - new 3 insert -",
    ]
    assert_verified(rig)
    rig.configure(tables=[Table("t", exclude_columns=["w"])])
    rig.sync()
    assert {"w" in row for row in sinks.rows("history", "t")} == {False}
    assert len(sinks.rows("history", "t")) == 7


@kinds("iceberg", "postgres")
def test_changes_that_ddl_has_obscured_are_applied_or_else_a_recorded_gap(make_rig, kind, caplog):
    ddl = {
        "replaced": "DROP v, ADD v text; UPDATE {0} SET v = 'new' WHERE id = 2",
        "succeeded": "DROP v, ADD w text; UPDATE {0} SET w = 'new' WHERE id = 2",
        "rekeyed": "DROP CONSTRAINT {0}_pkey, ADD PRIMARY KEY (v); DELETE FROM {0} WHERE id = 2",
    }
    sinks = Reconciled(make_rig, kind, "history")
    rig = sinks.rig
    rig.sync("".join(T.replace(" t ", f" {name} ") for name in ddl))
    for name, change in ddl.items():
        rig.sql(
            f"UPDATE {name} SET v = 'old' WHERE id = 1; ALTER TABLE {name} {change.format(name)}"
        )
    rig.capture()
    report = rig.sync("ALTER TABLE rekeyed DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (id)")

    # The stream does not tell which of the two columns named v a change had.
    assert sinks.show("history", "replaced", "id", "v_dropped_2", *STORY[1:]) == [
        "1 a - snapshot update",
        "1 - - update -",
        "2 b - snapshot update",
        "2 - - update snapshot",
        "2 - new snapshot -",
    ]
    assert sinks.show("history", "succeeded", "id", "w", *STORY[1:]) == [
        "1 - a snapshot update",
        "1 - old update -",
        "2 - b snapshot update",
        "2 new - update -",
    ]
    story = ["1 a snapshot update", "1 old update -", "2 b snapshot missing"]
    assert sinks.show("history", "rekeyed", *STORY) == story

    (unknown,), (left_out,) = (report[f"public.{name}"].gaps for name in ("replaced", "rekeyed"))
    assert re.fullmatch(r"Between \S+ and \S+, values whose column .* are NULL\.", unknown)
    assert "sent under another key are left out" in left_out
    assert f"public.replaced_history lacks some changes: {unknown}" in caplog.text
    assert not rig.sync("UPDATE replaced SET v = 'later'")["public.replaced"].gaps
    shown = status.status(rig.bound).tables
    assert {each.table: each.gaps for each in shown if each.state == "current"} == {
        "public.replaced": (unknown,),
        "public.succeeded": (),
        "public.rekeyed": (left_out,),
    }
    assert unknown in text.status(status.status(rig.bound), [])
    assert_verified(rig)


def test_changes_in_a_damaged_file_are_a_recorded_gap(make_rig):
    sinks = Reconciled(make_rig, "postgres", "history")
    rig = sinks.rig
    rig.sync(T)
    rig.capture("UPDATE t SET v = 'c' WHERE id = 1")
    rig.log.store.delete(rig.log.store.list("data"))
    sync.resnapshot(rig.bound, ["t"])
    assert sinks.show("history", "t", *STORY)[:2] == ["1 a snapshot snapshot", "1 c snapshot -"]
    ((gap,),) = (each.gaps for each in status.status(rig.bound).tables)
    assert "changes could not be read" in gap


def test_binary_values_from_pglogical_are_kept_unless_their_type_is_in_doubt(make_rig):
    sinks = Reconciled(make_rig, "postgres", "history", plugin=PgLogical(binary=True))
    sinks.rig.sync(f"{T} ALTER TABLE t ADD n int")
    report = sinks.rig.sync(
        "UPDATE t SET v = 'c', n = 7 WHERE id = 1; ALTER TABLE t ALTER n TYPE real"
    )
    assert sinks.show("history", "t", "id", "v", "n", "_cdc_operation")[:3] == [
        "1 a - snapshot",
        "1 c - update",
        "1 c 7 snapshot",
    ]
    assert report["public.t"].gaps


@kinds("postgres", "iceberg", "delta", "iceberg-sql")
def test_a_purge_is_told_from_a_delete_and_a_new_base_touches_no_equal_row(make_rig, kind):
    sinks = Reconciled(make_rig, kind, "history", "soft")
    rig = sinks.rig
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
        CREATE TABLE t0 PARTITION OF t FOR VALUES FROM (0) TO (10);
        CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (10) TO (20);
        CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (20) TO (30);
        INSERT INTO t SELECT i, 'a' FROM unnest(ARRAY[1, 2, 11, 21, 22]) i;
    """)
    rig.sync("""
        DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (3, 'b'); DROP TABLE t0; TRUNCATE t1;
        CREATE TABLE t3 (LIKE t INCLUDING ALL); INSERT INTO t3 VALUES (31, 'c');
        ALTER TABLE t ATTACH PARTITION t3 FOR VALUES FROM (30) TO (40);
    """)
    before = {row["id"]: row for row in sinks.rows("soft", "t")}
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}'); DELETE FROM t WHERE id = 22")
    sync.resnapshot(rig.bound, [])
    assert sinks.show("soft", "t", *STATE) == [
        "1 a purge true",
        "11 a truncate true",
        "2 a delete true",
        "21 a snapshot false",
        "22 a missing true",
        "3 b purge true",
        "31 c snapshot false",
    ]
    assert [row["id"] for row in sinks.rows("soft", "t") if row != before[row["id"]]] == ["22"]
    ends = ["purge", "truncate", "delete", "-", "missing", "purge", "-"]
    assert [each.split()[1] for each in sinks.show("history", "t", "id", "_cdc_ended_by")] == ends
    assert all("lost in a gap" in each.detail for each in status.status(rig.bound).tables)
    assert_verified(rig)


@kinds("delta", "iceberg", "postgres", "iceberg-sql")
def test_a_mirror_gets_metadata_and_then_soft_deletes(make_rig, kind):
    sinks = Reconciled(make_rig, kind, "mirror")
    rig = sinks.rig
    rig.sync(f"{T} CREATE TABLE k AS SELECT 'same' v FROM t; ALTER TABLE k REPLICA IDENTITY FULL")
    sinks.use("mirror", metadata=True)
    rig.sync("UPDATE t SET v = 'c' WHERE id = 1; INSERT INTO k VALUES ('same')")
    assert sinks.show("mirror", "t", *STATE[:3]) == ["1 c update", "2 b snapshot"]
    untouched = max(sinks.rows("mirror", "t"), key=lambda row: row["id"])
    sinks.use("mirror", deletes="soft")
    rig.sync("UPDATE t SET id = 3 WHERE id = 1; DELETE FROM k WHERE ctid = '(0,1)'")
    assert sinks.show("mirror", "t", *STATE) == [
        "1 c delete true",
        "2 b snapshot false",
        "3 c insert false",
    ]
    assert untouched | {"_cdc_deleted": "false"} in sinks.rows("mirror", "t")
    assert sinks.show("mirror", "k", *STATE[1:]) == [
        "same delete true",
        *["same snapshot false"] * 2,
    ]
    # A default changes every row, so a reader must be given every row again.
    seen = max(row["_cdc_synced_at"] for row in sinks.rows("mirror", "t"))
    rig.sync("ALTER TABLE t ADD n text DEFAULT ''")
    assert {(row["n"], row["_cdc_synced_at"] > seen) for row in sinks.rows("mirror", "t")} == {
        ("", True)
    }
    sinks.use("mirror")
    with pytest.raises(
        PglogicalError, match=r'deleted rows, which would be lost\. Set deletes="soft"'
    ):
        rig.sync()
    sinks.use("mirror", deletes="soft")
    assert_verified(rig)


@kinds("postgres", "iceberg")
def test_repairs_and_backfills_double_nothing(make_rig, kind):
    sinks = Reconciled(make_rig, kind, "history")
    rig = sinks.rig
    rig.sync(T)
    start = rig.lsn()
    rig.sync("UPDATE t SET v = 'c' WHERE id = 1; DELETE FROM t WHERE id = 2")
    versions = sinks.rows("history", "t")
    for request in ({"start": start}, {"start": start, "repair": True}, {"repair": True}):
        rig.apply(**request)
        assert sorted(sinks.rows("history", "t"), key=str) == sorted(versions, key=str)
    for _ in range(2):
        rig.tamper("UPDATE t_history SET v = 'wrong' WHERE _cdc_valid_to IS NULL")
        assert "1 differing" in verify.findings(verify.verify(rig.bound)).popitem()[1].message
        rig.apply(start=start, repair=True)
    assert sinks.show("history", "t", "id", "v")[:4] == ["1 a", "1 wrong", "1 wrong", "1 c"]
    assert_verified(rig)


def test_a_table_that_went_back_gets_its_versions_again(make_rig):
    sinks = Reconciled(make_rig, "iceberg", "history")
    rig, folder = sinks.rig, sinks.rig.folder
    rig.sync(T)
    shutil.copytree(folder / "lake", folder / "backup")
    rig.sync("UPDATE t SET v = 'c'; UPDATE t SET v = 'd' WHERE id = 1")
    versions = sinks.rows("history", "t")
    shutil.rmtree(folder / "lake")
    (folder / "backup").rename(folder / "lake")
    rig.sync("INSERT INTO t VALUES (3)")
    kept = [row for row in sinks.rows("history", "t") if row["id"] != "3"]
    assert sorted(kept, key=str) == sorted(versions, key=str)


@kinds("iceberg", "postgres")
def test_a_table_is_swapped_rekeyed_and_dropped(make_rig, kind):
    sinks = Reconciled(make_rig, kind, "history")
    rig = sinks.rig
    rig.sync(T)
    rig.capture("UPDATE t SET v = 'c' WHERE id = 1")
    rig.sync("""
        CREATE TABLE new (v text NOT NULL, id int PRIMARY KEY); INSERT INTO new VALUES ('c', 1), ('d', 3);
        DROP TABLE t; ALTER TABLE new RENAME TO t;
    """)
    story = ["1 a snapshot update", "1 c update -", "2 b snapshot missing", "3 d snapshot -"]
    assert sinks.show("history", "t", *STORY) == story
    rig.capture("DELETE FROM t WHERE id = 3")
    with pytest.raises(
        PglogicalError, match=r"Its key was \(id\) and is now \(v\).*Restore the key"
    ):
        rig.sync("ALTER TABLE t DROP CONSTRAINT new_pkey, ADD PRIMARY KEY (v)")
    story[-1] = "3 d snapshot delete"
    assert sinks.show("history", "t", *STORY) == story
    rig.sync("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id)")
    assert sinks.show("history", "t", *STORY) == story
    rig.capture("INSERT INTO t VALUES ('e', 4); CREATE TABLE other (id int PRIMARY KEY)")
    rig.capture("DROP TABLE t")
    rig.configure(retention=timedelta(microseconds=1), compact_every=None)
    maintain.maintain(rig.bound)
    rig.sync()
    assert sinks.show("history", "t", *STORY) == [*story, "4 e insert -"]


def test_commit_times_that_go_back_are_held_to_the_order_of_commits(make_rig):
    sinks = Reconciled(make_rig, "iceberg", "history")
    rig = sinks.rig
    rig.sync(T)
    rig.sql("SELECT pg_replication_origin_create(current_database())")

    def update(value, offset):
        """A replication origin may give its transaction any time."""
        rig.sql(f"""
            SELECT pg_replication_origin_session_setup(current_database()); BEGIN;
            SELECT pg_replication_origin_xact_setup('0/1', now() + '{offset}');
            UPDATE t SET v = '{value}' WHERE id = 1; COMMIT;
            SELECT pg_replication_origin_session_reset();
        """)

    update("c", "2 minutes")
    update("d", "1 minute")
    rig.sync()
    update("e", "-1 day")
    rig.sync()
    versions = [row for row in sinks.rows("history", "t") if row["id"] == "1"]
    versions.sort(key=lambda row: int(row["_cdc_commit_lsn"]))
    assert [row["v"] for row in versions] == list("acde")
    (time,) = {row["_cdc_valid_from"] for row in versions[1:]}
    assert [row["v"] for row in as_of(versions, time)] == ["e"]


def test_a_key_that_is_respelt_fits_a_postgresql_table_with_soft_deletes(make_rig):
    sinks = Reconciled(make_rig, "postgres", "soft")
    sinks.rig.sync("CREATE TABLE t (id numeric PRIMARY KEY); INSERT INTO t VALUES (1.0)")
    sinks.rig.sync("UPDATE t SET id = 1.00")
    assert sinks.show("soft", "t", "id", "_cdc_deleted") == ["1.00 false"]


def test_delta_gives_up_a_partition_column_and_keeps_its_versions(make_rig):
    sinks = Reconciled(make_rig, "delta", "history", tables=[Table("t", partition_by=["v"])])
    sinks.rig.sync(T)
    sinks.rig.sync("UPDATE t SET v = '' WHERE id = 1")
    rows = sinks.rows("history", "t")
    assert sorted((row["id"], row["v"]) for row in rows) == [("1", ""), ("1", "a"), ("2", "b")]


@kinds("postgres", "iceberg")
def test_a_history_needs_a_key_unless_it_is_append_only(make_rig, kind):
    sinks = Reconciled(make_rig, kind, "history")
    rig = sinks.rig
    with pytest.raises(PglogicalError, match=r"It has no key.*append_only=True"):
        rig.sync("CREATE TABLE t AS SELECT 'a' v; ALTER TABLE t REPLICA IDENTITY FULL")
    rig.configure(tables=[Table("t", append_only=True)])
    rig.sync()
    rig.sync("INSERT INTO t VALUES ('a'); TRUNCATE t; INSERT INTO t VALUES ('b')")
    assert sinks.show("history", "t", *STORY[1:]) == [
        "a snapshot truncate",
        "a insert truncate",
        "b insert -",
    ]
    assert_verified(rig)


def test_verify_blames_an_unreadable_table_only_on_the_sinks_that_take_it(make_rig):
    sinks = Reconciled(make_rig, "postgres", "history")
    rig = sinks.rig
    rig.configure(sinks=[sinks.sink("history"), sinks.sink("soft", tables=["t"])])
    rig.sync(f"{T} CREATE TABLE u (id int PRIMARY KEY)")
    with mock.patch.object(snapshot, "take", without("public.u", snapshot.take)):
        assert list(verify.findings(verify.verify(rig.bound))) == ["public.u in history"]


def without(unreadable, take):
    def taken(bound, connection, names, *arguments, **options):
        readable = tuple(name for name in names if name != unreadable)
        return take(bound, connection, readable, *arguments, **options)

    return taken
