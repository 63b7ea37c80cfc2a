"""From times to positions.

`cut(time)` is the first commit at or after that time, or else the head of the first capture begun
after it. Commit times count as no later than their capture. Segments never change, so a cut is the
same whenever it is asked for, and it never decreases with time.
"""

from datetime import datetime

import pyarrow.compute as pc

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import files
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.records import Manifest
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.protocol.messages import from_datetime


class PrunedError(PglogicalError):
    def __init__(self, what: object, floor: Manifest) -> None:
        super().__init__(
            f"The log no longer holds {what}: the oldest date kept is {floor.reached.isoformat()} "
            f"(LSN {floor.end.lsn}). Choose a later range, or raise the pipeline's retention. "
            "`airflow pglogical resnapshot FILE` repairs whole tables."
        )


def cut(log: Log, time: datetime) -> Position | None:
    """None until a capture has got that far."""
    head = log.head()
    if head.reached < time:
        return None
    if time <= log.identity.created_at:
        return log.segment(0).end
    segment = log.search(head, lambda each: each.reached >= time)
    if segment.number and segment.number == log.floor():
        raise PrunedError(time.isoformat(), segment)
    wire_time, lsns = from_datetime(time), [int(segment.end.lsn)]
    for entry in segment.tables.values():
        lsns += [t.commit_lsn for t in entry.truncations if t.commit_time >= wire_time]
        for chunk in entry.chunks:
            if chunk.first_lsn < min(lsns):
                commits = files.read(log.store, chunk.extent, columns=[0, 1])
                later = commits.filter(pc.greater_equal(commits["commit_time"], wire_time))
                lsns += later["commit_lsn"][:1].to_pylist()
    return segment.end.at(min(lsns))
