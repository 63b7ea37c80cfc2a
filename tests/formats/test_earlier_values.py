"""Lake tables of formats 1 and 2 have strings for numerics, and NULL for rescued values."""

from dataclasses import replace
from datetime import date
from decimal import Decimal

import pytest

from airflow_provider_pglogical import Table
from airflow_provider_pglogical.plan.lake_columns import lake_layout
from airflow_provider_pglogical.plan.modes import mirror
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.steps import check, sync, verify
from tests.support.modes import Reconciled

pytestmark = pytest.mark.slow

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, n numeric, until date, share numeric);
    INSERT INTO t VALUES (1, 1.50, 'infinity', 1 / 3.0), (2, 2, '2020-01-02', 1), (3, 3, 'infinity', 1);
    CREATE TABLE keyless (n numeric, until date); ALTER TABLE keyless REPLICA IDENTITY FULL;
    INSERT INTO keyless VALUES (1, 'infinity'), (1, 'infinity'), (1, 'infinity'), (2, NULL);
"""


def as_in_format_1(patch):
    def layout(*arguments):
        now = lake_layout(*arguments)
        fields = (
            replace(
                field,
                type="string" if field.type == "decimal(38,18)" else field.type,
                natural=False,
                base_oid=oids.TEXT,
            )
            for field in now.fields
        )
        return replace(now, fields=tuple(fields), nearest=False)

    patch.setattr(mirror, "lake_layout", layout)


def put_nulls(sinks, schema, table, *columns):
    for column in columns:
        if sinks.kind == "delta":
            is_rescued = {"until": "until > '9000-01-01'", "share": "share < 1"}[column]
            sinks.rig.delta(table, schema).update({column: "NULL"}, predicate=is_rescued)
        else:
            update = f"SET {column} = NULL WHERE map_contains_key(_cdc_rescued, '{column}')"
            sinks.rig.lake_sql(f"UPDATE {schema}.{table} {update}")
    assert sinks.rig.rows(table, schema)["until"].null_count >= 2


@pytest.mark.parametrize("kind", ["iceberg", "iceberg-sql", "delta"])
def test_a_mirror_gets_the_nearest_values_and_keeps_its_types(make_rig, monkeypatch, caplog, kind):
    options = [Table("t", column_types={"share": "decimal(38,9)"}), "keyless"]
    sinks = Reconciled(make_rig, kind, "mirror", tables=options)
    rig = sinks.rig
    with monkeypatch.context() as patch:
        as_in_format_1(patch)
        rig.sync(TABLES)
    put_nulls(sinks, "public", "t", "until", "share")
    put_nulls(sinks, "public", "keyless", "until")

    report = rig.check("DELETE FROM keyless WHERE ctid = (SELECT min(ctid) FROM keyless)")
    assert not any(table.loaded for table in report.values())
    first = min(rig.rows("t").to_pylist(), key=lambda row: row["id"])
    assert (first["n"], first["until"], first["share"]) == (
        "1.50",
        date.max,
        Decimal("0.333333333"),
    )
    if kind != "iceberg":
        return

    rig.sync("ALTER TABLE t RENAME n TO amount; ALTER TABLE t ADD later numeric DEFAULT 2.5")
    rig.apply(repair=True)
    sync.resnapshot(rig.bound)
    first = min(rig.rows("t").to_pylist(), key=lambda row: row["id"])
    assert (first["amount"], first["later"]) == ("1.50", Decimal("2.5"))
    assert not verify.findings(verify.verify(rig.bound))

    assert not check.check(rig.bound)
    assert "Table('public.t', column_types={'amount': 'decimal(38,18)'})" in caplog.text
    rig.configure(type_map={"numeric": "decimal(38,18)"})
    rig.check()
    assert max(rig.rows("t")["amount"].to_pylist()) == 3


def test_a_history_gets_the_nearest_values_without_a_version(make_rig, monkeypatch):
    sinks = Reconciled(make_rig, "iceberg", "history", "soft", tables=["t"])
    rig = sinks.rig
    with monkeypatch.context() as patch:
        as_in_format_1(patch)
        rig.sync(TABLES)
        rig.sync("DELETE FROM t WHERE id = 3")
    put_nulls(sinks, "public", "t_history", "until")
    put_nulls(sinks, "soft", "t", "until")
    versions = sinks.show("history", "t", "id", "n", "until", "_cdc_ended_by")
    synced = rig.rows("t", "soft").sort_by("id")["_cdc_synced_at"].to_pylist()

    rig.sql("UPDATE t SET id = id")
    sync.resnapshot(rig.bound)
    assert sinks.show("history", "t", "id", "n", "until", "_cdc_ended_by") == versions
    for rows in (rig.rows("t_history").sort_by("id"), rig.rows("t", "soft").sort_by("id")):
        assert rows["until"].to_pylist() == [date.max, date(2020, 1, 2), date.max]
        assert rows["n"].to_pylist() == ["1.50", "2", "3"]
    assert rows["_cdc_synced_at"][2].as_py() > synced[2]
    assert not verify.findings(verify.verify(rig.bound))
