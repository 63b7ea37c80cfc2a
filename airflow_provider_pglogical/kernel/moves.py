"""Follow rows through the changes of their keys. Without a key, every update is such a change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Decoder
from airflow_provider_pglogical.kernel.lake_types import arrow_type
from airflow_provider_pglogical.kernel.records import (
    KEY_CHANGED,
    NEW_KEY,
    ORDINAL,
    TOMBSTONE,
    RecordSchema,
)
from airflow_provider_pglogical.spark import executors, shuffle_fold
from airflow_provider_pglogical.spark.replay import SparkReplay

_Key = tuple[Any, ...]


def moves(spark: SparkSession, decoder: Decoder, parts: Sequence[ChunkSlice]) -> DataFrame:
    """The rows that were there before these changes, and got another key.

    Each has its first key in `o<n>` and its last in `c<n>`, and is a tombstone if it was then
    deleted. The decoder's layout has only the fields that tell rows apart.
    """
    schema = RecordSchema(decoder.layout)
    types = {records.start_key(f.attnum): schema.type(f) for f in decoder.layout.fields}
    types |= {name: schema.types[name] for name in (*schema.values, TOMBSTONE)}
    changes = SparkReplay(spark, decoder).readable(parts, schema)
    changes = changes.withColumn("row", F.expr(shuffle_fold.fingerprint(schema.values)))
    if schema.keys:
        changes = changes.where(F.col(TOMBSTONE) | F.col(NEW_KEY))
    moving = changes.where(F.col(KEY_CHANGED) if schema.keys else ~F.col(NEW_KEY))
    involved = changes.join(moving.select("row"), "row", "left_semi")
    in_order = involved.repartition(1).sortWithinPartitions(ORDINAL, F.desc(TOMBSTONE))
    names = [ORDINAL, TOMBSTONE, *schema.values]
    arrow_types = [arrow_type(kind) for kind in types.values()]

    def follow(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rows = (row for b in batches for row in zip(*b.to_pydict().values(), strict=True))
        if moved := [(*first, *last, gone) for first, last, gone in _ends(rows) if first != last]:
            columns = map(pa.array, zip(*moved, strict=True), arrow_types)
            yield pa.record_batch(list(columns), list(types))

    columns = ", ".join(f"{name} {kind}" for name, kind in types.items())
    return executors.mapped(in_order.select(*names), follow, columns)


def _ends(changes: Iterable[tuple[Any, ...]]) -> Iterator[tuple[_Key, _Key, bool]]:
    """Each earlier row's first key, its last key, and whether it has gone."""
    arrived: dict[_Key, list[_Key | None]] = defaultdict(list)  # first keys; None for an insert
    left: dict[int, tuple[_Key | None, _Key]] = {}  # by the ordinal that both halves of a move have
    for ordinal, tombstone, *values in changes:
        key = tuple(values)
        if tombstone:
            left[ordinal] = arrived[key].pop() if arrived[key] else key, key
        else:
            arrived[key].append(left.pop(ordinal)[0] if ordinal in left else None)
    yield from ((first, last, True) for first, last in left.values() if first)
    yield from ((first, last, False) for last, each in arrived.items() for first in each if first)
