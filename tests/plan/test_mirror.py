"""The rows of the decision table in `plan.modes.mirror`, on a real log and with no sink."""

import contextlib
from dataclasses import replace

import pytest

from airflow_provider_pglogical import IcebergSink, Table
from airflow_provider_pglogical.log.formats import UNKNOWN
from airflow_provider_pglogical.log.table_log import Span, table_logs
from airflow_provider_pglogical.plan import planner
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.plan import Action, Goal, TableState
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from tests.support.rig import Rig

SINK = IcebergSink(warehouse="/lake")
MIRROR = mode_of(SINK)


class Course:
    """Tables that have a base at `base`, and changes that end at `first` and at `second`."""

    def __init__(self, rig):
        rig.start("""
            CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE emptied (LIKE t INCLUDING ALL);
            CREATE TABLE keyless (LIKE t); ALTER TABLE keyless REPLICA IDENTITY FULL;
        """)
        self.first = rig.capture(
            "INSERT INTO t VALUES (1); INSERT INTO keyless VALUES (1); TRUNCATE emptied"
        ).end
        self.second = rig.capture("UPDATE t SET n = 1").end
        self.table_logs = table_logs(rig.log)
        self.base = self.table_logs["public.t"].base.position

    def state(self, position, table="t", **options):
        """A table that was written up to `position` with default options, and now has these."""
        table_log = self.table_logs[f"public.{table}"]
        old, new = (
            MIRROR.layout(SINK, table_log.definition, Table(table, **o)) for o in ({}, options)
        )
        plan = TableState(table_log, old, None).plan(
            Action.LOAD, Span(position, position), self.base
        )
        mark = plan.watermark
        return TableState(table_log, new, mark, mark)


@pytest.fixture(scope="module")
def course(server, tmp_path_factory):
    with contextlib.closing(Rig(server, tmp_path_factory.mktemp("plan"), None)) as rig:
        yield Course(rig)


def test_a_table_merges_from_its_own_watermark_and_never_goes_back(course):
    plan = MIRROR.next_step(course.state(course.first), Goal(course.second))
    assert (plan.action, plan.reason, plan.watermark.commit) == (Action.MERGE, None, 2)
    assert (plan.span.start, plan.watermark.position) == (course.first, course.second)
    for end in (course.first, course.second):
        assert MIRROR.next_step(course.state(course.second), Goal(end)) is None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (None, "the sink no longer has it"),
        ({"log_id": "another"}, "the sink has it from an earlier log"),
        ({"table": "public.old"}, "the sink's table mirrored public.old"),
        ({"unbroken_since": UNKNOWN}, "the sink was rolled back"),
        ({"position": Position(1, LSN(1))}, "the sink was rolled back"),
        (
            {"unbroken_since": Position(1, LSN(1))},
            "it has a new base, since it joined the pipeline",
        ),
    ],
)
def test_a_watermark_that_cannot_be_continued_is_loaded_as_far_as_its_receipt(
    course, change, reason
):
    state = course.state(course.second)
    mark = change and replace(state.watermark, **change)
    plan = MIRROR.next_step(replace(state, watermark=mark), Goal(course.first))
    assert (plan.action, plan.reason) == (Action.LOAD, reason)
    assert (plan.arriving[0].span.start, plan.watermark.position) == (course.base, course.second)


def test_a_new_table_and_one_that_is_asked_for_are_loaded(course):
    state = course.state(course.second)
    new = replace(state, watermark=None, receipt=None)
    assert MIRROR.next_step(new, Goal(course.first)).reason == "the sink does not have it yet"
    assert MIRROR.next_step(state, Goal(course.first, reload="asked")).reason == "asked"


def test_a_table_whose_next_changes_were_pruned_is_loaded(course):
    state = course.state(course.first)
    table_log = state.table_log
    pruned = replace(
        table_log, floor=table_log.head, newest_base=replace(table_log.base, position=course.second)
    )
    plan = MIRROR.next_step(replace(state, table_log=pruned), Goal(course.second))
    assert plan.reason == "the changes that it lacks have been pruned"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"column_types": {"n": "string"}}, "column 'n' changed from int to string"),
        ({"partition_by": ["n"]}, "its partition_by changed"),
    ],
)
def test_a_layout_that_cannot_be_changed_in_place_is_loaded(course, options, reason):
    plan = MIRROR.next_step(course.state(course.second, **options), Goal(course.second))
    assert (plan.action, plan.reason) == (Action.LOAD, reason)


def test_an_old_layout_is_merged_before_a_repair(course):
    state = course.state(course.second)
    narrow = replace(state.layout, fields=state.layout.fields[:1])
    state = replace(state, watermark=replace(state.watermark, layout=narrow))
    plan = MIRROR.next_step(state, Goal(course.second, repair=(course.base, course.first)))
    assert (plan.action, bool(plan.span)) == (Action.MERGE, False)


@pytest.mark.parametrize(
    ("table", "epoch", "action", "reason"),
    [
        ("t", 1, Action.REPAIR, None),
        ("t", 0, Action.LOAD, "the range to repair begins before a gap"),
        ("keyless", 1, Action.LOAD, "it has no key to repair by"),
        ("emptied", 1, Action.LOAD, "the range to repair holds a TRUNCATE"),
    ],
)
def test_a_repair_goes_by_key_where_it_can(course, table, epoch, action, reason):
    goal = Goal(course.first, repair=(course.base._replace(epoch=epoch), course.first))
    plan = MIRROR.next_step(course.state(course.second, table), goal)
    assert (plan.action, plan.reason, plan.watermark.position) == (action, reason, course.second)


@pytest.mark.parametrize(("mode", "is_cut"), [("mirror", False), ("history", True)])
def test_a_batch_ends_once_a_history_has_many_new_versions(course, monkeypatch, mode, is_cut):
    monkeypatch.setattr(planner, "BATCH_VERSIONS", 1)
    sink, table_log = replace(SINK, mode=mode), course.table_logs["public.t"]
    layout = mode_of(sink).layout(sink, table_log.definition, Table("t"))
    span = table_log.span(course.base, course.second)
    plan = TableState(table_log, layout, None).plan(Action.MERGE, span)
    after_update = course.second.at(span.chunks[-1].chunk.last_lsn + 1)
    assert planner.batch_end([plan], course.second) == (after_update if is_cut else course.second)
