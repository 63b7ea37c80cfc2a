"""Any `partition_by`, and any change of it, leaves a table that can be written."""

import re
from dataclasses import replace

import pytest

from airflow_provider_pglogical import PglogicalError, Table
from airflow_provider_pglogical.sinks.delta import partitions
from airflow_provider_pglogical.sinks.delta.writer import DeltaWriter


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


@pytest.mark.slow
def test_delta_gives_up_a_partition_column_that_would_lose_a_value(make_rig, caplog):
    rig = make_rig(sinks=["delta"], compact_every=None)
    rig.configure(tables=[Table("t", partition_by=["e", "h", "l", "b", "a", "k k"])])
    rig.check("""
        CREATE TABLE t (id int PRIMARY KEY, e text, h text, l text, b bytea, a int[], "k k" text);
        INSERT INTO t VALUES (1, 'x', '__HIVE_DEFAULT_PARTITION__', repeat('/', 85), '\\xff', '{1}', repeat('/', 82));
    """)
    assert rig.delta("t").metadata().partition_columns == ["e", "k_x20k"]
    rig.check("UPDATE t SET e = ''; ALTER TABLE t ADD times timestamp[]")
    assert rig.delta("t").metadata().partition_columns == ["k_x20k"]
    assert "public.t is not partitioned by 'e'" in caplog.text


@pytest.mark.slow
def test_a_delta_table_in_which_release_1_lost_a_value_is_loaded_again(make_rig, monkeypatch):
    rig = make_rig(sinks=["delta"], tables=[Table("t", partition_by=["r"])])
    write = DeltaWriter.write
    with monkeypatch.context() as patch:
        patch.setattr(partitions, "unfit", lambda *_: [])
        patch.setattr(
            DeltaWriter,
            "write",
            lambda self, w: write(self, replace(w, watermark=replace(w.watermark, format=1))),
        )
        rig.sync("CREATE TABLE t (id int PRIMARY KEY, r text); INSERT INTO t VALUES (1, '')")
    assert rig.rows("t")["r"].to_pylist() == [None]
    assert rig.check("INSERT INTO t VALUES (2, 'x')")["public.t"].loaded
    assert not rig.check("ALTER TABLE t ADD n int; UPDATE t SET n = 1")["public.t"].loaded
    rig.configure(tables=[Table("t", column_types={"r": "timestamp_ntz"})])
    rig.check("UPDATE t SET r = '2020-01-01 00:00:00'")
