"""Manifests list what changed, and read back whole, whatever is pruned or damaged."""

import json
import math
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from airflow_provider_pglogical import PglogicalError
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import bases, envelope, indexing, retention
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Break, Former, TableEntry
from airflow_provider_pglogical.log.log import BASE_INDEX, Log
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.steps.drop import drop
from tests.support.logs import following, renamed, tables

FORMAT_1 = Path(__file__).parents[1] / "formats/v1/log"


@pytest.fixture
def old_log(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "old")
    return Log(Store(str(tmp_path / "old")))


def shared_files(log):
    return {path for folder in indexing.FOLDERS for path in log.list(folder)}


def shaken(manifest, template, chance):
    """The next manifest, in which tables join, leave, depart, are altered, and change."""
    chosen = chance.sample(sorted(manifest.tables), min(len(manifest.tables), chance.randrange(3)))
    manifest = following(manifest, chosen, template.chunks[0])
    name = f"public.t{chance.randrange(30)}"
    entry = manifest.tables.pop(name, None) or manifest.departed.pop(name, None)
    if entry is None:
        manifest.tables[name] = TableEntry(renamed(template.definition, name), template.last_break)
    elif (event := chance.random()) < 0.7:
        manifest.tables[name] = replace(
            entry,
            definition=replace(entry.definition, key_version=str(chance.randrange(3))),
            former=(Former(entry.definition, manifest.end.lsn),),
            last_loss=Break("lost", manifest.start, manifest.end, kind="loss"),
        )
    elif event < 0.85:
        manifest.departed[name] = entry
    return manifest


def test_manifests_read_back_whole_while_the_log_is_pruned(old_log):
    log, chance, store = Log(Store("memory:///")), random.Random(0), old_log.store
    for path in store.list("segments"):
        log.store.put(path, store.get(path))
    written = [log.segment(number) for number in range(5)]
    template = written[-1].tables["public.t"]
    for number in range(5, 150):
        written.append(shaken(written[-1], template, chance))
        assert log.append(written[-1])
        assert not log.append(shaken(written[-2], template, chance))
        if number % 30 == 29:
            floor = chance.randrange(log.floor() + 1, number + 1)
            retention.prune(log, written[floor])
            fresh = Log(log.store)
            assert [fresh.segment(n) for n in range(floor, number + 1)] == written[floor:]
    retention.prune(log, written[-1])
    last = log.stored(written[-1].number)
    assert shared_files(log) == {last.index, *last.definition_files}
    assert Log(log.store).head() == written[-1]


def test_ddl_on_one_table_after_another_leaves_few_files_to_read(old_log):
    log, head = old_log, old_log.head()
    entry = replace(head.tables["public.t"], former=(), chunks=(), earlier=None)
    for number in range(40):
        name = f"public.t{number}"
        head = following(head)
        head.tables[name] = replace(entry, definition=renamed(entry.definition, name))
        log.append(head)
        assert len(log.stored(head.number).definition_files) <= 1 + math.log2(len(head.tables))


def test_a_format_1_log_carries_on_in_place_and_release_1_then_refuses_it(old_log, monkeypatch):
    old, files = old_log.head(), {path: old_log.store.get(path) for path in old_log.store.list()}
    before = table_logs(old_log)["public.t"]
    assert before.entry.last_break.is_join
    chunk = before.entry.chunks[0]
    old_log.append(new := following(old, ["public.t"], chunk))
    after = table_logs(Log(old_log.store))["public.t"]
    assert (after.head, after.base) == (new, before.base)
    chunks = after.span(after.base.position, new.end).chunks
    assert chunks[:-1] == before.span(before.base.position, old.end).chunks != ()
    assert chunks[-1].chunk.extent == chunk.extent
    assert [path for path in files if old_log.store.get(path) != files[path]] == ["head.json"]
    monkeypatch.setattr(envelope, "FORMAT", 1)
    for hint in (old_log.store.get("head.json"), files["head.json"]):
        old_log.store.put("head.json", hint)
        with pytest.raises(
            PglogicalError, match="format version 3, and this release reads up to 1"
        ):
            Log(old_log.store).head()


def test_a_reader_that_pruning_overtakes_goes_on_or_is_told_to_retry(old_log):
    log, head = old_log, old_log.head()
    floor, chunk = log.segment(0), head.tables["public.t"].chunks[0]
    for _ in range(12):
        log.append(head := following(head, ["public.t"], chunk))
    kept = log.segment(head.number - 5)
    retention.prune(log, kept)
    late = TableLog(Log(log.store), head, floor, "public.t", None)
    assert len(late.span(kept.end, log.segment(kept.number + 1).end).chunks) == 1
    with pytest.raises(TransientError, match="was pruned while it was being read"):
        late.span(floor.end, head.end)


def test_a_large_document_is_compressed_and_checked(tmp_path):
    log, document = Log(Store(str(tmp_path))), {str(n): "text" for n in range(5000)}
    log.put("large.json", document)
    sealed = json.loads(log.store.get("large.json"))
    assert len(sealed["zlib"]) < len(json.dumps(document)) / 4
    assert log.read(dict[str, str], "large.json") == document
    for damage in ({"zlib": sealed["zlib"][:-8]}, {"zlib": "é"}, {"crc32": 1}):
        log.store.put("large.json", json.dumps(sealed | damage).encode())
        with pytest.raises(DamagedError, match="cut short or altered"):
            log.read(dict[str, str], "large.json")


def test_a_damaged_shared_file_is_named_and_drop_is_the_way_out(make_rig):
    rig = make_rig(sinks=[])
    rig.sync(tables(6))
    files = sorted(shared_files(rig.log))
    assert [path.partition("/")[0] for path in files] == ["definitions", "indexes"]
    for path in files:
        intact = rig.log.store.get(path)
        rig.log.store.put(path, intact[:-9])
        with pytest.raises(DamagedError, match=f"{path} is cut short.*pglogical drop"):
            rig.sync()
        rig.log.store.delete([path])
        with pytest.raises(DamagedError, match=f"{path} is missing"):
            rig.sync()
        rig.log.store.put(path, intact)
    rig.log.store.delete(files[:1])
    drop(rig.bound)
    assert rig.files() == set()


def test_the_index_of_bases_may_be_stale_or_damaged(make_rig):
    rig = make_rig(sinks=[])
    rig.sync(tables(2))
    stale = rig.log.store.get(BASE_INDEX)
    rig.sql("INSERT INTO t1 VALUES (1)")
    rig.snapshot("t1")
    for index in (stale, b"{"):
        rig.log.store.put(BASE_INDEX, index)
        rows = {name: base.rows for name, base in bases.newest(rig.log).items()}
        assert rows == {"public.t0": 0, "public.t1": 1}
    rig.sync()
    assert rig.log.store.get(BASE_INDEX) not in (stale, b"{")


def test_breaks_have_kinds(make_rig):
    rig = make_rig(sinks=[])
    rig.start(tables(3))
    rig.capture("ALTER TABLE t1 ALTER id TYPE text; DROP TABLE t2")
    kinds = [entry.last_break.kind for entry in rig.log.head().entries.values()]
    assert kinds == ["join", "alteration", "departure"]
