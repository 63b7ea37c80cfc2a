"""The server sends a bytea as hex digits, but it counts by its bytes against the limit on a row."""

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput
from airflow_provider_pglogical.postgres import copy
from tests.source.helpers import run

ROW = "INSERT INTO t VALUES ({}, convert_to(repeat('x', {}), 'UTF8'));"


@pytest.mark.parametrize(("plugin", "transport"), [(PgOutput, "sql"), (PgLogical, "stream")])
def test_a_bytea_counts_once(make_rig, monkeypatch, plugin, transport):
    monkeypatch.setattr(copy, "BATCH_BYTES", 40_000)  # a row that is too large must end its batch
    monkeypatch.setattr(copy, "MAX_ROW_BYTES", 50_000)
    rig = make_rig(sinks=[], plugin=plugin(), transport=transport)
    assert run(rig, "CREATE TABLE t (id int PRIMARY KEY, b bytea);" + ROW.format(1, 49_000)) == {
        "t"
    }
    assert run(rig, ROW.format(2, 49_000)) == set()
    for size in (51_000, 120_000):
        rig.capture("DELETE FROM t WHERE id = 3;" + ROW.format(3, size))
        assert f"A row of {size + 4:,} bytes exceeds" in rig.snapshot().failures["public.t"].message
    inserts = [each["new"] for each in rig.changes() if each["operation"] == "insert"]
    assert [(each["id"], len(each["b"])) for each in inserts] == [("2", 98_002)]
