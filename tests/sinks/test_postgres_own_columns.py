"""Columns that the target's owner adds to a PostgreSQL sink's tables, and very wide tables."""

import pytest

from airflow_provider_pglogical import PglogicalError, Table
from tests.support.modes import Reconciled

pytestmark = pytest.mark.no_spark

BIG = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 300) g)"
TABLES = f"""
    CREATE TABLE t (id int PRIMARY KEY, v text, big text);
    INSERT INTO t SELECT g, 'v' || g, {BIG} FROM generate_series(1, 6) g;
    CREATE TABLE k (id int, v text); ALTER TABLE k REPLICA IDENTITY FULL;
    INSERT INTO k VALUES (1, 'a'), (1, 'a'), (2, 'b');
"""
OWN = """
    ALTER TABLE {0} ADD note text DEFAULT 'new', ADD twice int GENERATED ALWAYS AS (id * 2) STORED;
    UPDATE {0} SET note = 'of ' || id;
"""
CHANGES = """
    UPDATE t SET v = 'x' WHERE id = 1; UPDATE t SET v = 'v1' WHERE id = 2; UPDATE t SET v = 'v2' WHERE id = 1;
    UPDATE t SET id = 0 WHERE id = 3; UPDATE t SET id = 3 WHERE id = 4; UPDATE t SET id = 4 WHERE id = 0;
    DELETE FROM t WHERE id = 6; UPDATE t SET id = 6 WHERE id = 5; INSERT INTO t VALUES (5, 'again');
    UPDATE k SET id = 3 WHERE id = 2; UPDATE k SET v = 'c' WHERE ctid = (SELECT min(ctid) FROM k WHERE id = 1);
    INSERT INTO k VALUES (4, 'd');
"""


def notes(rig, table, where="true"):
    return [
        row[0]
        for row in rig.target(f"SELECT id || ' ' || note FROM {table} WHERE {where} ORDER BY 1")
    ]


@pytest.mark.parametrize("size", ["small", pytest.param("large", marks=pytest.mark.slow)])
def test_they_follow_their_rows_through_changes_and_loads(make_rig, request, size):
    if size == "large":
        request.getfixturevalue("as_if_large")
    rig = make_rig(sinks=["postgres"])
    rig.sync(TABLES)
    rig.target(OWN.format("t") + OWN.format("k"))
    rig.target("ALTER TABLE t ADD UNIQUE (v), ADD n int GENERATED ALWAYS AS IDENTITY UNIQUE")
    numbers = set(rig.target("SELECT note, n FROM t WHERE id < 6"))
    start = rig.lsn()

    def assert_kept(*wanted):
        assert notes(rig, "t") == list(wanted)
        assert notes(rig, "k") == ["1 of 1", "1 of 1", "3 of 2", "4 new"]
        assert set(rig.target("SELECT note, n FROM t WHERE note <> 'new'")) == numbers
        for query in ("SELECT id, v, big, {} FROM t", "SELECT id, v, {} FROM k"):
            assert sorted(rig.target(query.format("twice"))) == sorted(
                rig.query(query.format("id * 2"))
            )

    rig.sync(CHANGES)
    assert_kept("1 of 1", "2 of 2", "3 of 4", "4 of 3", "5 new", "6 of 5")
    if size == "large":
        rig.apply(start=start, repair=True)
        assert_kept("1 of 1", "2 of 2", "3 of 4", "4 of 3", "5 new", "6 of 5")
    report = rig.sync("UPDATE t SET id = 9 WHERE id = 1; ALTER TABLE t ALTER v TYPE varchar(9)")
    assert report["public.t"].loaded
    assert_kept("2 of 2", "3 of 4", "4 of 3", "5 new", "6 of 5", "9 of 1")


@pytest.mark.slow
def test_they_stay_on_deleted_rows_and_on_ended_versions(make_rig):
    rig = Reconciled(make_rig, "postgres", "soft", "history", "metadata", tables=["t"]).rig
    rig.sync(TABLES)
    rig.target("".join(map(OWN.format, ["soft.t", "metadata.t", "t_history"])))
    rig.sync(
        "UPDATE t SET v = 'x' WHERE id = 1; DELETE FROM t WHERE id IN (2, 5, 6); UPDATE t SET id = 7 WHERE id = 3"
    )
    for _ in range(2):
        assert notes(rig, "metadata.t") == ["1 of 1", "4 of 4", "7 of 3"]
        assert notes(rig, "soft.t", "NOT _cdc_deleted") == ["1 of 1", "4 of 4", "7 of 3"]
        assert notes(rig, "soft.t", "_cdc_deleted") == ["2 of 2", "3 of 3", "5 of 5", "6 of 6"]
        assert notes(rig, "t_history", "note <> 'new'") == [f"{n} of {n}" for n in range(1, 7)]
        assert notes(rig, "t_history", "note = 'new'") == ["1 new", "7 new"]
        rig.apply(repair=True)


@pytest.mark.slow
def test_a_new_column_of_the_source_does_not_take_one_over(make_rig):
    rig = make_rig(sinks=["postgres"], tables=["t"])
    rig.sync(TABLES)
    rig.target(OWN.format("t") + "ALTER TABLE t ADD spare int DEFAULT 7")
    with pytest.raises(PglogicalError, match="has its own of that name") as caught:
        rig.sync("ALTER TABLE t ADD note text, ADD spare int")
    rig.target(str(caught.value).partition("run: ")[2])
    rig.sync()
    assert rig.target("SELECT own_note, note, spare FROM t WHERE id = 1") == [("of 1", None, None)]


def wide(name, columns, key):
    others = ", ".join(f"c{n} smallint DEFAULT {n}" for n in range(columns - 3))
    return f"""
        CREATE TABLE {name} (id int {key}, v text, big text, {others});
        ALTER TABLE {name} ALTER big SET STORAGE EXTERNAL;
        INSERT INTO {name} (id, v, big, c7) VALUES (1, 'a"b\\c,{{}}', {BIG}, NULL), (2, 'NULL', {BIG}, 0), (3, '', NULL, 1);
    """


@pytest.mark.slow
@pytest.mark.parametrize("size", ["small", "large"])
def test_a_table_of_1600_columns(make_rig, request, size):
    if size == "large":
        request.getfixturevalue("as_if_large")
    rig = make_rig(sinks=["postgres"], tables=["t", "k"] if size == "small" else [Table("t")])
    script = wide("t", 1600, "PRIMARY KEY") + wide("k", 1600, "")
    changes = "UPDATE {0} SET c9 = 0 WHERE id = 1; UPDATE {0} SET id = 4 WHERE id = 2; DELETE FROM {0} WHERE id = 3;"
    for step in (
        script + "ALTER TABLE k REPLICA IDENTITY FULL",
        changes.format("t") + changes.format("k"),
    ):
        rig.sync(step)
        for name in "tk" if size == "small" else "t":
            query = f"TABLE {name} ORDER BY id"
            assert rig.target(query) == rig.query(query)
