"""What is wrong with a pipeline, by its status, and the runbook's step for each thing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from airflow_provider_pglogical.status_text import headroom, retained
from airflow_provider_pglogical.steps.status import Status, TableStatus
from airflow_provider_pglogical.wording import counted, duration, moment, some

Level = Literal["error", "warning", "notice"]
LEVELS: tuple[Level, ...] = ("error", "warning", "notice")  # the gravest first

_OLD_TRANSACTION = timedelta(minutes=10)
_MUCH_PINNED_WAL = 1 << 30
_NEW_EPOCH = (
    "trigger the DAG with `resnapshot` set to `*`, or run `airflow pglogical resnapshot FILE`. "
    "That reads every table, and copies those that differ from the log. Until then, the sinks "
    "stay as they are."
)
_SLOT_TROUBLE = {
    "unreachable": (
        "The source cannot be reached",
        "Bring the server back, or correct the Airflow connection. The slot keeps the changes, so "
        "the next run catches up.",
    ),
    "lost": (
        "The replication slot is lost",
        f"If the slot passed `max_slot_wal_keep_size`, raise that. Then {_NEW_EPOCH}",
    ),
    "missing": (
        "The replication slot is missing",
        f"Make sure that the connection leads to the right server. Then {_NEW_EPOCH}",
    ),
}


@dataclass(frozen=True)
class Problem:
    """Something that a person on call should know of."""

    kind: str  # slot, wal, table, sink, capture, apply or load; on the status page also task or dag
    level: Level
    verdict: str  # in a word or two, for when this is the gravest problem
    title: str
    cause: str | None
    action: str


def of(status: Status, due: datetime | None) -> list[Problem]:
    """A status's problems, the gravest first. Data is late if it is not complete up to `due`."""
    found = [
        *_slot(status),
        *_stopped(status),
        *_failed(status),
        *_late(status, due),
        *_loading(status, due),
    ]
    return sorted(found, key=lambda problem: LEVELS.index(problem.level))


def is_late(table: TableStatus, due: datetime | None) -> bool:
    """Whether its rows are older than they may be. Rows of an unknown age are."""
    if due is None or table.state == "dropped" or table.watermark is None:
        return False
    return table.complete_at is None or table.complete_at < due


def _capture_is_late(status: Status, due: datetime | None) -> bool:
    return bool(due and status.log and status.log.captured_at < due)


def not_fresh(status: Status, due: datetime) -> list[str]:
    """All that is stopped, or not complete up to `due`, by name."""
    names = [] if status.slot.state == "ok" else [f"slot {status.slot.name}"]
    names += ["the log"] if status.log is None or _capture_is_late(status, due) else []
    for table in status.tables:
        unloaded = table.watermark is None and table.state != "dropped"
        if table.state == "stopped" or unloaded or is_late(table, due):
            names.append(f"{table.table} in {table.sink}")
    return names


def _slot(status: Status) -> Iterator[Problem]:
    slot = status.slot
    if slot.state == "missing" and status.log is None:
        yield Problem(
            "slot",
            "warning",
            "Not started",
            "The pipeline has no slot and no log",
            "It has not run yet, or it was dropped.",
            "Run the DAG. `airflow pglogical check FILE` lists what would stop it.",
        )
    elif slot.state != "ok":
        title, action = _SLOT_TROUBLE[slot.state]
        yield Problem("slot", "error", "Stopped", title, slot.detail, action)
    if slot.headroom_bytes is not None and slot.headroom_bytes < (slot.retained_bytes or 0):
        yield Problem(
            "wal",
            "warning",
            "At risk",
            "The slot is close to being lost",
            f"It retains {retained(slot)} of WAL. The server gives it up after "
            f"{headroom(slot)} more.",
            "Raise `max_slot_wal_keep_size`, which needs no restart, and run a capture.",
        )
    if _transaction_matters(status):
        length = f" for {duration(status.at - slot.pinned_since)}" if slot.pinned_since else ""
        yield Problem(
            "wal",
            "warning",
            "At risk",
            f"A transaction on the source has been open{length or ' for long'}",
            f"The slot cannot free the WAL since the start of {slot.pinned_by}.",
            "Have it committed or rolled back. The WAL is then freed within two captures.",
        )


def _transaction_matters(status: Status) -> bool:
    """Whether the source's oldest open transaction is old enough to be worth a mention."""
    slot = status.slot
    if not slot.pinned_by:
        return False
    if slot.pinned_since:
        return status.at - slot.pinned_since >= _OLD_TRANSACTION
    # The server hides when another role's transaction began, so go by the WAL that it holds.
    return (slot.retained_bytes or 0) - (slot.lag_bytes or 0) >= _MUCH_PINNED_WAL


def _stopped(status: Status) -> Iterator[Problem]:
    by_cause = defaultdict(list)
    for table in status.tables:
        if table.state == "stopped":
            by_cause[table.detail].append(table)
    partly = any(table.state not in ("stopped", "dropped") for table in status.tables)
    for cause, tables in by_cause.items():
        yield Problem(
            "table",
            "error",
            "Partly stopped" if partly else "Stopped",
            f"{_named(tables, 'has', 'have')} stopped",
            cause,
            "Mend what this names. Each run tries again, and the other tables carry on meanwhile.",
        )


def _failed(status: Status) -> Iterator[Problem]:
    for sink, cause in status.failed_sinks.items():
        yield Problem(
            "sink",
            "error",
            "Failing",
            f"The last apply to {sink} failed",
            cause,
            "Mend the cause. The apply task's log has the details, and so has `airflow pglogical "
            "sync FILE`. The log keeps the changes, so the next run catches up.",
        )


def _late(status: Status, due: datetime | None) -> Iterator[Problem]:
    if status.log is None or status.slot.state != "ok":
        return  # which is the problem to mend
    if _capture_is_late(status, due):
        yield Problem(
            "capture",
            "error",
            "Stalled",
            "Changes are not being captured",
            f"The last capture was at {moment(status.log.captured_at)}. The source keeps all WAL "
            "since then.",
            "See that the DAG is unpaused, that the scheduler runs, and that no task hangs.",
        )
        return
    running = (t for t in status.tables if t.state != "stopped" and not t.loading)
    if late := [table for table in running if is_late(table, due)]:
        sinks = list(dict.fromkeys(table.sink for table in late))
        yield Problem(
            "apply",
            "error",
            "Stalled",
            f"Changes are captured, but do not reach {some(sinks)}",
            f"{_named(late, 'is', 'are')} late. The log keeps the changes, so none is lost.",
            "Read the apply task's log. If it hangs, mark it failed: the next run catches up.",
        )


def _loading(status: Status, due: datetime | None) -> Iterator[Problem]:
    if tables := [t for t in status.tables if t.loading and t.state != "stopped"]:
        causes = {table.detail for table in tables}
        yield Problem(
            "load",
            "warning" if any(is_late(table, due) for table in tables) else "notice",
            "Loading",
            f"{_named(tables, 'is', 'are')} yet to be loaded",
            causes.pop() if len(causes) == 1 else None,
            "Nothing, while the snapshot and apply tasks run. Sinks keep their old rows meanwhile.",
        )


def _named(tables: list[TableStatus], singular: str, plural: str) -> str:
    """These tables as the subject of a sentence, with its verb."""
    names = list(dict.fromkeys(table.table for table in tables))
    if len(names) == 1:
        return f"{names[0]} {singular}"
    return f"{counted(len(names), 'table')} ({some(names, 2)}) {plural}"
