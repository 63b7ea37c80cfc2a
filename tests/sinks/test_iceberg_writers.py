"""The Arrow writer and the SQL writer: how one is chosen, and that each reads the other's tables."""

import logging
import os
import runpy
import sys
import time
import uuid
from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa
import pytest

from airflow_provider_pglogical import PglogicalError, Table
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.log import retention
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.sinks.iceberg import arrow, choice
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import IcebergFiles
from airflow_provider_pglogical.sinks.iceberg.arrow.folder_catalog import FolderCatalog
from airflow_provider_pglogical.sinks.iceberg.arrow.writer import ArrowWriter
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.iceberg.sql.spool import SharedSpool
from airflow_provider_pglogical.spark.versions import Versions
from dev.lake import iceberg_version
from tests.sinks.test_contract import SWAP, TOASTED
from tests.support.duck import duckdb_with_iceberg
from tests.support.modes import Reconciled
from tests.support.spark import WithoutSpark

CHANGES = f"{SWAP} UPDATE t SET n = n + 1 WHERE id % 3 = 0; DELETE FROM t WHERE id = (SELECT max(id) FROM t)"
TOTALS = "SELECT count(*), sum(id * n), sum(id * length(big)), min(left(big, 1) || id) FROM {}"


def use(rig, writer):
    rig.configure(sinks=[replace(rig.pipeline.sinks[0], writer=writer)])


@pytest.mark.no_spark
def test_each_writer_carries_on_from_the_other_and_every_engine_reads_the_result(rig):
    rig.configure(tables=[Table("t", partition_by=["bucket(2, id)"])])
    rig.sync(TOASTED)
    for writer, ddl in [("spark", "ADD x date"), ("arrow", "RENAME x TO y"), ("arrow", "DROP y")]:
        use(rig, writer)
        assert not rig.check(f"ALTER TABLE t {ddl}; {CHANGES}")["public.t"].loaded
    expected = rig.query(TOTALS.format("t"))
    assert [tuple(row) for row in rig.lake_sql(TOTALS.format("t"))] == expected
    with duckdb_with_iceberg(rig.folder) as duck:
        scan = f"iceberg_scan('{rig.folder}/lake/public/t')"
        assert duck.sql(TOTALS.format(scan)).fetchall() == expected


def test_a_window_is_one_commit_per_table_and_one_spark_job_for_all(rig, monkeypatch):
    names = [f"t{number}" for number in range(12)]
    rig.sync(
        "".join(
            f"CREATE TABLE {t} AS SELECT 1 id; ALTER TABLE {t} ADD PRIMARY KEY (id);" for t in names
        )
    )
    use(rig, "arrow")
    context = rig.spark().sparkContext
    context.setJobGroup(rig.name, "the window")
    rig.sync("".join(f"ALTER TABLE {t} ADD v int; UPDATE {t} SET v = 1;" for t in names))
    assert len(context.statusTracker().getJobIdsForGroup(rig.name)) == 1
    assert {iceberg_version(rig.folder / "lake/public" / name) for name in names} == {2}
    rig.assert_equal()


@pytest.mark.no_spark
def test_a_table_that_the_arrow_writer_cannot_write_is_left_to_the_other(rig, caplog):
    caplog.set_level(logging.INFO)
    rig.configure(tables=["public.*", Table("t", properties={"write.format.default": "avro"})])
    use(rig, "arrow")
    with pytest.raises(PglogicalError, match=r"write\.format\.default=avro.*writer='auto'"):
        rig.sync(TOASTED + "CREATE TABLE plain (id int PRIMARY KEY)")
    rig.assert_equal("plain")
    use(rig, "auto")
    rig.sync(CHANGES)
    assert "public.t is left to the SQL writer, since it has write.format" in caplog.text
    assert [tuple(row) for row in rig.lake_sql(TOTALS.format("t"))] == rig.query(TOTALS.format("t"))


@pytest.mark.no_spark
def test_maintenance_deletes_expired_files_and_old_orphans_only(rig):
    rig.sync(TOASTED)
    tagged = rig.iceberg("t").current_snapshot().snapshot_id
    rig.lake_sql("ALTER TABLE t CREATE TAG kept")
    data = rig.folder / "lake/public/t/data"
    old, young = (data / f"{uuid.uuid4()}.parquet" for _ in range(2))
    theirs = data / "theirs.parquet"
    for file, days in ((old, 4), (young, 1), (theirs, 4)):
        file.touch()
        os.utime(file, (time.time() - days * 86_400,) * 2)
    rig.sync(CHANGES)
    table = Table("t", properties={"history.expire.max-snapshot-age-ms": "1"})
    rig.configure(tables=[table], compact_every=1)
    rig.check(CHANGES)
    table = rig.iceberg("t")
    assert len(table.snapshots()) == 2
    assert table.scan(snapshot_id=tagged).to_arrow()["n"].to_pylist() == [0] * 9
    assert [file.exists() for file in (old, young, theirs)] == [False, True, True]
    assert len(list(data.glob("*.parquet"))) == 4  # with the tag's and the compacted one


def test_the_sql_writers_rows_are_encrypted_and_those_of_a_killed_job_are_swept(rig):
    rig.start(TOASTED)
    before, spool = rig.files(), SharedSpool(rig.log.store)
    rows = pa.record_batch({"ssn": ["a secret value"]})
    file = spool.write([rows])
    assert b"secret" not in rig.log.store.get(file.path)
    retention.sweep(rig.log)
    assert list(spool.read([file])) == [rows]
    os.utime(rig.folder / "log" / file.path, (time.time() - 4 * 86_400,) * 2)
    retention.sweep(rig.log)
    assert rig.files() <= before
    with pytest.raises(TransientError, match="is gone"):
        list(spool.read([file]))


@pytest.mark.parametrize(
    ("module", "advice"),
    [
        (None, "lacks the module pyiceberg. Install its package"),
        (SimpleNamespace(__version__="0.9.1"), "has PyIceberg 0.9.1, and the Arrow writer needs"),
    ],
)
def test_a_node_without_a_fit_pyiceberg_is_told_what_to_install(monkeypatch, module, advice):
    monkeypatch.delitem(sys.modules, "pyiceberg", raising=False)
    if module:
        monkeypatch.setitem(sys.modules, "pyiceberg", module)
    with monkeypatch.context() as node, pytest.raises((ImportError, PglogicalError)) as caught:
        node.setattr(sys, "path", [])
        runpy.run_path(arrow.__file__)
    outcome = failure(caught.value)
    assert advice in outcome.message
    assert not outcome.transient


@pytest.mark.slow
def test_the_sql_writer_finds_rows_by_a_composite_key_of_any_name(make_rig):
    lake = Reconciled(make_rig, "iceberg-sql", "history")
    lake.rig.sync("""
        CREATE TABLE t ("a.b`" text, d date, "v.w" numeric(5,2), f float8[], PRIMARY KEY ("a.b`", d));
        INSERT INTO t VALUES ('x', '2020-01-01', 'NaN', '{1,NaN}'), ('y', '2020-01-01', 1, NULL);
    """)
    lake.rig.sync("""UPDATE t SET f = '{2}' WHERE "a.b`" = 'x'""")
    versions = lake.show("history", "t", "a.b`", "v.w", "_cdc_ended_by")
    assert versions == ["x NaN update", "x NaN -", "y 1.00 -"]


@pytest.mark.no_spark
def test_a_table_is_left_to_the_other_writer_for_what_only_a_task_finds(rig, monkeypatch, caplog):
    """A second Arrow writer stands in for the SQL writer, which would take a JVM."""

    def open_other(_, sink, *more):
        monkeypatch.setattr(IcebergFiles, "sources", sources)
        return ArrowWriter(InProcess(), FolderCatalog(sink.location))

    def imported(*_):
        raise UnsupportedError("one of its files was imported")

    caplog.set_level(logging.INFO)
    rig.sync(TOASTED)
    sources, rig.launcher = IcebergFiles.sources, WithoutSpark(rig.spark)
    monkeypatch.setattr(Versions, "named", lambda _: {})  # so that only this table is scanned
    monkeypatch.setattr(IcebergFiles, "sources", imported)
    monkeypatch.setattr(choice, "SqlWriter", open_other)
    monkeypatch.setattr(choice.session, "of", lambda _: None)
    assert not rig.check(CHANGES)["public.t"].loaded
    assert "public.t is left to the SQL writer, since one of its files was imported" in caplog.text
