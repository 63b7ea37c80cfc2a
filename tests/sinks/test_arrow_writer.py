"""The Arrow writer and the lake's files, given edits directly. PyIceberg's reader is the oracle."""

import pickle
import random
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import ManifestEntryStatus
from pyiceberg.table import update as u
from pyiceberg.table.sorting import NullOrder, SortDirection, SortField, SortOrder
from pyiceberg.transforms import IdentityTransform

from airflow_provider_pglogical import Table
from airflow_provider_pglogical.kernel.edit import ADDRESS, BATCH_BYTES, Edit, Lookup
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.sinks.iceberg.arrow.folder_catalog import FolderCatalog
from airflow_provider_pglogical.sinks.iceberg.arrow.transaction import Transaction
from airflow_provider_pglogical.sinks.iceberg.arrow.writer import ArrowWriter
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.lake import history, leftovers, parquet
from dev.lake import iceberg_table

FIELDS = (Field(1, "id", "bigint"), Field(2, "text", "string"), Field(3, "ended", "int"))
LAYOUT = Layout("public.t", FIELDS, (1,), typed=True)


def sent(value):
    return pickle.loads(pickle.dumps(value))


class Lake:
    """One table, by default in a file-system catalog."""

    def __init__(self, warehouse, catalog=None, **properties):
        self.folder, self.options = warehouse / "public/t", Table("t", properties=properties)
        self.tasks, self.catalog = InProcess(), catalog or FolderCatalog(str(warehouse))
        self.writer = ArrowWriter(self.tasks, self.catalog)

    def begin(self, layout=LAYOUT, **how):
        previous, position = self.writer.watermark("public.t"), Position(1, LSN(1))
        number = previous.commit + 1 if previous else 1
        watermark = Watermark("log", "owner", "public.t", position, position, number, layout)
        commit = Commit(previous, watermark, self.options, **{"replace": not previous} | how)
        return commit, self.writer.begin(commit)

    def put(self, ids, text="a", ended=None, **how):
        """Insert or update the rows with these keys."""
        (commit, draft), ids = self.begin(**how), pa.array(ids, pa.int64())
        lookup = Lookup([], lambda b: np.isin(b["id"], ids), ["id"], keys=pa.table({"id": ids}))
        readers = [] if commit.replace else draft.stored_rows().scan(lookup)
        edits = [Edit(remove=batch) for reader in readers for batch in reader()]
        values = (v if isinstance(v, list | pa.Array) else [v] * len(ids) for v in (text, ended))
        edits.append(Edit(pa.record_batch([ids, *map(pa.array, values)], ["id", "text", "ended"])))
        staged = [sent(sent(draft).stage([edit])) for edit in edits]
        self.writer.publish(commit, sent(draft.finish(staged, commit.watermark, self.tasks)))

    def alter(self, *updates):
        """As another program would."""
        table = self.catalog.table("public.t")
        transaction = Transaction(table.current())
        watermark, snapshot = self.writer.watermark("public.t"), self.table.current_snapshot()
        table.publish(transaction.stage_watermark(watermark, snapshot.snapshot_id, *updates))

    def scanned(self, lookup):
        with self.writer.reading("public.t") as (_, rows):
            return [batch for reader in rows.scan(lookup) for batch in sent(reader)()]

    @property
    def table(self):
        return iceberg_table(self.folder)

    def files(self):
        return list(self.table.scan().plan_files())

    def rows(self, **version):
        rows = self.table.scan(**version).to_arrow()
        assert len(rows["id"].unique()) == len(rows)
        return dict(zip(rows["id"].to_pylist(), rows["text"].to_pylist(), strict=True))

    def size(self, below=""):
        return sum(f.stat().st_size for f in (self.folder / below).rglob("*") if f.is_file())


def is_open(batch):
    return np.array(batch["ended"].is_null())


def noise(count):
    return [random.randbytes(20).hex() for _ in range(count)]


def test_a_lookup_skips_files_and_row_groups_by_their_statistics(tmp_path):
    lake = Lake(tmp_path, **{"write.parquet.row-group-size-bytes": "2100"})
    lake.put(range(1000), ended=[None] + [1] * 999)
    lake.put(range(1000, 2000), ended=1)

    def ids(**hints):
        return [
            n for batch in lake.scanned(Lookup(["id"], **hints)) for n in batch["id"].to_pylist()
        ]

    assert sorted(ids()) == list(range(2000))
    for hints, wanted in [
        ({"keys": pa.table({"id": [1999, 5]})}, {5, 1999}),
        ({"bounds": (999, 1000)}, {999, 1000}),
        ({"null_column": "ended"}, {0}),
    ]:
        assert wanted <= set(found := ids(**hints))
        assert len(found) < 250
    for task in lake.files():
        (lake.folder / "data" / task.file.file_path.rpartition("/")[2]).unlink()
    assert ids(bounds=(2000, 3000)) == []


def test_a_value_that_a_dictionary_hides_20000_times_is_decoded_in_small_batches(
    tmp_path, monkeypatch
):
    lake, count, value = Lake(tmp_path), 20_000, "x" * 100_000
    monkeypatch.setattr(leftovers, "is_tagged", lambda _: False)  # as Java's files are not
    lake.put(range(count), ended=[1] * (count - 1) + [None])
    path = lake.files()[0].file.file_path
    rows = pq.read_table(path)
    texts = pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [value])
    pq.write_table(
        rows.set_column(1, rows.field(1).with_type(texts.type), texts), path, store_schema=False
    )
    lookup = Lookup(["text"], is_open, ["ended"], "ended")
    usual = pa.default_memory_pool()
    POOLS.append(pool := pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    try:
        (batch,) = lake.scanned(lookup)
        with lake.writer.reading("public.t") as (_, stored):
            first = next(iter(stored.scan(Lookup(["text"]))[0]()))
    finally:
        pa.set_memory_pool(usual)
    assert batch.to_pylist() == [{"text": value, ADDRESS: count - 1}]
    assert first.nbytes < 1.1 * BATCH_BYTES
    assert pool.max_memory() < 4 * BATCH_BYTES


POOLS = []  # a pool must outlive what was allocated from it


def test_a_huge_value_comes_in_a_batch_of_its_own(tmp_path):
    lake, huge = Lake(tmp_path), "é" * (BATCH_BYTES + 1)
    lake.put([1, 2, 3], ["a", huge, huge])
    lake.put([1], "b")
    assert sorted(map(len, lake.scanned(Lookup(["text"])))) == [1, 1, 1]
    assert lake.rows() == {1: "b", 2: huge, 3: huge}


def test_scans_have_the_watermarks_names_after_a_dead_job_renamed_a_column(tmp_path):
    lake = Lake(tmp_path)
    lake.put([1])
    lake.alter(*lake.table.update_schema().rename_column("text", "note")._commit()[0])
    _, draft = lake.begin(
        replace(LAYOUT, fields=(FIELDS[0], Field(2, "note", "string"), FIELDS[2]))
    )
    (reader,) = draft.stored_rows().scan(Lookup(["text"]))
    assert [batch["text"].to_pylist() for batch in reader()] == [["a"]]
    assert not draft.stored_rows().other_columns


def test_a_writer_keeps_its_files_and_delete_files_few(tmp_path):
    lake = Lake(tmp_path)
    lake.put(range(5000), noise(5000))
    wanted = lake.rows()
    for number in range(39):
        lake.put([number], "new")
    assert lake.rows() == wanted | dict.fromkeys(range(39), "new")
    assert len(lake.files()) <= 2
    assert max(len(task.delete_files) for task in lake.files()) <= 4


def test_scattered_updates_and_their_compaction_write_bytes_by_the_updates(tmp_path):
    def written(rows):
        lake = Lake(tmp_path / str(rows))
        lake.put(range(rows), noise(rows))
        before = lake.size()
        for shift in range(2):
            lake.put(range(shift, rows, rows // 500), noise(500))
        lake.writer.compact("public.t")
        assert len(lake.files()) == 2
        return lake.size() - before

    assert written(100_000) < 1.2 * written(10_000)


def test_full_files_are_not_merged_again_however_well_they_compress(tmp_path):
    sizes = {
        "write.target-file-size-bytes": "2000000",
        "write.parquet.row-group-size-bytes": "500000",
    }
    lake = Lake(tmp_path, **sizes)
    for first in (0, 4000):
        lake.put(range(first, first + 4000), [text + "x" * 500 for text in noise(4000)])
    assert all(task.file.file_size_in_bytes < 2_000_000 // 16 for task in lake.files())
    lake.writer.compact("public.t")
    assert len(lake.table.snapshots()) == 2


def test_compaction_keeps_the_work_that_a_busy_writer_has_not_spoilt(tmp_path, monkeypatch):
    lake = Lake(tmp_path, **{"history.expire.max-snapshot-age-ms": "0"})
    lake.options = replace(lake.options, partition_by=["ended"])
    layout = replace(LAYOUT, partition_by=("ended",), partition_columns=("ended",))
    for first in (0, 4):
        lake.put(range(first, first + 4), ended=[0, 0, 1, 1], layout=layout)

    class Overtaken(InProcess):
        def each(self, items, work):
            results = super().each(items, work)
            lake.put([0], "new", 0, layout=layout)
            return results

    ArrowWriter(Overtaken(), lake.catalog).compact("public.t")
    assert lake.rows() == dict.fromkeys(range(8), "a") | {0: "new"}
    assert sorted(task.file.partition[0] for task in lake.files()) == [0, 0, 0, 1]
    assert len(lake.table.snapshots()) == 1
    assert len(list((lake.folder / "data").iterdir())) == 4 + 1


def test_mending_rewrites_only_the_files_that_hide_rows(tmp_path, monkeypatch):
    lake = Lake(tmp_path)
    layout = replace(LAYOUT, fields=(*FIELDS[:2], Field(3, "ended", "double")))
    lake.put([1], ended=1.5, layout=layout)
    (sound,) = (task.file for task in lake.files())
    with monkeypatch.context() as patch:
        patch.setattr(parquet, "nan_count", lambda _: 0)  # as in release 2
        lake.put([2], ended=float("nan"), layout=layout)
    before = {task.file for task in lake.files()}
    lake.writer.mend("public.t", {})
    assert before & {task.file for task in lake.files()} == {sound}
    assert lake.rows() == {1: "a", 2: "a"}


def test_a_load_marks_the_files_that_it_replaces_as_deleted(tmp_path):
    lake = Lake(tmp_path)
    lake.put([1, 2])
    lake.put([1], "b")
    lake.put([3], replace=True)
    table = lake.table
    manifests = table.current_snapshot().manifests(table.io)
    entries = [e for each in manifests for e in each.fetch_manifest_entry(table.io, False)]
    assert sorted(e.status for e in entries) == [
        ManifestEntryStatus.ADDED,
        *[ManifestEntryStatus.DELETED] * 3,
    ]
    assert (lake.rows(), table.current_snapshot().summary["total-records"]) == ({3: "a"}, "1")


def test_time_travel_into_an_expired_stretch_finds_nothing(tmp_path):
    lake = Lake(tmp_path, **{"history.expire.max-snapshot-age-ms": "0"})
    for text in "abc":
        lake.put([1], text)
    first, second, last = lake.table.snapshots()
    lake.alter(u.SetSnapshotRefUpdate(ref_name="kept", type="tag", snapshot_id=first.snapshot_id))
    lake.writer.compact("public.t")
    assert lake.rows(snapshot_id=first.snapshot_id) == {1: "a"}
    assert lake.table.snapshot_as_of_timestamp(second.timestamp_ms) is None
    assert lake.table.snapshot_as_of_timestamp(last.timestamp_ms).snapshot_id == last.snapshot_id


def test_rows_follow_a_sort_order_for_as_long_as_its_column_stays(tmp_path):
    lake = Lake(tmp_path)
    lake.put([0])
    field = SortField(3, IdentityTransform(), SortDirection.DESC, NullOrder.NULLS_FIRST)
    order = SortOrder(field, order_id=1)
    lake.alter(u.AddSortOrderUpdate(sort_order=order), u.SetDefaultSortOrderUpdate(sort_order_id=1))
    lake.put(range(4), ended=[1, None, 3, 2])
    assert lake.table.scan().to_arrow()["ended"].to_pylist() == [None, 3, 2, 1]
    lake.put([5], layout=replace(LAYOUT, fields=FIELDS[:2]))
    assert lake.table.sort_order().is_unsorted


def test_a_column_gets_the_bloom_filter_that_the_table_asks_for(tmp_path):
    lake = Lake(tmp_path, **{"write.parquet.bloom-filter-enabled.column.text": "true"})
    lake.put([1, 2], ["a", "c"])
    probe = "SELECT bloom_filter_excludes FROM parquet_bloom_probe(?, 'text', ?)"
    with duckdb.connect() as duck:
        found = [duck.execute(probe, [lake.files()[0].file.file_path, t]).fetchone() for t in "ab"]
    assert found == [(False,), (True,)]


def test_metadata_is_compressed_while_the_table_asks_for_it(tmp_path):
    lake = Lake(tmp_path)
    for key, codec in enumerate(["gzip", "gzip", "none"]):
        lake.options = Table("t", properties={"write.metadata.compression-codec": codec})
        lake.put([key])
        assert len(lake.rows()) == key + 1
    names = ["v1.gz.metadata.json", "v2.gz.metadata.json", "v3.metadata.json"]
    assert sorted(file.name for file in lake.folder.glob("metadata/*.json")) == names
    assert [e.metadata_file.rpartition("/")[2] for e in lake.table.metadata.metadata_log] == names[
        :2
    ]


@pytest.mark.parametrize(
    ("properties", "kept"), [({}, 3), ({"history.expire.max-snapshot-age-ms": "99999"}, 9)]
)
def test_old_snapshots_go_once_they_outweigh_the_table_unless_it_has_an_age(
    tmp_path, monkeypatch, properties, kept
):
    monkeypatch.setattr(history, "ALWAYS_KEPT", 3)
    monkeypatch.setattr(history, "READER_SECONDS", 0)
    monkeypatch.setattr(history, "_MIN_BYTES", 0)
    lake = Lake(tmp_path, **properties)
    for _ in range(9):
        lake.put(range(1000), noise(1000))
    lake.writer.compact("public.t")
    assert len(lake.table.snapshots()) == len(list((lake.folder / "data").iterdir())) == kept


@pytest.mark.slow
def test_a_day_of_windows_leaves_a_folder_at_most_three_times_as_large(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "READER_SECONDS", 0)  # that is two of these windows
    lake, rows, sizes = Lake(tmp_path), 100_000, []
    lake.put(range(rows), noise(rows))
    for window in range(1, 289):
        lake.put(range(window % 100, rows, 100), noise(rows // 100))
        if window % 24 == 0:
            lake.writer.compact("public.t")
            sizes.append(lake.size())
    assert max(sizes) <= 3 * sizes[0]
