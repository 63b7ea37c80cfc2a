"""Small segments are merged, and a log with very many stays as quick as a new one."""

import gc
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical import DeltaSink, PgOutput, Table
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import data_files, indexing, merging, retention, times
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.log.indexing import StoredManifest
from airflow_provider_pglogical.log.log import HEAD, Log
from airflow_provider_pglogical.log.table_log import table_logs
from airflow_provider_pglogical.postgres.connection import try_lock
from airflow_provider_pglogical.source.capture import Bounds, Capture
from airflow_provider_pglogical.steps.erase import erase
from airflow_provider_pglogical.steps.maintain import maintain
from airflow_provider_pglogical.steps.merge_segments import merge_segments
from tests.support import leaks
from tests.support.logs import following, requests

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, n int, v text); CREATE TABLE u (id serial PRIMARY KEY);
    INSERT INTO t VALUES (0, 0, 'secret');
"""
BLOCK = 8


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(indexing, "BLOCK", BLOCK)


def windows(rig, count, **at):
    """Capture so many windows, with more statements `at` some, as `_3=`. Return their times."""
    bound, ticks = rig.bound, []
    first = rig.value("SELECT max(id) FROM t") + 1
    with (
        bound.holding_slot() as connection,
        rig.connect() as writer,
        Capture(rig.pipeline, bound.source, connection, bound.log, rig.hash_key) as capture,
    ):
        for number in range(count):
            ticks.append(datetime.now(UTC))
            writer.execute(f"""
                INSERT INTO t (id, n, v) VALUES ({first + number}, 0, 'secret');
                UPDATE t SET n = n + 1 WHERE id = 0; INSERT INTO u DEFAULT VALUES
            """)
            writer.execute(at.get(f"_{number}", "SELECT"))
            assert list(capture.run(Bounds()))
    return ticks


def delete_originals(rig, monkeypatch):
    monkeypatch.setattr(retention, "ORIGINALS_KEPT", timedelta(seconds=-5))
    retention.delete_originals(rig.log)


def span_of_all(rig):
    table_log = table_logs(rig.log)["public.t"]
    return table_log.span(table_log.base.position, table_log.head.end)


def test_merged_segments_give_what_their_originals_did(make_rig, monkeypatch):
    rig = make_rig(plugin=PgOutput(two_phase=True))
    rig.sync(TABLES)
    ticks = windows(
        rig,
        4 * BLOCK,
        _3=f"BEGIN; INSERT INTO u DEFAULT VALUES; PREPARE TRANSACTION '{rig.name}'",
        _2="TRUNCATE u",
        _10="ALTER TABLE t ADD x int DEFAULT 7",
        _18=f"COMMIT PREPARED '{rig.name}'",
    )
    changes, chunks = rig.changes(), len(span_of_all(rig).chunks)
    places = [times.position_at(rig.log, tick) for tick in ticks]
    rig.apply(end=ticks[8])  # so that its watermark lies within a merged segment
    planned = span_of_all(rig)
    assert merge_segments(rig.bound) > BLOCK
    assert len(span_of_all(rig).chunks) <= chunks - BLOCK
    assert all(data_files.read(rig.log.store, each.chunk.extent) for each in planned.chunks)
    assert rig.changes() == changes

    delete_originals(rig, monkeypatch)
    assert len(rig.log.list("segments")) < 2 * BLOCK
    assert rig.changes() == changes
    assert [times.position_at(rig.log, tick) for tick in ticks] == places
    log = rig.log
    for tick, place in zip(ticks[1:], places, strict=False):
        assert times.time_of(log, log.head(), log.segment(0), place) < tick
    log.store.delete([HEAD])
    assert rig.log.head() == log.segment(log.head().number)
    rig.capture()
    rig.configure(sinks=[*rig.pipeline.sinks, DeltaSink(warehouse=str(rig.folder / "delta"))])
    rig.apply()
    rig.assert_equal()

    rig.configure(retention=timedelta(microseconds=1))
    assert not maintain(rig.bound).failures
    in_bases = {file for each in table_logs(rig.log).values() for file in each.base.files}
    assert set(rig.log.list("data")) == in_bases
    assert (len(rig.log.list("segments")), rig.log.list("merged")) == (2, {})


def test_pruning_into_a_block_and_protection_reach_both_copies(make_rig, monkeypatch):
    rig = make_rig(sinks=[])
    rig.start(TABLES)
    windows(rig, 3 * BLOCK)
    assert merge_segments(rig.bound)
    log = rig.log
    retention.prune(log, floor := log.segment(BLOCK + 3))
    kept = rig.changes()
    assert len(kept) == 3 * (log.head().number - floor.number)

    rig.configure(tables=[Table("public.*", exclude_columns=["v"])])
    rig.start()
    rig.capture()
    rig.snapshot()
    log = rig.log
    chunks = [
        chunk
        for segment in log.all_stored()
        for each in segment.changes.values()
        for chunk in each.chunks
        if segment.number > floor.number
    ]
    in_bases = {file for each in table_logs(log).values() for file in each.base.files}
    assert {chunk.extent.file for chunk in chunks} | in_bases == set(log.list("data"))
    assert not any(
        "secret" in str(data_files.read(log.store, e.extent).to_pylist()) for e in chunks
    )
    delete_originals(rig, monkeypatch)
    assert [each["commit_lsn"] for each in rig.changes()] == [each["commit_lsn"] for each in kept]


@pytest.mark.parametrize("originals", ["kept", "deleted", "partly pruned"])
def test_an_erasure_reaches_both_copies_and_what_a_dead_merge_wrote(
    make_rig, monkeypatch, originals
):
    rig = make_rig(sinks=["delta"])
    rig.sync(TABLES)
    lives = {f"_{n}": f"INSERT INTO t VALUES (-{n}, 0, 'hidden')" for n in (1, 9, 17)}
    windows(rig, 4 * BLOCK, _20="DELETE FROM t WHERE id < 0", **lives)
    rig.apply()
    first, second, third = merging.due(rig.log)
    assert merging.merge(rig.log, first) and merging.merge(rig.log, second)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Log, "create", lambda *_: 1 / 0)
        merging.merge(rig.log, third)
    if originals == "deleted":
        delete_originals(rig, monkeypatch)
    elif originals == "partly pruned":
        monkeypatch.setattr(retention, "horizon", lambda log, *_: log.segment(5))
        rig.configure(retention=timedelta(microseconds=1))
        assert maintain(rig.bound).pruned_segments

    done = erase(rig.bound, {"t": "v"}, ["hidden"], dry_run=False)
    assert leaks.files_with(rig.folder, "hidden") == []
    assert done.found[0].rows == 6 + (originals == "partly pruned")  # that is in a new base too
    rig.apply(repair=True)
    rig.assert_equal()


def test_a_merge_that_dies_waits_or_meets_damage_loses_nothing(make_rig, monkeypatch):
    def die(*_):
        raise TransientError("killed")

    rig = make_rig(sinks=[])
    rig.start(TABLES)
    windows(rig, 3 * BLOCK)
    changes, files = rig.changes(), set(rig.log.list("data"))
    with rig.bound.source.connect() as rewriting:
        assert try_lock(rewriting, "rewrite", rig.log.identity.id)
        assert merge_segments(rig.bound) == 0
    for owner, step in ((Log, "create"), (data_files.Attempt, "keep")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, step, die)
            merge_segments(rig.bound)
        assert set(rig.log.list("data")) > files
        retention.sweep(rig.log)
    delete_originals(rig, monkeypatch)
    assert (rig.log.list("attempts"), rig.changes()) == ({}, changes)
    rig.log.store.delete([rig.log.stored(BLOCK + 2).changes["public.u"].chunks[0].extent.file])
    assert (merge_segments(rig.bound), list(merging.due(rig.log))) == (0, [])
    assert rig.log.list("attempts") == {}


def test_a_reader_and_a_writer_cost_no_more_after_many_windows(make_rig):
    rig = make_rig(sinks=[])
    rig.start(TABLES)
    windows(rig, 1)
    writer, reader, head = rig.log, rig.log, rig.log.head()
    chunk = head.tables["public.t"].chunks[0]

    def costs(rounds):
        nonlocal head
        with requests() as asked:
            for _ in range(rounds):
                writer.append(head := following(head, ["public.t"], chunk))
                assert table_logs(reader)["public.t"].span(head.start, head.end).chunks
        gc.collect()
        return asked.total(), sum(
            type(each) in (Manifest, StoredManifest) for each in gc.get_objects()
        )

    costs(64)
    first, _, last = costs(64), costs(128), costs(64)
    assert last[0] <= 1.05 * first[0]
    assert last[1] <= 1.5 * first[1]
    with requests() as idle:
        assert reader.head_number() == head.number
    assert idle.total() == 1
