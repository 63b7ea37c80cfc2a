"""All the events of some keys. Their values wait in a spool, and are fetched only when needed."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel import events as ev
from airflow_provider_pglogical.kernel import matching, records
from airflow_provider_pglogical.kernel.events import KEY, MOMENT, ROW, STREAM, Events
from airflow_provider_pglogical.kernel.inputs import TIMELINE, Inputs, Role
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.spool import Spool
from airflow_provider_pglogical.protocol.arrays import Ints, Mask

Source = tuple[Sequence[str], Ints]  # columns of records, and the rows that have their values


class Bucket:
    """Events, with their keys numbered and unchanged values traced to where they were sent."""

    def __init__(self, inputs: Inputs, batches: Iterable[pa.RecordBatch]) -> None:
        self.inputs, self.spool = inputs, Spool()
        for batch in batches:
            self.spool.add(batch)
        self.spool.close()
        parts = (ev.of(records.columns_of(batch)) for batch in self.spool)
        self.events: Events = np.concatenate([np.zeros(0, ev.EVENT), *parts])
        self.events[ROW] = np.arange(len(self.spool))
        self.events[KEY] = self.ids(inputs.identity)
        self._senders: dict[int, Ints] = {}  # by attnum: the row that has each event's value
        self.lost = np.zeros(len(self.spool), np.bool_)  # it lacks a value that no event has
        if unchanged := records.unchanged_in(self.spool.types):
            self._trace(unchanged)

    def ids(self, attnums: Sequence[int]) -> Ints:
        """A number for each event, which those that are equal in these columns share."""
        names, as_key = records.of(attnums), self.inputs.keyed
        parts = (
            matching.hashes(records.columns_of(batch), names, len(batch), as_key=as_key)
            for batch in self.spool
        )
        hashes = np.concatenate([np.zeros(0, np.uint64), *parts])
        ids, rows = np.empty(len(hashes), np.int64), np.arange(len(hashes))
        while len(rows):  # a second round takes the rows whose hashes are equal by chance
            _, first, inverse = np.unique(hashes[rows], return_index=True, return_inverse=True)
            ids[rows] = rows[first[inverse]]
            rows = rows[~self._equal(names, rows, ids[rows], as_key=as_key)]
        return ids

    def rows_left(self, role: Role) -> Events:
        """The rows that the streams of this role leave, each stream by itself."""
        events = self.events[np.isin(self.events[STREAM], self.inputs.numbers(role))]
        keys = self.events[KEY]
        events[KEY], events[MOMENT] = self._by_stream(events), 0
        events = ev.in_order(events)
        if not self.inputs.keyed:
            events[KEY] = matching.combined_ids(events[KEY], ev.copy_numbers(events))
            events = ev.in_order(events)
        left = events[ev.is_last(events) & ~ev.is_tombstone(events)]
        left[KEY] = keys[left[ROW]]
        return left

    def require_whole(self, rows: Events) -> None:
        """Raise unless the log has all values of these rows."""
        if self.lost[rows[ROW]].any():
            raise PglogicalError(
                "The log has an update that leaves a large value unchanged, but no earlier row "
                "with that value, as when an origin filter hid its insert. Run `airflow pglogical "
                "resnapshot FILE --table NAME`."
            )

    def sources(self, attnums: Sequence[int], rows: Ints) -> list[Source]:
        """Where these rows' values are. An unchanged one is in the row that last sent it."""
        own = records.of(attnum for attnum in attnums if attnum not in self._senders)
        sent = ((records.of([n]), self._senders[n][rows]) for n in attnums if n in self._senders)
        return [(own, rows), *sent]

    def values(self, sources: Sequence[Source]) -> Iterator[tuple[slice, Columns]]:
        """The records that these sources make up, a batch at a time."""
        for part in self.spool.slices(*(rows for _, rows in sources)):
            taken = (self.spool.take(names, rows[part]) for names, rows in sources)
            yield part, {name: values for each in taken for name, values in each.items()}

    def same(self, attnums: Sequence[int], ours: Ints, theirs: Ints) -> Mask:
        """Whether each pair of rows has the same values in these columns."""
        same = np.ones(len(ours), np.bool_)
        for (names, left), (_, right) in zip(
            self.sources(attnums, ours), self.sources(attnums, theirs), strict=True
        ):
            same[same] = self._equal(names, left[same], right[same], as_key=False)
        return same

    def paired(self, ours: Events, theirs: Events, rounds: Sequence[Sequence[int]]) -> Ints:
        """Pair rows one to one, as `matching.counterparts` does, by each set of attnums in turn."""
        found, free = np.full(len(ours), -1), np.ones(len(theirs), np.bool_)
        for ids in map(self.ids, rounds):
            single, candidates = found < 0, np.flatnonzero(free)
            places = matching.counterparts(ids[ours[ROW][single]], ids[theirs[ROW][free]])
            found[single] = np.append(candidates, -1)[places]
            free[found[found >= 0]] = False
        return found

    def _equal(self, names: Sequence[str], left: Ints, right: Ints, *, as_key: bool) -> Mask:
        equal, others = np.ones(len(left), np.bool_), np.flatnonzero(left != right)
        for part in self.spool.slices(left[others], right[others]):
            ours, theirs = (self.spool.take(names, rows[others[part]]) for rows in (left, right))
            for name, values in ours.items():
                equal[others[part]] &= matching.equal(values, theirs[name], as_key=as_key)
        return equal

    def _trace(self, unchanged: Sequence[int]) -> None:
        """Follow each unchanged value back through its row's events, whatever keys those have."""
        rows, tombstones = self.events[ROW], ev.is_tombstone(self.events)
        ordered = self.events.copy()
        ordered[KEY], ordered[MOMENT] = self._by_stream(ordered), 0
        ordered, earlier = ev.in_order(ordered), rows.copy()
        later = ~ev.is_first(ordered)
        earlier[ordered[ROW][later]] = ev.previous(ordered[ROW])[later]
        carries = self._flags(ev.CARRIES)
        earlier[tombstones & ~carries] = rows[tombstones & ~carries]  # a later row is another
        halves = self.events[carries]
        order = np.lexsort((~ev.is_tombstone(halves), halves[ev.ORDINAL], halves[STREAM]))
        old, new = halves[ROW][order].reshape(-1, 2).T
        earlier[new] = old
        for attnum in unchanged:
            lacks = tombstones | self._flags(records.unchanged(attnum))
            self._senders[attnum] = ev.chain_ends(np.where(lacks, earlier, rows))
            self.lost |= (lacks[self._senders[attnum]] | self._stale(attnum) & lacks) & ~tombstones

    def _stale(self, attnum: int) -> Mask:
        """Which changes have a doubt between them and the event that sent this value."""
        lsns = self.events[MOMENT] // ev.MOMENTS_PER_LSN
        stale, sent = np.zeros(len(lsns), np.bool_), lsns[self._senders[attnum]]
        for doubt in self.inputs.doubts:
            if doubt.attnums is None or attnum in doubt.attnums:
                crosses = (sent < doubt.latest) & (lsns >= doubt.earliest)
                stale |= crosses & (doubt.leaf is None or self._leaves == doubt.leaf)
        return np.asarray(stale & (self.events[STREAM] == TIMELINE))

    @cached_property
    def _leaves(self) -> Ints:
        columns = (records.columns_of(b).get(ev.LEAF, pa.nulls(len(b))) for b in self.spool)
        return np.concatenate([each.cast(pa.int64()).fill_null(0) for each in columns])

    def _by_stream(self, events: Events) -> Ints:
        return np.asarray(events[KEY] * len(self.inputs.streams) + events[STREAM])

    def _flags(self, name: str) -> Mask:
        return np.concatenate(
            [records.flag(records.columns_of(b), name, len(b)) for b in self.spool]
        )
