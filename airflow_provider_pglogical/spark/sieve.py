"""Fold by keys alone: find the few messages that matter, so that no row has to be shuffled.

Of each key's records, only the last can leave a row, and only the first tells whether there was
one to remove. The keys of a range meet in one task, which answers with a bit for each message.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Ints
from airflow_provider_pglogical.spark.decode import ChunkPart, Columns, Ordinals
from airflow_provider_pglogical.spark.records import FRESH, GONE, ORDINAL

MAX_BYTES = 256 << 20  # of keys; beyond this, Spark's shuffle does the fold
MAX_CHANGES = MAX_BYTES // 16

_RANK = "rank"  # the ordinal, and below it these flags
_WRITTEN, _FRESH, _FLAG_BITS = 2, 1, 2


class Sifted(NamedTuple):
    last: list[ChunkPart]  # the messages that leave a row behind
    stale: list[ChunkPart]  # those that first name a key which had a row before the range


def ranked(keys: Sequence[pa.Array], columns: Columns) -> pa.RecordBatch:
    ranks = columns[ORDINAL].to_numpy() << _FLAG_BITS
    if GONE not in columns:
        ranks |= _WRITTEN + _FRESH * arrays.mask(columns[FRESH])
    return pa.record_batch([*keys, ranks], [*map(str, range(len(keys))), _RANK])


def sift(keys: Mapping[ChunkPart, Sequence[pa.RecordBatch]]) -> Sifted | None:
    """None if Arrow cannot group by keys of this type."""
    table = pa.Table.from_batches([batch for batches in keys.values() for batch in batches])
    groups = table.group_by(table.column_names[:-1], use_threads=False)
    try:
        edges = groups.aggregate([(_RANK, "min"), (_RANK, "max")])
    except pa.ArrowNotImplementedError:
        return None
    first, last = edges[f"{_RANK}_min"].to_numpy(), edges[f"{_RANK}_max"].to_numpy()
    return Sifted(_only(keys, last[last & _WRITTEN > 0]), _only(keys, first[first & _FRESH == 0]))


def _only(keys: Mapping[ChunkPart, Sequence[pa.RecordBatch]], ranks: Ints) -> list[ChunkPart]:
    """The parts, narrowed to these records' messages."""
    ordinals, parts = np.sort(ranks) >> _FLAG_BITS, []
    for part in sorted(keys, key=lambda part: keys[part][0][_RANK][0].as_py()):
        edges = [batch[_RANK][i].as_py() >> _FLAG_BITS for batch in keys[part] for i in (0, -1)]
        low, high = ordinals.searchsorted([min(edges), max(edges) + 1])
        if low < high:
            parts.append(part._replace(only=Ordinals.of(ordinals[low:high])))
    return parts
