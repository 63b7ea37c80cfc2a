"""What every sink promises: first its writer's steps, and then what runs make of them."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from airflow_provider_pglogical import PglogicalError, Table
from airflow_provider_pglogical.config.edges import parse_edge
from airflow_provider_pglogical.kernel.edit import DivergedError, Edit, Lookup
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.plan import planner
from airflow_provider_pglogical.sinks.interface import LostRaceError
from airflow_provider_pglogical.spark.apply import Apply
from airflow_provider_pglogical.steps import drop, sync, verify
from tests.support.writing import TARGET, Writing, rows_of, sent

pytestmark = pytest.mark.no_spark

TOASTED = """
    CREATE TABLE t (id int PRIMARY KEY, n int, big text);
    ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
    INSERT INTO t SELECT g, 0, repeat(g::text, 5000) FROM generate_series(1, 9) g;
"""
SWAP = """
    BEGIN;
    UPDATE t SET id = 99 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2;
    UPDATE t SET id = 2 WHERE id = 99;
    COMMIT;
"""
ROWS = [(1, 10, "a"), (2, None, "b"), (3, None, 'c,"\n')]


@pytest.fixture(params=["iceberg", "iceberg-sql", "delta", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def writing(make_rig, kind):
    return Writing(make_rig(sinks=[kind]))


def test_only_the_last_step_shows_and_only_the_tasks_whose_results_are_used(writing):
    with writing.open() as writer:
        assert writer.watermark(TARGET) is None
        with pytest.raises(PglogicalError, match="Run apply first"), writer.reading(TARGET):
            pass
        first, files = writing.write(writer, ROWS), writing.rig.files()
        commit = writing.next_commit(writer)
        discarded = writer.begin(commit)
        sent(discarded).stage([Edit(writing.batch([(7, 7, "discarded")]))])
        discarded.discard()

        draft = writer.begin(commit)
        added = Edit(add=writing.batch([(1, 11, "new"), (4, 40, "")]))
        removed = Edit(remove=writing.removal(draft, ROWS[:2]))
        staged = [sent(draft).stage(edits) for edits in ([added], [added, removed], [])]
        finished = draft.finish(staged[1:], commit.watermark, InProcess())
        with writer.reading(TARGET) as (mark, earlier):
            writing.publish(writer, commit, finished)
            assert (mark, rows_of(earlier, Lookup(["id", "n", "v"]))) == (first, ROWS)
    assert writing.committed() == (commit.watermark, [(1, 11, "new"), ROWS[2], (4, 40, "")])
    assert writing.rig.files() == files


def test_of_two_commits_from_one_watermark_only_the_first_takes_effect(writing):
    with writing.open() as winner, writing.open() as loser:
        for number in (1, 2):  # the first creates the table
            commit = writing.next_commit(loser)
            finished = writing.prepare(loser, commit, [(9, 9, "lost")])
            mark = writing.write(winner, [ROWS[number - 1]])
            with pytest.raises(LostRaceError):
                writing.publish(loser, commit, finished)
            assert loser.watermark(TARGET) == mark
    assert writing.committed() == (mark, ROWS[:2])


def has_id(wanted, batch):
    return np.isin(batch["id"].cast(pa.int64()), wanted)


def test_a_scan_gives_each_wanted_row_once_under_its_old_names(writing):
    old = writing.layout
    renamed = replace(old, fields=(*old.fields[:2], replace(old.fields[2], name="w")))
    keys = pa.table(writing.batch([(1,), (3,), (8,)]).select(["id"]))
    by_key = Lookup(["id", "v"], partial(has_id, [1, 3, 8]), ["id"])
    with writing.open() as writer:
        writing.write(writer, ROWS)
        commit = writing.next_commit(writer, renamed)
        draft = writer.begin(commit)
        stored = draft.stored_rows()
        for lookup, wanted in [
            (by_key, [0, 2]),
            (replace(by_key, keys=keys, bounds=(1, 8)), [0, 2]),
            (replace(by_key, matches=partial(has_id, [2, 3]), null_column="n"), [1, 2]),
        ]:
            found = rows_of(stored, lookup)
            assert len(found) == len(set(found))
            assert {ROWS[n][::2] for n in wanted} <= set(found) <= {row[::2] for row in ROWS}
        writing.publish(writer, commit, draft.finish([], commit.watermark, InProcess()))
    assert writing.committed(["id", "n", "w"]) == (commit.watermark, ROWS)


def test_without_a_key_a_removal_takes_one_copy_and_a_replacement_all(make_rig, kind):
    writing, (a, b, c) = Writing(make_rig(sinks=[kind]), key=()), ROWS
    with writing.open() as writer:
        writing.write(writer, [b, b, b, a, c])
        mark = writing.write(writer, [c], remove=[b, b, a])
        writer.compact(TARGET)
        assert writing.committed() == (mark, [b, c, c])
        mark = writing.write(writer, replace_rows=True)
    assert writing.committed() == (mark, [])


def test_a_table_that_lacks_a_column_of_its_watermark_has_diverged(writing):
    with writing.open() as writer:
        mark = writing.write(writer, ROWS)
    writing.rename_v_by_hand()
    with writing.open() as writer:
        with pytest.raises(DivergedError):
            writing.write(writer, [(4, 4, "d")])
        writer.end_batch([])
        assert writer.watermark(TARGET) == mark
        mark = writing.write(writer, ROWS[:1], replace_rows=True)
    assert writing.committed() == (mark, ROWS[:1])


def forget_receipts(rig):
    rig.log.store.delete_folder("receipts")


def test_applying_any_range_twice_changes_nothing(any_sink):
    rig = any_sink
    rig.sync(TOASTED)
    ranges = [rig.capture(script) for script in (SWAP, "UPDATE t SET n = 1 WHERE id < 4")]
    for each in ranges:
        assert rig.apply(start=each.start.lsn, end=each.end.lsn).tables["public.t"].updates == 3
    jobs = rig.launcher.jobs
    for each in ranges:
        assert rig.apply(start=each.start.lsn, end=each.end.lsn).tables == {}
    assert rig.launcher.jobs == jobs
    for each in ranges:  # as after a kill between the commit and the receipt
        forget_receipts(rig)
        assert rig.apply(start=each.start.lsn, end=each.end.lsn).tables == {}
    rig.assert_equal()


def test_a_range_may_end_inside_a_segment_and_come_in_batches(any_sink, monkeypatch):
    rig = any_sink
    rig.sync(TOASTED)
    rig.sql("UPDATE t SET n = 1")
    middle = rig.lsn()
    rig.capture("UPDATE t SET n = 2 WHERE id = 1")
    assert rig.apply(end=parse_edge(f"1:{middle}")).tables["public.t"].updates == 9
    rig.capture(SWAP)
    rig.capture("DELETE FROM t WHERE id = 5")
    monkeypatch.setattr(planner, "BATCH_BYTES", 1)
    report = rig.apply()
    assert (report.tables["public.t"].updates, report.tables["public.t"].deletes) == (4, 1)
    rig.assert_equal()


def overtake(monkeypatch, action):
    """Do this between the next job's planning and its writing."""
    commit = Apply._commit

    def overtaken(self, plans):
        monkeypatch.setattr(Apply, "_commit", commit)
        action()
        commit(self, plans)

    monkeypatch.setattr(Apply, "_commit", overtaken)


def test_a_job_that_loses_a_race_goes_on_from_the_new_watermark(any_sink, monkeypatch):
    rig = any_sink
    rig.sync(TOASTED)
    first = rig.capture(SWAP)
    rig.capture("UPDATE t SET n = 7 WHERE id = 1")
    overtake(monkeypatch, lambda: rig.apply(end=first.end.lsn))
    assert rig.apply().tables["public.t"].updates == 1
    rig.assert_equal()


def test_apply_against_repair_resnapshot_compaction_and_pruning(any_sink, monkeypatch):
    rig = any_sink
    rig.sync(TOASTED)
    applied = rig.capture(SWAP)
    rig.sync()
    usual = rig.pipeline

    def tidy():
        rig.configure(retention=timedelta(microseconds=1), compact_every=1)
        rig.sync()
        rig.pipeline = usual

    for rival in (
        lambda: rig.apply(start=applied.start.lsn, end=applied.end.lsn, repair=True),
        lambda: sync.resnapshot(rig.bound),
        tidy,
    ):
        rig.capture(SWAP + "UPDATE t SET n = n + 1 WHERE id = 1")
        overtake(monkeypatch, rival)
        rig.apply()
        rig.assert_equal()


def test_repair_takes_touched_keys_from_the_log_and_verify_finds_the_rest(any_sink):
    rig = any_sink
    rig.sync(TOASTED)
    span = rig.capture("UPDATE t SET n = 1 WHERE id <= 4; INSERT INTO t VALUES (10, 0, 'new')")
    rig.check("DELETE FROM t WHERE id = 4; UPDATE t SET n = 2 WHERE id = 3")
    rig.tamper(
        "UPDATE t SET big = 'damaged', n = -1 WHERE id IN (1, 3, 8)",
        "DELETE FROM t WHERE id IN (2, 9, 10)",
        "INSERT INTO t (id, n) VALUES (4, 1), (77, 0)",
    )

    report = rig.apply(start=span.start.lsn, end=span.end.lsn, repair=True).tables["public.t"]
    assert (report.repaired, report.loaded) == (5, False)

    (reports,) = verify.verify(rig.bound).values()
    found = reports.tables["public.t"]
    keys = [
        [key.replace('"', "") for key in each.examples]
        for each in (found.missing, found.extra, found.differing)
    ]
    assert keys == [["{id:9}"], ["{id:77}"], ["{id:8}"]]

    assert rig.apply(repair=True).tables["public.t"].loaded
    rig.assert_equal()
    assert verify.findings(verify.verify(rig.bound)) == {}


def test_a_missing_row_or_table_is_loaded_again_from_the_log(any_sink):
    rig = any_sink
    rig.sync(TOASTED)
    rig.tamper("DELETE FROM t WHERE id = 1")
    assert rig.check("UPDATE t SET n = 1")["public.t"].loaded
    rig.tamper("DROP TABLE t")
    assert rig.check("UPDATE t SET n = 2")["public.t"].loaded


def test_a_window_that_only_deletes_some_equal_rows_leaves_the_others(any_sink):
    any_sink.sync("""
        CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL;
        INSERT INTO t VALUES (1), (1), (1), (2);
    """)
    any_sink.check("DELETE FROM t WHERE ctid = (SELECT min(ctid) FROM t) OR n = 2")


def test_a_sink_added_later_is_filled_without_the_source(any_sink):
    rig, sinks = any_sink, any_sink.pipeline.sinks
    rig.configure(sinks=[])
    rig.sync(TOASTED)
    rig.sync(SWAP + "UPDATE t SET n = 1; DELETE FROM t WHERE id = 9")
    rig.configure(sinks=sinks)
    del rig.uris["source"]
    assert rig.apply().tables["public.t"].loaded
    rig.assert_equal()


def test_a_damaged_file_stops_its_table_alone_and_before_any_change(any_sink):
    rig = any_sink
    rig.sync("CREATE TABLE good (id int PRIMARY KEY); CREATE TABLE bad (id int PRIMARY KEY)")
    rig.capture("INSERT INTO bad VALUES (1)")
    extent = rig.log.head().tables["public.bad"].chunks[0].extent
    file = rig.folder / "log" / extent.file
    intact = file.read_bytes()
    file.write_bytes(intact[:-20] + b"!" + intact[-19:])
    with pytest.raises(PglogicalError, match=r"public\.bad in \w+: .* cut short or altered"):
        rig.sync("INSERT INTO good VALUES (1)")
    rig.assert_equal("good")
    rig.assert_equal("bad", where="false")
    assert rig.states() == {"public.bad": "stopped", "public.good": "current"}
    file.write_bytes(intact)
    rig.check()
    assert set(rig.states().values()) == {"current"}


def test_a_table_belongs_to_one_pipeline(any_sink):
    rig, first = any_sink, any_sink.pipeline
    rig.sync(TOASTED)
    rig.configure(name=f"{rig.name}_rival", log_uri=str(rig.folder / "rival"))
    with pytest.raises(PglogicalError, match="for another pipeline"):
        rig.sync()
    rig.pipeline = first
    drop.drop(rig.bound)
    rig.check("DELETE FROM t WHERE id = 1")


def test_renamed_tables_and_excluded_columns(both):
    table = Table("t", rename_to='"Raw Data"."a/../b"', exclude_columns=["ssn"])
    both.configure(tables=[table])
    both.sync(
        "CREATE TABLE t (id int PRIMARY KEY, ssn text, token text); INSERT INTO t VALUES (1, 'x')"
    )
    both.sync("INSERT INTO t VALUES (2, 'x', 'y')")
    both.assert_equal(there=("Raw Data", "a/../b"), names=["id", "token"])
    assert [change["new"] for change in both.changes()] == [{"id": "2", "token": "y"}]
    assert [c.name for c in both.log.head().tables["public.t"].definition.columns] == [
        "id",
        "token",
    ]


def test_a_dropped_table_is_loaded_by_the_next_run_though_it_has_no_changes(any_sink):
    rig = any_sink
    rig.sync(TOASTED + "CREATE TABLE busy (id serial PRIMARY KEY)")
    rig.tamper("DROP TABLE t")
    assert rig.check("INSERT INTO busy DEFAULT VALUES")["public.t"].loaded

    rig.tamper("DROP TABLE t")
    assert list(rig.check()) == ["public.t"]
    jobs = rig.launcher.jobs
    assert (rig.sync(), rig.launcher.jobs) == ({}, jobs)
