"""Pipelines that merge tenants into the same sinks, and the union of their sources as an oracle."""

from collections import Counter
from decimal import Decimal, InvalidOperation

from airflow_provider_pglogical import Table
from tests.support import modes, oracle

MERGED = [Table("tenant_*.*", merge_into="saas.*")]
_NAMESPACES = {"soft": "soft", "metadata": "metadata"}
_SUFFIXES = {"history": "_history", "changelog": "_changes"}


class Shards:
    """A rig for each source database. All write the sinks of the first."""

    def __init__(self, make_rig, kind, variants=("mirror",), count=1, tables=MERGED, **options):
        self.first = modes.Reconciled(make_rig, kind, tables=tables, **options)
        self.rig, self.variants = self.first.rig, variants
        self.rigs = [self.rig, *(make_rig(tables=tables, **options) for _ in range(count - 1))]
        changelog = {"changelog": {"mode": "changelog"}}
        sinks = [self.first.sink(each, **changelog.get(each, {})) for each in variants]
        for rig in self.rigs:
            rig.uris["target"] = self.rig.uris["target"]
            rig.configure(sinks=sinks)

    def rows(self, table, variant="mirror"):
        schema = _NAMESPACES.get(variant, "saas")
        return self.first.read(schema, table + _SUFFIXES.get(variant, ""))

    def live(self, table, variant="mirror"):
        rows = self.rows(table, variant)
        return [r for r in rows if r.get("_cdc_deleted") != "true" and not r.get("_cdc_valid_to")]

    def union(self, table):
        """The sources' rows, with whose they are."""
        rows = []
        for rig in self.rigs:
            with rig.connect() as source:
                for schema, name in source.execute(oracle.TABLES).fetchall():
                    if name == table and schema.startswith("tenant_"):
                        whose = {"_cdc_pipeline": rig.name, "_cdc_schema": schema}
                        rows += [whose | row for row in modes.text_rows(source, schema, name)]
        return rows

    def assert_equal(self, *tables, without=()):
        """`without` are the schemas to leave out on both sides."""
        for table in tables or ["orders"]:
            want = bag(row for row in self.union(table) if row["_cdc_schema"] not in without)
            for variant in (each for each in self.variants if each != "changelog"):
                rows = self.live(table, variant)
                got = bag(row for row in rows if row["_cdc_schema"] not in without)
                assert got == want, f"{table} ({variant}) lacks {want - got}, has {got - want}"

    def check(self, script="", *tables):
        report = self.rig.sync(script)
        self.assert_equal(*tables)
        return report


def bag(rows):
    """A NULL is as good as no column, and a number is the same in any type."""
    whose = ("_cdc_pipeline", "_cdc_schema")
    return Counter(
        frozenset(
            (name, _number(value))
            for name, value in row.items()
            if value is not None and (name in whose or not name.startswith("_cdc_"))
        )
        for row in rows
    )


def _number(text):
    try:
        return Decimal(text)
    except InvalidOperation:
        return text


def tenant(name, columns="id int PRIMARY KEY, note text", rows=3):
    return f"""
        CREATE SCHEMA tenant_{name}; CREATE TABLE tenant_{name}.orders ({columns});
        INSERT INTO tenant_{name}.orders (id, note)
        SELECT n, '{name}' || n FROM generate_series(1, {rows}) n;
    """
