"""Whether a sink's table has reached an LSN or a time."""

from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.cuts import PrunedError, cut
from airflow_provider_pglogical.log.history import histories
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.pipeline import Sink
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.steps.ranges import parse_edge


def reached(log: Log, sink: Sink, table: str, target: str) -> Position | None:
    """The table's watermark, once it holds every commit before the target."""
    edge, mark = parse_edge(target), receipts.read(log, sink).watermarks.get(table)
    if mark is None or edge is None:
        return None
    history = histories(log).get(table)
    watermark = receipts.equal_at(history, mark) if history else mark.position
    try:
        needed = log.head().end.at(edge) if isinstance(edge, LSN) else cut(log, edge)
    except PrunedError:
        needed = log.segment(log.floor()).end
    return watermark if needed and watermark >= needed else None
