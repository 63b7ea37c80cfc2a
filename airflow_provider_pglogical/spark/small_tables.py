"""One Spark job for all the small tables of a batch.

A Spark job costs far more than a small table's rows do. So many tables share a task, which decodes,
folds and writes each of them. Only their commits are left to the driver.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pyspark.sql import SparkSession

from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.kernel import memory_fold
from airflow_provider_pglogical.kernel.decoder import Decoder, Input, slices
from airflow_provider_pglogical.kernel.memory_fold import MemoryEdit
from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.plan import Action, Plan
from airflow_provider_pglogical.sinks.interface import Commit, SinkWriter, SmallWrite
from airflow_provider_pglogical.spark import executors
from airflow_provider_pglogical.spark.decoders import decoder_of
from airflow_provider_pglogical.spark.each_table import each_table

logger = logging.getLogger(__name__)

_TASKS = 8  # unless they would be too small, or too large
_TABLE_BYTES = 256 << 10  # about as much input as takes the time of a table's fixed costs
_MIN_TASK_BYTES = 4 << 20


class _Written(NamedTuple):
    """What a task returns of a table."""

    statistics: ChangeStatistics
    result: Any  # of `SmallWrite.in_task`


class _Table(NamedTuple):
    name: str
    decoder: Decoder
    inputs: list[Input]
    whole: bool
    write: Callable[[MemoryEdit], Any]

    @property
    def size(self) -> int:
        return _TABLE_BYTES + sum(part.extent.size for part in self.inputs)


def write(
    spark: SparkSession,
    writer: SinkWriter,
    plans: Mapping[str, Plan],
    commits: Mapping[str, Commit],
    hash_key: str | None,
) -> dict[str, ChangeStatistics | Exception]:
    """Carry out the plans that are small enough. The tables that it leaves out are untouched."""
    small = [name for name, plan in plans.items() if _is_small(plan)]
    offers = each_table(small, lambda name: writer.small_write(commits[name]))
    writes = {name: offer for name, offer in offers.items() if isinstance(offer, SmallWrite)}
    tables = [_table(plans[name], each.in_task, hash_key) for name, each in writes.items()]
    results = _in_tasks(spark, tables)
    written = {name: result for name, result in results.items() if isinstance(result, _Written)}

    def finish(name: str) -> ChangeStatistics:
        writes[name].on_driver(written[name].result)
        return written[name].statistics

    errors = {n: each for n, each in {**offers, **results}.items() if isinstance(each, Exception)}
    return errors | each_table(written, finish)


def _is_small(plan: Plan) -> bool:
    one_fold = plan.action in (Action.LOAD, Action.MERGE) and not (plan.leaving or plan.arriving)
    return one_fold and not plan.pairing and plan.size <= memory_fold.MAX_BYTES


def _in_tasks(spark: SparkSession, tables: list[_Table]) -> dict[str, _Written | Exception | None]:
    tables.sort(key=lambda table: -table.size)
    share = sum(table.size for table in tables) // _TASKS
    limit = min(max(share, _MIN_TASK_BYTES), memory_fold.MAX_BYTES)
    tasks = executors.packed(tables, lambda table: table.size, limit)
    try:
        results = executors.each(spark, tasks, lambda task: [(t.name, _attempt(t)) for t in task])
    except Exception as error:  # as when one table's rows kill a worker
        logger.warning("Writing the tables one by one, after: %s", failure(error).message)
        return {}
    return dict(pair for task in results for pair in task)


def _table(plan: Plan, write: Callable[[MemoryEdit], Any], hash_key: str | None) -> _Table:
    table_log, span = plan.table_log, plan.span
    loads = plan.action is Action.LOAD
    stored = plan.stored.parts if plan.stored and not span.truncations else ()
    decoder = decoder_of(plan, hash_key)
    whole = loads or bool(span.truncations)
    return _Table(table_log.name, decoder, [*stored, *slices(span)], whole, write)


def _attempt(table: _Table) -> _Written | Exception | None:
    try:
        edit = memory_fold.fold(table.decoder, table.inputs, whole=table.whole)
        result = table.write(edit)
        return None if result is None else _Written(edit.statistics, result)
    except PglogicalError as error:
        return error
    except Exception as error:  # which may not survive pickling
        judged = failure(error)
        return (TransientError if judged.transient else PglogicalError)(judged.message)
