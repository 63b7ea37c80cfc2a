"""A run costs the log what changed, however many tables there are. Counts only, never time."""

import tracemalloc
from datetime import UTC, datetime
from typing import NamedTuple
from unittest import mock

import pytest

from airflow_provider_pglogical.log import announcements, receipts
from airflow_provider_pglogical.plan import planner
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.plan import TableState
from airflow_provider_pglogical.plan.ranges import Request
from airflow_provider_pglogical.steps import apply
from tests.support.logs import following, requests, tables


def plans(rig, **request):
    """What an apply job would do, by the receipt."""
    bound, sink = rig.bound, rig.pipeline.sinks[0]
    job = apply.describe(bound, sink, Request(**request))
    table_logs = planner.tables_of(bound.log, sink)
    marks = receipts.read(bound.log, sink).watermarks
    steps = (
        mode_of(sink).next_step(
            TableState(table_logs[name], layout, marks.get(name)), planner.goal_of(job)
        )
        for name, layout in planner.ready(job, table_logs).usable.items()
    )
    return [plan for plan in steps if plan]


def run(rig, script=""):
    """All that a run asks of the log. No sink is written, so the receipt is recorded here."""
    sink, end = rig.pipeline.sinks[0], rig.capture(script).end
    rig.capture()  # a dated run's range ends before the head
    marks = {plan.table_log.name: plan.watermark for plan in plans(rig, end=end)}
    receipts.record(rig.log, sink, marks, checked_at=datetime.now(UTC))
    with mock.patch.object(apply, "audit"):  # which would find that out
        rig.sync()
    announcements.record(rig.log, sink, announcements.pending(rig.log, sink))
    assert set(rig.states().values()) == {"current"}


def stored_bytes(rig):
    return sum(path.stat().st_size for path in rig.folder.glob("log/**/*") if path.is_file())


class Costs(NamedTuple):
    idle_requests: int
    requests: int
    window_bytes: float


def costs(rig, count, windows):
    rig.start(tables(count))
    run(rig)
    with requests() as idle:
        run(rig)
    with requests() as busy:
        run(rig, "INSERT INTO t0 VALUES (-1)")
    before = stored_bytes(rig)
    for number in range(windows):  # a different table each time is the dearest case
        rig.capture(f"INSERT INTO t{number % count} VALUES ({number})")
    return Costs(idle.total(), busy.total(), (stored_bytes(rig) - before) / windows)


@pytest.mark.parametrize(
    ("count", "windows"), [(12, 1), pytest.param(500, 70, marks=pytest.mark.slow)]
)
def test_one_changed_table_among_many_costs_what_it_does_among_five(make_rig, count, windows):
    few, many = (costs(make_rig(compact_every=None), each, windows) for each in (5, count))
    assert many.idle_requests <= 1.2 * few.idle_requests
    assert many.requests <= 1.2 * few.requests
    assert many.window_bytes <= 2 * few.window_bytes


@pytest.mark.slow
def test_a_new_sink_is_planned_in_little_memory_after_a_week_of_windows(rig):
    count, changed, windows = 500, 25, 7 * 24 * 12
    rig.start(tables(count))
    rig.capture("INSERT INTO t0 VALUES (1)")
    log, head = rig.log, rig.log.head()
    names, chunk = list(head.tables), head.tables["public.t0"].chunks[0]
    for number in range(windows):
        first = number * changed % count
        log.append(head := following(head, names[first : first + changed], chunk))
    tracemalloc.start()
    try:
        planned = plans(rig)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(len(s.chunks) for plan in planned for s in plan.spans) == 1 + changed * windows
    assert peak < 128 << 20
