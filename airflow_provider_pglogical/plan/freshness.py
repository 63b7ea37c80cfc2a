"""Whether a sink's table has reached an LSN or a time."""

from datetime import datetime
from typing import NamedTuple

from airflow_provider_pglogical.config.edges import Edge
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import table_logs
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
    """The target is reached once the table holds every commit before it."""
    receipt = receipts.read(log, sink)
    mark = receipt.watermarks.get(table)
    if mark is None or target is None or table in receipt.went_back:
        return Freshness(False)
    table_log, floor = table_logs(log).get(table), log.segment(log.floor())
    head = table_log.head if table_log else log.head()
    watermark = mode_of(sink).complete_until(table_log, mark) if table_log else mark.position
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
