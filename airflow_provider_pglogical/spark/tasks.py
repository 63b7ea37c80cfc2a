"""Run Python on executors. They are sent names of files, and read the files themselves."""

import gc
import pickle
import sys
import zipimport
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.errors import PglogicalError

T = TypeVar("T")
R = TypeVar("R")
_OUTCOME = "outcome binary"


def produce(
    spark: SparkSession,
    items: Sequence[T],
    make: Callable[[T], Iterable[pa.RecordBatch]],
    schema: str,
    tasks: int | None = None,
) -> DataFrame:
    """The batches made from each item; by default, each item is a task."""

    def run(indexes: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in indexes:
            for index in batch["id"].to_pylist():
                yield from make(items[index])

    partitions = max(1, min(tasks or len(items), len(items)))
    return mapped(spark.range(0, len(items), 1, partitions), run, schema)


def mapped(
    frame: DataFrame,
    work: Callable[[Iterable[pa.RecordBatch]], Iterable[pa.RecordBatch]],
    schema: str,
) -> DataFrame:
    def run(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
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


def each(
    spark: SparkSession, items: Sequence[T], work: Callable[[T], R], tasks: int | None = None
) -> list[R]:
    """Small results, brought back to the driver."""
    if not items:
        return []
    return _gather(produce(spark, items, partial(_outcome, work), _OUTCOME, tasks))


def consume(frame: DataFrame, work: Callable[[Iterable[pa.RecordBatch]], R]) -> list[R]:
    """Hand each partition's batches to `work`, and bring its small results back."""
    return _gather(mapped(frame, partial(_outcome, work), _OUTCOME))


def _outcome(work: Callable[[T], Any], item: T) -> Iterator[pa.RecordBatch]:
    """Our own errors travel as results, so that they arrive whole and are not retried."""
    try:
        result = work(item)
    except PglogicalError as error:
        result = error
    yield pa.record_batch([pa.array([pickle.dumps(result)])], ["outcome"])


def _gather(outcomes: DataFrame) -> list[Any]:
    results = [pickle.loads(row.outcome) for row in outcomes.collect()]
    for result in results:
        if isinstance(result, PglogicalError):
            raise result
    return results
