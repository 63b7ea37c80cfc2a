"""One verdict on a DAG, from its pipelines' problems and from what Airflow knows of its runs."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.hooks.timetables import previous_tick
from airflow_provider_pglogical.steps.status import Status
from airflow_provider_pglogical.ui import problems
from airflow_provider_pglogical.ui.facts import Facts, Try
from airflow_provider_pglogical.ui.problems import LEVELS, Problem
from airflow_provider_pglogical.wording import duration

_TIME_FOR_A_RUN = timedelta(minutes=15)
_CONTINUOUS_MAX_AGE = timedelta(minutes=5)
_UNSCHEDULED_MAX_AGE = timedelta(hours=1)
_PAUSED = Problem(
    "dag",
    "warning",
    "Paused",
    "The DAG is paused",
    None,
    "Unpause the DAG. The next run catches up.",
)


class Deadline(NamedTuple):
    """The time up to which a pipeline's data must be complete, and the rule that says so."""

    due: datetime
    rule: str


@dataclass(frozen=True)
class Item:
    """A problem on the page, with the task whose log says more."""

    problem: Problem
    task: Try | None = None
    pipeline: str | None = None


@dataclass(frozen=True)
class Verdict:
    """What the page leads with."""

    level: str  # a problem's, or "ok"
    word: str
    items: list[Item]


def deadline(facts: Facts, status: Status, now: datetime) -> Deadline:
    if status.max_age_seconds is not None:
        max_age = timedelta(seconds=status.max_age_seconds)
        return Deadline(now - max_age, f"it is over {duration(max_age)} old, the `max_age`")
    if facts.continuous:
        rule = f"it is over {duration(_CONTINUOUS_MAX_AGE)} old, as the runs are continuous"
        return Deadline(now - _CONTINUOUS_MAX_AGE, rule)
    if tick := previous_tick(facts.timetable, now - _TIME_FOR_A_RUN):
        rule = f"a scheduled run has not reached it within {duration(_TIME_FOR_A_RUN)}"
        return Deadline(tick - clock.SKEW, rule)
    rule = f"it is over {duration(_UNSCHEDULED_MAX_AGE)} old, as the DAG has no periodic schedule"
    return Deadline(now - _UNSCHEDULED_MAX_AGE, rule)


def judge(facts: Facts, now: datetime) -> Verdict:
    """Among problems that are equally grave, causes come first, then failed tasks, then effects."""
    # Each task's last failure, unless the task has succeeded since.
    failures = list({t.task_id: t for t in facts.failures[::-1] if not t.superseded}.values())
    causes, effects = [], []
    for status in facts.statuses:
        due = deadline(facts, status, now).due
        for problem in problems.of(status, due):
            if problem.kind in ("capture", "apply"):
                explained = _explained(problem, facts, bool(failures), silent=status.at < due)
                task = None if facts.paused else facts.longest_active
                effects.append(Item(explained, task, status.pipeline))
            elif problem.kind == "load":
                causes.append(Item(problem, facts.longest_active, status.pipeline))
            elif problem.kind != "sink" or not failures:  # a failed task tells more of its sink
                causes.append(Item(problem, _failed_of(problem, status, failures), status.pipeline))
    told = [item.task for item in causes]
    items = [*causes, *(Item(_failed(t), t) for t in failures if t not in told), *effects]
    items += _of_the_dag(facts, items)
    items.sort(key=lambda item: LEVELS.index(item.problem.level))
    if items:
        return Verdict(items[0].problem.level, items[0].problem.verdict, items)
    if facts.shared:
        return Verdict("notice", "Replicated elsewhere", [])
    return Verdict("ok", "Fresh", [])


def _failed_of(problem: Problem, status: Status, failures: list[Try]) -> Try | None:
    """A task that failed because of this problem. It is shown with it, not as a second one."""
    if problem.level != "error" or not problem.cause:
        return None
    gone = problem.kind == "slot" and status.slot.state != "unreachable"
    sign = f"slot {status.slot.name}" if gone else problem.cause.lower()
    return next((each for each in failures if sign in (each.cause or "").lower()), None)


def _explained(late: Problem, facts: Facts, failed: bool, *, silent: bool) -> Problem:
    """Add to a problem of late data what Airflow knows of its cause.

    `silent` says that no task has reported since the data was due.
    """
    if facts.paused:
        return replace(late, verdict=_PAUSED.verdict, title=_PAUSED.title, action=_PAUSED.action)
    if facts.longest_active and facts.longest_active.state != "running":
        return replace(late, action="See that the workers are up, and have room for the task.")
    if facts.longest_active:
        action = (
            "Read the task's log. If it hangs, mark it failed, and the next run catches up. An "
            "`execution_timeout` does that for you."
        )
        return replace(late, action=action)
    if failed:
        return replace(late, action="Mend the task's failure. The next run catches up.")
    if silent:
        action = (
            "See that the scheduler runs, that the DAG has no import error, and that old runs do "
            "not use up its `max_active_runs`. Trigger a run to catch up now."
        )
        return replace(late, title="Runs have stopped coming", action=action)
    return late


def _failed(task: Try) -> Problem:
    title = f"Task {task.task_id} has failed"
    cause = task.cause or "It left no reason, so it was probably killed, or marked failed."
    if task.state == "up_for_retry":
        action = "Airflow will try again. If the cause lasts, mend it."
        return Problem("task", "warning", "Retrying", title, cause, action)
    action = "Mend the cause. Then clear the task, or wait for the next run: both are safe."
    if task.request:
        action = f"Mend the cause, and ask for the {task.request} again. No other run does it."
    return Problem("task", "error", "Failing", title, cause, action)


def _of_the_dag(facts: Facts, items: list[Item]) -> list[Item]:
    if facts.shared:
        return []
    if facts.paused and not any(item.problem.verdict == _PAUSED.verdict for item in items):
        wal = ", and the source keeps all its WAL for the slot" if facts.captures else ""
        return [Item(replace(_PAUSED, cause=f"No run starts, so the data ages{wal}."))]
    if not (facts.statuses or items):
        action = "Wait for the first run, or trigger one."
        waiting = Problem("dag", "notice", "Not started", "No task has reported yet", None, action)
        return [Item(waiting, facts.longest_active)]
    return []
