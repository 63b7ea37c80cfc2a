"""Replace protected values before the log stores them, and read what stands in their place.

A masked message or part says so itself. So masking twice changes nothing, and a reader needs no
record of when a protection began.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import bases, hashing
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.protocol import arrays, binary, columnar
from airflow_provider_pglogical.protocol.arrays import Ints, among
from airflow_provider_pglogical.protocol.columnar import Cells, Rows
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.messages import HASHED, TEXT, WITHHELD

_NOTHING = pa.scalar(b"", pa.large_binary())
_HASHED_HEADER = bytes([HASHED]) + (hashing.KEY_ID_BYTES + 64).to_bytes(4)


class MaskedError(PglogicalError):
    """The log has a column's values in another form than a sink needs."""

    def __str__(self) -> str:
        return (
            f"The log has values of column {self.args[0]!r} that were excluded or hashed, or "
            "hashed with another key, when they were captured. A whole run takes a new base."
        )


class Mask(NamedTuple):
    """What is to be stored of a relation's fields, by their places in its messages."""

    hashed: Mapping[int, Column]  # each with the type that its binary values have
    withheld: Collection[int]

    def __bool__(self) -> bool:
        return bool(self.hashed or self.withheld)


def masked_messages(
    messages: pa.LargeBinaryArray, width: int, mask: Mask, dialect: Dialect, key: str | None
) -> pa.LargeBinaryArray:
    """Inserts, updates and deletes, with fields of the kinds `HASHED` and `WITHHELD`."""
    rows = columnar.decode(messages, width, dialect, np.zeros(len(messages), np.int64))
    bounds = arrays.buffers(messages)[1]

    def between(starts: Ints, stops: Ints) -> pa.LargeBinaryArray:
        return rows.values(Cells(np.full(len(starts), TEXT, np.uint8), starts, stops))

    pieces, done = [], bounds[:-1]
    for cells, replacements in _replacements(rows, mask, dialect, key):
        replaced = arrays.mask(replacements.is_valid())
        starts = np.where(replaced, cells.starts - 1 - 4 * cells.sent, done)
        stops = cells.stops + len(dialect.text_terminator) * (cells.kinds == TEXT)
        pieces += [between(done, starts), replacements.fill_null(_NOTHING)]
        done = np.where(replaced, stops, done)
    if not pieces:
        return messages
    return pc.binary_join_element_wise(*pieces, between(done, bounds[1:]), _NOTHING)


def _replacements(
    rows: Rows, mask: Mask, dialect: Dialect, key: str | None
) -> Iterator[tuple[Cells, pa.LargeBinaryArray]]:
    """In the order of a message's fields. A replacement is null where the field stays."""
    header = pa.scalar(_HASHED_HEADER + hashing.key_id(key).encode(), pa.large_binary())
    withheld = pa.scalar(bytes([WITHHELD]), pa.large_binary())
    for tuples in (rows.old, rows.new):
        for index, cells in enumerate(tuples):
            if index in mask.withheld:
                if (shown := among(cells.kinds, b"nutbh")).any():
                    yield cells, pc.if_else(shown, withheld, None)
            elif index in mask.hashed and (clear := among(cells.kinds, b"tb")).any():
                values = pc.if_else(clear, rows.values(cells), None)
                type_oid = mask.hashed[index].base_oid
                text = binary.as_copied(values, cells.kinds, type_oid, dialect.encoding)
                digests = hashing.digests(text, key)
                yield cells, pc.binary_join_element_wise(header, digests, _NOTHING)


def text_of(
    rows: Rows, cells: Cells, column: Column, encoding: str, key: str | None, *, hashed: bool
) -> pa.LargeBinaryArray:
    """A field's values as text, in UTF-8. With `hashed`, those that are in clear are hashed now."""
    values, stored = rows.values(cells), cells.kinds == HASHED
    clear = pc.if_else(stored, None, values) if stored.any() else values
    text = binary.as_copied(clear, cells.kinds, column.base_oid, encoding)
    text = hashing.digests(text, key) if hashed else text
    if not stored.any():
        return text
    return pc.if_else(stored, pc.binary_replace_slice(values, 0, hashing.KEY_ID_BYTES, b""), text)


def unusable(rows: Rows, cells: Cells, key_id: str | None) -> arrays.Mask:
    """The fields that were withheld, or hashed with another key. None asks for clear values."""
    hashed = cells.kinds == HASHED
    if key_id is not None and hashed.any():
        hashed &= ~arrays.mask(pc.starts_with(rows.values(cells), key_id))
    return np.asarray(hashed | (cells.kinds == WITHHELD))


def masked_part(
    part: pa.RecordBatch, hashed: Collection[int], withheld: Collection[int], key: str | None
) -> pa.RecordBatch:
    """Rows of a base, whose columns are named by attnum. It is `part` itself if none changes."""
    key_ids = key_ids_of(part)
    dropped = [name for name in part.schema.names if int(name) in withheld]
    clear = [name for name in part.schema.names if int(name) in hashed and name not in key_ids]
    if not (dropped or clear):
        return part
    columns = {
        name: hashing.digests(part[name], key) if name in clear else part[name]
        for name in part.schema.names
        if name not in dropped
    }
    key_ids |= dict.fromkeys(clear, hashing.key_id(key))
    return pa.record_batch(columns, metadata={bases.KEY_IDS: json.dumps(key_ids)})


def key_ids_of(part: pa.RecordBatch) -> dict[str, str]:
    """Of the key that each of its hashed columns was hashed with."""
    return dict(json.loads((part.schema.metadata or {}).get(bases.KEY_IDS, "{}")))
