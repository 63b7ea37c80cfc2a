"""`verify` finds the rows that a lake's statistics hide from filtered reads, and `repair` mends it."""

import pytest

from airflow_provider_pglogical.sinks.lake import parquet
from airflow_provider_pglogical.sinks.lake.files import Statistics
from airflow_provider_pglogical.steps import sync, verify
from tests.support.modes import Reconciled
from tests.support.tenants import Shards, tenant

pytestmark = pytest.mark.no_spark
TABLE = """
    CREATE TABLE t (
        id int PRIMARY KEY, note text, price numeric(9,2), rate real, due date, at timestamptz,
        seen timestamp, nothing int, tags int[]
    );
    INSERT INTO t SELECT n, n || repeat('é', 40), n, n / 10.0, date '2026-01-01' + n, at, at, NULL, '{1}'
    FROM generate_series(1, 3) n, LATERAL (SELECT timestamptz '2026-01-01' + n * interval '1.0005 s') _ (at);
"""


def sync_with_wrong_statistics(rig, script):
    """They are those of each file's first row, and in Delta they deny its NULLs."""
    right = parquet.statistics

    def of_first_row(column, length=None):
        return Statistics(*right(column[:1], length)[:2], nulls=0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "statistics", of_first_row)
        rig.sync(script)


@pytest.mark.parametrize("variant", ["mirror", "history"])
@pytest.mark.parametrize("kind", ["iceberg", "delta"])
def test_wrong_bounds_and_counts_are_named_by_column_and_mended(make_rig, kind, variant):
    tables = Reconciled(make_rig, kind, variant)
    rig = tables.rig
    sync_with_wrong_statistics(rig, TABLE)
    reports = verify.verify(rig.bound)
    hidden = reports[variant].tables["public.t"].hidden
    wanted = dict.fromkeys(["id", "note", "price", "rate", "due", "at", "seen"], 2)
    wanted |= {"nothing": 3} if kind == "delta" else {}
    assert {name: rows for name, rows in hidden.items() if "_cdc" not in name} == wanted
    (message,) = (each.message for each in verify.findings(reports).values())
    assert "hide rows from filtered reads: 2 rows by id, 2 rows by note" in message
    assert f"`airflow pglogical repair FILE --table public.t --sink {variant}`" in message

    before = tables.rows(variant, "t")
    sync.repair(rig.bound, variant, ["public.t"])
    assert not verify.findings(verify.verify(rig.bound))
    assert tables.rows(variant, "t") == before


def test_only_the_member_whose_files_are_wrong_is_named_and_written(make_rig):
    shards = Shards(make_rig, "iceberg", ["soft"])
    rig = shards.rig
    rig.sync(tenant("a"))
    right = {task.file.file_path for task in rig.iceberg("orders", "soft").scan().plan_files()}
    sync_with_wrong_statistics(rig, tenant("b"))
    assert list(verify.findings(verify.verify(rig.bound))) == ["tenant_b.orders in soft"]
    sync.repair(rig.bound, tables=["tenant_b.orders"])
    stored = rig.iceberg("orders", "soft")
    assert stored.scan("id = 3").to_arrow()["note"].sort().to_pylist() == ["a3", "b3"]
    assert right < {task.file.file_path for task in stored.scan().plan_files()}
