"""Both decoders, asked the same question."""

import numpy as np

from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.protocol import arrays, columnar
from airflow_provider_pglogical.protocol.messages import Row, Value
from airflow_provider_pglogical.protocol.window import Window
from airflow_provider_pglogical.source.transports import Batch
from airflow_provider_pglogical.source.window_reader import WindowReader


def one_by_one(messages, width, dialect):
    """Each row's operation and tuples, or else the index of the first message that is no row."""
    rows = []
    for index, data in enumerate(messages):
        try:
            row = dialect.parse(data, width)
        except ProtocolError:
            return index
        if not isinstance(row, Row):
            return index
        rows.append((row.operation, row.old, row.new))
    return rows


def by_column(messages, width, dialect):
    try:
        rows = columnar.decode(arrays.pack(messages), width, dialect, np.arange(len(messages)))
    except ProtocolError as error:
        return error.lsn

    def tuples(columns):
        fields = [map(Value, c.kinds.tolist(), rows.values(c).to_pylist()) for c in columns]
        return [row if row[0].kind else None for row in zip(*fields, strict=True)]

    return list(zip(rows.operations.tolist(), tuples(rows.old), tuples(rows.new), strict=True))


def frame(agreement, messages, size=None):
    """The changes in these messages, fed `size` at a time."""
    reader, size = WindowReader(agreement, Window(0, 1 << 62)), size or len(messages) or 1
    batches = (Batch(arrays.pack(messages[i : i + size])) for i in range(0, len(messages), size))
    changes = [row for chunk in reader.frame(batches) for row in chunk.changes.to_pylist()]
    return sorted(changes, key=lambda row: row["ordinal"])
