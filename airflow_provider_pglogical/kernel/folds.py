"""What each mode keeps of a key's events.

A fold gets the events in order, with only each key's last one of each transaction. It compares
values where it must, and fetches none: `kernel.output` does that for the rows that are written.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from airflow_provider_pglogical.kernel import events as ev
from airflow_provider_pglogical.kernel.bucket import Bucket
from airflow_provider_pglogical.kernel.events import OPERATION, ROW, Events, Operation
from airflow_provider_pglogical.protocol.arrays import Ints, Mask


class Folded(NamedTuple):
    """The rows to add, each as the event that gives its values, and the stored rows to remove."""

    added: Events
    removed: Events
    heirs_of: Ints  # for each added row, the row whose values of other people's columns it gets
    ended_by: Events | None = None  # the event that ends each version; or itself, if none does
    amended: tuple[Sequence[int], Ints] | None = None  # attnums whose values other rows have


class Fold(Protocol):
    """It need not be asked about a key whose only event is an insert: that row is just added."""

    @property
    def keeps_deleted(self) -> bool:
        """Whether an inserted key may have a stored row. Then it is asked about inserts too."""

    def __call__(self, bucket: Bucket, events: Events) -> Folded: ...


@dataclass(frozen=True)
class LastRows:
    """A mirror: each key's last row."""

    keeps_deleted: bool = False  # soft deletes: a tombstone gets the row's last values
    # The attnums in which an arriving row may equal the stored one, which then stays as it is.
    compared: Sequence[int] | None = None

    def __call__(self, bucket: Bucket, events: Events) -> Folded:
        was_live, tombstone = _was_live(events), ev.is_tombstone(events)
        idle = tombstone & ~was_live & ~ev.is_stored(events)
        if self.compared is not None:
            arrives = events[OPERATION] == Operation.SNAPSHOT
            idle |= _same_as_previous(bucket, events, self.compared, was_live & arrives)
        events = events[~idle]
        stored, tombstone, last = ev.is_stored(events), ev.is_tombstone(events), ev.is_last(events)
        written = last & ~tombstone
        if self.keeps_deleted:  # without a key, no row can take the place of a deleted one
            written |= tombstone & (last | (not bucket.inputs.keyed))
        written &= ~stored
        added, first = events[written], events[ROW][ev.first_of_each(ev.is_first(events))]
        added[ROW] = np.where(tombstone, ev.previous(events[ROW]), events[ROW])[written]
        return Folded(added, events[stored & ~last], first[written])


@dataclass(frozen=True)
class Versions:
    """A history table: each version that begins, ends, or is changed in place."""

    tracked: Sequence[int]  # the attnums in which a change begins a version
    dropped: Sequence[int]  # likewise, but the source no longer has them, so no snapshot does
    untracked: Sequence[int]  # a version has the last values of these
    keeps_deleted = False  # an ended version stays as it is

    def __call__(self, bucket: Bucket, events: Events) -> Folded:
        was_live, tombstone = _was_live(events), ev.is_tombstone(events)
        continues, arrives = was_live & ~tombstone, events[OPERATION] == Operation.SNAPSHOT
        same = _same_as_previous(bucket, events, self.tracked, continues)
        same &= arrives | _same_as_previous(bucket, events, self.dropped, same & ~arrives)
        begins = np.where(tombstone, was_live, ~same)
        amends = same & ~_same_as_previous(bucket, events, self.untracked, same)
        # What a transaction did to a key in all, whatever its statements were.
        changes = np.isin(events[OPERATION], (Operation.INSERT, Operation.UPDATE))
        events[OPERATION][changes] = np.where(was_live, Operation.UPDATE, Operation.INSERT)[changes]
        events, begins = events[begins | amends], begins[begins | amends]
        versions, last_rows = events[begins], events[ROW][ev.following(begins)]
        stored, is_open = ev.is_stored(versions), ev.is_last(versions)
        untouched = stored & is_open & (last_rows == versions[ROW])
        written = np.flatnonzero(~ev.is_tombstone(versions) & ~untouched)
        added, ended_by = versions[written], versions[written + ~is_open[written]]
        amended = self.untracked, last_rows[written]
        return Folded(added, versions[stored & ~untouched], added[ROW], ended_by, amended)


def _was_live(events: Events) -> Mask:
    """Whether the key had a row just before each event."""
    return np.asarray(~ev.is_first(events) & ~ev.previous(ev.is_tombstone(events)))


def _same_as_previous(bucket: Bucket, events: Events, attnums: Sequence[int], among: Mask) -> Mask:
    """Which of some events have the values of the one before them."""
    same, rows = among.copy(), events[ROW]
    if attnums:
        same[among] = bucket.same(attnums, rows[among], ev.previous(rows)[among])
    return same
