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


@kinds("postgres", "iceberg", "delta")
@pytest.mark.parametrize("ends_early", [False, True])
def test_a_column_that_comes_and_goes_casts_no_doubt_on_the_others(make_rig, kind, ends_early):
    """A window that ends early leaves the changes in doubt to one whose catalog shows no DDL."""
    sinks = Reconciled(make_rig, kind, "history", "soft")
    rig, add, drop = sinks.rig, "ADD extra int DEFAULT 7", "DROP extra"
    steps = {"t_again": [drop, add], "t_gone": [add, drop, add, drop], "t_back": [add, drop, add]}
    rig.sync(f"{''.join(map(table, steps))} ALTER TABLE t_again {add}")
    before = rig.lsn()
    for name, own in steps.items():
        for n, ddl in enumerate(own, 1):
            rig.sql(f"UPDATE {name} SET n = {n}; ALTER TABLE {name} {ddl};")
        rig.sql(f"UPDATE {name} SET n = 8; DELETE FROM {name} WHERE id = 2")
    if ends_early:
        rig.capture(end_lsn=before)
    report = rig.sync()
    for name, own in steps.items():
        values = [*range(1, len(own) + 1), 8]
        assert changed(sinks, name) == {(id, str(n), "a") for id in "12" for n in values}
        assert not any("large value" in gap for gap in report[f"public.{name}"].gaps)


def test_a_large_value_whose_column_is_unknown_is_not_taken_from_before(make_rig):
    sinks = Reconciled(make_rig, "iceberg", "history", "soft")
    rig = sinks.rig
    rig.sync(f"{table('t')} ALTER TABLE t DROP last")
    rig.sql("ALTER TABLE t DROP big, ADD big text, ALTER big SET STORAGE EXTERNAL")
    rig.sql("UPDATE t SET big = repeat('B', 9000)")
    rig.sql(updates("t"))
    rig.sync()
    rows = [row for row in sinks.rows("history", "t") if row["n"] != "0"]
    assert {row["big"] and row["big"][0] for row in rows} <= {None, "B"}
    assert not verify.findings(verify.verify(rig.bound))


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
