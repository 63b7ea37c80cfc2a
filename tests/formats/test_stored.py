"""What a release has stored opens whole, and the pipeline carries on from it."""

import json

import pytest

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log.formats import Base, Manifest
from airflow_provider_pglogical.log.indexing import StoredManifest
from airflow_provider_pglogical.log.receipts import Receipt
from airflow_provider_pglogical.steps import sync
from tests.formats import stored


def holds(read, written):
    """A field that has been renamed would be skipped without a word."""
    if isinstance(written, dict):
        return all(key in read and holds(read[key], value) for key, value in written.items())
    if isinstance(written, list):
        return all(holds(*pair) for pair in zip(read, written, strict=True))
    return read == written


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=pytest.mark.slow), 3])
def test_carrying_on_from_a_stored_log_and_sinks(make_rig, version):
    rig = make_rig(sinks=["postgres"])
    rig.sql("".join(stored.HISTORY))
    mirrors = stored.mirrors(rig.folder)

    def assert_equal(*operations):
        rig.configure(sinks=mirrors)
        rig.assert_equal()
        rig.configure(sinks=[stored.CHANGELOG, *mirrors])
        order = "_cdc_epoch, _cdc_commit_lsn, _cdc_position"
        found = rig.target(f"SELECT _cdc_operation FROM t_changes ORDER BY {order}")
        assert [row[0] for row in found] == ["update", "delete", "update", "insert", *operations]

    stored.restore(rig, stored.HERE / f"v{version}")
    assert len(rig.changes()) == 4
    manifest = Manifest if version == 1 else StoredManifest
    for folder, kind in {"segments": manifest, "bases": Base, "receipts": Receipt}.items():
        for path in rig.log.store.list(folder):
            body = json.loads(rig.log.store.get(path))["body"]
            assert holds(serialization.plain(rig.log.read(kind, path)), body), path

    # From the stored watermarks.
    for sink in rig.pipeline.sinks:
        rig.configure(sinks=[sink])
        report = rig.apply().tables["public.t"]
        assert (report.updates, report.inserts, report.loaded) == (1, 1, False)
    assert_equal()
    newest = rig.iceberg("t").current_snapshot().snapshot_id, rig.delta("t").version()
    for lake, number in zip(mirrors[1:], newest, strict=True):
        assert rig.rows("stored_versions", "_cdc", lake)["version"].to_pylist() == [number]

    # From the stored base.
    rig.target("DELETE FROM t")
    rig.configure(sinks=mirrors[:1])
    assert rig.apply(repair=True).tables["public.t"].loaded
    assert_equal()

    # The server that the log came from is gone, so capture goes on in a new epoch.
    sync.resnapshot(rig.bound)
    rig.capture("DELETE FROM t WHERE id = 1")
    rig.apply()
    assert rig.log.head().end.epoch == 2
    assert_equal("gap", "delete")
