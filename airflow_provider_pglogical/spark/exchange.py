"""Add to an edit the rows of whole partitions that leave a table, or that arrive in it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel import records, statistics
from airflow_provider_pglogical.kernel.records import TOMBSTONE, RecordSchema
from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.log.replay import Replay
from airflow_provider_pglogical.spark import shuffle_fold
from airflow_provider_pglogical.spark.edit import Edit
from airflow_provider_pglogical.spark.replay import BROADCAST_KEYS, SparkReplay


def with_layers(
    replay: SparkReplay, edit: Edit, leaving: Sequence[Replay], arriving: Sequence[Replay]
) -> Edit:
    """`edit` is that of the table's other partitions."""
    if not (leaving or arriving):
        return edit
    layout = edit.record_schema.layout
    by_key = SparkReplay(replay.spark, replace(replay.decoder, layout=layout.identifying))
    gone = [by_key.table(*replay_) for replay_ in leaving]
    come = [replay.table(*replay_) for replay_ in arriving]
    counted = statistics.total([edit.statistics, *map(_as_deletes, gone), *map(_as_inserts, come)])
    rescued = {n for each in (edit, *gone, *come) for n in each.record_schema.rescued}
    schema = replace(edit.record_schema, rescued=tuple(sorted(rescued)))
    add = _union([_widened(each.add, schema) for each in (edit, *come) if each.add is not None])
    old_rows = [each.add for each in gone if each.add is not None]
    if layout.key:
        remove = _union(old_rows if edit.remove is None else [*old_rows, edit.remove])
        remove = None if remove is None else remove.distinct()
    elif old_rows:
        changed = [] if edit.remove is None else [shuffle_fold.added_copies(edit.remove)]
        add, remove = _net(schema, add, [*old_rows, *changed])
    else:
        remove = None if edit.remove is None else _widened(edit.remove, schema, records.COPIES)
    bounds = None if edit.replace else counted.key_bounds
    few = counted.changes <= BROADCAST_KEYS
    return Edit(schema, add, remove, edit.replace, bounds, few, counted)


def _as_inserts(rows: Edit) -> ChangeStatistics:
    counted = rows.statistics
    return ChangeStatistics(
        counted.inserts - counted.deletes, rescued=counted.rescued, key_bounds=counted.key_bounds
    )


def _as_deletes(rows: Edit) -> ChangeStatistics:
    counted = rows.statistics
    return ChangeStatistics(
        deletes=counted.inserts - counted.deletes, key_bounds=counted.key_bounds
    )


def _widened(rows: DataFrame, schema: RecordSchema, *more: str) -> DataFrame:
    """With every column that an edit of this schema has: nothing more is rescued or unchanged."""
    defaults = {records.rescued(n): F.lit(None).cast("string") for n in schema.rescued}
    defaults |= {records.unchanged(n): F.lit(False) for n in schema.unchanged}
    for attnum in schema.layout.key if schema.unchanged else ():
        defaults[records.start_key(attnum)] = F.col(records.value(attnum))
    names = dict.fromkeys([*schema.values, *defaults, *more])
    return rows.select(*(n if n in rows.columns else defaults[n].alias(n) for n in names))


def _union(frames: Sequence[DataFrame]) -> DataFrame | None:
    return reduce(lambda one, other: one.unionByName(other), frames) if frames else None


def _net(
    schema: RecordSchema, add: DataFrame | None, removed: list[DataFrame]
) -> tuple[DataFrame, DataFrame]:
    """Without a key, only the number of copies of each distinct row changes."""
    frames = [_widened(rows, schema).withColumn(TOMBSTONE, F.lit(True)) for rows in removed]
    frames += [] if add is None else [add.withColumn(TOMBSTONE, F.lit(False))]
    both = _union(frames)
    assert both is not None
    net = shuffle_fold.net_copies(both, schema)
    return shuffle_fold.added_copies(net), shuffle_fold.removed_copies(net)
