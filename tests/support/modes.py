"""Sinks with `_cdc_*` columns, and their rows as text. Nothing here uses the product's code."""

from collections import Counter
from datetime import datetime

import pytest
from psycopg import sql

from airflow_provider_pglogical import DeltaSink, IcebergSink, PostgresSink

VARIANTS = {
    "history": {"mode": "history"},
    "soft": {"deletes": "soft", "namespace": "soft"},
    "metadata": {"metadata": True, "namespace": "metadata"},
}
_TIMES = ("_cdc_valid_from", "_cdc_valid_to", "_cdc_commit_time", "_cdc_synced_at")


def kinds(first, *others):
    """Run a test for each kind of sink. `make test` runs only the first."""
    slow = (pytest.param(kind, marks=pytest.mark.slow) for kind in others)
    return pytest.mark.parametrize("kind", [first, *slow])


class Reconciled:
    """One kind of sink on a rig, in some variants."""

    def __init__(self, make_rig, kind, *variants, **options):
        self.kind, self.rig = kind, make_rig(sinks=[kind], **options)
        self.use(*variants)

    def use(self, *variants, **options):
        self.rig.configure(sinks=[self.sink(each, **options) for each in variants])

    def sink(self, variant, **options):
        options = {"name": variant} | VARIANTS.get(variant, {}) | options
        if self.kind == "postgres":
            return PostgresSink(conn_id="target", **options)
        if self.kind == "delta":
            return DeltaSink(warehouse=str(self.rig.folder / "delta"), **options)
        writer = "spark" if self.kind == "iceberg-sql" else "auto"
        return IcebergSink(warehouse=str(self.rig.folder / "lake"), writer=writer, **options)

    def rows(self, variant, table):
        """Each as a dict. Values are text, rescued or not, and times are times."""
        schema = VARIANTS.get(variant, {}).get("namespace", "public")
        return self.read(schema, table + "_history" * (variant == "history"))

    def read(self, schema, table):
        if self.kind == "postgres":
            with self.rig.server.connect(f"{self.rig.name}_target") as target:
                rows = text_rows(target, schema, table)
        else:
            stored = self.rig.rows(table, schema).to_pylist()
            rescued = [dict(row.pop("_cdc_rescued") or ()) for row in stored]
            rows = [
                {name: _text(value) for name, value in row.items()} | texts
                for row, texts in zip(stored, rescued, strict=True)
            ]
        return [
            row | {name: datetime.fromisoformat(row[name]) for name in _TIMES if row.get(name)}
            for row in rows
        ]

    def show(self, variant, table, *names):
        """Some columns of each row, as one text. Versions come in their order."""
        rows = self.rows(variant, table)
        rows.sort(
            key=lambda row: (
                row[names[0]] or "",
                str(row.get("_cdc_valid_from")),
                str([row[n] for n in names]),
            )
        )
        return [" ".join(row[name] or "-" for name in names) for row in rows]


def text_rows(connection, schema, table):
    name = sql.Identifier(schema, table)
    names = [
        c.name for c in connection.execute(sql.SQL("TABLE {} LIMIT 0").format(name)).description
    ]
    texts = sql.SQL(", ").join(sql.SQL("{}::text").format(sql.Identifier(n)) for n in names)
    rows = connection.execute(sql.SQL("SELECT {} FROM {}").format(texts, name))
    return [dict(zip(names, row, strict=True)) for row in rows]


def as_of(versions, time):
    return [
        row
        for row in versions
        if row["_cdc_valid_from"] <= time
        and (row["_cdc_valid_to"] is None or time < row["_cdc_valid_to"])
    ]


def bag(rows, names):
    return Counter(tuple(row[name] for name in names) for row in rows)


def _text(value):
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)
