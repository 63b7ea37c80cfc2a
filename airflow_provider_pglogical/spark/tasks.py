"""The kernel's tasks, on Spark's executors.

A task is sent names of files, and reads the files itself. Spark sees no rows: a shuffle moves
pickled messages in small slices, so the size of a value means nothing to Java's heap.
"""

import gc
import itertools
import os
import pickle
import sys
import tempfile
import uuid
import zipimport
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import mmh3
import numpy as np
import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.protocol import arrays

T = TypeVar("T")
M = TypeVar("M")
R = TypeVar("R")
_Batches = Iterable[pa.RecordBatch]

SLICES_PER_BATCH, _SLICE_BYTES = 500, 32 << 10
_SLICES = "bucket int, message string, place bigint, places bigint, data binary"


@dataclass(frozen=True)
class SparkTasks:
    """`kernel.tasks.Tasks` in a classic session, or one of Spark Connect."""

    session: SparkSession

    def each(self, items: Sequence[T], work: Callable[[T], R]) -> list[R]:
        pickled = _pickled(items)

        def results(numbers: _Batches) -> Iterator[pa.RecordBatch]:
            for item in _own(pickled, numbers):
                yield _result(work, item)

        return _collected(self._range(len(items)), results) if items else []

    def shuffle(
        self,
        items: Sequence[T],
        produce: Callable[[T], Iterable[tuple[int, M]]],
        consume: Callable[[Iterable[M]], R],
        buckets: int,
    ) -> list[R]:
        labels, pickled = _partition_labels(buckets), _pickled(items)

        def send(numbers: _Batches) -> Iterator[pa.RecordBatch]:
            try:
                for item in _own(pickled, numbers):
                    for bucket, message in produce(item):
                        yield from _sliced(labels[bucket], message)
            except PglogicalError as error:  # no bucket may go on without this item's messages
                yield from (batch for label in labels for batch in _sliced(label, error))

        def receive(slices: _Batches) -> Iterator[pa.RecordBatch]:
            yield _result(consume, _messages(slices))

        sent = _mapped(self._range(len(items)), send, _SLICES)
        return _collected(sent.repartition(buckets, "bucket"), receive)

    def _range(self, count: int) -> DataFrame:
        return self.session.range(0, count, 1, count)


def _pickled(items: Iterable[object]) -> list[bytes]:
    """Each by itself. Every task is sent them all, and unpickles only its own."""
    return list(map(cloudpickle.dumps, items))


def _own(pickled: Sequence[bytes], numbers: _Batches) -> Iterator[Any]:
    return (pickle.loads(pickled[n]) for batch in numbers for n in batch["id"].to_pylist())


def _partition_labels(count: int) -> list[int]:
    """Numbers that Spark's hash puts in different partitions, so each bucket has its own task."""
    labels: dict[int, int] = {}
    for label in itertools.count():
        labels.setdefault(mmh3.hash(label.to_bytes(4, "little"), 42) % count, label)
        if len(labels) == count:
            break
    return list(labels.values())


def _sliced(label: int, message: object) -> Iterator[pa.RecordBatch]:
    """Compressed, since Java copies each byte many times over."""
    stream, name = pa.BufferOutputStream(), uuid.uuid4().hex
    with pa.CompressedOutputStream(stream, "lz4") as compressing:
        pickle.dump(message, compressing, 5)
    data = stream.getvalue()
    slices = arrays.from_offsets(data, [*range(0, len(data), _SLICE_BYTES), len(data)])
    for start in range(0, len(slices), SLICES_PER_BATCH):
        own = slices[start : start + SLICES_PER_BATCH]
        columns = {
            "bucket": np.full(len(own), label, np.int32),
            "message": pa.repeat(name, len(own)),
            "place": np.arange(start, start + len(own)),
            "places": np.full(len(own), len(slices)),
            "data": own.cast(pa.binary()),
        }
        yield pa.record_batch(columns)


def _messages(batches: _Batches) -> Iterator[Any]:
    parts: dict[str, dict[int, bytes]] = defaultdict(dict)
    for batch in batches:
        for _, name, place, places, data in zip(*batch.to_pydict().values(), strict=True):
            parts[name][place] = data
            if len(parts[name]) == places:
                whole = b"".join(data for _, data in sorted(parts.pop(name).items()))
                yield _opened(pa.input_stream(pa.py_buffer(whole), "lz4").read())


def _result(work: Callable[[T], Any], item: T) -> pa.RecordBatch:
    """Our own errors travel as results, so that they arrive whole and are not retried."""
    try:
        result = work(item)
    except PglogicalError as error:
        result = error
    return pa.record_batch({"result": [pickle.dumps(result)]})


def _collected(frame: DataFrame, work: Callable[[_Batches], _Batches]) -> list[Any]:
    return [_opened(row.result) for row in _mapped(frame, work, "result binary").collect()]


def _opened(data: bytes) -> Any:
    if isinstance(value := pickle.loads(data), PglogicalError):
        raise value
    return value


def _mapped(frame: DataFrame, work: Callable[[_Batches], _Batches], schema: str) -> DataFrame:
    def run(batches: _Batches) -> Iterator[pa.RecordBatch]:
        # Spark tells its workers where the executor's scratch space is.
        tempfile.tempdir = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
        yield from work(batches)
        _ready_worker()

    return frame.mapInArrow(run, schema)


def _ready_worker() -> None:
    """Spare the worker's next task what would otherwise be most of a small task's time."""
    # Spark invalidates import caches before each task, and before Python 3.13 that reads every
    # archive's directory once per package imported from it. These are made again when needed.
    for path, finder in list(sys.path_importer_cache.items()):
        if isinstance(finder, zipimport.zipimporter):
            del sys.path_importer_cache[path]
    # Spark also collects garbage after each task, through all that Arrow and pandas imported.
    if not gc.get_freeze_count():
        gc.collect()
        gc.freeze()
