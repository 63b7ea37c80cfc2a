"""From times to positions. A wrong clock must not freeze dated runs."""

from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log.times import position_at
from airflow_provider_pglogical.plan import ranges
from airflow_provider_pglogical.plan.ranges import Request
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.source import slot

DAY, NONE = timedelta(days=1), timedelta(0)
TABLE, INSERT = "CREATE TABLE t (id serial PRIMARY KEY);", "INSERT INTO t DEFAULT VALUES;"


def skewed(monkeypatch, step, *, source=NONE, here=NONE):
    def read(connection, real=slot.read_clocks):
        clocks = real(connection)
        return slot.Clocks(clocks.source + source, clocks.here + here)

    with monkeypatch.context() as patch:
        patch.setattr(slot, "read_clocks", read)
        step()


def assert_dated_runs_move(rig):
    for _ in range(2):
        rig.sql(INSERT)
        tick = datetime.now(UTC)
        rig.capture(INSERT)
        assert ranges.position(rig.log, tick).lsn == LSN.parse(rig.changes()[-1]["commit_lsn"])


@pytest.mark.parametrize("fast", ["source", "here"])
def test_one_fast_clock(rig, monkeypatch, caplog, fast):
    skewed(monkeypatch, lambda: rig.start(TABLE), **{fast: DAY})
    assert "Correct the one that is wrong" in caplog.text
    assert_dated_runs_move(rig)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_dates_in_the_future_fail_a_run_until_the_next_capture(rig, monkeypatch, from_the_start):
    if from_the_start:
        skewed(monkeypatch, lambda: rig.start(TABLE), source=DAY, here=DAY)
    else:
        rig.start(TABLE)
        earlier = datetime.now(UTC)
        rig.capture(INSERT)
        before = ranges.position(rig.log, earlier)
        skewed(monkeypatch, rig.capture, source=DAY, here=DAY)
    with pytest.raises(TransientError, match="which is in the future"):
        ranges.position(rig.log, datetime.now(UTC))
    assert_dated_runs_move(rig)
    assert from_the_start or ranges.position(rig.log, earlier) == before


def test_a_slow_source_fails_a_dated_run(rig, monkeypatch):
    rig.start(TABLE)
    tick = datetime.now(UTC)
    skewed(monkeypatch, rig.capture, source=-DAY)
    with pytest.raises(TransientError, match="the source's clock is behind"):
        ranges.position(rig.log, tick)
    assert_dated_runs_move(rig)


def test_a_time_stands_for_the_first_commit_at_or_after_it(rig):
    rig.start(TABLE)
    times = []
    for number in range(6):
        times.append(datetime.now(UTC))
        rig.sql(INSERT)
        if number == 3:
            rig.capture(max_changes=5)
    last = datetime.now(UTC)
    assert position_at(rig.log, last) is None
    with pytest.raises(TransientError, match="No capture has begun since"):
        ranges.resolve(rig.log, rig.pipeline.sinks[0], Request(end=last))
    head = rig.capture().end
    rig.capture("DELETE FROM t WHERE id = 1")
    commits = [LSN.parse(change["commit_lsn"]) for change in rig.changes()]
    assert [position_at(rig.log, time).lsn for time in times] == commits[:6]
    assert position_at(rig.log, last) == head


def test_a_run_keeps_its_range_on_every_try(rig):
    rig.start(TABLE)
    for request in (
        Request(run="dateless"),
        Request(datetime.now(UTC), datetime.now(UTC) + timedelta(days=1), run="future"),
    ):
        rig.capture()
        first = ranges.resolve(rig.log, rig.pipeline.sinks[0], request)
        assert first.end == rig.log.head().end
        rig.capture(INSERT)
        assert ranges.resolve(rig.log, rig.pipeline.sinks[0], request) == first
