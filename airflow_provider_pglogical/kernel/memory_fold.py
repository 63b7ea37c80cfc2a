"""Decode and fold a small table's whole input in one process, and only once.

`spark.replay` does the same for input of any size, in several Spark jobs. Each is the other's test
oracle.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel import records, statistics
from airflow_provider_pglogical.kernel.decoder import Decoder, Input
from airflow_provider_pglogical.kernel.matching import row_ids
from airflow_provider_pglogical.kernel.records import (
    COPIES,
    KEY_CHANGED,
    NEW_KEY,
    ORDINAL,
    TOMBSTONE,
    RecordSchema,
)
from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Ints, Mask

# A value that was sent once can end up in one row only, so the output is no larger than the input.
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class MemoryEdit:
    """A `spark.edit.Edit`, with the same columns and rules, whose rows are Arrow tables."""

    record_schema: RecordSchema
    add: pa.Table | None
    remove: pa.Table | None
    replace: bool
    statistics: ChangeStatistics


def fold(decoder: Decoder, inputs: Sequence[Input], *, whole: bool) -> MemoryEdit:
    """With `whole`, the input starts from an empty table, and the edit replaces all rows."""
    decoded = [(part, columns) for part in inputs for columns in decoder.decode(part)]
    counted = statistics.total(statistics.of(decoder, *each) for each in decoded)
    schema = statistics.record_schema(decoder.layout, counted)
    if not decoded:
        return MemoryEdit(schema, None, None, whole, counted)
    names = schema.values if counted.appends else list(schema.types)
    table = pa.Table.from_batches(schema.batch(columns, names) for _, columns in decoded)
    if counted.appends:
        return MemoryEdit(schema, table, None, whole, counted)
    if schema.keys:
        schema, add, remove = _by_key(table, schema, filtered=counted.filtered)
    else:
        add, remove = _by_copies(table, schema)
    if whole and schema.unchanged:
        raise PglogicalError(
            "The log has an update that leaves a large value unchanged, but no earlier row with "
            "that value, as when an origin filter hid its insert. Run `airflow pglogical "
            "resnapshot FILE --table NAME`."
        )
    return MemoryEdit(schema, add or None, None if whole else remove or None, whole, counted)


def _by_copies(table: pa.Table, schema: RecordSchema) -> tuple[pa.Table, pa.Table]:
    """Without a key, only the number of copies of each distinct row changes."""
    rows = table.select(schema.values)
    ids = row_ids(rows)
    net = np.bincount(ids, np.where(arrays.mask(table[TOMBSTONE]), -1, 1)).astype(np.int64)
    example = np.unique(ids, return_index=True)[1]
    removed = rows.take(example[net < 0]).append_column(COPIES, pa.array(-net[net < 0]))
    return rows.take(np.repeat(example, np.maximum(net, 0))), removed


def _by_key(
    table: pa.Table, schema: RecordSchema, *, filtered: bool
) -> tuple[RecordSchema, pa.Table, pa.Table]:
    """The rows that are left, and the keys that may have had a row before."""
    tombstone, new_key = (arrays.mask(table[name]) for name in (TOMBSTONE, NEW_KEY))
    ordinals, keys = table[ORDINAL].to_numpy(), row_ids(table.select(schema.keys))
    # Both halves of a key change can have one key, as 1.0 and 1.00 do. The tombstone is older.
    order = np.lexsort((~tombstone, ordinals, keys))
    opens = np.diff(keys[order], prepend=-1) != 0
    first, last = order[opens], order[np.roll(opens, -1)]
    left = np.sort(last[~tombstone[last]])
    remove = table.select(schema.keys).take(first if filtered else first[~new_key[first]])
    if not schema.unchanged:
        return schema, table.select(schema.values).take(left), remove

    # Each record's predecessor in the life of its row, or else itself.
    earlier = np.arange(len(table))
    earlier[order[~opens]] = order[np.flatnonzero(~opens) - 1]
    halves = np.flatnonzero(arrays.mask(table[KEY_CHANGED]))
    old, new = halves[np.lexsort((~tombstone[halves], ordinals[halves]))].reshape(-1, 2).T
    earlier[new] = old
    schema, add = _with_earlier_values(table, schema, left, earlier, tombstone)
    return schema, add, remove


def _with_earlier_values(
    table: pa.Table, schema: RecordSchema, left: Ints, earlier: Ints, tombstone: Mask
) -> tuple[RecordSchema, pa.Table]:
    """Take each unchanged value from the row's latest record that has it, if there is one."""
    sources = dict.fromkeys(schema.values, left)
    flags, starts = {}, left
    for attnum in schema.unchanged:
        lacks = tombstone | arrays.mask(table[records.unchanged(attnum)])
        source = _ends(np.where(lacks, earlier, np.arange(len(table))))[left]
        pair = sources.keys() & {records.value(attnum), records.rescued(attnum)}
        sources |= dict.fromkeys(pair, source)
        if lacks[source].any():  # the search ended at the row's first record, under its start key
            flags[attnum], starts = lacks[source], np.where(lacks[source], source, starts)
    columns = {name: table[name].take(source) for name, source in sources.items()}
    if flags:
        columns |= {records.unchanged(attnum): pa.array(flag) for attnum, flag in flags.items()}
        for attnum in schema.layout.key:
            columns[records.start_key(attnum)] = table[records.value(attnum)].take(starts)
    return replace(schema, unchanged=tuple(flags)), pa.table(columns)


def _ends(links: Ints) -> Ints:
    """Where each chain of links ends. The distance doubles in each round."""
    while not np.array_equal(further := links[links], links):
        links = further
    return links
