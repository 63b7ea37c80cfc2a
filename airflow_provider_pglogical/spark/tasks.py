"""Run Python on executors. They are sent names of files, and read the files themselves."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.errors import PglogicalError

T = TypeVar("T")
R = TypeVar("R")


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
    return spark.range(0, len(items), 1, partitions).mapInArrow(run, schema)


def each(
    spark: SparkSession, items: Sequence[T], work: Callable[[T], R], tasks: int | None = None
) -> list[R]:
    """Small results, brought back to the driver."""
    if not items:
        return []
    return gather(produce(spark, items, lambda item: outcome(work, item), OUTCOME, tasks))


OUTCOME = "outcome binary"


def outcome(work: Callable[[T], Any], item: T) -> Iterator[pa.RecordBatch]:
    """Our own errors travel as results, so that they arrive whole and are not retried."""
    try:
        result = work(item)
    except PglogicalError as error:
        result = error
    yield pa.record_batch([pa.array([pickle.dumps(result)])], ["outcome"])


def gather(outcomes: DataFrame) -> list[Any]:
    results = [pickle.loads(row.outcome) for row in outcomes.collect()]
    for result in results:
        if isinstance(result, PglogicalError):
            raise result
    return results
