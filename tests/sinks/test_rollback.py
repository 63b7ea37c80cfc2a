"""After a table has gone back, its watermark says so, and the next write sets it right."""

from dataclasses import replace

import pytest

from airflow_provider_pglogical import PostgresSink
from tests.sinks.test_contract import forget_receipts
from tests.support import delta

pytestmark = pytest.mark.no_spark
slow = pytest.mark.slow
KEYLESS = "CREATE TABLE t (id int); ALTER TABLE t REPLICA IDENTITY FULL;"
REWRITE = "CALL lake.system.rewrite_data_files('public.{}', options => map('rewrite-all', 'true'))"
EXPIRE = "CALL lake.system.expire_snapshots('public.{}', TIMESTAMP '9999-01-01')"
TABLES = ("t", "t_changes")


class Iceberg:
    """Each of these can save the state of both tables, and go back to it."""

    sink = "iceberg"

    def __init__(self, rig):
        self.rig = rig

    def save(self):
        self.saved = {t: self.rig.iceberg(t).current_snapshot().snapshot_id for t in TABLES}

    def go_back(self):
        for table, snapshot in self.saved.items():
            self.rig.lake_sql(
                f"CALL lake.system.set_current_snapshot('public.{table}', {snapshot})"
            )


class IcebergCompaction(Iceberg):
    """To a snapshot that has no stamp, and no ancestors."""

    def save(self):
        self.rig.lake_sql(*(call.format(t) for t in TABLES for call in (REWRITE, EXPIRE)))
        super().save()


class IcebergCompactionThenExpiry(IcebergCompaction):
    def go_back(self):
        super().go_back()
        self.rig.lake_sql(*map(EXPIRE.format, TABLES))


class IcebergHalfway(Iceberg):
    """To the snapshot in which a batch has deleted, and not yet appended."""

    sink = "iceberg-sql"

    def go_back(self):
        self.saved["t"] = self.rig.iceberg("t").current_snapshot().parent_snapshot_id
        super().go_back()


ICEBERG_WAYS = (Iceberg, IcebergCompaction, IcebergCompactionThenExpiry)


class Postgres(Iceberg):
    sink = "postgres"

    def save(self):
        name = self.rig.name
        self.rig.server.query(f"CREATE DATABASE {name}_backup TEMPLATE {name}_target")

    def go_back(self):
        self.rig.uris["target"] = self.rig.server.uri(f"{self.rig.name}_backup")
        self.rig.target = lambda text: self.rig.server.query(
            text, database=f"{self.rig.name}_backup"
        )


class Delta(Iceberg):
    sink = "delta"

    def save(self):
        self.saved = {table: self.rig.delta(table).version() for table in TABLES}

    def go_back(self):
        for table, version in self.saved.items():
            self.rig.delta(table).restore(version)


class DeltaThenCleaned(Delta):
    def go_back(self):
        super().go_back()
        for table in TABLES:
            self.rig.delta(table).alter.set_table_description("restored")
            delta.clean_log(self.rig.folder / "delta/public" / table)


def mirror_and_changelog(make_rig, kind):
    rig = make_rig(sinks=[kind], compact_every=None)
    (mirror,) = rig.pipeline.sinks
    if kind == "postgres":
        changelog = PostgresSink(name="changes", mode="changelog", conn_id="target")
    else:
        changelog = replace(mirror, name="changes", mode="changelog")
    rig.configure(sinks=[changelog, mirror])
    rig.start(KEYLESS)
    rig.sync("INSERT INTO t VALUES (1), (2), (2)")
    return rig


def assert_right(rig, operations):
    if isinstance(rig.pipeline.sinks[0], PostgresSink):
        ids = [row[0] for row in rig.target("SELECT id FROM t")]
        logged = [row[0] for row in rig.target("SELECT _cdc_operation FROM t_changes")]
    else:
        ids = rig.rows("t")["id"].to_pylist()
        logged = rig.rows("t_changes")["_cdc_operation"].to_pylist()
    assert sorted(ids) == [row[0] for row in rig.query("SELECT id FROM t ORDER BY id")]
    assert sorted(logged) == operations


@pytest.mark.parametrize(
    "way",
    [
        Iceberg,
        Postgres,
        Delta,
        DeltaThenCleaned,
        *(
            pytest.param(way, marks=slow)
            for way in (
                IcebergHalfway,
                *(type(f"{w.__name__}Sql", (w,), {"sink": "iceberg-sql"}) for w in ICEBERG_WAYS),
                IcebergCompaction,
                IcebergCompactionThenExpiry,
            )
        ),
    ],
)
def test_a_mirror_and_a_changelog_that_went_back_are_set_right(make_rig, way):
    rig = mirror_and_changelog(make_rig, way.sink)
    sink = way(rig)
    sink.save()
    rig.sync("INSERT INTO t VALUES (3); DELETE FROM t WHERE ctid = '(0,2)'")
    sink.go_back()
    forget_receipts(rig)  # the sink alone has to tell
    rig.sync("INSERT INTO t VALUES (4)")
    assert_right(rig, ["delete"] + ["insert"] * 5)


def test_a_delta_changelog_that_was_only_compacted_and_cleaned_goes_on(make_rig):
    rig = mirror_and_changelog(make_rig, "delta")
    rig.sync("INSERT INTO t VALUES (3)")
    rig.delta("t_changes").optimize.compact()
    rig.delta("t_changes").alter.set_table_description("compacted")
    delta.clean_log(rig.folder / "delta/public/t_changes")
    rig.sync("INSERT INTO t VALUES (4)")
    assert_right(rig, ["insert"] * 5)
