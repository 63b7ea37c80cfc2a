"""From a position to the commit whose state the source had there."""

import contextlib
from collections.abc import Collection
from datetime import datetime

import pyarrow.compute as pc

from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.log.times import time_of
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.protocol.messages import to_datetime


def before(log: Log, position: Position, tables: Collection[TableLog]) -> tuple[int, datetime]:
    """The LSN and the time of the last commit before a position.

    The log does not know the commits that a snapshot saw. After one, and in a window without
    commits, this is the LSN just before the position, and the time of that snapshot or capture.
    """
    head, floor = log.head(), log.segment(log.floor())
    segment = log.search(head, lambda each: each.end >= position, floor.number)
    bases = (base for table in tables for base in table.stored_bases)
    snapshots = [base for base in bases if base.snapshot_position <= position]
    newest = max(snapshots, key=lambda base: base.snapshot_position, default=None)
    with contextlib.suppress(DamagedError):  # which stops its own tables
        commit = _last_in(log, segment, position.lsn)
        if commit and not (newest and newest.snapshot_position > position.at(commit[0])):
            return commit[0], to_datetime(commit[1])
    taken_at = newest.time if newest and newest.position == position else None
    return position.lsn - 1, taken_at or time_of(log, head, floor, position) or segment.reached


def _last_in(log: Log, segment: Manifest, end: int) -> tuple[int, int] | None:
    """As the wire has them. Mostly, one chunk has to be read."""
    entries = segment.entries.values()
    truncations = [each for entry in entries for each in entry.truncations]
    truncations += [e.truncation for entry in entries for e in entry.leaf_events if e.truncation]
    commits = ((int(each.commit_lsn), each.commit_time) for each in truncations)
    last = max((each for each in commits if each[0] < end), default=(0, 0))
    chunks = (chunk for entry in entries for chunk in entry.chunks if chunk.first_lsn < end)
    for chunk in sorted(chunks, key=lambda each: -each.last_lsn):
        if chunk.last_lsn > last[0]:
            rows = data_files.read(log.store, chunk.extent, columns=[0, 1])
            for row in rows.filter(pc.field("commit_lsn") < int(end))[-1:].to_pylist():
                last = max(last, (row["commit_lsn"], row["commit_time"]))  # unless it was erased
    return last if last[0] else None
