"""From times to positions.

`cut(time)` is the first commit at or after that time, or else the head of the first capture begun
after it. Commit times count as no later than their capture. Segments never change, so a cut is the
same whenever it is asked for, and it never decreases with time. The one exception is a segment
that a fast clock dated: the next capture notices, and takes its date back.
"""

import contextlib
from datetime import datetime

import pyarrow.compute as pc

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Manifest, Misdated, Segment
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.protocol.messages import EPOCH, from_datetime


class PrunedError(PglogicalError):
    """What was asked for lies before the log's floor."""

    def __init__(self, what: object, floor: Manifest) -> None:
        super().__init__(
            f"The log no longer holds {what}: the oldest date kept is {floor.reached.isoformat()} "
            f"(LSN {floor.end.lsn}). Choose a later range, or raise the pipeline's retention. "
            "`airflow pglogical resnapshot FILE` repairs whole tables."
        )


def cut(log: Log, time: datetime) -> Position | None:
    """None until a capture has got that far."""
    head = log.head()
    if clock.in_the_future(head.reached):
        raise TransientError(
            f"The last capture is dated {head.reached.isoformat()}, which is in the future, so no "
            "range of times could move. Correct the clocks of the source and of Airflow, run a "
            "capture, and retry."
        )
    if head.reached < time:
        return None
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
    first = log.search(head, lambda each: _reached(head, each) > limit).number
    if first == log.floor():
        return Misdated(0, head.number, EPOCH)
    return Misdated(first, head.number, _reached(head, log.stored(first - 1)))


def _reached(head: Manifest, segment: Segment) -> datetime:
    corrections = (m.reached for m in head.misdated if m.first <= segment.number <= m.last)
    return next(corrections, segment.reached)
