"""What the sinks keep retention from pruning."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.protocol.lsn import Position


class Pin(NamedTuple):
    """The position from which a sink still needs a table's changes."""

    position: Position
    sink: str
    table: str


def oldest_pin(log: Log, tables: Mapping[str, TableLog], sinks: Sequence[Sink]) -> Pin | None:
    return min((pin for sink in sinks for pin in _pins(log, tables, sink)), default=None)


def _pins(log: Log, tables: Mapping[str, TableLog], sink: Sink) -> Iterator[Pin]:
    mode, marks = mode_of(sink), receipts.read(log, sink).watermarks
    for name, table_log in {**tables, **mode.departed_tables(log, sink)}.items():
        taken = sink.takes(name, table_log.definition.ancestors)
        position = mode.needed_from(table_log, marks.get(name)) if taken else None
        if position is not None and position < table_log.head.end:
            yield Pin(position, sink.name, name)
