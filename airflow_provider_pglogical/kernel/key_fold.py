"""Fold by keys alone: find the few messages that matter, so that no row has to be shuffled.

Of each key's records, only the last can leave a row, and only the first tells whether there was
one to remove. If the last leaves a value unchanged, the last that sent that value matters too. The
keys of a range meet in one task, which answers with a bit for each message.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Columns
from airflow_provider_pglogical.kernel.records import NEW_KEY, ORDINAL, TOMBSTONE, unchanged
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Ints

MAX_BYTES = 256 << 20  # of keys; beyond this, Spark's shuffle does the fold
MAX_CHANGES = MAX_BYTES // 16

_RANK = "rank"  # the ordinal, and below it these flags
_WRITTEN, _NEW_KEY, _FLAG_BITS = 2, 1, 2


class Folded(NamedTuple):
    last: list[ChunkSlice]  # the messages that leave a row behind, or a value of such a row
    stale: list[ChunkSlice]  # those that first name a key which had a row before the range


def ranked(keys: Sequence[pa.Array], columns: Columns, lacking: Collection[int]) -> pa.RecordBatch:
    """`lacking` has the attnums that some of these records leave unchanged."""
    ranks = columns[ORDINAL].to_numpy() << _FLAG_BITS
    if TOMBSTONE not in columns:
        ranks |= _WRITTEN + _NEW_KEY * arrays.mask(columns[NEW_KEY])
    flags = {name: columns[name] for name in map(unchanged, lacking)}
    return pa.record_batch({str(n): key for n, key in enumerate(keys)} | {_RANK: ranks} | flags)


def fold(keys: Mapping[ChunkSlice, Sequence[pa.RecordBatch]]) -> Folded | None:
    """None if Arrow cannot group by keys of this type."""
    tables = [pa.table(batch) for batches in keys.values() for batch in batches]
    table = pa.concat_tables(tables, promote_options="default")
    place = table.column_names.index(_RANK)
    key_names, flags = table.column_names[:place], table.column_names[place + 1 :]
    for index, flag in enumerate(flags, place + 1):
        sent = pc.if_else(table[flag].fill_null(False), 0, table[_RANK])
        table = table.set_column(index, flag, sent)
    groups = table.group_by(key_names, use_threads=False)
    try:
        edges = groups.aggregate([(_RANK, "min"), *((name, "max") for name in (_RANK, *flags))])
    except pa.ArrowNotImplementedError:
        return None
    first, last = edges[f"{_RANK}_min"].to_numpy(), edges[f"{_RANK}_max"].to_numpy()
    alive = last & _WRITTEN > 0
    senders = (edges[f"{flag}_max"].to_numpy()[alive] for flag in flags)
    wanted = np.concatenate([last[alive], *(ranks[ranks & _WRITTEN > 0] for ranks in senders)])
    messages = {part: _ordinals(batches) for part, batches in keys.items()}
    return Folded(_only(messages, wanted), _only(messages, first[first & _NEW_KEY == 0]))


def _ordinals(batches: Sequence[pa.RecordBatch]) -> Ints:
    """Of a part's messages, each of which has one record or two."""
    ranks = np.concatenate([batch[_RANK].to_numpy() for batch in batches])
    ordinals = np.sort(ranks, kind="stable") >> _FLAG_BITS
    return np.asarray(ordinals[np.diff(ordinals, prepend=-1) > 0])


def _only(messages: Mapping[ChunkSlice, Ints], ranks: Ints) -> list[ChunkSlice]:
    """The parts in their order, narrowed to the messages of these records."""
    wanted, parts = np.sort(ranks) >> _FLAG_BITS, []
    for part, ordinals in sorted(messages.items(), key=lambda item: item[1][0]):
        low, high = wanted.searchsorted([ordinals[0], ordinals[-1] + 1])
        if (chosen := np.isin(ordinals, wanted[low:high])).any():
            parts.append(part._replace(only=np.packbits(chosen).tobytes()))
    return parts
