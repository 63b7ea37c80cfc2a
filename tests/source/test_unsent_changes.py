"""Whatever changes rows without a message costs a base, or is refused, or is warned of."""

import threading

import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput
from airflow_provider_pglogical.source.snapshot.snapshotter import Snapshotter
from airflow_provider_pglogical.steps import setup
from airflow_provider_pglogical.steps.check import check
from dev import tools
from dev.postgres import Server
from dev.process import wait_for
from tests.support.threads import held

PARTED = """
    CREATE TABLE {t} (id int PRIMARY KEY {more}) PARTITION BY RANGE (id);
    CREATE TABLE {t}_1 PARTITION OF {t} FOR VALUES FROM (0) TO (10);
    INSERT INTO {t} VALUES (1);
"""
NEW_LEAF = "TABLE {t}_2 PARTITION OF {t} DEFAULT;"
UNLOGGED_LOAD = "ALTER TABLE {t}_{n} SET UNLOGGED; INSERT INTO {t} VALUES ({n}5 - 10); ALTER TABLE {t}_{n} SET LOGGED;"


def new_bases(rig, scripts):
    """Run each table's script in one window. Return the rows of each table that got a base."""
    rig.capture("".join(script.replace("{t}", name) for name, script in scripts.items()))
    return {name.removeprefix("public."): rows for name, rows in rig.snapshot().rows.items()}


def test_rows_that_were_loaded_while_unlogged(rig):
    old, new = (UNLOGGED_LOAD.replace("{n}", n) for n in "12")
    scripts = {
        "born_unlogged": f"CREATE UNLOGGED {NEW_LEAF} {new}",
        "new": f"CREATE {NEW_LEAF} {new}",
        "after_truncate": "TRUNCATE {t};" + old,
        "with_truncate": "BEGIN; TRUNCATE {t};" + old + "COMMIT;",
        "only_truncated": "TRUNCATE {t}; INSERT INTO {t} VALUES (2);",
        "new_and_truncated": f"CREATE {NEW_LEAF} TRUNCATE {{t}};",
    }
    kinds = {"fixed": "", "toast": ", note text"}
    rig.start("".join(PARTED.format(t=f"{k}_{n}", more=kinds[k]) for k in kinds for n in scripts))
    copied = new_bases(rig, {f"{k}_{name}": sql for k in kinds for name, sql in scripts.items()})
    expected = ["born_unlogged", "new", "after_truncate", "with_truncate"]
    assert copied == {f"{kind}_{name}": 1 for kind in kinds for name in expected}


def test_what_pglogical_does_not_send(make_rig):
    rig = make_rig(plugin=PgLogical())
    hidden = (
        "ALTER TABLE {t} DISABLE TRIGGER ALL; TRUNCATE {t}; ALTER TABLE {t} ENABLE TRIGGER ALL;"
    )
    scripts = {
        "disabled": hidden,
        "replica": "SET session_replication_role = replica; TRUNCATE {t}; RESET ALL;",
        "twice": "TRUNCATE {t}; INSERT INTO {t} VALUES (2);" + hidden,
        "seen": "TRUNCATE {t}; INSERT INTO {t} VALUES (2);",
        "away": "ALTER SCHEMA public RENAME TO x; INSERT INTO x.{t} VALUES (2); ALTER SCHEMA x RENAME TO public;",
    }
    table = "CREATE TABLE {0} (id int PRIMARY KEY, v text); INSERT INTO {0} VALUES (1);"
    rig.start("".join(map(table.format, scripts)))
    assert new_bases(rig, scripts) == {"disabled": 0, "replica": 0, "twice": 0, "away": 2}


@pytest.mark.parametrize("plugin", [PgOutput, PgLogical])
def test_turning_the_origin_filter_off_takes_new_bases(make_rig, plugin):
    rig = make_rig(plugin=plugin(origin="none"))
    rig.start(
        f"CREATE TABLE t (id int PRIMARY KEY); SELECT pg_replication_origin_create('{rig.name}')"
    )
    hidden = f"SELECT pg_replication_origin_session_setup('{rig.name}'); INSERT INTO t VALUES (1)"
    assert new_bases(rig, {"t": hidden}) == {}
    rig.configure(plugin=plugin())
    assert new_bases(rig, {}) == {"t": 1}


def test_hypertables_are_refused(rig):
    """The catalog entries are those that TimescaleDB makes. The extension itself is not run."""
    rig.sql("""
        CREATE SCHEMA _timescaledb_internal; CREATE SCHEMA _timescaledb_catalog;
        CREATE TABLE metrics (id int PRIMARY KEY); CREATE TABLE empty (id int PRIMARY KEY);
        CREATE TABLE _timescaledb_internal._hyper_1_1_chunk () INHERITS (metrics);
        CREATE TABLE _timescaledb_catalog.hypertable AS SELECT 'public'::name schema_name, 'empty'::name table_name;
        CREATE TABLE t (id int PRIMARY KEY);
    """)
    with pytest.raises(
        PglogicalError, match=r"(?s)empty: It is a TimescaleDB.*metrics: It is a Ti"
    ):
        setup.create(rig.bound)
    rig.configure(exclude_tables=["metrics", "empty"])
    assert check(rig.bound) == []


@pytest.mark.slow
def test_a_table_is_published_beside_an_open_writer_on_an_old_minor_version(
    make_rig, caplog, monkeypatch
):
    with Server(tools.postgres_bin("16.4")) as server:
        rig = make_rig(server, sinks=["postgres"])
        rig.sync("CREATE TABLE t (id int PRIMARY KEY)")
        rig.sql("CREATE TABLE late (id serial PRIMARY KEY)")
        insert, release = "INSERT INTO late DEFAULT VALUES", threading.Event()

        def write_just_after_the_snapshot(*arguments, real=Snapshotter.capture_past):
            rig.sql(insert)
            real(*arguments)

        monkeypatch.setattr(Snapshotter, "capture_past", write_just_after_the_snapshot)
        waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'transactionid'"
        with rig.connect(autocommit=False) as writer:
            writer.execute(insert)
            with held(lambda: (release.set(), rig.sync()), release, release):
                wait_for(lambda: rig.query(waiting), "the snapshot to wait for the writer")
                writer.execute(insert)
                writer.commit()
        rig.check()
        assert rig.log.head().tables["public.late"].last_gap.reason.startswith("this minor version")
        caplog.clear()
        assert check(rig.bound) == []
        assert "PostgreSQL 16.4 can leave out" in caplog.text
