"""An earlier release runs a pipeline, and this one takes it over."""

import contextlib
import os
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import pytest

from airflow_provider_pglogical import DeltaSink, IcebergSink, PostgresSink, SparkOptions, Table
from airflow_provider_pglogical.steps import sync, verify
from dev import environments, services
from dev.lake import iceberg_table
from dev.postgres import Server
from tests.source.protection import test_masking as masking
from tests.source.test_recovery import ATTACH, PARTED
from tests.support import oracle, releases
from tests.support.airflow import command, environment
from tests.support.leaks import files_with
from tests.test_surface import STORED_PATHS, SURFACE

pytestmark = pytest.mark.slow
EVERY_RELEASE = pytest.mark.parametrize("release", releases.COMMITS)

# Only what every release can read. A pipeline's `repr` would name newer arguments.
DECLARATION = """
from airflow_provider_pglogical import *

pipeline = Pipeline(
    name={name!r},
    conn_id="source",
    tables=[{tables}],
    log_uri="file://{folder}/log",
    sinks=[{sinks}],
    {more}
)
"""
SINKS = """
    PostgresSink(conn_id="target"),
    PostgresSink(conn_id="target", name="changelog", mode="changelog"),
    IcebergSink(warehouse="file://{folder}/lake"),
    DeltaSink(warehouse="file://{folder}/delta"),
"""
NEW_SINK = 'IcebergSink(warehouse="file://{folder}/new", name="new")'
TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, day date, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
    INSERT INTO t SELECT g, 'infinity', repeat(g::text, 2500) FROM generate_series(1, 9) g;
    CREATE TABLE keyless (n int); ALTER TABLE keyless REPLICA IDENTITY FULL; INSERT INTO keyless VALUES (1), (1), (2);
    CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE parts_1 PARTITION OF parts FOR VALUES FROM (0) TO (100); INSERT INTO parts VALUES (1);
    CREATE TABLE quiet (id int PRIMARY KEY); INSERT INTO quiet VALUES (1);
"""
APPLIED = "UPDATE t SET day = '2026-01-01' WHERE id = 1; DELETE FROM keyless WHERE n = 2"
CAPTURED = [
    "UPDATE t SET id = 10 WHERE id = 2; INSERT INTO keyless VALUES (1)",
    "ALTER TABLE t ADD n int; INSERT INTO t VALUES (11, NULL, 'new', 5); INSERT INTO parts VALUES (2)",
]
IN_THE_SLOT = "DELETE FROM t WHERE id = 3; INSERT INTO parts VALUES (3)"
LATER = "UPDATE t SET n = 1 WHERE id = 10"


class Upgrade:
    def __init__(self, rig, release, tables='"public.*"'):
        self.rig, self.tables, self.new = rig, tables, environment(rig)
        path = os.pathsep.join([str(releases.installed(release)), os.environ["PATH"]])
        self.old = self.new | {"PATH": path, "AIRFLOW_HOME": str(rig.folder / "airflow")}
        for variable in ("PYTHONPATH", "PYSPARK_PYTHON"):
            self.old.pop(variable, None)

    def run(self, env, name="sync", sinks=SINKS, more="", after="", status=0):
        file, folder = self.rig.folder / "pipeline.py", self.rig.folder
        sinks = sinks.format(folder=folder)
        fields = {"folder": folder, "tables": self.tables, "sinks": sinks, "more": more}
        file.write_text(DECLARATION.format(name=self.rig.name, **fields) + after)
        return command("pglogical", name, file, env=env, status=status, timeout=900)

    def assert_equal(self, *operations):
        rig = self.rig
        rig.configure(
            sinks=[
                PostgresSink(conn_id="target"),
                IcebergSink(warehouse=str(rig.folder / "lake")),
                DeltaSink(warehouse=str(rig.folder / "delta")),
            ]
        )
        rig.assert_equal()
        with rig.connect() as source:
            for table in source.execute(oracle.TABLES).fetchall():
                rows = iceberg_table(rig.folder.joinpath("new", *table)).scan().to_arrow()
                oracle.assert_lake_equal(source, rows, table)
        order = "_cdc_epoch, _cdc_commit_lsn, _cdc_position"
        changes = rig.target(f"SELECT _cdc_operation FROM t_changes ORDER BY {order}")
        assert tuple(operation for (operation,) in changes) == operations

    def stored(self):
        """The files of the log and the lakes, the sinks' watermarks, and the slot's position."""
        folders = (self.rig.folder / name for name in ("log", "lake", "delta"))
        files = {
            file: file.read_bytes()
            for folder in folders
            for file in filter(Path.is_file, folder.rglob("*"))
        }
        return (
            files,
            set(self.rig.target("SELECT w::text FROM _cdc.watermarks w")),
            self.rig.confirmed(),
        )


@EVERY_RELEASE
@pytest.mark.timeout(2400)
def test_carrying_on_reads_no_table_again_and_going_back_harms_nothing(
    make_rig, release, monkeypatch
):
    rig = make_rig(sinks=["postgres"])
    monkeypatch.chdir(rig.folder)  # Spark's workers would import this release from the repository
    upgrade = Upgrade(rig, release)
    for script in (TABLES, APPLIED):
        rig.sql(script)
        upgrade.run(upgrade.old)
    for script in CAPTURED:
        rig.sql(script)
        upgrade.run(upgrade.old, sinks="")
    rig.sql(IN_THE_SLOT)

    python = environments.executor_python(f"pyiceberg=={version('pyiceberg')}")
    conf = {
        "spark.pyspark.python": str(python),
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
    }
    on_the_cluster = f"spark_conn_id='spark', spark={SparkOptions(conf=conf)!r}"
    read = rig.rows_read()
    with services.Cluster(rig.folder) as cluster:
        env = upgrade.new | {"AIRFLOW_CONN_SPARK": f"spark://127.0.0.1:{cluster.port}"}
        upgrade.run(env, sinks=SINKS + NEW_SINK, more=on_the_cluster)
    assert rig.rows_read() == read
    operations = ("update", "update", "insert", "delete")
    upgrade.assert_equal(*operations)

    rig.sql(LATER)
    before = upgrade.stored()
    for name in ("sync", "resnapshot"):
        refusal = upgrade.run(upgrade.old, name, status=1).stderr
        assert "has format version 3, and this release reads up to" in " ".join(refusal.split())
    assert upgrade.stored() == before

    upgrade.run(upgrade.new, sinks=SINKS + NEW_SINK)
    upgrade.assert_equal(*operations, "update")


@pytest.mark.timeout(1200)
def test_the_values_that_were_rescued_are_converted(make_rig):
    types = {"plain": "timestamp", "whole": "bigint"}
    rig = make_rig(tables=[Table("t", column_types=types)])
    lake = IcebergSink(warehouse=f"file://{rig.folder}/lake")
    rig.configure(log_uri=f"file://{rig.folder}/log", sinks=[lake])
    upgrade = Upgrade(rig, "0.1.0", f'Table("t", column_types={types})')
    insert = "INSERT INTO t VALUES ({}, '2026-01-02 03:04', 50.00);"
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, plain timestamp, whole numeric);")
    rig.sql(insert.format(1))
    with contextlib.chdir(rig.folder):
        upgrade.run(upgrade.old, sinks='IcebergSink(warehouse="file://{folder}/lake")')

    def values():
        rows = rig.rows("t").sort_by("id").to_pylist()
        return [(row["plain"], row["whole"], len(row["_cdc_rescued"] or ())) for row in rows]

    converted = (datetime(2026, 1, 2, 3, 4, tzinfo=UTC), 50, 0)
    rig.sync(insert.format(2))
    assert values() == [converted, converted]


@pytest.mark.timeout(1200)
def test_verify_finds_a_partition_that_was_missed_and_a_resnapshot_copies_it(make_rig):
    with Server() as server:
        rig = make_rig(server, sinks=["postgres"])
        rig.configure(log_uri=f"file://{rig.folder}/log")
        upgrade = Upgrade(rig, "0.1.0")
        rig.sql(PARTED)
        with contextlib.chdir(rig.folder):
            upgrade.run(upgrade.old, sinks="")
            rig.sql(ATTACH.format(1))
            server.stop()
            server.start()
            upgrade.run(upgrade.old, sinks="")
        rig.sync()
        (finding,) = verify.findings(verify.verify(rig.bound))
        assert "public.p" in finding
        rig.apply(repair=True)
        assert rig.target("TABLE p") == []  # the log lacks the row too
        sync.resnapshot(rig.bound, ["public.p"])
        assert rig.target("TABLE p") == [(1,)]


@pytest.mark.timeout(1200)
def test_the_first_run_masks_what_was_stored_in_clear(make_rig, caplog, tmp_path):
    rig = make_rig(sinks=["postgres"], hash_conn_id="key")
    rig.configure(log_uri=f"file://{rig.folder}/log", tables=[masking.PROTECTED])
    upgrade = Upgrade(rig, "0.2.0", repr(masking.PROTECTED).replace(", merge_into=None", ""))
    upgrade.old["AIRFLOW_HOME"] = str(tmp_path / "airflow")  # apart from what is searched
    upgrade.old["AIRFLOW_CONN_KEY"] = '{"conn_type": "generic", "password": "a key"}'
    with contextlib.chdir(rig.folder):
        rig.sql(masking.TABLES + masking.each(masking.ROWS))
        upgrade.run(upgrade.old, sinks='PostgresSink(conn_id="target")', more='hash_conn_id="key"')
        rig.sql(masking.each(masking.CHANGES))
        upgrade.run(upgrade.old, sinks="", more='hash_conn_id="key"')
    assert files_with(rig.folder, "SECRET")
    read, reports = rig.rows_read(), rig.sync()
    assert (rig.rows_read(), any(each.loaded for each in reports.values())) == (read, False)
    assert "of its files have been rewritten" in caplog.text
    masking.assert_protected(rig)
    masking.assert_mirrored(rig)


@EVERY_RELEASE
def test_the_changelog_names_all_that_has_left_the_surface(release):
    (then,) = releases.files(release, "tests/surface.txt").values()
    now = SURFACE.read_text() + STORED_PATHS.read_text()
    gone = {
        line.split()[0].rpartition(".")[2]
        for line in set(then.splitlines()) - set(now.splitlines())
    }
    changelog = (releases.ROOT / "CHANGELOG.md").read_text()
    assert all(f"`{name}()` is gone" in changelog for name in gone), gone
