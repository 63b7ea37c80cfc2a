"""An unchanged large value is never taken from before something that changed it unseen."""

import pytest

from airflow_provider_pglogical.steps import setup, sync, verify
from tests.support.modes import Reconciled, kinds

pytestmark = pytest.mark.no_spark


def table(name, letter="a"):
    return f"""
        CREATE TABLE {name} (id int PRIMARY KEY, n int, big text, last int);
        ALTER TABLE {name} ALTER big SET STORAGE EXTERNAL;
        INSERT INTO {name} SELECT g, 0, repeat('{letter}', 9000) FROM generate_series(1, 2) g;
    """


def updates(name):
    return f"UPDATE {name} SET n = 1; UPDATE {name} SET n = 2; DELETE FROM {name} WHERE id = 2;"


def changed(sinks, name):
    """What any variant says of the rows since their first update."""
    assert not verify.findings(verify.verify(sinks.rig.bound))
    rows = (row for variant in ("history", "soft") for row in sinks.rows(variant, name))
    return {(row["id"], row["n"], row["big"][0]) for row in rows if row["n"] != "0"}


@kinds("postgres", "iceberg", "delta")
def test_ddl_between_a_value_and_an_update(make_rig, kind):
    sinks = Reconciled(make_rig, kind, "history", "soft", tables=["public.t*"])
    rig = sinks.rig
    rig.sync(f"""
        {table("t_swapped")} {table("t_rewritten")} {table("t_spared")} {table("new", "B")}
        {table("t_twice")} {table("early")} {table("late", "B")} {table("steady")}
        UPDATE steady SET id = id + 2;
        CREATE TABLE t_parts (LIKE early INCLUDING ALL) PARTITION BY RANGE (id);
        ALTER TABLE t_parts ATTACH PARTITION early FOR VALUES FROM (1) TO (3);
        ALTER TABLE t_parts ATTACH PARTITION steady FOR VALUES FROM (3) TO (5);
    """)
    rig.capture("UPDATE t_twice SET n = 9")
    rig.capture("""
        DROP TABLE t_swapped; ALTER TABLE new RENAME TO t_swapped;
        ALTER TABLE t_rewritten ALTER big TYPE text USING translate(big, 'a', 'B'), ALTER big SET STORAGE EXTERNAL;
        ALTER TABLE t_twice ALTER big TYPE text USING translate(big, 'a', 'B'), ALTER big SET STORAGE EXTERNAL;
        ALTER TABLE t_spared ALTER last TYPE bigint;
        DROP TABLE early; ALTER TABLE t_parts ATTACH PARTITION late FOR VALUES FROM (1) TO (3);
    """)
    setup.create(rig.bound)
    names = ["t_swapped", "t_rewritten", "t_twice", "t_spared", "t_parts"]
    rig.capture("".join(map(updates, names)))
    report = rig.sync("ALTER TABLE t_twice ALTER n TYPE bigint")

    assert changed(sinks, "t_swapped") == changed(sinks, "t_rewritten") == {("1", "2", "B")}
    assert changed(sinks, "t_twice") == {("1", "9", "a"), ("2", "9", "a"), ("1", "2", "B")}
    assert changed(sinks, "t_spared") == {(id, n, "a") for id in "12" for n in "12"}
    steady = {(id, n, "a") for id in "34" for n in "12"}
    assert changed(sinks, "t_parts") == {("1", "2", "B"), *steady}
    assert "left a large value unchanged" in report["public.t_rewritten"].gaps[0]
    assert not report["public.t_spared"].gaps


@pytest.mark.parametrize("cause", ["gap", "damage"])
def test_a_lost_change_between_a_value_and_an_update(make_rig, cause):
    sinks = Reconciled(make_rig, "iceberg", "history", "soft")
    rig, lost = sinks.rig, "UPDATE t SET big = translate(big, 'a', 'B')"
    rig.sync(table("t"))
    if cause == "damage":
        rig.capture(lost)
        rig.log.store.delete(rig.log.store.list("data"))
        rig.sql(updates("t"))
    else:
        rig.sql(f"{lost}; SELECT pg_drop_replication_slot('{rig.pipeline.slot}')")
        setup.recover(rig.bound)
        rig.sql(updates("t"))
    sync.resnapshot(rig.bound, ["t"])
    assert changed(sinks, "t") == {("1", "2", "B")}
