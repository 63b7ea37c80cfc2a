"""The first run after an upgrade mends the lake files that release 2 wrote."""

import contextlib
import subprocess

import pytest

from airflow_provider_pglogical import DeltaSink, IcebergSink, Table
from tests.sinks.test_filtered_reads import delta_misses, iceberg_misses
from tests.support import releases
from tests.support.airflow import command, environment
from tests.test_upgrade import DECLARATION

RELEASE_2 = "c047315"
SMALL_GROUPS = {"write.parquet.row-group-size-bytes": "6000"}


def sync_with_release_2(rig):
    code, file = rig.folder / "release", rig.folder / "pipeline.py"
    code.mkdir(exist_ok=True)
    archive = subprocess.check_output(
        ["git", "archive", RELEASE_2, "airflow_provider_pglogical"], cwd=releases.ROOT, timeout=60
    )
    subprocess.run(["tar", "x"], input=archive, cwd=code, check=True, timeout=60)
    lakes = f"IcebergSink(warehouse='{rig.folder}/lake'), DeltaSink(warehouse='{rig.folder}/delta')"
    tables = f"Table('t', properties={SMALL_GROUPS}), 'sound'"
    fields = {"folder": rig.folder, "tables": tables, "sinks": lakes, "more": ""}
    file.write_text(DECLARATION.format(name=rig.name, **fields))
    with contextlib.chdir(code):
        command("pglogical", "sync", file, env=environment(rig) | {"PYTHONPATH": str(code)})


@pytest.mark.slow
def test_bounds_that_hide_rows_are_mended_unasked_and_once(rig):
    rig.configure(
        log_uri=f"file://{rig.folder}/log",
        tables=[Table("t", properties=SMALL_GROUPS), "sound"],
        sinks=[
            IcebergSink(warehouse=f"{rig.folder}/lake"),
            DeltaSink(warehouse=f"{rig.folder}/delta"),
        ],
        compact_every=None,
    )
    rig.sql("""
        CREATE TABLE t (id int PRIMARY KEY, s text, f float8);
        INSERT INTO t VALUES (1, 'a', 2.5), (2, 'b', 'NaN'), (3, repeat('y', 5000), 1), (4, repeat('z', 5000), 1);
        CREATE TABLE sound (id int PRIMARY KEY, f float8); INSERT INTO sound VALUES (1, 1);
    """)
    sync_with_release_2(rig)
    assert iceberg_misses(rig, ["s"]) and iceberg_misses(rig, ["f"]) and delta_misses(rig, ["f"])
    sound = [task.file.file_path for task in rig.iceberg("sound").scan().plan_files()]

    rig.check()
    assert iceberg_misses(rig, ["s", "f"]) + delta_misses(rig, ["f"]) == []
    assert [task.file.file_path for task in rig.iceberg("sound").scan().plan_files()] == sound
    jobs = rig.launcher.jobs
    assert (rig.sync(), rig.launcher.jobs) == ({}, jobs)
