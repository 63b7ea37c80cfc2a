"""Rows in a temporary file, so that a task's memory does not depend on the size of its values."""

import functools
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.edit import BATCH_BYTES
from airflow_provider_pglogical.kernel.records import Columns, columns_of
from airflow_provider_pglogical.protocol.arrays import Ints

_FIXED_BYTES = 8  # about what any value takes, beside its text


class Spool:
    """Batches that are read again in turn, or by row numbers. Their columns may differ."""

    def __init__(self) -> None:
        self.types: dict[str, pa.DataType] = {}
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self._places: list[tuple[int, int]] = []  # of the batches in the file
        self._only: pa.RecordBatch | None = None  # so that few rows need no file
        self._starts = [0]

    def add(self, batch: pa.RecordBatch) -> None:
        if len(batch):
            self._waiting.append(pa.table(batch))
            self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= BATCH_BYTES:
            self._write()

    def close(self) -> None:
        """End the writing. Only then can it be read."""
        if self._waiting and not self._places:
            self._only = self._combined()
        elif self._places:
            with self._file as file:
                self._write()
                file.flush()
                self._map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for number in range(len(self._starts) - 1):
            yield self._batch(number)
            self._release()

    @cached_property
    def sizes(self) -> Ints:
        """Of each row, in bytes."""
        parts = (functools.reduce(np.add, map(_sizes, batch.columns)) for batch in self)
        return np.concatenate([np.zeros(0, np.int64), *parts])

    def take(self, names: Iterable[str], rows: Ints) -> Columns:
        """Those of these columns that any batch has, of at least one row."""
        order = np.argsort(rows, kind="stable")
        parts: dict[str, list[pa.Array]] = {name: [] for name in names if name in self.types}
        for number, (low, high) in enumerate(pairwise(rows[order].searchsorted(self._starts))):
            if low < high:
                batch, places = self._batch(number), rows[order[low:high]] - self._starts[number]
                columns = columns_of(
                    batch.select(list(parts.keys() & batch.schema.names)).take(places)
                )
                for name, each in parts.items():
                    each.append(columns.get(name) or pa.nulls(high - low, self.types[name]))
        self._release()
        columns = {name: pa.concat_arrays(each) for name, each in parts.items()}
        if (np.diff(order) > 0).all():
            return columns
        back = np.argsort(order)
        return {name: values.take(back) for name, values in columns.items()}

    def slices(self, *rows: Ints) -> Iterator[slice]:
        """Cut equally long lists of row numbers, so that each slice's values fill about a batch."""
        ordered = np.sort(rows, axis=0)
        once = np.diff(ordered, axis=0, prepend=-1) != 0  # a row may give several columns
        totals = (self.sizes[ordered] * once).sum(axis=0).cumsum() // BATCH_BYTES
        edges = [*np.flatnonzero(np.diff(totals, prepend=-1)), len(totals)]
        return (slice(start, stop) for start, stop in pairwise(edges))

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()  # it has no name, and ends with us

    def _combined(self) -> pa.RecordBatch:
        """The waiting rows, as the next batch."""
        table = pa.concat_tables(self._waiting, promote_options="default")
        self._waiting, self._waiting_bytes = [], 0
        (batch,) = table.combine_chunks().to_batches()
        self._starts.append(len(self) + len(batch))
        self.types |= zip(batch.schema.names, batch.schema.types, strict=True)
        return batch

    def _write(self) -> None:
        if self._waiting:
            batch, start = self._combined(), self._file.tell()
            with pa.ipc.new_stream(self._file, batch.schema) as writer:
                writer.write_batch(batch)
            self._places.append((start, self._file.tell()))

    def _batch(self, number: int) -> pa.RecordBatch:
        if self._only is not None:
            return self._only
        start, stop = self._places[number]
        return pa.ipc.open_stream(pa.py_buffer(self._map)[start:stop]).read_next_batch()

    def _release(self) -> None:
        """Or the pages that were read would count as the process's memory."""
        if self._places:
            self._map.madvise(mmap.MADV_DONTNEED)


def _sizes(column: pa.Array) -> Ints:
    if pa.types.is_string(column.type) or pa.types.is_binary(column.type):
        return np.asarray(pc.binary_length(column).fill_null(0), np.int64) + _FIXED_BYTES
    if pa.types.is_list(column.type):
        totals = np.concatenate([[0], _sizes(column.values).cumsum()])
        return np.asarray(np.diff(totals[column.offsets.to_numpy()]) + _FIXED_BYTES)
    return np.full(len(column), column.nbytes // max(len(column), 1))
