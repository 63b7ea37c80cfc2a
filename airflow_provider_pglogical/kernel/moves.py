"""Follow rows through the changes of their keys. Without a key, every update is such a change."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.kernel import events, records
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Decoder, slices
from airflow_provider_pglogical.kernel.events import Operation
from airflow_provider_pglogical.kernel.matching import Hashes, hashes, row_ids
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.plan.modes import pending
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.protocol import arrays

Moves = Callable[[], Iterable[pa.RecordBatch]]  # can be pickled
DELETED = "deleted"


def first_key(attnum: int) -> str:
    return f"o{attnum}"


def moves_of(plan: Plan, decoder: Decoder) -> Moves | None:
    """The moves between a plan's two watermarks, or None if there can be none.

    A changelog and a history table have none: their rows stay what they are.
    """
    table_log, before, after = plan.table_log, plan.previous, plan.watermark
    if after.layout.changelog or cdc_columns.VALID_TO in after.layout.attnums or before is None:
        return None
    start, base = before.position, table_log.base
    since = before.unbroken_since, after.unbroken_since
    if base and since == (base.continues, base.snapshot_position):
        start = base.snapshot_position  # a gap has left its rows as they were
    if (before.log_id, start.epoch) != (after.log_id, after.position.epoch):
        return None
    span = table_log.span(start, after.position)
    if before.unbroken_since != after.unbroken_since:
        known = replace(after.layout, relation=table_log.definition.relation)
        span, *_ = pending.fitted(table_log, span, known, before.layout)
    relation = table_log.definition.relation
    chunks = tuple(e for e in span.chunks if e.chunk.attnums and e.definition.relation == relation)
    if not any(each.chunk.updates for each in chunks):
        return None
    layout = replace(decoder.layout, fields=tuple(decoder.layout.source_fields)).identifying
    return partial(moves, replace(decoder, layout=layout), slices(replace(span, chunks=chunks)))


def moves(decoder: Decoder, parts: Sequence[ChunkSlice]) -> Iterator[pa.RecordBatch]:
    """The rows that were there before these changes, and got another key.

    Each has its `first_key`, its last one in `records.value`, and whether it was then `DELETED`.
    The decoder's layout has only the fields that tell rows apart. The changes are read twice, so
    that only those of keys which a row has left or taken are held.
    """
    attnums = [field.attnum for field in decoder.layout.fields]
    names = list(map(records.value, attnums))

    def changes() -> Iterator[tuple[pa.RecordBatch, Hashes]]:
        for part in parts:
            for columns in decoder.decode(part):
                batch = _arrivals_and_departures(columns, names)
                yield batch, hashes(records.columns_of(batch), names, len(batch), as_key=False)

    moved = [keys[arrays.mask(batch[events.MOVED])] for batch, keys in changes()]
    if not sum(map(len, moved)):
        return
    wanted = np.unique(np.concatenate(moved))
    involved = pa.Table.from_batches(
        batch.filter(wanted.take(wanted.searchsorted(keys), mode="clip") == keys)
        for batch, keys in changes()
    ).sort_by([(events.ORDINAL, "ascending"), (DELETED, "descending")])
    keys = involved.select(names)
    ordinals, deletes = (involved[name].to_pylist() for name in (events.ORDINAL, DELETED))
    if ends := list(_ends(ordinals, deletes, row_ids(keys).tolist())):
        first, last, deleted = map(list, zip(*ends, strict=True))
        columns = [*keys.take(first).columns, *keys.take(last).columns, pa.array(deleted)]
        yield from pa.table(columns, [*map(first_key, attnums), *names, DELETED]).to_batches()


def _arrivals_and_departures(columns: records.Columns, keys: list[str]) -> pa.RecordBatch:
    """The changes in which a row takes a key or leaves one."""
    operations, moved = columns[events.OPERATION].to_numpy(), arrays.mask(columns[events.MOVED])
    kept = {name: columns[name] for name in (events.ORDINAL, events.MOVED, *keys)}
    batch = pa.record_batch(kept | {DELETED: operations == Operation.DELETE})
    return batch.filter(moved | (operations != Operation.UPDATE))


def _ends(
    ordinals: list[int], deletes: list[bool], keys: list[int]
) -> Iterator[tuple[int, int, bool]]:
    """For each earlier row that has moved: its first change, its last, and whether it has gone."""
    # A row is its first change and its latest. One that was inserted has no first.
    by_key: dict[int, list[tuple[int | None, int]]] = defaultdict(list)
    left: dict[int, tuple[int | None, int]] = {}  # by the ordinal that both halves of a move have
    for change, (ordinal, is_delete, key) in enumerate(zip(ordinals, deletes, keys, strict=True)):
        if is_delete:
            left[ordinal] = by_key[key].pop()[0] if by_key[key] else change, change
        else:
            by_key[key].append((left.pop(ordinal)[0] if ordinal in left else None, change))
    present = (row for rows in by_key.values() for row in rows)
    for rows, gone in ((left.values(), True), (present, False)):
        for first, last in rows:
            if first is not None and keys[first] != keys[last]:
                yield first, last, gone
