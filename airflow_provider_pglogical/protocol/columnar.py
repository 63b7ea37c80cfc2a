"""The columnar decoder: all rows of one relation at once, a column at a time.

It keeps one cursor per message and steps them through their tuples together, so the work done in
Python follows the number of columns, not of rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Ints, Mask, Octets, among, gather
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import (
    BINARY,
    DELETE,
    HASHED,
    TEXT,
    UNCHANGED,
    UPDATE,
)


def _has_value(kinds: Octets) -> Mask:
    return np.asarray((kinds == TEXT) | (kinds == BINARY) | (kinds == HASHED))


class Cells(NamedTuple):
    """One column: each message's field kind (0 without such a tuple) and where its value lies."""

    kinds: Octets
    starts: Ints
    stops: Ints

    @property
    def sent(self) -> Mask:
        return _has_value(self.kinds)

    def pick(self, rows: Ints) -> "Cells":
        return Cells(self.kinds[rows], self.starts[rows], self.stops[rows])

    def completed_by(self, old: "Cells") -> "Cells":
        """Take unchanged values from the old tuple, where it has them."""
        unchanged = self.kinds == UNCHANGED
        if not unchanged.any():
            return self
        return old.or_else(unchanged & old.sent, self)

    def or_else(self, where: Mask, other: "Cells") -> "Cells":
        return Cells(
            np.where(where, self.kinds, other.kinds),
            np.where(where, self.starts, other.starts),
            np.where(where, self.stops, other.stops),
        )


@dataclass(frozen=True)
class Rows:
    """Many row messages of one relation, taken apart by column."""

    data: Octets
    operations: Ints
    has_old: Mask
    old: list[Cells]
    new: list[Cells]

    def values(self, cells: Cells) -> pa.LargeBinaryArray:
        """The cells' bytes, and null where none were sent."""
        # Read as offsets, starts and stops in turn make every other element a value.
        offsets = np.zeros(2 * len(cells.kinds) + 1, np.int64)
        offsets[1::2], offsets[2::2] = cells.starts, cells.stops
        wanted = pa.array(np.arange(1, len(offsets), 2), mask=~cells.sent)
        return arrays.from_offsets(self.data, offsets).take(wanted)


def decode(messages: pa.LargeBinaryArray, width: int, dialect: Dialect, lsns: Ints) -> Rows:
    """Split Insert, Update and Delete messages of a relation with `width` columns."""
    data, bounds = arrays.buffers(messages)
    operations = arrays.first_bytes(messages)
    walk = _Walk(data, bounds, dialect)
    tuple_types = gather(data, walk.cursors, 1)
    has_old = (operations == DELETE) | ((operations == UPDATE) & (tuple_types != ord("N")))
    old = walk.tuples(has_old, dialect.old_tuple_types, width)
    new = walk.tuples(operations != DELETE, b"N", width)
    bad = walk.bad | (walk.cursors != bounds[1:]) | ~among(operations, b"IUD")
    if bad.any():
        first = int(bad.argmax())
        raise _diagnose(messages[first].as_py(), width, dialect, LSN(lsns[first]))
    return Rows(data, operations, has_old, old, new)


class _Walk:
    """A cursor in each of many messages.

    Cursors only grow, so one that leaves its message is still outside it at the end.
    """

    def __init__(self, data: Octets, bounds: Ints, dialect: Dialect) -> None:
        self.data, self.dialect = data, dialect
        self.cursors = bounds[:-1] + dialect.relation_offset + 4
        self.bad = np.zeros(len(self.cursors), np.bool_)

    def tuples(self, present: Mask, types: bytes, width: int) -> list[Cells]:
        rows = np.flatnonzero(present)
        at = self.cursors[rows]
        good = among(gather(self.data, at, 1), types)
        for byte in self.dialect.tuple_format:
            at = at + 1
            good &= gather(self.data, at, 1) == byte
        good &= gather(self.data, at + 1, 2) == width
        at = at + 3
        columns = []
        for _ in range(width):
            kinds = gather(self.data, at, 1).astype(np.uint8)
            good &= among(kinds, self.dialect.field_kinds)
            sent = _has_value(kinds)
            starts = at + 1 + 4 * sent
            at = stops = starts + gather(self.data, at + 1, 4) * sent
            if self.dialect.text_terminator:
                text = kinds == TEXT
                stops = at - text
                good &= ~text | ((stops >= starts) & (gather(self.data, stops, 1) == 0))
            columns.append(self._spread(Cells(kinds, starts, stops), rows))
        self.cursors[rows] = at
        self.bad[rows] |= ~good
        return columns

    def _spread(self, cells: Cells, rows: Ints) -> Cells:
        if len(rows) == len(self.cursors):
            return cells
        if not len(rows):
            at = np.broadcast_to(np.int64(0), len(self.cursors))
            return Cells(np.broadcast_to(np.uint8(0), len(at)), at, at)
        spread = Cells(np.zeros(len(self.cursors), np.uint8), *[self.cursors.copy() for _ in "12"])
        spread.kinds[rows], spread.starts[rows], spread.stops[rows] = cells
        return spread


def _diagnose(message: bytes, width: int, dialect: Dialect, lsn: LSN) -> ProtocolError:
    """The message-by-message decoder knows what exactly is wrong."""
    try:
        dialect.parse(message, width)
    except ProtocolError as error:
        error.lsn = lsn
        return error
    return ProtocolError("a row is needed here", message[:1], 0, lsn)
