"""Any `partition_by`, and any change of it, leaves a table that can be written."""

import re

import pytest

from airflow_provider_pglogical import PglogicalError, Table

pytestmark = pytest.mark.no_spark


def sync_giving_way(rig, script=""):
    """The SQL writer keeps the snapshots that are in its way, and says how to expire them."""
    try:
        return rig.sync(script)
    except PglogicalError as error:
        assert rig.pipeline.sinks[0].writer == "spark"
        calls = re.findall(r"CALL `iceberg`.*`(\w+)`', (.*\))", str(error))
        assert calls, error
        for table, arguments in calls:
            assert len(rig.iceberg(table).snapshots()) > 1
            rig.lake_sql(
                f"CALL lake.system.expire_snapshots(table => 'public.{table}', {arguments}"
            )
        return rig.sync()


@pytest.mark.parametrize("sink", ["iceberg", pytest.param("iceberg-sql", marks=pytest.mark.slow)])
def test_iceberg_follows_every_change_of_partitioning(make_rig, sink):
    rig = make_rig(sinks=[sink])
    changes = {
        "back": (["bucket(2, id)"], ["bucket(3, id)"], ["bucket(2, id)"]),
        "off": (["r"], [], []),
        "finer": ([], ["day(at)"], ["hour(at)"]),
        "odd": (["a b", "c.d"], ["e`f", "g.`h"], ["bucket(2, a b)", "_pos"]),
    }
    columns = 'r text, at timestamptz, "a b" int, "c.d" int, "e`f" int, "g.`h" int, _pos int'
    rig.sql(
        "".join(
            f"CREATE TABLE {t} (id int PRIMARY KEY, {columns}); INSERT INTO {t} VALUES (1, '', now(), 1, 2, 3, 4, 5);"
            for t in changes
        )
    )
    for step in range(3):
        rig.configure(tables=[Table(t, partition_by=each[step]) for t, each in changes.items()])
        sync_giving_way(rig)
        rig.sql("ALTER TABLE off DROP r" * (step == 1))
        reports = sync_giving_way(rig, "".join(f"UPDATE {t} SET at = now();" for t in changes))
        rig.assert_equal()
        assert not any(report.loaded for report in reports.values())
        for table, each in changes.items():
            assert len(rig.iceberg(table).spec().fields) == len(each[step])


def test_java_loads_a_table_whose_partition_fields_name_is_taken_by_a_column(rig):
    by_day, by_n = Table("t", partition_by=["day(at)"]), Table("u", partition_by=["n"])
    rig.configure(tables=[by_day, by_n])
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, at date); INSERT INTO t VALUES (1, '2030-01-01');
        CREATE TABLE u (id int PRIMARY KEY, n int); INSERT INTO u VALUES (1, 1);
    """)
    rig.check("""
        ALTER TABLE t ADD at_day int; INSERT INTO t VALUES (2, '2030-01-02', 2);
        ALTER TABLE u ALTER n TYPE text;
    """)
    assert rig.lake_sql("SELECT at_day FROM t WHERE at = '2030-01-02'")[0][0] == 2
    assert rig.lake_sql("SELECT id FROM u WHERE n = '1'")[0][0] == 1
    rig.lake_sql(
        *(f"CALL lake.system.expire_snapshots('public.{t}', TIMESTAMP '9999-01-01')" for t in "tu")
    )
    assert [len(list(rig.folder.glob(f"lake/public/{t}/data/*.parquet"))) for t in "tu"] == [2, 1]
