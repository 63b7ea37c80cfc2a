"""A Delta table's checkpoints, compaction and vacuum, and its watermark through all of those."""

import os
import time

import pytest

from airflow_provider_pglogical import PglogicalError, Table
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.delta.log import DeltaLog
from airflow_provider_pglogical.sinks.delta.writer import DeltaWriter
from tests.sinks.delta.test_writer import FEED, VECTORS, folder
from tests.sinks.test_contract import SWAP, TOASTED, forget_receipts
from tests.support import delta

pytestmark = pytest.mark.no_spark


def age(files, days):
    for file in files:
        os.utime(file, (time.time() - days * 86_400,) * 2)


def test_compaction_and_vacuum_keep_what_the_retention_says(rig):
    properties = VECTORS | FEED | {"delta.checkpointInterval": "2"}
    rig.configure(tables=[Table("t", properties=properties)])
    for script in (TOASTED, SWAP, "DELETE FROM t WHERE id = 5", "INSERT INTO t VALUES (10)"):
        rig.sync(script)
    age(folder(rig).rglob("*"), days=40)
    rig.configure(compact_every=1)
    rig.check("INSERT INTO t VALUES (11)")
    table = rig.delta("t")
    assert (table.version(), len(table.file_uris())) == (5, 1)
    assert not any(each["dataChange"] for each in delta.entries(folder(rig))[-1]["add"])
    assert min(int(file.name[:20]) for file in folder(rig).glob("_delta_log/0*")) == 2
    assert not list(folder(rig).glob("_change_data/*"))
    table.load_as_version(2)  # its files have been removed lately, however old they are
    assert delta.select(table, "SELECT count(big) FROM t") == [(8,)]

    properties["delta.deletedFileRetentionDuration"] = "interval 0 hours 0 seconds"
    rig.configure(tables=[Table("t", properties=properties | {"delta.checkpointInterval": "9"})])
    assert not rig.check("INSERT INTO t VALUES (12)")["public.t"].loaded
    left = {str(file) for file in folder(rig).iterdir() if file.is_file()}
    assert left == set(rig.delta("t").file_uris())


def test_the_watermark_outlives_other_writers_commits_and_the_cleaning_of_the_log(rig):
    def goes_on(script):
        delta.clean_log(folder(rig))
        forget_receipts(rig)
        return not rig.check(script)["public.t"].loaded

    rig.sync(TOASTED)
    rig.sync("INSERT INTO t VALUES (10)")
    for owner in ("you", "me"):  # unseen, but the files are the same
        rig.delta("t").alter.set_table_description(owner)
    assert goes_on(SWAP)

    rig.delta("t").optimize.compact()
    rig.delta("t").alter.set_table_description("them")
    jobs = rig.launcher.jobs
    assert (rig.sync(), rig.launcher.jobs) == ({}, jobs)  # an idle run has seen those commits
    assert goes_on(SWAP)

    rig.delta("t").optimize.compact()
    rig.delta("t").alter.set_table_description("us")
    assert not goes_on(SWAP)  # that might have been a RESTORE


def test_a_draft_from_before_an_erasure_is_not_published(rig, monkeypatch):
    """The erasure has deleted its files, and the entry whose name it would take."""
    rig.sync(TOASTED)
    publish, erased = DeltaWriter.publish, []

    def overtaken(writer, commit, actions):
        while len(erased) < 2:
            DeltaWriter(writer._tasks, writer._warehouse).erase(commit.previous)
            erased.append(True)
        publish(writer, commit, actions)

    monkeypatch.setattr(DeltaWriter, "publish", overtaken)
    assert not rig.check("INSERT INTO t VALUES (10)")["public.t"].loaded
    assert [int(file.stem) for file in sorted(folder(rig).glob("_delta_log/0*.json"))] == [2, 3]


def test_a_checkpoint_that_comes_after_an_erasure_hides_no_commit(rig):
    rig.sync(TOASTED)
    log = DeltaLog(warehouse := Store(str(rig.folder / "delta")), "public.t")
    early = log.latest()
    rig.sync(SWAP)
    writer = DeltaWriter(InProcess(), warehouse)
    writer.erase(mark := writer.watermark("public.t"))
    log.write_checkpoint(early)
    assert DeltaLog(warehouse, "public.t").latest().version == 2
    assert DeltaWriter(InProcess(), warehouse).watermark("public.t") == mark


def test_files_with_nan_for_a_bound_are_mended_and_notes_tell_of_former_columns(rig):
    rig.sync(
        "CREATE TABLE t (id int PRIMARY KEY, gone int, f float8); INSERT INTO t VALUES (1, 1, 1)"
    )
    rig.sync("ALTER TABLE t DROP gone")
    rig.sync("INSERT INTO t VALUES (2, 'NaN'), (3, 2.5)")
    entry = folder(rig) / f"_delta_log/{2:020}.json"  # to be as Spark wrote it
    entry.write_text(entry.read_text().replace(r"maxValues\":{", r"maxValues\":{\"f\":\"NaN\","))
    writer = DeltaWriter(InProcess(), Store(str(rig.folder / "delta")))
    for _ in range(2):
        writer.mend("public.t", {})
    *_, faulty, mended = delta.entries(folder(rig))
    assert [each["path"] for each in mended["remove"]] == [faulty["add"][0]["path"]]
    assert "NaN" not in mended["add"][0]["stats"]
    assert writer.former_columns("public.t") == {"id", "gone", "f"}
    assert rig.check() == {}


def test_a_retention_that_is_no_period_deletes_nothing(rig):
    properties = {"delta.deletedFileRetentionDuration": "1 month"}
    rig.configure(tables=[Table("t", properties=properties)], compact_every=2)
    rig.sync(TOASTED)
    before = set(folder(rig).glob("*.parquet"))
    with pytest.raises(
        PglogicalError, match=r"is '1 month'\. Give a period such as 'interval 7 days'"
    ):
        rig.sync(SWAP)
    assert before < set(folder(rig).glob("*.parquet"))
