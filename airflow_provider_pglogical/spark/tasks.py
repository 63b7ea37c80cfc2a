"""Run Python on executors. They are sent names of files, and read the files themselves."""

import gc
import pickle
import sys
import zipimport
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.errors import PglogicalError

T = TypeVar("T")
M = TypeVar("M")
R = TypeVar("R")
_Batches = Iterable[pa.RecordBatch]
_OUTCOME = "outcome binary"
# How each of these was made, so that `consume` can keep its rows from going through the JVM.
_produced = WeakKeyDictionary[DataFrame, tuple[DataFrame, Callable[[_Batches], _Batches]]]()


def packed(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """The items in their order, in groups that end as soon as they reach the limit."""
    groups: list[list[T]] = []
    size = limit
    for item in items:
        if size >= limit:
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += size_of(item)
    return groups


def produce(
    spark: SparkSession,
    items: Sequence[T],
    make: Callable[[T], _Batches],
    schema: str,
    tasks: int | None = None,
) -> DataFrame:
    """The batches made from each item; by default, each item is a task."""

    def run(indexes: _Batches) -> Iterator[pa.RecordBatch]:
        for batch in indexes:
            for index in batch["id"].to_pylist():
                yield from make(items[index])

    indexes = spark.range(0, len(items), 1, max(1, min(tasks or len(items), len(items))))
    frame = mapped(indexes, run, schema)
    _produced[frame] = indexes, run
    return frame


def mapped(
    frame: DataFrame,
    work: Callable[[_Batches], _Batches],
    schema: str,
) -> DataFrame:
    def run(batches: _Batches) -> Iterator[pa.RecordBatch]:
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


def consume(frame: DataFrame, work: Callable[[_Batches], R]) -> list[R]:
    """Hand each partition's batches to `work`, and bring its small results back."""
    source, make = _produced.get(frame, (frame, iter))
    return _gather(mapped(source, partial(_outcome, lambda rows: work(make(rows))), _OUTCOME))


def combine(
    spark: SparkSession,
    items: Sequence[T],
    work: Callable[[T], M],
    together: Callable[[Iterable[M]], R],
    tasks: int,
) -> R:
    """Large results, brought together in one task. Only its small one reaches the driver."""
    if tasks == 1:
        return each(spark, [items], lambda every: together(map(work, every)))[0]

    def gathered(batches: _Batches) -> R:
        return together(_opened(data) for batch in batches for data in batch["outcome"].to_pylist())

    outcomes = produce(spark, items, partial(_outcome, work), _OUTCOME, tasks)
    return consume(outcomes.repartition(1), gathered)[0]


def _outcome(work: Callable[[T], Any], item: T) -> Iterator[pa.RecordBatch]:
    """Our own errors travel as results, so that they arrive whole and are not retried."""
    try:
        result = work(item)
    except PglogicalError as error:
        result = error
    yield pa.record_batch([pa.array([pickle.dumps(result)])], ["outcome"])


def _gather(outcomes: DataFrame) -> list[Any]:
    return [_opened(row.outcome) for row in outcomes.collect()]


def _opened(outcome: bytes) -> Any:
    if isinstance(result := pickle.loads(outcome), PglogicalError):
        raise result
    return result
