"""A lake's files reach the disk, those of a failed write go, and other people's stay."""

import errno
import os
import shutil
import time
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_pglogical import Table
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.sinks.iceberg.arrow.folder_catalog import FolderTable
from airflow_provider_pglogical.sinks.iceberg.sql.table import IcebergTable
from tests.sinks.test_contract import SWAP, TOASTED
from tests.support.spark import WithoutSpark

pytestmark = pytest.mark.no_spark
LAKES = ["iceberg", "delta", pytest.param("iceberg-sql", marks=pytest.mark.slow)]
NAMES = {  # as each writer gives them
    "iceberg": "data/{}.parquet",
    "iceberg-sql": "data/00000-7-{}-0-00001.parquet",
    "delta": "part-00000-{}-c000.snappy.parquet",
}


def folder_of(rig, kind):
    return rig.folder / ("delta" if kind == "delta" else "lake") / "public/t"


def files_of(folder):
    return {file for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("kind", LAKES)
def test_maintenance_deletes_our_old_orphans_and_nobody_elses_files(make_rig, kind):
    rig = make_rig(sinks=[kind])
    rig.sync(TOASTED)
    folder = folder_of(rig, kind)
    rows = next(file for file in folder.rglob("*.parquet") if "_delta_log" not in file.parts)
    old, young, alike = (folder / NAMES[kind].format(uuid.uuid4()) for _ in range(3))
    copies = [old, young, rows.with_name("export.parquet"), folder / "backup" / rows.name]
    (folder / "backup").mkdir()
    for copy in copies:
        shutil.copy(rows, copy)
    pq.write_table(pa.table({"theirs": [1]}), alike)
    (notes := rows.with_name("notes.avro")).write_text("theirs")
    planted = [*copies, alike, notes]
    for file in planted:
        os.utime(file, (time.time() - (1 if file == young else 30) * 86_400,) * 2)
    rig.configure(compact_every=1)
    rig.check(SWAP)
    assert [file for file in planted if not file.exists()] == [old]


@pytest.mark.parametrize("kind", LAKES)
def test_every_file_is_flushed_before_the_receipt(make_rig, kind, monkeypatch):
    rig, flushed, fsync, publish = make_rig(sinks=[kind]), set(), os.fsync, FolderTable.publish

    def recorded(descriptor):
        flushed.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def unflushed():
        files = files_of(folder_of(rig, kind))
        paths = files | {parent for file in files for parent in file.parents[:4]}
        return [p for p in paths if p.stat().st_ino not in flushed and p.is_relative_to(rig.folder)]

    def checked(table, staged):
        assert unflushed() == []
        publish(table, staged)

    monkeypatch.setattr(os, "fsync", recorded)
    monkeypatch.setattr(FolderTable, "publish", checked)
    rig.launcher = WithoutSpark(rig.spark)  # in this process, the calls of tasks can be seen
    for script in (TOASTED, SWAP):
        rig.check(script)
        assert unflushed() == []


def test_a_write_that_fails_names_its_file_and_leaves_none(rig):
    rig.sync(TOASTED)
    before = files_of(folder := folder_of(rig, "iceberg"))
    (blocked := rig.folder / "blocked").touch()  # so the manifests fail, after the data files
    rig.configure(tables=[Table("t", properties={"write.metadata.path": f"{blocked}/metadata"})])
    with pytest.raises(TransientError, match=f"Could not write {blocked}/metadata/.* not full"):
        rig.sync(SWAP)
    assert files_of(folder) == before
    blocked.unlink()
    rig.check()


@pytest.mark.slow
def test_a_full_disk_under_the_sql_writer(make_rig, monkeypatch):
    rig = make_rig(sinks=[kind := "iceberg-sql"])
    rig.sync(TOASTED)
    before = files_of(folder := folder_of(rig, kind))

    def fill_up(*_):
        (folder / NAMES[kind].format(uuid.uuid4())).write_bytes(b"PAR1, and no more")
        raise RuntimeError(f"java.io.IOException: {os.strerror(errno.ENOSPC)}")

    with monkeypatch.context() as patch:
        patch.setattr(IcebergTable, "branch", fill_up)
        with pytest.raises(TransientError, match=f"Could not write {folder}: No space left"):
            rig.sync(SWAP)
    assert files_of(folder) == before
    rig.check()
