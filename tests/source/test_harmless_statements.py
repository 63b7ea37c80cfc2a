"""Statements that change no row cost no copy, and their harmful relatives still do."""

from dataclasses import replace

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput, Table
from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.steps import setup
from dev import tools

PLAIN = """
    CREATE TABLE {t} (id int PRIMARY KEY, v text, secret text);
    INSERT INTO {t} SELECT g, 'old', 's' FROM generate_series(1, 30) g;
"""
FULL = PLAIN + "ALTER TABLE {t} REPLICA IDENTITY FULL;"
PARTED = """
    CREATE TABLE {t} (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
    CREATE TABLE {t}_1 PARTITION OF {t} FOR VALUES FROM (0) TO (10);
    CREATE TABLE {t}_2 PARTITION OF {t} FOR VALUES FROM (10) TO (100);
    INSERT INTO {t} SELECT g, 'old' FROM generate_series(1, 30) g;
"""
WRITE = "UPDATE {t} SET v = v || '!' WHERE id IN (1, 11);"


def rows_copied(rig, cases):
    """Each case is a table and a script. All scripts run in one window."""
    rig.sql("".join(script.format(t=name, p=rig.name) for name, (_, script) in cases.items()))
    setup.create(rig.bound)
    rig.capture()
    report = rig.snapshot()
    assert not report.failures
    return {name.removeprefix("public."): count for name, count in report.rows.items() if count}


def start(rig, cases, more=""):
    rig.sync("".join(table.format(t=name) for name, (table, _) in cases.items()) + more)


def test_upkeep_of_tables(make_rig):
    rig = make_rig(sinks=["postgres"])
    new_leaf = "CREATE TABLE {t}_3 PARTITION OF {t} DEFAULT; INSERT INTO {t} VALUES (500);"
    cases = {
        "reindexed": (FULL, WRITE + "REINDEX TABLE CONCURRENTLY {t};" + WRITE),
        "made_full": (PLAIN, WRITE + "ALTER TABLE {t} REPLICA IDENTITY FULL;" + WRITE),
        "not_full": (FULL, WRITE + "ALTER TABLE {t} REPLICA IDENTITY DEFAULT;" + WRITE),
        "widened": (PARTED, WRITE + new_leaf + "ALTER TABLE {t} ADD n int;" + WRITE),
        "widened_first": (PARTED, "ALTER TABLE {t} ADD n int;" + new_leaf + WRITE),
        "keyless_for_a_time": (
            FULL,
            "ALTER TABLE {t} DROP CONSTRAINT {t}_pkey; INSERT INTO {t} VALUES (1);"
            "DELETE FROM {t} WHERE v IS NULL; ALTER TABLE {t} ADD PRIMARY KEY (id);",
        ),
    }
    start(rig, cases)
    assert rows_copied(rig, cases) == {"keyless_for_a_time": 30}
    rig.check()


@pytest.mark.parametrize("plugin", [PgOutput, PgLogical])
def test_a_new_column_beside_an_excluded_one(make_rig, plugin):
    rig = make_rig(
        sinks=["postgres"], plugin=plugin(), tables=[Table("t", exclude_columns=["secret"])]
    )
    (mirror,) = rig.pipeline.sinks
    rig.configure(sinks=[mirror, replace(mirror, name="changelog", mode="changelog")])
    gaps = "SELECT count(*) FROM t_changes WHERE _cdc_operation = 'gap'"
    rig.sync(PLAIN.format(t="t"))
    base = bases.newest(rig.log)
    rig.sync("ALTER TABLE t ADD a int")
    rig.sync("UPDATE t SET a = 1 WHERE id = 1")
    assert bases.newest(rig.log) == base
    assert rig.target(gaps) == [(0,)]
    # These rows are sent without the column, so they alone are read again.
    rig.sql(
        "ALTER TABLE t ADD b int; UPDATE t SET b = 2 WHERE id = 2; INSERT INTO t (id, b) VALUES (99, 9)"
    )
    before = rig.rows_read()
    rig.sync()
    assert rig.rows_read() - before < 5  # of 31; the planner looks at an index's ends too
    assert rig.target(gaps) == [(1,)]
    rig.configure(sinks=[mirror])
    rig.assert_equal(names=["id", "v", "a", "b"])


def test_changes_of_owner(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.sql(
        f"CREATE ROLE {rig.name} SUPERUSER; CREATE PUBLICATION {rig.name} FOR TABLES IN SCHEMA public"
    )
    start(rig, {"t": (PLAIN, ""), "p": (PARTED, "")})
    owners = "ALTER TABLE t OWNER TO {p}; ALTER TABLE p OWNER TO {p}; ALTER PUBLICATION {p} OWNER TO {p};"
    assert rows_copied(rig, {"t": (PLAIN, WRITE + owners + WRITE)}) == {}
    rig.check()
    blind = "ALTER PUBLICATION {p} SET (publish = 'insert'); DELETE FROM t WHERE id = 2;"
    blind += "ALTER PUBLICATION {p} SET (publish = 'insert, update, delete, truncate');"
    assert rows_copied(rig, {"t": (PLAIN, blind)}) == {"t": 29, "p": 30}
    rig.check()


def test_a_new_partition_under_pglogical_is_copied_alone(make_rig):
    rig = make_rig(sinks=["postgres"], plugin=PgLogical())
    new_leaf = "CREATE TABLE {t}_3 PARTITION OF {t} DEFAULT;"
    cases = {"empty": (PARTED, new_leaf), "t": (PARTED, new_leaf + "INSERT INTO t VALUES (500);")}
    start(rig, cases)
    assert rows_copied(rig, cases) == {"t": 1}
    rig.check("INSERT INTO empty VALUES (500); UPDATE t SET id = 501 WHERE id = 1")


def test_a_prepared_transaction_that_only_locked_rows(make_rig):
    rig = make_rig(sinks=["postgres"], plugin=PgOutput(two_phase=True))
    start(rig, {"t": (PLAIN, "")})
    prepare = "BEGIN; SELECT FROM t WHERE id = 5 FOR UPDATE; PREPARE TRANSACTION '{p}';"
    for script in (prepare, "COMMIT PREPARED '{p}';", prepare + "COMMIT PREPARED '{p}';"):
        assert rows_copied(rig, {"t": (PLAIN, WRITE + script)}) == {}
    rig.check()


def test_publishing_via_the_root(make_rig):
    rig = make_rig(sinks=["postgres"], tables=["t"])
    full = "ALTER TABLE t_1 REPLICA IDENTITY FULL; ALTER TABLE t_2 REPLICA IDENTITY FULL;"
    publish = f"CREATE PUBLICATION {rig.name} FOR ALL TABLES WITH (publish_via_partition_root);"
    start(rig, {"t": (PARTED, ""), "other": (PLAIN, "")}, full + publish)
    script = WRITE + "TRUNCATE other; UPDATE t SET id = 50 WHERE id = 2; DELETE FROM t WHERE id = 3"
    assert rows_copied(rig, {"t": (PARTED, script)}) == {}
    rig.sync()
    rig.assert_equal("t")


@pytest.mark.slow
def test_pg_repack_of_one_partition(make_rig):
    rig = make_rig(sinks=["postgres"], tables=["t"])
    tools.ensure_extension(rig.server.programs, "repack")
    start(rig, {"t": (PARTED, "")}, "CREATE EXTENSION pg_repack")
    rig.sql(WRITE.format(t="t"))
    rig.server.run(
        "pg_repack",
        "--table",
        "t_1",
        "-h",
        "127.0.0.1",
        "-p",
        rig.server.port,
        "-U",
        "postgres",
        rig.name,
    )
    assert rows_copied(rig, {"t": (PARTED, WRITE)}) == {"t": 9}
    rig.sync()
    rig.assert_equal("t")
