"""Bring each key's events together in a bucket, and spare the shuffle whatever need not meet.

An event is *lone* if it is all that happens to its key: most rows of a load, and most inserts. The
task that decodes it writes it too, so those rows keep their order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.kernel import events, matching, records
from airflow_provider_pglogical.kernel.bucket import Bucket
from airflow_provider_pglogical.kernel.counts import Counts
from airflow_provider_pglogical.kernel.decoder import Part
from airflow_provider_pglogical.kernel.edit import Reader, StoredRows
from airflow_provider_pglogical.kernel.inputs import Inputs, Role
from airflow_provider_pglogical.kernel.matching import Hashes
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.spool import Spool
from airflow_provider_pglogical.kernel.stored import StoredInput, is_final
from airflow_provider_pglogical.kernel.survey import Survey, homes
from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Mask

R = TypeVar("R")
BUCKET_EVENTS = 1_000_000
_MOST_BUCKETS = 4096
_SAMPLE = 10_000  # of a chunk's changes, to tell whether some keys are hot
_HASH = "hash"
_Source = list[tuple[int, Part]] | Reader  # what one task reads


class Routed(NamedTuple, Generic[R]):
    """What tasks have made of the events, and the counts of each stream."""

    results: list[R]
    counts: dict[int, Counts]


@dataclass(frozen=True)
class Router(Generic[R]):
    """One pass over all events. `of_bucket` and `of_lone` run in tasks."""

    inputs: Inputs
    survey: Survey
    stored: StoredInput | None
    of_bucket: Callable[[Bucket], R]
    of_lone: Callable[[Iterable[Columns]], R] | None = None
    thinned: Collection[int] = ()  # the streams of which only each key's last row matters
    buckets: int = 1

    def run(self, readers: Sequence[Reader], tasks: Tasks) -> Routed[R]:
        parts = self.inputs.parts
        limit = task_bytes(self.inputs.size) if self.buckets > 1 else math.inf
        groups = packed(parts, lambda each: each[1].extent.size, limit)
        if not (parts or readers):
            return Routed([], {})
        sources: list[_Source] = [*groups, *readers]
        return _joined(tasks.shuffle(sources, self._send, self._receive, self.buckets))

    def _send(self, source: _Source) -> Iterator[tuple[int, pa.RecordBatch | Routed[R]]]:
        counts, contested = defaultdict[int, Counts](Counts), Spool()
        lone = (
            self._stored(source, contested)
            if callable(source)
            else self._logged(source, contested, counts)
        )
        first = next(lone, None)
        results = [self.of_lone(chain([first], lone))] if first and self.of_lone else []
        yield 0, Routed(results, dict(counts))
        contested.close()
        for batch in contested:
            numbers = self._home(batch[_HASH].to_numpy()) % self.buckets
            order = np.argsort(numbers.astype(np.uint16), kind="stable")
            for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
                yield int(numbers[rows[0]]), batch.drop_columns(_HASH).take(rows)

    def _receive(self, messages: Iterable[pa.RecordBatch | Routed[R]]) -> Routed[R]:
        done: list[Routed[R]] = []

        def batches() -> Iterator[pa.RecordBatch]:
            for message in messages:
                if isinstance(message, Routed):
                    done.append(message)
                else:
                    yield message

        if len((bucket := Bucket(self.inputs, batches())).events):
            done.append(Routed([self.of_bucket(bucket)], {}))
        return _joined(done)

    def _logged(
        self, parts: Iterable[tuple[int, Part]], contested: Spool, counts: dict[int, Counts]
    ) -> Iterator[Columns]:
        """Spool the events that must meet others, and yield the lone ones."""
        is_repair = bool(self.inputs.numbers(Role.NAMED))
        for stream, part in parts:
            for columns in self.inputs.read(stream, part, counts[stream].skipped.append):
                counts[stream].count(columns)
                hashes = self.inputs.hashes(columns, size := len(columns[events.ORDINAL]))
                meets = self._meets(columns, hashes, np.ones(size, np.bool_))
                if not is_repair:  # which writes no other keys
                    # One task has nothing to spare, and would write two files.
                    meets |= records.lacks_any(columns, size) | (self.buckets == 1)
                    yield from _chosen(columns, ~meets)
                for own in _chosen(columns | {_HASH: pa.array(hashes)}, meets):
                    contested.add(
                        self._thin(own) if stream in self.thinned else pa.record_batch(own)
                    )

    def _stored(self, reader: Reader, contested: Spool) -> Iterator[Columns]:
        assert self.stored
        for columns in self.stored.read(reader):
            hashes = self.inputs.hashes(columns, size := len(columns[events.ORDINAL]))
            meets = self._meets(columns, hashes, ~is_final(columns, size, keyed=self.inputs.keyed))
            for own in _chosen(columns | {_HASH: pa.array(hashes)}, meets):
                contested.add(pa.record_batch(own))
            if self.stored.rewrites:
                yield from _chosen(columns, ~meets)

    def _meets(self, columns: Columns, hashes: Hashes, among: Mask) -> Mask:
        """Which of some events are not lone."""
        if self.survey.contested is None:
            return among
        meets = among & self.survey.contested.contains(hashes)
        if not (self.inputs.keyed or any(r.leaves is not None for r in self.inputs.removals)):
            # Of a batch's equal stored rows, the deletes can take only so many, newest first.
            ordinals = columns[events.ORDINAL].to_numpy()
            rows = np.flatnonzero(meets & (ordinals < 0))
            if len(rows) > self.survey.tombstones:
                rows = rows[np.argsort(ordinals[rows])[::-1]]
                meets[rows] = matching.occurrence(self._ids(columns, rows)) < self.survey.tombstones
        return meets

    def _thin(self, columns: Columns) -> pa.RecordBatch:
        """Of a hot key's changes, keep the first, the last, and the last to send each value."""
        batch = pa.record_batch(columns)
        size, sample = len(batch), columns[_HASH].to_numpy()[:: len(batch) // _SAMPLE + 1]
        if (
            2 * len(np.unique(sample)) > len(sample)
            or records.flag(columns, events.CARRIES, size).any()
        ):
            return batch
        ids, rows = self._ids(columns, np.arange(size)), np.arange(size)
        flags = map(records.unchanged, records.unchanged_in(columns))
        senders = (rows[~arrays.mask(columns[name])] for name in flags)
        orders = [rows, rows[::-1], *(each[::-1] for each in senders)]
        kept = [order[np.unique(ids[order], return_index=True)[1]] for order in orders]
        return batch.take(np.unique(np.concatenate(kept)))

    def _ids(self, columns: Columns, rows: arrays.Ints) -> arrays.Ints:
        names = (name for name in records.of(self.inputs.identity) if name in columns)
        return matching.row_ids(pa.table({name: columns[name] for name in names}).take(rows))

    @cached_property
    def _home(self) -> Callable[[Hashes], Hashes]:
        return homes(self.survey.moves)


def task_bytes(total: int) -> int:
    """Tasks are to keep a few cores busy, and be large enough to write good files."""
    return min(max(total // 8, 32 << 20), 256 << 20)


def bucket_count(inputs: Inputs, survey: Survey, stored: StoredRows | None) -> int:
    """For work that is spread over many tasks. `stored` counts if all its rows will meet."""
    count, size = sum(part.extent.rows for _, part in inputs.parts), inputs.size
    if survey.contested is not None:  # with a row before each change
        meeting = 2 * survey.contested.count
        count, size = meeting, size * min(meeting, count) // max(count, 1)
    elif stored:
        count, size = count + stored.count, size + stored.size
    return min(max(size // task_bytes(size), count // BUCKET_EVENTS, 1) + 1, _MOST_BUCKETS)


def _chosen(columns: Columns, chosen: Mask) -> Iterator[Columns]:
    if chosen.all():
        yield columns
    elif chosen.any():
        yield records.columns_of(pa.record_batch(columns).filter(chosen))


def _joined(parts: Sequence[Routed[R]]) -> Routed[R]:
    streams = {stream for part in parts for stream in part.counts}
    counts = {n: Counts.total(p.counts[n] for p in parts if n in p.counts) for n in streams}
    return Routed([result for part in parts for result in part.results], counts)
