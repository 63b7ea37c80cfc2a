"""What the log keeps, and what it lets go of."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical import PglogicalError, PgOutput
from airflow_provider_pglogical.log import bases, data_files, receipts
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.spark import rebase
from airflow_provider_pglogical.steps import status
from airflow_provider_pglogical.steps.maintain import maintain
from tests.sinks.test_contract import SWAP, TOASTED
from tests.support.threads import held

AT_ONCE = timedelta(microseconds=1)


def test_retention_folds_and_prunes_but_not_what_a_sink_lacks(make_rig):
    rig = make_rig(sinks=["postgres", "iceberg"], plugin=PgOutput(two_phase=True))
    postgres, iceberg = rig.pipeline.sinks
    long_ago = datetime.now(UTC)
    rig.configure(sinks=[postgres])
    rig.sync(f"""{TOASTED}
        CREATE TABLE quiet AS SELECT 1 AS id; ALTER TABLE quiet REPLICA IDENTITY FULL;
        CREATE TABLE gone (id int PRIMARY KEY);
    """)
    started = datetime.now(UTC)
    rig.sync(f"{SWAP} ALTER TABLE t ADD x int DEFAULT 7; INSERT INTO gone VALUES (1)")
    applied = datetime.now(UTC)
    unapplied = rig.capture("""
        DROP TABLE gone; DELETE FROM t WHERE id = 9;
        BEGIN; UPDATE t SET n = 5 WHERE id = 1; PREPARE TRANSACTION 'late';
    """)
    rig.configure(retention=AT_ONCE)
    assert maintain(rig.bound).pruned_segments
    kept = status.status(rig.bound).log
    assert kept.oldest == unapplied.start
    assert kept.held_by.startswith("sink postgres, which has yet to apply public.t")

    rig.sync()
    assert rig.changes() == []
    assert set(bases.newest(rig.log)) == {"public.t", "public.quiet"}
    stored = {part.extent.file for base in bases.newest(rig.log).values() for part in base.parts}
    stored |= {extent.file for each in rig.log.head().prepared for extent in each.extents}
    assert set(rig.log.store.list("data")) == stored
    assert len(rig.log.store.list("segments")) == 2

    oldest = rig.log.head().reached.isoformat()
    for request in ({"end": started}, {"start": long_ago, "repair": True}):
        with pytest.raises(PglogicalError, match="the oldest date kept is") as caught:
            rig.apply(**request)
        assert oldest in str(caught.value)
    assert rig.apply(start=applied).tables == {}
    before = rig.apply(start=long_ago - timedelta(days=1), end=long_ago, repair=True)
    assert (before.start, before.tables) == (before.end, {})

    rig.configure(sinks=[postgres, iceberg])
    rig.check("COMMIT PREPARED 'late'")


def test_a_repair_reads_no_base_unless_a_value_is_unsent(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.sync(TOASTED)
    span = rig.capture("UPDATE t SET n = 1, big = 'small' WHERE id < 3")
    rig.sync()
    rig.tamper("DELETE FROM t WHERE id < 3")
    rig.log.store.delete_folder(data_files.folder(bases.newest(rig.log)["public.t"].attempt))
    rig.apply(start=span.start.lsn, repair=True)
    rig.assert_equal()


def hang_once(monkeypatch, owner, name):
    """Have the first call of a function wait. Returns the events that `held` takes."""
    hanging, release, real = threading.Event(), threading.Event(), getattr(owner, name)

    def hang(*arguments, **options):
        if not hanging.is_set():
            hanging.set()
            release.wait(120)
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, hang)
    return hanging, release


def test_the_slot_advances_while_an_apply_hangs(rig, monkeypatch):
    rig.sync(TOASTED)
    rig.capture(SWAP)
    with held(rig.apply, *hang_once(monkeypatch, receipts, "record")):
        for number in (1, 2):
            rig.sql(f"UPDATE t SET n = {number}")
            written = rig.lsn()
            rig.capture()
            assert rig.confirmed() >= written
    rig.check()


def test_the_slower_of_two_maintain_steps_plans_again(make_rig, monkeypatch):
    rig = make_rig(sinks=["postgres"])
    rig.sync(TOASTED)
    rig.sync(SWAP)
    rig.configure(retention=AT_ONCE)
    failures, events = {}, hang_once(monkeypatch, rebase, "_write")
    with held(lambda: failures.update(maintain(rig.bound).failures), *events):
        assert maintain(rig.bound).pruned_segments
    assert failures == {}
    rig.tamper("DELETE FROM t")
    rig.apply(repair=True)
    rig.assert_equal()


def test_an_idle_run_reads_no_more_as_the_log_grows(rig, monkeypatch):
    rig.sync(TOASTED)
    touched, get, listing = [], Store.get, Store.list
    monkeypatch.setattr(Store, "get", lambda *a: (touched.append(a[1]), get(*a))[1])
    monkeypatch.setattr(Store, "list", lambda *a: (touched.extend(found := listing(*a)), found)[1])
    counts = []
    for _ in range(2):
        for _ in range(8):
            rig.capture()
        touched.clear()
        rig.sync()
        counts.append(len(touched))
    assert counts[0] == counts[1]
