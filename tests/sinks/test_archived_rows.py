"""An append-only table keeps the rows that the source has archived."""

from datetime import timedelta

import pytest

from airflow_provider_pglogical import Table
from airflow_provider_pglogical.steps import maintain, setup, verify
from tests.support.modes import Reconciled

pytestmark = pytest.mark.no_spark
slow = pytest.mark.slow
ALL = [Table("public.*", append_only=True)]
KEYED = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c');"
KEYLESS = (
    "CREATE TABLE k (id int, v text); INSERT INTO k VALUES (1, 'a'), (1, 'a'), (1, 'a'), (2, 'b');"
)


def current(sinks, variant, table, *names):
    """The rows that are neither marked as deleted nor ended."""
    rows = sinks.rows(variant, table)
    live = (r for r in rows if r.get("_cdc_deleted") != "true" and not r.get("_cdc_valid_to"))
    return sorted(" ".join(row[name] or "-" for name in names or ("id", "v")) for row in live)


def findings(rig):
    return verify.findings(verify.verify(rig.bound))


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        ("postgres", "mirror"),
        *(pytest.param(k, "mirror", marks=slow) for k in ("iceberg", "iceberg-sql", "delta")),
        pytest.param("postgres", "soft", marks=slow),
        pytest.param("iceberg", "metadata", marks=slow),
        ("iceberg", "history"),
    ],
)
def test_a_new_base_neither_drops_nor_doubles_rows(make_rig, kind, variant):
    sinks = Reconciled(make_rig, kind, variant, tables=ALL)
    rig = sinks.rig
    rig.sync(KEYED + KEYLESS)
    rig.sync("""
        INSERT INTO t VALUES (4, 'd'), (5, 'e'); DELETE FROM t WHERE id IN (1, 4);
        UPDATE t SET v = 'updated' WHERE id = 2; ALTER TABLE t ALTER id TYPE bigint;
        DELETE FROM k WHERE ctid = '(0,1)'; ALTER TABLE k ADD n serial;
    """)
    assert current(sinks, variant, "t") == ["1 a", "2 updated", "3 c", "4 d", "5 e"]
    assert current(sinks, variant, "k", "id", "n") == ["1 -", "1 1", "1 2", "2 3"]


def test_rewritten_rows_are_recognised_by_the_columns_after_the_rewritten_one(make_rig):
    sinks = Reconciled(make_rig, "iceberg", "mirror", tables=ALL)
    sinks.rig.sync(KEYLESS)
    sinks.rig.sync("DELETE FROM k WHERE v = 'b'; ALTER TABLE k ALTER id TYPE int USING id * 100")
    assert current(sinks, "mirror", "k") == ["100 a"] * 3 + ["2 b"]


@slow
@pytest.mark.parametrize(("kind", "variant"), [("iceberg", "mirror"), ("postgres", "history")])
def test_they_outlast_a_gap_pruning_and_a_repair_and_verify_allows_them(make_rig, kind, variant):
    sinks = Reconciled(make_rig, kind, variant, tables=ALL, retention=timedelta(microseconds=1))
    rig = sinks.rig
    rig.sync(KEYED + KEYLESS)
    rig.capture("INSERT INTO k VALUES (3, 'c'); DELETE FROM k WHERE id = 3 OR ctid = '(0,1)'")
    rig.query("SELECT pg_drop_replication_slot(%s)", rig.name)
    rig.sql("INSERT INTO k VALUES (4, 'in the gap')")
    assert setup.recover(rig.bound)
    assert not rig.snapshot().failures
    rig.capture("INSERT INTO k VALUES (5, 'e')")
    maintain.maintain(rig.bound)
    rig.sync()
    wanted = ["1 a"] * 3 + ["2 b", "3 c", "4 in the gap", "5 e"]
    assert current(sinks, variant, "k") == wanted
    maintain.maintain(rig.bound)
    assert rig.log.floor() > 0
    rig.sql("UPDATE t SET v = 'updated' WHERE id = 1; DELETE FROM t WHERE id = 2")
    assert not findings(rig)

    rig.tamper(f"DELETE FROM k{'_history' * (variant == 'history')} WHERE id = 2")
    (found,) = findings(rig).values()
    assert "1 missing" in found.message
    assert "extra" not in found.message
    rig.apply(repair=True)
    assert current(sinks, variant, "k") == wanted


@slow
@pytest.mark.parametrize(("kind", "variant"), [("postgres", "mirror"), ("postgres", "soft")])
def test_a_partition_leaves_its_rows_unless_it_is_truncated(make_rig, kind, variant):
    sinks = Reconciled(make_rig, kind, variant, tables=[Table("p", append_only=True)])
    rig = sinks.rig
    rig.sync(
        "CREATE TABLE p (id int, v text) PARTITION BY LIST (id);"
        + "".join(f"CREATE TABLE p{n} PARTITION OF p FOR VALUES IN ({n});" for n in (1, 2, 3))
        + "INSERT INTO p VALUES (1, 'a'), (2, 'b'), (3, 'c')"
    )
    rig.sync("""
        INSERT INTO p VALUES (1, 'last'); DROP TABLE p1; ALTER TABLE p DETACH PARTITION p2;
        TRUNCATE p3; INSERT INTO p VALUES (3, 'anew');
    """)
    assert current(sinks, variant, "p") == ["1 a", "1 last", "2 b", "3 anew"]
    rig.sync("INSERT INTO p2 VALUES (2, 'outside'); ALTER TABLE p ATTACH PARTITION p2 DEFAULT")
    assert current(sinks, variant, "p") == ["1 a", "1 last", "2 b", "2 outside", "3 anew"]
    rig.sync("""
        INSERT INTO p VALUES (3, 'brief'); TRUNCATE p3; CREATE TABLE p4 (LIKE p);
        INSERT INTO p4 VALUES (4, 'd'); ALTER TABLE p ATTACH PARTITION p4 FOR VALUES IN (4);
    """)
    assert current(sinks, variant, "p") == ["1 a", "1 last", "2 b", "2 outside", "4 d"]


@slow
def test_new_rows_that_differ_only_in_a_wider_key_take_no_archived_rows_place(make_rig):
    sinks = Reconciled(make_rig, "iceberg", "mirror", tables=[Table("t", append_only=True)])
    create = "CREATE TABLE t (id {} PRIMARY KEY, v text); INSERT INTO t VALUES ({}, 'a');"
    sinks.rig.sync(create.format("int", 1))
    sinks.rig.sync("ALTER TABLE t RENAME TO archive;" + create.format("bigint", 2))
    assert current(sinks, "mirror", "t") == ["1 a", "2 a"]


def test_they_outlast_a_rotation_a_narrower_type_and_new_stamps_but_no_truncation(make_rig):
    sinks = Reconciled(make_rig, "postgres", "mirror", tables=[Table("t", append_only=True)])
    rig = sinks.rig
    rig.sync(KEYED)
    rig.capture("INSERT INTO t VALUES (4, 'last')")
    rig.sync("""
        ALTER TABLE t RENAME TO archive;
        CREATE TABLE t (v int, id int UNIQUE NOT NULL); INSERT INTO t VALUES (7, 1);
    """)
    wanted = ["1 7", "1 a", "2 b", "3 c", "4 last"]
    assert current(sinks, "mirror", "t") == wanted
    sinks.use("mirror", metadata=True)
    rig.sync()
    assert current(sinks, "mirror", "t", "id", "v", "_cdc_operation") == [
        f"{row} snapshot" for row in wanted
    ]
    rig.sync("TRUNCATE t; INSERT INTO t VALUES (8, 2); ALTER TABLE t ALTER id TYPE bigint")
    assert current(sinks, "mirror", "t") == ["2 8"]
