"""Events: all that happens to a table's rows, in one form.

A sink's stored row is an event, and so is a base's row, a change, and the removal of a row by a
truncation. An event that leaves no row is a tombstone. A change of key is two events under one
ordinal: a tombstone for the old key, and an insert of the new one.

A batch of events has the columns of records, and the ones named here. `Events` are those same
columns without the values, as a NumPy array in which the kernel sorts and shifts them.
"""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from airflow_provider_pglogical.protocol.arrays import Ints, Mask

ORDINAL = "ordinal"  # negative for a stored row, or a base's
LSN, TIME = "lsn", "time"  # of the commit; times are microseconds since 1970
OPERATION = "operation"
MOVED = "moved"  # on both halves of a change of key. Without a key, every update is one
CARRIES = "carries"  # on both halves of such a change that takes an unchanged value along
STREAM = "stream"  # which of `Inputs.streams` it is in
REMOVAL = "removal"  # which of `Inputs.removals` takes its row unless a change does, or else -1
LEAF = "leaf"  # the OID of a change's partition, where there are doubts

ROW = "row"  # where its values are in the bucket
KEY = "key"  # a number that events of one key share
# Events of one moment took effect together. A commit's is its LSN, with room for what follows it.
MOMENT, MOMENTS_PER_LSN, BEFORE_ALL = "moment", 4, -1

Events = npt.NDArray[np.void]
EVENT = np.dtype(
    [(name, np.int64) for name in (ROW, KEY, MOMENT, ORDINAL, TIME)]
    + [(STREAM, np.int32), (REMOVAL, np.int32), (OPERATION, np.int8)]
)


class Operation(enum.IntEnum):
    """What an event is. `_cdc_operation` and `_cdc_ended_by` have these names in lower case."""

    SNAPSHOT = 0
    INSERT = 1
    UPDATE = 2
    STORED = 3
    # The rest are tombstones.
    STORED_DELETED = 4  # a row that soft deletes have kept
    DELETE = 5
    TRUNCATE = 6
    PURGE = 7
    MISSING = 8


def is_tombstone(events: Events) -> Mask:
    return np.asarray(events[OPERATION] >= Operation.STORED_DELETED)


def is_stored(events: Events) -> Mask:
    return np.asarray(events[MOMENT] == BEFORE_ALL)


def in_order(events: Events) -> Events:
    """By key, and each key's oldest first.

    Both halves of a change of key can have one key, as 1.0 and 1.00 do. The tombstone is older.
    """
    rank = 2 * events[ORDINAL] + ~is_tombstone(events)
    return events.take(np.lexsort((rank, events[MOMENT], events[KEY])))


def is_first(events: Events) -> Mask:
    """Of events that are `in_order`, each key's oldest."""
    return np.asarray(np.diff(events[KEY], prepend=-1) != 0)


def is_last(events: Events) -> Mask:
    return np.asarray(np.diff(events[KEY], append=-1) != 0)


def previous(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Each one's predecessor, which means nothing where `is_first`."""
    return np.roll(values, 1)


def following(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return np.roll(values, -1)


def first_of_each(starts: Mask) -> Ints:
    """Each element's first one, in runs that start where this is true."""
    return np.asarray(np.flatnonzero(starts)[starts.cumsum() - 1])


def chain_ends(links: Ints) -> Ints:
    """Where each chain of links ends, at one that links to itself. Each round doubles the reach."""
    while not np.array_equal(further := links[links], links):
        links = further
    return links


def copy_numbers(events: Events) -> Ints:
    """Without a key, equal rows form a stack: which copy each of these ordered events is about."""
    tombstones = is_tombstone(events)
    steps = 1 - 2 * tombstones.astype(np.int64)
    heights = steps.cumsum()
    return np.asarray(heights - (heights - steps)[first_of_each(is_first(events))] + tombstones)


def of(columns: Mapping[str, pa.Array]) -> Events:
    """The events of a batch, without their rows and keys."""
    events = np.zeros(len(columns[ORDINAL]), EVENT)
    for name, absent in ((ORDINAL, 0), (TIME, 0), (STREAM, 0), (REMOVAL, -1), (OPERATION, 0)):
        events[name] = columns[name].fill_null(absent) if name in columns else absent
    if LSN in columns:
        events[MOMENT] = columns[LSN].fill_null(0).to_numpy() * MOMENTS_PER_LSN
    stored = np.isin(events[OPERATION], (Operation.STORED, Operation.STORED_DELETED))
    events[MOMENT][stored] = BEFORE_ALL
    return events
