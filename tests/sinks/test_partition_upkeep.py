"""Partitions that come and go cost their own rows at most, at the source and in the sink."""

import contextlib
import itertools
import random
import threading
from dataclasses import replace
from datetime import timedelta

import psycopg
import pytest

from airflow_provider_pglogical import PostgresSink
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.kernel import work
from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.source.snapshot.copying import Copying
from airflow_provider_pglogical.source.snapshot.snapshotter import Snapshotter
from airflow_provider_pglogical.steps import setup
from dev import tools
from tests.support.dying import Killed

pytestmark = pytest.mark.no_spark

PARTED = """
    CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
    CREATE TABLE t_1 PARTITION OF t FOR VALUES FROM (0) TO (10);
    CREATE TABLE t_2 PARTITION OF t FOR VALUES FROM (10) TO (20);
    CREATE TABLE t_3 PARTITION OF t FOR VALUES FROM (20) TO (1000);
    INSERT INTO t SELECT g, 'old' FROM generate_series(1, 500) g;
"""
ATTACH = """
    CREATE TABLE t_{0} (LIKE t INCLUDING ALL); INSERT INTO t_{0} SELECT {0}000 + g FROM generate_series(1, {1}) g;
    ALTER TABLE t ATTACH PARTITION t_{0} FOR VALUES FROM ({0}000) TO ({0}999);
"""


def test_each_statement_costs_its_partition_at_most(any_sink):
    rig = any_sink
    rig.sync(PARTED)
    for script, read, inserts, deletes in [
        (ATTACH.format(4, 0) + ATTACH.format(5, 7), 7, 7, 0),
        (
            "TRUNCATE t_1; ALTER TABLE t DETACH PARTITION t_2; ALTER TABLE t_2 SET SCHEMA information_schema",
            0,
            0,
            19,
        ),
        ("DROP TABLE t_5", 0, 0, 7),
    ]:
        rig.sql(script)
        before = rig.rows_read()
        report = rig.sync()["public.t"]
        assert rig.rows_read() - before == read
        assert (report.loaded, report.inserts, report.deletes) == (False, inserts, deletes)
        rig.assert_equal()


def test_a_base_that_does_not_know_its_partitions_is_replaced_once(make_rig, monkeypatch):
    """As one of format 1."""
    rig, base = make_rig(sinks=["postgres"]), Snapshotter.base

    def without_leaves(*arguments):
        new = base(*arguments)
        return replace(new, leaves=None, parts=tuple(replace(p, leaf=None) for p in new.parts))

    with monkeypatch.context() as patch:
        patch.setattr(Snapshotter, "base", without_leaves)
        rig.sync(PARTED)
    assert not rig.check("UPDATE t SET v = '' WHERE id = 1")["public.t"].loaded
    assert rig.check("DROP TABLE t_1")["public.t"].loaded
    assert not rig.check("DROP TABLE t_2")["public.t"].loaded


def test_a_changelog_gets_a_gap_row_for_a_partition_that_left(make_rig):
    rig = make_rig(sinks=[PostgresSink(conn_id="source", mode="changelog")], tables=["t"])
    rig.sync(PARTED)
    rig.sync("UPDATE t SET v = '' WHERE id = 1; DROP TABLE t_1")
    rows = rig.query("SELECT _cdc_operation, _cdc_new::text FROM t_changes ORDER BY 1")
    assert [operation for operation, _ in rows] == ["gap", "update"]
    assert "t_1 was detached or dropped" in rows[0][1]


@pytest.mark.slow
def test_pg_partman_makes_and_drops_partitions_under_live_writes(both):
    rig = both
    tools.ensure_extension(rig.server.programs, "partman")
    rig.configure(tables=["t"])
    rig.sync("""
        CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman; CREATE SEQUENCE ids;
        CREATE TABLE t (id bigint PRIMARY KEY DEFAULT nextval('ids'), v text) PARTITION BY RANGE (id);
        SELECT partman.create_parent('public.t', 'id', 'native', '1000');
        UPDATE partman.part_config SET retention = '3000', retention_keep_table = false;
        INSERT INTO t (v) SELECT 'old' FROM generate_series(1, 3500);
    """)
    first, base = rig.log.head().definitions["public.t"].leaves, bases.newest(rig.log)
    writes = "INSERT INTO t (v) VALUES ('new'); UPDATE t SET v = v || '!' WHERE id = (SELECT currval('ids') - 40);"
    (script := rig.folder / "writes.sql").write_text(writes)
    with rig.server.pgbench(rig.name, "-R", 30, "--max-tries", 5, "-f", script) as writer:
        for _ in range(5):
            rig.sql(
                "INSERT INTO t (v) SELECT 'bulk' FROM generate_series(1, 1000); SELECT partman.run_maintenance(p_analyze := false)"
            )
            assert not rig.sync()["public.t"].loaded
        writer.wait_for(lambda: True, "pgbench to be still at work")
    rig.sync()
    rig.assert_equal("t")
    last = rig.log.head().definitions["public.t"].leaves
    came, went = (
        {e.oid for e in a} - {e.oid for e in b} for a, b in [(last, first), (first, last)]
    )
    assert min(len(came), len(went)) >= 4
    assert bases.newest(rig.log) == base
    assert sum(each.rows for each in bases.current(rig.log) if each.partial) == 0


class Churn:
    """Random writes, vacuums and partition DDL. Ids are spread over partitions of 100 each."""

    TABLES = ("plain", "parted", "keyless")
    COLUMNS = "id int NOT NULL, k text NOT NULL DEFAULT 'a b', n int, big text"

    def __init__(self, seed, connection):
        self.chance, self.serial, self.run = (
            random.Random(seed),
            itertools.count(),
            connection.execute,
        )
        self.run(f"""
            CREATE SCHEMA attic; CREATE TABLE plain ({self.COLUMNS}, PRIMARY KEY (k, id));
            CREATE TABLE parted ({self.COLUMNS}, PRIMARY KEY (id)) PARTITION BY RANGE (id);
            CREATE TABLE keyless ({self.COLUMNS}) PARTITION BY RANGE (id);
        """)
        for table in self.TABLES:
            self.run(f"ALTER TABLE {table} ALTER big SET STORAGE EXTERNAL")
            for number in range(4 * (table != "plain")):
                self.run(self.create(table, number))
            big = "repeat(g || ' ', CASE WHEN g % 20 = 0 THEN 900 ELSE 60 END)"
            self.run(
                f"INSERT INTO {table} (id, n, big) SELECT g, 0, {big} FROM generate_series(0, 399, 2) g"
            )

    def create(self, table, number):
        full = f"ALTER TABLE {table}_{number} REPLICA IDENTITY FULL" * (table == "keyless")
        return f"CREATE TABLE {table}_{number} PARTITION OF {table} {self.bounds(number)}; {full}"

    def bounds(self, number):
        return f"FOR VALUES FROM ({number * 100}) TO ({number * 100 + 100})"

    def write(self, table):
        a, b, n = self.chance.randrange(0, 500, 10), self.chance.randrange(500), next(self.serial)
        return self.chance.choice([
            f"INSERT INTO {table} (id, n, big) VALUES ({b}, {n}, repeat('{n} ', 900))",
            f"UPDATE {table} SET n = {n} WHERE id BETWEEN {a} AND {a + 20}",
            f"UPDATE {table} SET id = {b} WHERE id = {a}",
            f"UPDATE {table} SET big = repeat('{n} ', 1200) WHERE id = {a}",
            f"DELETE FROM {table} WHERE id BETWEEN {b} AND {b + 3}",
            f"VACUUM {table}",
        ])  # fmt: skip

    def ddl(self, table):
        number = self.chance.randrange(5)
        leaf, bounds = f"{table}_{number}", self.bounds(number)
        attach = f"ALTER TABLE {leaf} REPLICA IDENTITY FULL;" * (table == "keyless")
        attach += f"ALTER TABLE {table} ATTACH PARTITION {leaf} {bounds}"
        fill = (
            f"INSERT INTO {leaf} (id, n) VALUES ({number * 100 + self.chance.randrange(100)}, -1)"
        )
        return self.chance.choice([
            self.create(table, number),
            f"CREATE TABLE {leaf} (LIKE {table} INCLUDING ALL); {fill}; {attach}",
            f"ALTER TABLE {table} DETACH PARTITION {leaf}; {fill}; {attach}",
            f"ALTER TABLE {table} DETACH PARTITION {leaf}; ALTER TABLE {leaf} SET SCHEMA attic",
            f"ALTER TABLE attic.{leaf} SET SCHEMA public; {attach}",
            f"DROP TABLE {leaf}",
            f"TRUNCATE {leaf}",
            f"TRUNCATE {leaf}; {fill}",
            f"VACUUM FULL {leaf}",
        ])  # fmt: skip

    def some(self, count, ddl_share):
        for _ in range(count):
            if self.chance.random() < ddl_share:
                statement = self.ddl(self.chance.choice(self.TABLES[1:]))
            else:
                statement = self.write(self.chance.choice(self.TABLES))
            with contextlib.suppress(psycopg.IntegrityError, psycopg.ProgrammingError):
                self.run(statement)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "steps"), [(1, 3), *((n, 8) for n in range(2, 10))])
def test_random_churn_between_ranges_and_runs(make_rig, monkeypatch, seed, steps):
    sinks = ["postgres", "iceberg"] if seed % 2 else ["postgres"]
    rig = make_rig(sinks=sinks, tables=list(Churn.TABLES), snapshot_connections=1)
    monkeypatch.setattr(copy, "RANGE_BYTES", 32 << 10)
    real, calm = Copying.copy, threading.Event()
    with rig.connect(prepare_threshold=None) as connection:
        churn = Churn(seed, connection)
        chance = churn.chance

        def disturbed(*arguments):
            if not calm.is_set():
                churn.some(3, ddl_share=0.02)
                if chance.random() < 0.08:
                    raise Killed
            return real(*arguments)

        monkeypatch.setattr(Copying, "copy", disturbed)
        setup.create(rig.bound)
        for step in range(steps):
            monkeypatch.setattr(work, "ONE_TASK_BYTES", chance.choice([-1, 1 << 26, 1 << 26]))
            rig.configure(
                retention=timedelta(microseconds=1) if step % 3 == 2 else timedelta(days=1)
            )
            calm.clear()
            for _ in range(3):
                churn.some(12, ddl_share=0.2)
                with contextlib.suppress(Killed, TransientError):
                    rig.capture()
                    rig.snapshot(*chance.sample(Churn.TABLES, chance.random() < 0.15))
            calm.set()
            churn.some(6, ddl_share=0.2)
            rig.sync()
            rig.assert_equal(*Churn.TABLES)
