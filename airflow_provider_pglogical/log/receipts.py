"""Receipts: what Airflow knows of the sinks, without a JVM or a catalog client."""

from collections.abc import Mapping
from dataclasses import replace

from airflow_provider_pglogical import documents
from airflow_provider_pglogical.log.history import History
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.records import Compaction, Receipt, Watermark
from airflow_provider_pglogical.pipeline import IcebergSink, PostgresSink, Sink
from airflow_provider_pglogical.protocol.lsn import Position


def read(log: Log, sink: Sink) -> Receipt:
    """A receipt does not speak for a sink that has been pointed elsewhere."""
    place: object
    if isinstance(sink, IcebergSink):
        place = sorted(sink.properties.items())
    else:
        place = sink.conn_id if isinstance(sink, PostgresSink) else sink.warehouse
    destination = documents.digest([sink.kind, sink.mode, place])
    found = log.read_replaceable(Receipt, _path(sink))
    return found if found and found.destination == destination else Receipt(destination)


def record(
    log: Log,
    sink: Sink,
    watermarks: Mapping[str, Watermark] = {},
    errors: Mapping[str, str] = {},
    compacted: Mapping[str, Compaction] = {},
) -> None:
    """Two jobs may overwrite each other here, which only leaves a lower bound lower."""
    old = read(log, sink)
    newer = {
        name: mark
        for name, mark in watermarks.items()
        if name not in old.watermarks or old.watermarks[name].position <= mark.position
    }
    standing = {name: error for name, error in old.errors.items() if name not in watermarks}
    new = replace(
        old,
        watermarks=old.watermarks | newer,
        errors={**standing, **errors},
        compacted={**old.compacted, **compacted},
    )
    if new != old:
        log.put(_path(sink), new)


def equal_at(history: History, mark: Watermark) -> Position:
    """A watermark, extended over what holds no change to its table."""
    base = history.base
    follows = mark.layout.changelog or (base and base.origin == mark.origin)
    if not (follows and history.kept_since(mark.position)):
        return mark.position
    return max(mark.position, history.next_span(mark.position, history.head.end).first)


def _path(sink: Sink) -> str:
    return f"receipts/{sink.name}.json"
