"""Turning a position into a time. `cuts` goes the other way."""

import contextlib
from datetime import datetime, timedelta

import pyarrow.compute as pc

from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Changes, Manifest, TableEntry
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.protocol.messages import to_datetime


def time_of(
    log: Log, head: Manifest, floor: Manifest, position: Position, table: str | None = None
) -> datetime | None:
    """A time such that all earlier commits lie before this position. None if that was pruned.

    That is the time of the last capture up to the position. For the commits of one table, it is
    the time of that table's next change, which costs a read.
    """
    if position >= head.end:
        return head.reached
    if position < floor.end:
        return None
    segment = log.search(head, lambda each: each.end > position, floor.number)
    time = log.stored(segment.number - 1).reached
    entry = head.entry(table) if table else None
    # After a break, the table may have changed without a message.
    if table and entry and entry.last_gap.latest <= position and (own := segment.entry(table)):
        with contextlib.suppress(DamagedError):  # which the apply step reports
            time = _next_commit(log, own, position.lsn) or time
    return min(time, segment.reached, head.reached)


def time_at(table_log: TableLog, position: Position) -> datetime:
    """When a table was as it is at this position: as early as is known, and before it changed."""
    log, head, floor = table_log.log, table_log.head, table_log.floor
    bases = (table_log.newest_base, *table_log.partial_bases)
    taken = [base.time for base in bases if base and base.time and base.position == position]
    time = max(taken) if taken else _captured(log, head, floor, position)
    for segment in reversed(list(table_log.segments(position, head.end))):
        with contextlib.suppress(DamagedError):  # which the job that needs it reports
            same_epoch = segment.end.epoch == position.epoch
            changes = segment.changes[table_log.name]
            if same_epoch and (following := _next_commit(log, changes, position.lsn)):
                return min(time, following - timedelta(microseconds=1))
    return time


def _captured(log: Log, head: Manifest, floor: Manifest, position: Position) -> datetime:
    """The time of the first capture that reached this position."""
    if position <= floor.end:
        return floor.reached
    return log.search(head, lambda each: each.end >= position, floor.number).reached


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
