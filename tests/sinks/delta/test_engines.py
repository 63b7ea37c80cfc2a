"""Delta's own Spark and DuckDB read our tables, and we carry on from what Spark does to them."""

import json
from dataclasses import replace

import pytest

from airflow_provider_pglogical import Table
from tests.sinks.delta.test_writer import FEED, VECTORS, folder
from tests.sinks.test_contract import forget_receipts
from tests.sinks.test_filtered_reads import COLUMNS, ROWS, lookups, misses
from tests.support import delta, oracle
from tests.support.duck import duckdb_with

pytestmark = pytest.mark.slow
PARTITIONS = ["r", "day", "at", "local", "price", "flag"]
PARTED = """
    CREATE TABLE t (id int PRIMARY KEY, n int, r text, day date, at timestamptz, local timestamp, price numeric(9,2), flag bool, seen timestamptz);
    INSERT INTO t SELECT g, 0, 'a/b c%20é', '1500-01-02', '2020-01-02 03:04:05.000006Z', '2020-01-02 03:04:05.000006', -0.5, true, '2021-01-01 00:00:00.000001Z' FROM generate_series(1, 8) g;
    INSERT INTO t (id) SELECT generate_series(9, 12);
"""


@pytest.fixture(scope="module")
def spark_sql(tmp_path_factory):
    with delta.spark_with_delta(tmp_path_factory.mktemp("spark")) as run:
        yield run


def assert_equal(rig, rows):
    with rig.connect() as source:
        oracle.assert_lake_equal(source, rows, ("public", "t"))


@pytest.mark.parametrize("properties", [{}, VECTORS | FEED], ids=["plain", "vectors"])
def test_spark_and_duckdb_read_whole_filtered_and_by_time_travel(rig, spark_sql, properties):
    rig.configure(tables=[Table("t", properties=properties | {"delta.checkpointInterval": "2"})])
    rig.sql(f"CREATE TABLE t ({COLUMNS}, gone int); ALTER TABLE t DROP gone")
    for rows in ROWS:
        rig.sync(f"INSERT INTO t VALUES {rows}")
    rig.sync("ALTER TABLE t ADD day date; UPDATE t SET day = '1500-01-01' WHERE id = 3")
    rig.sync("DELETE FROM t WHERE id = 6")
    wanted = list(lookups(rig, ["wide", "cents", "f", "s", "ts", "day"]))
    name = f"delta.`{folder(rig)}`"

    with duckdb_with(rig.folder, "delta") as duck:
        duck.sql(f"SET TimeZone = 'UTC'; ATTACH '{folder(rig)}' AS t (TYPE delta)")
        assert_equal(rig, duck.sql("FROM t").to_arrow_table())
        query = "SELECT count(id) FROM t WHERE "
        assert misses("DuckDB", lambda where: duck.sql(query + where).fetchone()[0], wanted) == []
        assert duck.sql("SELECT sum(id) FROM t AT (VERSION => 1)").fetchone() == (10,)

    def count(where):
        return len(spark_sql(f"SELECT id FROM {name} WHERE {where}"))

    assert_equal(rig, spark_sql(f"SELECT * FROM {name}"))
    assert misses("Spark", count, [w for w in wanted if w[1] == "=" or w[0] == "f"]) == []
    assert len(spark_sql(f"SELECT id FROM {name} VERSION AS OF 1")) == 4
    if properties:
        changes = spark_sql(f"SELECT _change_type, id FROM table_changes('{name}', 3)")
        found = sorted(tuple(row.values()) for row in changes.to_pylist())
        assert found == [("delete", 3), ("delete", 6), ("insert", 3)]


def test_we_carry_on_from_sparks_commits_and_maintenance(rig, spark_sql):
    """Its files have INT96 times, lie in folders, and lack the partition columns."""
    rig.configure(tables=[Table("t", partition_by=PARTITIONS)])
    name = f"delta.`{folder(rig)}`"

    def carry_on(script):
        forget_receipts(rig)
        assert not rig.check(script)["public.t"].loaded
        assert_equal(rig, spark_sql(f"SELECT * FROM {name}"))

    rig.sync(PARTED)
    carry_on("UPDATE t SET n = 1 WHERE id IN (1, 9)")
    settings = VECTORS | {"delta.checkpointInterval": "1"}
    spark_sql(
        f"ALTER TABLE {name} SET TBLPROPERTIES ({json.dumps(settings)[1:-1].replace(':', ' =')})"
    )
    spark_sql(f"OPTIMIZE {name}")
    spark_sql(f"UPDATE {name} SET n = n WHERE id IN (2, 10)")
    spark_sql(f"VACUUM {name} RETAIN 0 HOURS")
    carry_on("UPDATE t SET n = 2 WHERE id IN (2, 3, 11)")

    forgetful = {
        "delta.deletedFileRetentionDuration": "interval 0 days",
        "delta.checkpointInterval": "10",
    }
    rig.configure(tables=[replace(rig.pipeline.tables[0], properties=forgetful)], compact_every=1)
    carry_on("DELETE FROM t WHERE id = 4")
    assert not list(folder(rig).glob("r=*"))

    usual = {"delta.deletedFileRetentionDuration": "interval 7 days"}  # or Spark would not go back
    rig.configure(tables=[replace(rig.pipeline.tables[0], properties=usual)], compact_every=None)
    rig.sync("DELETE FROM t WHERE id = 5")
    version = rig.delta("t").version()
    rig.sync("INSERT INTO t (id) VALUES (13)")
    spark_sql(f"RESTORE {name} TO VERSION AS OF {version}")
    assert rig.check()["public.t"].loaded
