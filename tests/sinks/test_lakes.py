"""What only the lake sinks do."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from pyiceberg.table import StaticTable

from airflow_provider_pglogical import IcebergSink, PglogicalError, Table
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.sinks.iceberg.arrow.writer import ArrowWriter
from airflow_provider_pglogical.sinks.iceberg.sql import editing
from airflow_provider_pglogical.sinks.iceberg.sql.table import IcebergTable
from airflow_provider_pglogical.sinks.lake import compaction, upkeep
from tests.sinks.test_contract import SWAP, TOASTED, forget_receipts
from tests.support import oracle
from tests.support.dying import Killed
from tests.support.leaks import files_with


def jdbc_sink(rig, **options):
    catalog = {"type": "jdbc", "uri": f"jdbc:postgresql://127.0.0.1:{rig.server.port}/postgres"}
    return IcebergSink(
        warehouse=str(rig.folder / "lake"), catalog=catalog, conn_id="jdbc", **options
    )


def jdbc_table(rig, name):
    query = (
        "SELECT metadata_location FROM iceberg_tables WHERE (catalog_name, table_name) = (%s, %s)"
    )
    return StaticTable.from_metadata(rig.server.query(query, rig.name, name)[0][0])


def expire_everything(rig):
    later = (datetime.now(UTC) + timedelta(days=2)).strftime("%F %T")
    rig.lake_sql(
        "CALL lake.system.rewrite_data_files('public.t', options => map('rewrite-all', 'true'))",
        f"CALL lake.system.expire_snapshots('public.t', TIMESTAMP '{later}')",
    )


@pytest.mark.parametrize("sink", ["iceberg", pytest.param("iceberg-sql", marks=pytest.mark.slow)])
@pytest.mark.no_spark
def test_partitioning_properties_and_routine_compaction(make_rig, sink):
    rig = make_rig(sinks=[sink])
    properties = {"write.merge.mode": "copy-on-write", "history.expire.max-snapshot-age-ms": "1"}
    table = Table("t", partition_by=["day(at)", "bucket(2, id)"], properties=properties)
    rig.configure(tables=[table], compact_every=7)
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, at timestamptz DEFAULT '2030-01-01 12:00+00')")
    assert [str(field.transform) for field in rig.iceberg("t").spec().fields] == [
        "day",
        "bucket[2]",
    ]
    for first in range(0, 50, 10):
        rig.sync(f"INSERT INTO t SELECT generate_series({first}, {first} + 9)")
    assert len(rig.iceberg("t").scan().plan_files()) == 10
    rig.check("DELETE FROM t WHERE id = 1")
    compacted = rig.iceberg("t")
    assert [task.delete_files for task in compacted.scan().plan_files()] == [set(), set()]
    assert len(compacted.snapshots()) == 1
    assert not rig.check("DELETE FROM t WHERE id = 2")["public.t"].loaded


@pytest.mark.no_spark
def test_an_apply_merges_a_crowd_of_files_unless_compaction_is_left_to_the_user(rig, monkeypatch):
    monkeypatch.setattr(compaction, "_CROWD", 2)
    monkeypatch.setattr(upkeep, "MERGE_EVERY", 1)
    rig.configure(compact_every=None)
    rig.sync("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    for key, (compact_every, files) in enumerate([(None, 2), (100, 1)], 2):
        rig.configure(compact_every=compact_every)
        rig.capture(f"INSERT INTO t VALUES ({key})")
        rig.apply()
        assert len(rig.iceberg("t").scan().plan_files()) == files
    rig.assert_equal()


@pytest.mark.slow
def test_the_watermark_outlives_other_peoples_compaction_and_expiry(rig):
    rig.sync(TOASTED)
    rig.sync(SWAP)
    files = [file for task in rig.iceberg("t").scan().plan_files() for file in task.delete_files]
    assert {file.content.name for file in files} == {"POSITION_DELETES"}
    expire_everything(rig)
    forget_receipts(rig)
    assert rig.check() == {}


@pytest.mark.parametrize(
    ("step", "expire"),
    [
        ("publish", False),
        ("copy_watermark", True),
        pytest.param("copy_watermark", False, marks=pytest.mark.slow),
        pytest.param("drop_branch", False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("heir", ["arrow", pytest.param("spark", marks=pytest.mark.slow)])
def test_a_job_that_dies_within_a_commit_leaves_no_branch(
    make_rig, monkeypatch, step, expire, heir
):
    rig = make_rig(sinks=["iceberg-sql"])

    def die(*_):
        raise Killed

    rig.sync(TOASTED)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(IcebergTable, step, die)
        rig.sync(SWAP)
    assert len(rig.iceberg("t").refs()) == 2
    if expire:
        expire_everything(rig)
    rig.configure(sinks=[replace(rig.pipeline.sinks[0], writer=heir)])
    rig.check()
    assert list(rig.iceberg("t").refs()) == ["main"]


@pytest.mark.parametrize(
    ("step", "replaces"),
    [
        ("apply", False),
        *(pytest.param("writer_of", r, marks=pytest.mark.slow) for r in (False, True)),
    ],
)
def test_in_a_jdbc_catalog_a_stale_job_leaves_newer_work_in_place(rig, monkeypatch, step, replaces):
    rig.configure(sinks=[jdbc_sink(rig, name=rig.name, writer="spark")])
    rig.sync(TOASTED)
    if replaces:
        rig.configure(tables=[Table("t", column_types={"n": "bigint"}, partition_by=["n"])])
    first = rig.capture(SWAP)
    rig.capture("UPDATE t SET n = 7 WHERE id < 3")
    real = getattr(editing, step)

    def overtaken(*arguments, **options):
        monkeypatch.setattr(editing, step, real)
        rig.apply()
        return real(*arguments, **options)

    monkeypatch.setattr(editing, step, overtaken)
    assert rig.apply(end=first.end.lsn).tables == {}
    table = jdbc_table(rig, "t")
    with rig.connect() as source:
        oracle.assert_lake_equal(source, table.scan().to_arrow(), ("public", "t"))
    assert list(table.refs()) == ["main"]


@pytest.mark.slow
def test_in_a_jdbc_catalog_the_sql_writer_changes_a_table_in_place_or_not_at_all(rig):
    sink = jdbc_sink(rig, name=rig.name, writer="spark")
    rig.configure(sinks=[sink], tables=[Table("t", partition_by=["bucket(2, id)"])])
    rig.sync(TOASTED)

    def assert_equal(*names):
        with rig.connect() as source:
            rows = jdbc_table(rig, "t").scan().to_arrow()
            oracle.assert_lake_equal(source, rows, ("public", "t"), names=list(names))
        assert rows.column_names == [*names, "_cdc_rescued"]

    table = Table("t", partition_by=["day(ts)"], exclude_columns=["big"])
    rig.configure(tables=[table])
    rig.sync("ALTER TABLE t ADD ts date DEFAULT '2030-01-01'; ALTER TABLE t RENAME id TO key")
    assert_equal("key", "n", "ts")
    assert [field.name for field in jdbc_table(rig, "t").spec().fields] == ["ts_day"]
    assert files_with(rig.folder, "11111111111111111111") == []
    rig.configure(tables=[replace(table, column_types={"n": "string"})])
    with pytest.raises(
        PglogicalError, match=r"'n' .* from int to string.*Arrow writer for one run"
    ):
        rig.sync()
    assert jdbc_table(rig, "t").scan().to_arrow()["n"].to_pylist() == [0] * 9
    rig.configure(sinks=[replace(sink, writer="arrow")])
    rig.sync()
    assert jdbc_table(rig, "t").scan().to_arrow()["n"].to_pylist() == ["0"] * 9


@pytest.mark.parametrize("writer", ["arrow", pytest.param("spark", marks=pytest.mark.slow)])
def test_two_sinks_share_a_jdbc_catalog(rig, writer):
    mirror = jdbc_sink(rig, writer=writer)
    mirror = replace(mirror, catalog={**mirror.catalog, "catalog-name": rig.name}, tables=["t"])
    rig.configure(sinks=[mirror, replace(mirror, name="others", tables=["u"], writer="arrow")])
    rig.sync(TOASTED + "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1)")
    assert [len(jdbc_table(rig, name).scan().to_arrow()) for name in "tu"] == [9, 1]
    with pytest.raises(PglogicalError, match="may only have letters"):
        replace(mirror, catalog={**mirror.catalog, "catalog-name": "a.b"})


def test_someone_elses_table_is_not_overwritten(rig):
    (rig.folder / "lake/public").mkdir(parents=True)
    rig.lake_sql("CREATE TABLE t USING iceberg AS SELECT 1 AS theirs")
    with pytest.raises(PglogicalError, match="holds rows that no pipeline wrote"):
        rig.sync(TOASTED)
    assert rig.rows("t").to_pylist() == [{"theirs": 1}]


def test_nor_is_one_that_a_history_would_take(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.target("CREATE TABLE t_history AS SELECT 1 AS theirs")
    rig.configure(sinks=[replace(rig.pipeline.sinks[0], mode="history")])
    with pytest.raises(PglogicalError, match="holds rows that no pipeline wrote"):
        rig.sync(TOASTED)
    assert rig.target("SELECT * FROM t_history") == [(1,)]


@pytest.mark.no_spark
def test_a_sink_that_is_down_holds_up_neither_the_slot_nor_the_others(make_rig):
    rig = make_rig(sinks=["postgres", "iceberg"])
    rig.sync(TOASTED)
    rig.server.query(f"ALTER DATABASE {rig.name}_target CONNECTION LIMIT 0")
    rig.server.query(f"CREATE ROLE {rig.name} LOGIN")
    working, rig.uris["target"] = rig.uris["target"], rig.server.uri(f"{rig.name}_target", rig.name)
    with pytest.raises(TransientError, match=r"^sink postgres: Could not connect"):
        rig.sync(SWAP)
    assert rig.confirmed() == rig.log.head().end.lsn
    assert rig.rows("t").sort_by("id")["big"][0].as_py()[0] == "2"
    rig.uris["target"] = working
    rig.check()


@pytest.mark.slow
def test_of_200_tables_only_those_that_changed_are_looked_at(rig, monkeypatch):
    names = [f"t{number}" for number in range(200)]
    rig.sync("".join(f"CREATE TABLE {name} (id int PRIMARY KEY);" for name in names))
    assert len(rig.check("".join(f"INSERT INTO {name} VALUES (1);" for name in names))) == 200
    assert rig.launcher.jobs == 2
    looked, watermark = set(), ArrowWriter.watermark
    monkeypatch.setattr(ArrowWriter, "watermark", lambda *a: (looked.add(a[1]), watermark(*a))[1])
    rig.check("".join(f"DELETE FROM {name};" for name in names[:5]))
    assert looked == {f"_cdc.{rig.name}_versions", *(f"public.{name}" for name in names[:5])}
