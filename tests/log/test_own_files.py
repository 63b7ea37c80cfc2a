"""The pipeline deletes only what it wrote, and only once it knows that nothing names it."""

import os
from datetime import timedelta

import obstore
import pytest
from obstore.exceptions import AlreadyExistsError

from airflow_provider_pglogical import DeltaSink, IcebergSink, PglogicalError
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import store
from airflow_provider_pglogical.steps import drop, maintain, setup
from airflow_provider_pglogical.steps.check import check

TABLE = "CREATE TABLE t (id serial PRIMARY KEY);"
INSERT = "INSERT INTO t DEFAULT VALUES;"
FOLDERS = """
    tmp jobs data runs bases attempts receipts announced segments floor declarations definitions
    indexes
"""
FOREIGN = {
    f"{folder}/{name}" for folder in FOLDERS.split() for name in ("2024.json", "a/" + "b" * 32)
}


def test_other_peoples_files_outlive_maintenance_and_drop(make_rig):
    rig = make_rig(sinks=[], retention=timedelta(microseconds=1))
    for path in FOREIGN:
        rig.log.store.put(path, b"{}")
        os.utime(rig.folder / "log" / path, (0, 0))
    (rig.folder / "log/data/empty").mkdir()
    rig.sync(TABLE)
    rig.sync()
    assert rig.log.floor()
    drop.drop(rig.bound)
    assert rig.files() == FOREIGN
    assert {path.name for path in rig.folder.glob("log/data/*")} == {"2024.json", "a", "empty"}


def test_a_new_log_overwrites_nothing(rig):
    rig.sql(TABLE)
    rig.log.store.put("agreement.json", b"{}")
    assert "agreement.json is someone else's file" in check(rig.bound)[0]
    with pytest.raises(PglogicalError, match="a folder of its own"):
        setup.create(rig.bound)
    assert rig.files() == {"agreement.json"}


def test_locations_that_would_delete_each_others_files(rig):
    lake = rig.pipeline.sinks[0].warehouse
    with pytest.raises(PglogicalError, match="Give each its own warehouse"):
        rig.configure(
            sinks=[IcebergSink(warehouse=lake), DeltaSink(warehouse=f"file://{lake}/x/../")]
        )
    rig.sync(TABLE)
    inside = DeltaSink(warehouse=f"{lake}/public/t/delta")
    rig.configure(sinks=[rig.pipeline.sinks[0], inside], compact_every=1)
    assert f"public.t: Its folder in sink iceberg holds {inside.warehouse}" in check(rig.bound)[0]
    report = maintain.maintain(rig.bound)
    assert (list(report.failures), report.compacted) == (["public.t in iceberg"], {})
    beside = DeltaSink(warehouse=lake, namespace="public")
    rig.configure(sinks=[rig.pipeline.sinks[0], beside])
    assert "public.t: Its folder in sink delta holds a table of sink iceberg" in check(rig.bound)[0]
    assert "a table of sink delta" in str(maintain.maintain(rig.bound).failures)
    rig.configure(sinks=rig.pipeline.sinks[:1], name="other", log_uri=f"{lake}/public/t/log")
    with pytest.raises(PglogicalError, match="whose files its maintenance would delete"):
        setup.create(rig.bound)


@pytest.mark.parametrize("write", [store.Store.create, store.Store.put])
def test_a_conflict_with_a_write_that_has_not_landed_is_tried_again(monkeypatch, write):
    def conflict(*arguments, real=obstore.put, **options):
        monkeypatch.setattr(obstore, "put", real)
        raise AlreadyExistsError("409 ConditionalRequestConflict")

    monkeypatch.setattr(obstore, "put", conflict)
    memory = store.Store("memory:///")
    assert write(memory, "file", b"ours") is not False
    assert (memory.create("file", b"theirs"), memory.get("file")) == (False, b"ours")


def test_a_manifest_that_lands_after_its_capture_gave_up_has_its_data(make_rig, monkeypatch):
    rig, late = make_rig(sinks=[]), []
    rig.start(TABLE)

    def conflict(root, path, data, real=store._write_durably, **options):
        if path.startswith("segments/"):
            late.append((path, data))
            raise FileExistsError
        real(root, path, data, **options)

    with monkeypatch.context() as patch, pytest.raises(TransientError, match="has not landed"):
        patch.setattr(store, "_write_durably", conflict)
        patch.setattr(store.Store._write.retry, "sleep", lambda _: None)
        rig.capture(INSERT)
    maintain.maintain(rig.bound)
    rig.log.store.create(*late[0])
    rig.sync()
    assert [change["new"] for change in rig.changes()] == [{"id": "1"}]
