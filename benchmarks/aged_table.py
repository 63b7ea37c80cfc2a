"""A lake table whose writer is given each window's edits directly, by a clock that runs fast.

With no source, log or Spark in the way, hours of commits take minutes.
"""

import time
from collections import deque
from collections.abc import Generator
from pathlib import Path

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical import Table
from airflow_provider_pglogical.kernel.edit import Edit, Lookup
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.sinks.delta.writer import DeltaWriter
from airflow_provider_pglogical.sinks.iceberg.arrow.folder_catalog import FolderCatalog
from airflow_provider_pglogical.sinks.iceberg.arrow.writer import ArrowWriter
from airflow_provider_pglogical.sinks.interface import Commit, SinkWriter
from airflow_provider_pglogical.sinks.lake import history

TARGET = "public.t"
_FIELDS = (Field(1, "id", "bigint"), Field(2, "qty", "bigint"), Field(3, "note", "string"))
_LAYOUT = Layout(TARGET, _FIELDS, (1,), typed=True)
_READER_SECONDS = history.READER_SECONDS


class AgedTable:
    """It has one writer all its life. `qty` is what each row is to have."""

    def __init__(self, warehouse: Path, kind: str, rows: int, properties: dict[str, str]) -> None:
        self.folder, self.qty = warehouse / "public/t", np.zeros(rows, np.int64)
        self._options, self._random = Table("t", properties=properties), np.random.default_rng(1)
        self.writer: SinkWriter = (
            ArrowWriter(InProcess(), FolderCatalog(str(warehouse)))
            if kind == "iceberg"
            else DeltaWriter(InProcess(), Store(str(warehouse)))
        )
        self.update(rows)

    def update(self, count: int) -> None:
        """Commit a window that changes this many rows, anywhere in the table."""
        ids = np.sort(self._random.choice(len(self.qty), count, replace=False))
        self.qty[ids] += 1
        previous = self.writer.watermark(TARGET)
        at = Position(1, LSN(number := previous.commit + 1 if previous else 1))
        mark = Watermark("log", "owner", TARGET, at, at, number, _LAYOUT)
        draft = self.writer.begin(commit := Commit(previous, mark, self._options, not previous))
        lookup = Lookup([], lambda b: np.isin(b["id"], ids), ["id"], keys=pa.table({"id": ids}))
        readers = draft.stored_rows().scan(lookup) if previous else ()
        notes = [self._random.bytes(16).hex() for _ in ids]
        edits = [Edit(remove=batch) for reader in readers for batch in reader()]
        edits.append(Edit(pa.record_batch({"id": ids, "qty": self.qty[ids], "note": notes})))
        self.writer.publish(commit, draft.finish([draft.stage(edits)], mark, InProcess()))


def windows(interval: float) -> Generator[int, None, None]:
    """Count windows, and scale the writers' periods as if each took this many seconds."""
    span = round(_READER_SECONDS / interval)
    times, number = deque([time.monotonic()], span + 1), 0
    try:
        while True:
            yield (number := number + 1)
            times.append(time.monotonic())
            history.READER_SECONDS = (times[-1] - times[0]) * span / (len(times) - 1)
    finally:
        history.READER_SECONDS = _READER_SECONDS
