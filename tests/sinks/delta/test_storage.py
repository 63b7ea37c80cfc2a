"""Delta tables on object storage, which take a storage connection and nothing else."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from airflow_provider_pglogical import DeltaSink, Table
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.delta.log import DeltaLog
from dev import services
from tests.sinks.delta.test_writer import VECTORS
from tests.sinks.test_contract import SWAP, TOASTED
from tests.support import delta
from tests.support.leaks import files_with
from tests.test_credentials import One

pytestmark = pytest.mark.slow


def download(rig):
    """To where the rig reads Delta tables."""
    store = Store(rig.pipeline.sinks[0].warehouse, rig.storage_options)
    shutil.rmtree(rig.folder / "delta", ignore_errors=True)
    for path in store.list():
        (file := rig.folder / "delta" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(store.get(path))


@pytest.fixture(params=["s3", "az"])
def rig(request, make_rig, tmp_path):
    with (services.s3 if request.param == "s3" else services.azurite)(tmp_path) as access:
        sink = DeltaSink(warehouse=f"{request.param}://lake/delta")
        if request.param == "s3":  # the pipeline's connection, and then the sink's own
            rig = make_rig(sinks=[sink], log_uri="s3://lake/log", storage_conn_id="storage")
        else:
            rig = make_rig(sinks=[replace(sink, storage_conn_id="storage")])
            access = One("wasb", {"connection_string": access}).storage("c")
        rig.storage_options = access
        yield rig


def test_a_table_is_written_maintained_and_erased(rig):
    properties = VECTORS | {"delta.checkpointInterval": "2"}
    rig.configure(tables=[Table("t", properties=properties)], compact_every=3)
    for script in (TOASTED, SWAP, "DELETE FROM t WHERE id = 5", "UPDATE t SET n = 1 WHERE id = 7"):
        rig.sync(script)
    download(rig)
    rig.assert_equal()
    assert "OPTIMIZE" in [commit["operation"] for commit in rig.delta("t").history()]
    jobs = rig.launcher.jobs
    assert (rig.sync(), rig.launcher.jobs) == ({}, jobs)

    assert files_with(rig.folder / "delta", "1" * 30)
    rig.configure(tables=[Table("t", properties=properties, exclude_columns=["big"])])
    rig.sync()
    download(rig)
    rig.assert_equal(names=["id", "n"])
    assert files_with(rig.folder / "delta", "1" * 30) == []


def test_two_jobs_that_race_for_each_entry_lose_nothing(rig, monkeypatch):
    rig.configure(compact_every=None)
    rig.sync(
        "CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (0)"
    )
    append, lost, contested = DeltaLog.append, [], []
    barrier = threading.Barrier(2, timeout=60)

    def at_once(log, base, actions):
        if not log.table.uri.endswith("public/t"):
            return append(log, base, actions)
        if base.version in contested:
            barrier.wait()
        if (made := append(log, base, actions)) is None:
            lost.append(base.version)
        return made

    monkeypatch.setattr(DeltaLog, "append", at_once)
    for _ in range(3):
        log = DeltaLog(Store(rig.pipeline.sinks[0].warehouse, rig.storage_options), "public.t")
        contested.append(log.latest().version)
        scripts = ("INSERT INTO t VALUES (1), (1)", "UPDATE t SET n = n + 1")
        ends = [rig.capture(script).end.lsn for script in scripts]
        with ThreadPoolExecutor(2) as jobs:
            list(jobs.map(lambda end: rig.apply(end=end), ends))
    assert lost == contested
    download(rig)
    rig.assert_equal()
    numbers = [entry["txn"][0]["version"] for entry in delta.entries(rig.folder / "delta/public/t")]
    assert numbers == list(range(1, len(numbers) + 1))
