"""Whether a sink's table has reached an LSN or a time."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from airflow_provider_pglogical.config.edges import Edge
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log import declarations, receipts
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.log.times import PrunedError, position_at, time_of
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.ranges import placed
from airflow_provider_pglogical.protocol.lsn import Position


class Freshness(NamedTuple):
    """How far a sink's table is, and whether that is far enough."""

    reached: bool
    watermark: Position | None = None  # None until it is loaded
    complete_at: datetime | None = None


def measure(log: Log, sink: Sink, table: str, target: Edge) -> Freshness:
    """The target is reached once the table holds every commit before it.

    A merged table is as far as the last of its members.
    """
    receipt, tables, mode = receipts.read(log, sink), table_logs(log), mode_of(sink)
    names = [table] if table in tables else _members(log, sink, table, tables) or [table]
    marks = receipt.watermarks
    if target is None or any(name not in marks or name in receipt.went_back for name in names):
        return Freshness(False)
    watermark, table = min(
        (mode.complete_until(tables[n], marks[n]) if n in tables else marks[n].position, n)
        for n in names
    )
    head, floor = tables[table].head if table in tables else log.head(), log.segment(log.floor())
    # An idle source's WAL goes on, and continuous capture stores no segment for that.
    reach = max(watermark, log.progress(head).end) if watermark >= head.end else watermark
    try:
        needed = (
            position_at(log, target) if isinstance(target, datetime) else placed(target, head.end)
        )
    except PrunedError:
        needed = floor.end
    complete_at = time_of(log, head, floor, watermark, table)
    return Freshness(bool(needed and reach >= needed), watermark, complete_at)


def _members(log: Log, sink: Sink, merged: str, tables: Mapping[str, TableLog]) -> list[str]:
    declared = next(declarations.newest_first(log), None)
    taken = (name for name, each in tables.items() if sink.takes(name, each.definition.ancestors))
    return [n for n in taken if declared and sink.merged_into(declared.selection, n) == merged]
