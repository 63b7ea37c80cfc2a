"""Snapshots of large tables that are under way: their plans, finished ranges and progress.

Each range is recorded by whoever copied it, in a file whose name has its number of rows. One
listing therefore shows every snapshot's progress.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.threads import side_by_side

_RECENT_RANGES = 64  # from which the pace is taken


@dataclass(frozen=True)
class LeafRanges:
    """How a snapshot divides one leaf: into `count` ranges of `step` blocks each."""

    leaf: int
    size: int  # bytes on the source's disk, large values included
    count: int = 1
    step: int | None = None  # None for a leaf that is read whole


@dataclass(frozen=True)
class SnapshotPlan:
    """A snapshot of a large table that is under way."""

    definition: Definition  # as it was at `start`
    start: Position  # every range is read after this
    attempt: str
    leaves: tuple[LeafRanges, ...]
    partial: bool = False  # of some partitions only
    resumable: bool = True  # or else its finished ranges only count towards its progress
    rows_before: int = 0  # in the partitions that have a base already
    size_before: int = 0


@dataclass(frozen=True)
class Moment:
    """Where the source stood when something had been read from it."""

    server: str  # its incarnation, which differs after every restart, crash or failover
    lsn: LSN  # what was read had committed before this
    confirmed: LSN  # the log had all that committed before this


@dataclass(frozen=True)
class CopiedRange:
    """A finished range of a snapshot that is under way."""

    leaf: int
    number: int
    parts: tuple[BasePart, ...]
    moment: Moment


@dataclass(frozen=True)
class Progress:
    """How far one table's snapshot has come. Bytes are those on the source's disk."""

    table: str
    rows: int
    bytes: int
    total_bytes: int
    seconds_left: float | None  # at its recent pace; None until it has one
    updated_at: datetime

    @property
    def fraction(self) -> float:
        return self.bytes / self.total_bytes if self.total_bytes else 1.0

    def __str__(self) -> str:
        rows = "1 row" if self.rows == 1 else f"{self.rows:,} rows"
        done = f"{self.bytes / 1e6:,.0f} of {self.total_bytes / 1e6:,.0f} MB ({self.fraction:.0%})"
        if self.seconds_left is None:
            return f"{rows}, {done}"
        minutes, seconds = divmod(round(self.seconds_left), 60)
        return f"{rows}, {done}, {minutes // 60}:{minutes % 60:02}:{seconds:02} left"


class Finished(NamedTuple):
    """What progress is made of: a range's rows, and when it was done."""

    leaf: int
    number: int
    rows: int
    at: datetime


def progress(log: Log) -> dict[str, Progress]:
    """Of each table whose snapshot is under way, or has been cut short and will go on."""
    found = {}
    for attempt, files in _folders(log).items():
        if plan := _plan(log, attempt, files):
            began = files[_plan_path(attempt)]
            found[plan.definition.name] = measure(plan, _finished(files).values(), began)
    return found


def measure(plan: SnapshotPlan, finished: Iterable[Finished], began: datetime) -> Progress:
    share = {each.leaf: each.size / each.count for each in plan.leaves}
    distinct = {(each.leaf, each.number): each for each in finished if each.leaf in share}
    ranges = sorted(distinct.values(), key=lambda each: each.at)
    total = plan.size_before + sum(each.size for each in plan.leaves)
    done = plan.size_before + sum(share[each.leaf] for each in ranges)
    times = [began, *(each.at for each in ranges)]
    recent, seconds_left = ranges[-_RECENT_RANGES:], None
    if recent_bytes := sum(share[each.leaf] for each in recent):
        pauses = sorted((b - a).total_seconds() for a, b in pairwise(times[-len(recent) - 1 :]))
        # The longest pause may be the time between two runs.
        pauses = pauses[:-1] if len(pauses) > 8 else pauses
        seconds = sum(pauses) / len(pauses) * len(recent)
        seconds_left = max(0.0, (total - done) * seconds / recent_bytes)
    rows = plan.rows_before + sum(each.rows for each in ranges)
    return Progress(plan.definition.name, rows, round(done), total, seconds_left, times[-1])


def attempt_of(plan: SnapshotPlan) -> Attempt:
    return Attempt(plan.attempt, None, plan.definition.name, plan.start, plan.start)


def begin(log: Log, plan: SnapshotPlan) -> None:
    """Its attempt keeps the changes since its start from being pruned."""
    attempt_of(plan).begin(log)
    log.put(_plan_path(plan.attempt), plan)


def plans(log: Log) -> list[SnapshotPlan]:
    found = (_plan(log, attempt, files) for attempt, files in _folders(log).items())
    return [plan for plan in found if plan]


def record(log: Log, attempt: str, copied: CopiedRange) -> None:
    log.put(_range_path(attempt, copied), copied)


def finished(log: Log, attempt: str) -> list[Finished]:
    return list(_finished(_folders(log)[attempt]).values())


def copied_ranges(log: Log, attempt: str) -> list[CopiedRange]:
    """A range that was copied twice may be here twice. One whose record is damaged is not."""
    files = _folders(log)[attempt]
    read = side_by_side(lambda f: log.read_once(CopiedRange, f, files[f]), _finished(files), 16)
    return [copied for copied in read if copied]


def end(log: Log, attempt: str) -> None:
    """Forget a snapshot, whether it has become a base or not. Its data files are its attempt's."""
    log.store.delete([_plan_path(attempt)])
    log.store.delete_folder(f"snapshots/{attempt}")


def discard(log: Log, plan: SnapshotPlan) -> None:
    end(log, plan.attempt)
    attempt_of(plan).discard(log)


def sweep(log: Log) -> None:
    """Forget the snapshots whose attempts are over."""
    for attempt in _folders(log):
        if log.store.get(Attempt(attempt).path) is None:
            end(log, attempt)


def _folders(log: Log) -> dict[str, dict[str, datetime]]:
    folders: dict[str, dict[str, datetime]] = defaultdict(dict)
    for path, written in log.list("snapshots").items():
        folders[path.split("/")[1]][path] = written
    return folders


def _plan(log: Log, attempt: str, files: dict[str, datetime]) -> SnapshotPlan | None:
    path = _plan_path(attempt)
    if path not in files or log.store.get(Attempt(attempt).path) is None:
        return None
    return log.read_once(SnapshotPlan, path, files[path])


def _finished(files: dict[str, datetime]) -> dict[str, Finished]:
    found = {}
    for path, written in files.items():
        if (name := path.rpartition("/")[2].removesuffix(".json")) != "plan":
            leaf, number, rows = map(int, name.split("-"))
            found[path] = Finished(leaf, number, rows, written)
    return found


def _plan_path(attempt: str) -> str:
    return f"snapshots/{attempt}/plan.json"


def _range_path(attempt: str, copied: CopiedRange) -> str:
    rows = sum(part.extent.rows for part in copied.parts)
    return f"snapshots/{attempt}/{copied.leaf}-{copied.number}-{rows}.json"
