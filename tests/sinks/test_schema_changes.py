"""Each kind of schema change has its own table, and all share one pipeline."""

import pytest

from airflow_provider_pglogical import PglogicalError, PgOutput
from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.steps import sync

pytestmark = pytest.mark.no_spark
PLAIN = """
    CREATE TABLE {t} (id int PRIMARY KEY, a varchar(5), b varchar(5), n numeric(5,2));
    INSERT INTO {t} VALUES (1, 'a', 'b', 'NaN'), (2, 'c', 'd', 2);
"""
PARTED = """
    CREATE TABLE {t} (id int PRIMARY KEY, a text) PARTITION BY RANGE (id);
    CREATE TABLE {t}_1 PARTITION OF {t} FOR VALUES FROM (0) TO (10);
    CREATE TABLE {t}_2 PARTITION OF {t} FOR VALUES FROM (10) TO (20);
    INSERT INTO {t} VALUES (1, 'a'), (11, 'b');
"""
TYPED = """
    CREATE TYPE {t}_e AS ENUM ('x'); CREATE TYPE {t}_c AS (a int);
    CREATE TABLE {t} (id int PRIMARY KEY, e {t}_e[], c {t}_c, one {t}_e); INSERT INTO {t} VALUES (1, '{{x}}', '(1)');
"""
WRITE = "INSERT INTO {t} (id) SELECT max(id) + 1 FROM {t};"
# Whether the sinks change in place, load again from the log, or need the source.
IN_PLACE, FROM_LOG, NEW_BASE = "in place", "from the log", "new base"
ONE_PARTITION = "a copy of one partition"
CHANGES = {
    "added": (
        PLAIN,
        IN_PLACE,
        "ALTER TABLE {t} ADD x int;" + WRITE + "ALTER TABLE {t} ADD y int DEFAULT NULL",
    ),
    "dropped": (PLAIN, IN_PLACE, "ALTER TABLE {t} DROP a, DROP n"),
    "renamed": (PLAIN, IN_PLACE, "ALTER TABLE {t} RENAME n TO m; ALTER TABLE {t} RENAME a TO c"),
    "widened": (PLAIN, IN_PLACE, "ALTER TABLE {t} ALTER n TYPE numeric(9,2), ALTER a TYPE text"),
    "vacuumed": (PLAIN, IN_PLACE, "VACUUM FULL {t}"),
    "away_and_back": (
        PLAIN,
        IN_PLACE,
        "ALTER TABLE {t} RENAME TO x; DELETE FROM x WHERE id = 1; ALTER TABLE x RENAME TO {t}",
    ),
    "new_label": (
        TYPED,
        IN_PLACE,
        "ALTER TYPE {t}_e ADD VALUE 'y'; UPDATE {t} SET one = 'y', e = NULL",
    ),
    "new_partition": (
        PARTED,
        IN_PLACE,
        "CREATE TABLE {t}_3 PARTITION OF {t} DEFAULT; INSERT INTO {t} VALUES (50)",
    ),
    "defaulted": (PLAIN, FROM_LOG, "ALTER TABLE {t} ADD x date DEFAULT '2020-02-03'"),
    "unbounded": (PLAIN, FROM_LOG, "ALTER TABLE {t} ALTER n TYPE numeric"),
    "swapped_names": (
        PLAIN,
        FROM_LOG,
        "ALTER TABLE {t} RENAME a TO c; ALTER TABLE {t} RENAME b TO a; UPDATE {t} SET a = 'z';"
        "ALTER TABLE {t} RENAME c TO b",
    ),
    "dropped_and_added": (PLAIN, NEW_BASE, "ALTER TABLE {t} DROP n, ADD n numeric(5,2)"),
    "rewritten": (PLAIN, NEW_BASE, "ALTER TABLE {t} ALTER a TYPE varchar(5) USING upper(a)"),
    "bigger_key": (PLAIN, NEW_BASE, "ALTER TABLE {t} ALTER id TYPE bigint"),
    "other_key": (
        PLAIN,
        NEW_BASE,
        "UPDATE {t} SET a = id; ALTER TABLE {t} DROP CONSTRAINT {t}_pkey, ADD PRIMARY KEY (a, id),"
        " ALTER a SET DEFAULT 'k'; INSERT INTO {t} VALUES (1)",
    ),
    "republished": (
        PLAIN,
        NEW_BASE,
        "ALTER PUBLICATION {p} DROP TABLE {t}; DELETE FROM {t} WHERE id = 1;"
        "ALTER PUBLICATION {p} ADD TABLE {t}",
    ),
    "unlogged": (
        PARTED,
        ONE_PARTITION,
        "ALTER TABLE {t}_1 SET UNLOGGED; DELETE FROM {t}_1; ALTER TABLE {t}_1 SET LOGGED",
    ),
    "vacuumed_partition": (PARTED, IN_PLACE, "VACUUM FULL {t}_1"),
    "misspelt_label": (
        TYPED,
        NEW_BASE,
        "ALTER TYPE {t}_e ADD VALUE 'yy'; UPDATE {t} SET one = 'yy'; ALTER TYPE {t}_e RENAME VALUE 'yy' TO 'y'",
    ),
    "renamed_label": (TYPED, NEW_BASE, "ALTER TYPE {t}_e RENAME VALUE 'x' TO 'y'"),
    "new_field": (TYPED, NEW_BASE, "ALTER TYPE {t}_c ADD ATTRIBUTE b int"),
    "attached": (
        PARTED,
        ONE_PARTITION,
        "BEGIN; CREATE TABLE {t}_3 (LIKE {t}); INSERT INTO {t}_3 VALUES (50);"
        "ALTER TABLE {t} ATTACH PARTITION {t}_3 DEFAULT; COMMIT",
    ),
    "reattached": (
        PARTED,
        ONE_PARTITION,
        "ALTER TABLE {t} DETACH PARTITION {t}_1; INSERT INTO {t}_1 VALUES (5);"
        "ALTER TABLE {t} ATTACH PARTITION {t}_1 FOR VALUES FROM (0) TO (10)",
    ),
    "lost_partition": (PARTED, IN_PLACE, "DROP TABLE {t}_1"),
    "emptied_partition": (PARTED, IN_PLACE, "TRUNCATE {t}_1"),
}


def test_each_change_is_followed_in_the_cheapest_exact_way(make_rig):
    rig = make_rig(sinks=["postgres", "iceberg"])
    rig.sync("".join(table.format(t=name) for name, (table, _, _) in CHANGES.items()))
    before = bases.newest(rig.log)
    script = (f"{WRITE}{ddl};{WRITE}".format(t=n, p=rig.name) for n, (_, _, ddl) in CHANGES.items())
    report, after = rig.check("".join(script)), bases.newest(rig.log)

    partial = {
        each.definition.name: len(each.leaves) for each in bases.current(rig.log) if each.partial
    }

    def way(name):
        if partial.get(name) == 1 and not report[name].loaded:
            return ONE_PARTITION
        loaded = FROM_LOG if report[name].loaded else IN_PLACE
        return loaded if before[name] == after[name] else NEW_BASE

    assert {n: way(f"public.{n}") for n in CHANGES} == {n: each[1] for n, each in CHANGES.items()}


def test_a_table_can_be_made_to_wait_for_a_resnapshot_by_hand(make_rig):
    rig = make_rig(sinks=["postgres"], auto_resnapshot_max_bytes=0)
    rig.sync(PLAIN.format(t="t") + PLAIN.format(t="u"))
    rig.sql(
        "ALTER TABLE t ALTER a TYPE text USING upper(a); DELETE FROM u; DELETE FROM t WHERE id = 2"
    )
    with pytest.raises(
        PglogicalError, match=r"public\.t: It needs a new base, since column 'a' changed"
    ):
        rig.sync()
    rig.assert_equal("u")
    assert rig.target("SELECT a FROM t ORDER BY id") == [("a",), ("c",)]
    sync.resnapshot(rig.bound, ["t"])
    rig.assert_equal()


def test_tables_join_and_leave_without_disturbing_the_rest(make_rig, caplog):
    rig = make_rig(sinks=["postgres"], tables=["t", "public.*"])
    rig.sync(PLAIN.format(t="t") + PLAIN.format(t="u"))
    report = rig.check("DROP TABLE t;" + PLAIN.format(t="v") + WRITE.format(t="u"))
    assert {name: each.loaded for name, each in report.items()} == {
        "public.u": False,
        "public.v": True,
    }
    assert rig.target("SELECT count(*) FROM t") == [(2,)]
    assert rig.states()["public.t"] == "dropped"
    assert "public.t is gone from the source" in caplog.text

    with pytest.raises(PglogicalError, match="UPDATE and DELETE fail"):
        rig.sync("ALTER TABLE u DROP CONSTRAINT u_pkey")
    rig.check("ALTER TABLE u REPLICA IDENTITY FULL; INSERT INTO u TABLE u")


def test_unusual_tables(both):
    both.sync("""
        CREATE TABLE parent (id int PRIMARY KEY, v int); CREATE TABLE child (x int, PRIMARY KEY (id)) INHERITS (parent);
        INSERT INTO parent VALUES (1, 1); INSERT INTO child VALUES (1, 2, 3);
        CREATE TABLE long_key (k text PRIMARY KEY, v int); ALTER TABLE long_key ALTER k SET STORAGE EXTERNAL;
        INSERT INTO long_key VALUES (repeat('k', 2500), 1), (repeat('l', 2500), 1);
        CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE); ALTER TABLE deferred REPLICA IDENTITY FULL;
        INSERT INTO deferred VALUES (1), (2), (3);
        CREATE TABLE mixed (id int PRIMARY KEY, v text) PARTITION BY LIST (id);
        CREATE TABLE mixed_1 (v text, id int NOT NULL); ALTER TABLE mixed_1 REPLICA IDENTITY FULL;
        ALTER TABLE mixed ATTACH PARTITION mixed_1 FOR VALUES IN (1, 3);
        CREATE TABLE mixed_2 PARTITION OF mixed DEFAULT; INSERT INTO mixed VALUES (1, 'a'), (2, 'b');
        CREATE TABLE "${x} it's" ("a\\b'" date PRIMARY KEY, "${y}" date, "%s" int);
        INSERT INTO "${x} it's" VALUES ('2020-01-01', 'infinity', 1);
        CREATE TABLE history (one text); ALTER TABLE history REPLICA IDENTITY FULL;
        INSERT INTO history VALUES (NULL), (''), (NULL);
    """)
    both.check("""
        UPDATE parent SET v = v + 1; UPDATE long_key SET v = 2;
        UPDATE long_key SET k = repeat('m', 2500) WHERE k LIKE 'l%';
        UPDATE deferred SET id = id + 1; UPDATE mixed SET id = id + 2;
        UPDATE "${x} it's" SET "%s" = 2; ALTER TABLE "${x} it's" RENAME "${y}" TO "'";
        INSERT INTO history VALUES (NULL);
    """)


def test_names_that_a_lake_reserves_get_an_underscore(rig):
    rig.sync(
        "CREATE TABLE t (_pos int PRIMARY KEY, _pos_ int, _cdc_rescued int); INSERT INTO t VALUES (1, 2, 3)"
    )
    rig.sync("UPDATE t SET _pos = 4")
    assert rig.rows("t").to_pylist() == [
        {"_pos_": 4, "_pos__": 2, "_cdc_rescued_": 3, "_cdc_rescued": None}
    ]


def test_row_filters_column_lists_and_publishing_via_the_root(make_rig):
    rig = make_rig(sinks=["postgres"], plugin=PgOutput(publications=["low", "high"]))
    rig.sync(f"""
        {PARTED.format(t="p")}
        CREATE TABLE t (id int PRIMARY KEY, big text, hidden text);
        ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
        INSERT INTO t SELECT g, repeat(g::text, 3000), 'x' FROM generate_series(1, 9) g;
        CREATE PUBLICATION low FOR TABLE t (id, big) WHERE (id < 3);
        CREATE PUBLICATION high FOR TABLE t (id, big) WHERE (id > 7), p WITH (publish_via_partition_root);
    """)
    for script, loads in [
        (
            "UPDATE t SET id = 0 WHERE id = 1; DELETE FROM t WHERE id IN (4, 9); UPDATE p SET id = 14 - id",
            False,
        ),
        ("UPDATE t SET id = 50 WHERE id = 5; TRUNCATE p_1", True),
        (
            "UPDATE t SET id = 60 WHERE id = 6; CREATE TABLE p_3 PARTITION OF p DEFAULT;"
            "INSERT INTO p VALUES (99); DROP TABLE p_3",
            True,
        ),
    ]:
        assert [table.loaded for table in rig.sync(script).values()] == [loads, loads]
        rig.assert_equal("t", names=["id", "big"], where="id < 3 OR id > 7")
        rig.assert_equal("p")


def test_a_table_that_left_a_published_schema_for_a_time_needs_a_base(rig):
    rig.start(
        PLAIN.format(t="t")
        + f"CREATE SCHEMA w; CREATE PUBLICATION {rig.name} FOR TABLES IN SCHEMA public"
    )
    rig.capture(
        "ALTER TABLE t SET SCHEMA w; DELETE FROM w.t WHERE id = 1; ALTER TABLE w.t SET SCHEMA public"
    )
    assert rig.snapshot().rows == {"public.t": 1}
