"""From times to positions in the log, and back."""

import contextlib
from datetime import datetime, timedelta

import pyarrow.compute as pc

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Manifest, Misdated, Segment, TableEntry
from airflow_provider_pglogical.log.indexing import Changes
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.protocol.messages import EPOCH, from_datetime, to_datetime


class PrunedError(PglogicalError):
    """What was asked for lies before the log's floor."""

    def __init__(self, what: object, floor: Manifest) -> None:
        super().__init__(
            f"The log no longer holds {what}: the oldest date kept is {floor.reached.isoformat()} "
            f"(LSN {floor.end.lsn}). Choose a later range, or raise the pipeline's retention. "
            "`airflow pglogical resnapshot FILE` repairs whole tables."
        )


def position_at(log: Log, time: datetime) -> Position | None:
    """The first commit at or after this time, or else the head of the first capture begun after it.

    It is None until a capture has got that far. Commit times count as no later than their capture.
    Segments never change, so the answer is always the same, and it never decreases with time. The
    one exception is a segment that a fast clock dated: the next capture takes its date back.
    """
    head = log.head()
    if clock.in_the_future(head.reached):
        raise TransientError(
            f"The last capture is dated {head.reached.isoformat()}, which is in the future, so no "
            "range of times could move. Correct the clocks of the source and of Airflow, run a "
            "capture, and retry."
        )
    if head.reached < time:
        return head.end if log.progress(head).reached >= time else None
    if time <= _reached(head, first := log.stored(0)):
        return first.end
    segment = log.search(head, lambda each: _reached(head, each) >= time)
    if segment.number and segment.number == log.floor():
        raise PrunedError(time.isoformat(), segment)
    wire_time, lsns = from_datetime(time), [int(segment.end.lsn)]
    for entry in segment.entries.values():
        truncations = [*entry.truncations, *(event.truncation for event in entry.leaf_events)]
        lsns += [t.commit_lsn for t in truncations if t and t.commit_time >= wire_time]
        for chunk in entry.chunks:
            if chunk.first_lsn < min(lsns):
                with contextlib.suppress(DamagedError):  # which must stop its own table only
                    commits = data_files.read(log.store, chunk.extent, columns=[0, 1])
                    later = commits.filter(pc.greater_equal(commits["commit_time"], wire_time))
                    lsns += later["commit_lsn"][:1].to_pylist()
    return segment.end.at(min(lsns))


def misdated(log: Log, head: Manifest, now: datetime) -> Misdated | None:
    """The newest segments, if they are dated later than `now`."""
    limit = now + clock.SKEW
    if head.reached <= limit:
        return None
    segment, floor = log.search(head, lambda each: _reached(head, each) > limit), log.floor()
    if segment.number == floor:
        return Misdated(0, head.number, EPOCH)
    return Misdated(segment.number, head.number, _reached(head, log.before(segment, floor)))


def _reached(head: Manifest, segment: Segment) -> datetime:
    corrections = (m.reached for m in head.misdated if m.first <= segment.number <= m.last)
    return next(corrections, segment.reached)


def time_of(
    log: Log, head: Manifest, floor: Manifest, position: Position, table: str | None = None
) -> datetime | None:
    """A time such that all earlier commits lie before this position. None if that was pruned.

    That is the time of the last capture up to the position. For the commits of one table, it is
    the time of that table's next change, which costs a read.
    """
    if position >= head.end:
        return log.progress(head).reached
    if position < floor.end:
        return None
    segment = log.search(head, lambda each: each.end > position, floor.number)
    stored = log.stored(segment.number)
    began = stored.began if stored.start <= position else None
    time = began or log.before(segment, floor.number).reached
    entry = head.entry(table) if table else None
    # After a break, the table may have changed without a message.
    if table and entry and entry.last_gap.latest <= position and (own := segment.entry(table)):
        with contextlib.suppress(DamagedError):  # which the apply step reports
            time = _next_commit(log, own, position.lsn) or time
    return min(time, segment.reached, head.reached)


def time_at(table_log: TableLog, position: Position) -> datetime:
    """When a table was as it is at this position: as early as is known, and before it changed."""
    log, head, floor = table_log.log, table_log.head, table_log.floor
    if taken := [b.time for b in table_log.stored_bases if b.time and b.position == position]:
        time = max(taken)
    elif position <= floor.end:
        time = floor.reached
    else:  # of the first capture that reached it
        time = log.search(head, lambda each: each.end >= position, floor.number).reached
    for segment in reversed(list(table_log.segments(position, head.end))):
        with contextlib.suppress(DamagedError):  # which the job that needs it reports
            same_epoch = segment.end.epoch == position.epoch
            changes = segment.changes[table_log.name]
            if same_epoch and (following := _next_commit(log, changes, position.lsn)):
                return min(time, following - timedelta(microseconds=1))
    return time


def _next_commit(log: Log, entry: TableEntry | Changes, lsn: LSN) -> datetime | None:
    times = [each.commit_time for each in entry.truncations if each.commit_lsn >= lsn]
    chunks = [chunk for chunk in entry.chunks if chunk.last_lsn >= lsn]
    first = max(lsn, min((chunk.first_lsn for chunk in chunks), default=lsn))
    for chunk in chunks:
        if chunk.first_lsn <= first:
            commits = data_files.read(log.store, chunk.extent, columns=[0, 1])
            later = commits.filter(pc.field("commit_lsn") >= int(lsn))
            times += later["commit_time"][:1].to_pylist()
    return to_datetime(min(times)) if times else None
