"""A writer that commits all the time keeps its table small by itself, and breaks no query."""

import os
import time

import pytest
from deltalake import DeltaTable
from pyiceberg.table.snapshots import ancestors_of

from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.delta.writer import DeltaWriter
from airflow_provider_pglogical.sinks.iceberg.arrow.writer import ArrowWriter
from airflow_provider_pglogical.sinks.interface import LostRaceError
from airflow_provider_pglogical.sinks.lake import history, leftovers, upkeep
from tests.sinks.test_arrow_writer import Lake, noise
from tests.support import delta

pytestmark = pytest.mark.no_spark


@pytest.fixture
def clock(monkeypatch):
    """Its seconds pass only when a test adds them. A query may take 12, and history is short."""
    seconds = [time.time()]
    monkeypatch.setattr(history, "now", lambda: int(seconds[0] * 1000))
    for name, value in {"READER_SECONDS": 12, "RECENT": 4, "ALWAYS_KEPT": 2}.items():
        monkeypatch.setattr(history, name, value)
    monkeypatch.setattr(upkeep, "EXPIRE_EVERY", 4)
    return seconds


def delta_lake(warehouse, **properties):
    lake = Lake(warehouse, **properties)
    lake.writer = DeltaWriter(lake.tasks, Store(str(warehouse)))
    return lake


def test_iceberg_snapshots_are_thinned_and_their_files_outlast_a_query(tmp_path, clock):
    lake, wanted, queries, counts = Lake(tmp_path), dict.fromkeys(range(50), "a"), [], []
    lake.put(range(50))
    for second in range(64):
        clock[0] += 1
        lake.put([second % 50], str(second), named=queries[5][0] if second > 5 else None)
        lake.writer.close()  # which waits for the deletions
        wanted[second % 50] = str(second)
        queries.append((lake.writer.version("public.t").number, lake.table, dict(wanted)))
        counts.append(len(list(lake.folder.rglob("*.*"))))
        if second > 12 and second % 4 == 0:
            _, began, rows = queries[-12]
            found = began.scan().to_arrow()
            assert (
                dict(zip(*found.select(["id", "text"]).to_pydict().values(), strict=True)) == rows
            )
    table = lake.table
    assert lake.rows(snapshot_id=queries[5][0]) == queries[5][2]
    assert all(len(lake.rows(snapshot_id=each.snapshot_id)) == 50 for each in table.snapshots())
    assert 8 < len(table.snapshots()) < 24
    assert len(table.current_snapshot().manifests(table.io)) <= 2
    assert len(lake.files()) < 16
    assert max(counts[48:]) < 1.5 * max(counts[16:32])
    assert not any(lake.folder.glob(f"metadata/snap-{queries[6][0]}-*"))
    # Without a tag, Java's expiry would delete the files that these have added.
    line = {each.snapshot_id for each in ancestors_of(table.current_snapshot(), table.metadata)}
    tagged = {ref.snapshot_id for name, ref in table.refs().items() if name != "main"}
    assert tagged == {each.snapshot_id for each in table.snapshots()} - line
    assert not lake.writer.earlier_versions("public.t").refs


@pytest.mark.parametrize(
    ("apart", "properties"), [(2, {}), (0.1, {"history.expire.max-snapshot-age-ms": "99999"})]
)
def test_scheduled_runs_and_a_table_with_an_age_are_not_thinned(tmp_path, clock, apart, properties):
    lake = Lake(tmp_path, **properties)
    for number in range(12):
        clock[0] += apart
        lake.put([1], str(number))
    assert len(lake.table.snapshots()) == 12


def test_a_slow_compactions_files_are_not_swept_before_it_commits(tmp_path, clock):
    lake = Lake(tmp_path)
    for key in range(2):
        lake.put([key])

    class Slow(type(lake.tasks)):
        def each(self, items, work):
            results = super().each(items, work)
            for _ in range(4):
                clock[0] += 13
                lake.put([9])
            lake.writer.close()
            return results

    ArrowWriter(Slow(), lake.catalog).compact("public.t")
    assert lake.table.current_snapshot().summary.operation.value == "replace"
    assert lake.rows() == dict.fromkeys([0, 1, 9], "a")


def test_a_file_is_swept_only_from_the_table_that_it_was_written_for(tmp_path):
    ours, theirs = (Lake(tmp_path / name) for name in "ab")
    for lake in (ours, theirs):
        lake.put([1])
        lake.put([1])
    path = ours.files()[0].file.file_path
    tables = [(ours, 1), (ours, 2), (theirs, 2)]
    settled = [leftovers.is_settled(path, lake.table.metadata.table_uuid, n) for lake, n in tables]
    assert settled == [False, True, False]


def test_a_snapshot_is_dated_after_the_last_though_the_clock_goes_back(tmp_path, clock):
    lake = Lake(tmp_path)
    for step in (3600, -7200, 0):
        clock[0] += step
        lake.put([1])
    times = [each.timestamp_ms for each in lake.table.metadata.snapshot_log]
    assert times == sorted(set(times)) == [each.timestamp_ms for each in lake.table.snapshots()]
    assert lake.table.metadata.last_updated_ms == times[-1]


def test_a_stale_version_hint_hides_no_commit(tmp_path):
    lake = Lake(tmp_path)
    for key in range(3):
        lake.put([key])
    (lake.folder / "metadata/version-hint.text").write_text("1")
    lake.put([3])
    (lake.folder / "metadata/version-hint.text").write_text("1")
    (lake.folder / "metadata/v2.metadata.json").unlink()
    with pytest.raises(LostRaceError):
        lake.put([4])
    lake.put([4])
    assert sorted(lake.rows()) == list(range(5))


@pytest.mark.parametrize("compacts", [True, False])
def test_delta_merges_small_files_after_a_commit_unless_that_is_left_to_the_user(
    tmp_path, compacts
):
    lake = delta_lake(tmp_path)
    for key in range(16):
        lake.put([key], compacts=compacts)
    table = DeltaTable(lake.folder)
    assert (len(table.file_uris()) <= 8) == compacts
    assert delta.select(table, "SELECT count(*), count(DISTINCT id) FROM t") == [(16, 16)]
    assert lake.writer.watermark("public.t").commit == 16


@pytest.mark.parametrize("properties", [{}, {"delta.deletedFileRetentionDuration": "1 day"}])
def test_delta_forgets_dense_history_but_for_queries_and_the_named_version(
    tmp_path, clock, properties
):
    lake, began = delta_lake(tmp_path, **properties | {"delta.checkpointInterval": "4"}), []
    clock[0] -= 40
    for second in range(40):
        clock[0] += 1
        lake.put([1, 2], str(second), named=min(second - 1, 8))
        lake.writer.close()
        for file in lake.folder.glob(f"_delta_log/{second:020}.*"):
            os.utime(file, (clock[0],) * 2)
        began.append(DeltaTable(lake.folder))
        for age in (8, max(second - 12, 0)) if second > 8 else ():
            assert delta.select(began[age], "SELECT max(text) FROM t") == [(str(age),)]
    named = DeltaTable(lake.folder, version=8)
    assert delta.select(named, "SELECT max(text) FROM t") == [("8",)]
    assert (len(list(lake.folder.glob("*.parquet"))) < 20) == (not properties)
    lake.writer.compact("public.t")
    entries = list(lake.folder.glob("_delta_log/*.json"))
    removed = lake.writer._log("public.t").latest().all("remove")
    assert (len(entries) < 20, len(removed) < 14) == (not properties,) * 2


def test_delta_cuts_up_a_hot_file_and_joins_its_pieces_once_they_are_cold(tmp_path, clock):
    lake = delta_lake(tmp_path)
    lake.put(range(60_000), noise(60_000))
    whole = lake.size()
    lake.put([59_990], "b")
    before = lake.size()
    lake.put([59_991], "b")
    assert lake.size() - before < whole / 3
    for later, files in [(0, range(4, 9)), (13, [1])]:
        clock[0] += later
        lake.writer.compact("public.t")
        assert len(DeltaTable(lake.folder).file_uris()) in files
    counts = "SELECT count(DISTINCT id), count(*), count(*) FILTER (WHERE text = 'b') FROM t"
    assert delta.select(DeltaTable(lake.folder), counts) == [(60_000, 60_000, 2)]
