"""Telling which rows are equal, exactly, whatever their types.

Values are equal if PostgreSQL prints them alike, so NULL equals NULL and NaN equals NaN. In a key,
0.0 also equals -0.0, as it does in an index.
"""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from pandas.util import hash_array  # type: ignore[import-untyped]

from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Ints, Mask

Hashes = npt.NDArray[np.uint64]
_ODD = np.uint64(0x9E3779B97F4A7C15)


def hashes(columns: Columns, names: Iterable[str], size: int, *, as_key: bool) -> Hashes:
    """A hash of these columns of each row, which is the same on every machine."""
    total = np.zeros(size, np.uint64)
    for name in names:
        total *= _ODD
        if name in columns:
            values = _comparable(columns[name], as_key=as_key)
            valid = arrays.mask(values.is_valid()) if values.null_count else True
            if values.null_count:
                values = values.fill_null(0 if pa.types.is_integer(values.type) else b"")
            own = hash_array(values.to_numpy(zero_copy_only=False), categorize=False)
            total += (own + _ODD) * valid
    return total


def equal(left: pa.Array, right: pa.Array, *, as_key: bool) -> Mask:
    left, right = (_comparable(each, as_key=as_key) for each in (left, right))
    both_null = arrays.mask(pc.and_(left.is_null(), right.is_null()))
    return arrays.mask(pc.equal(left, right)) | both_null


def row_ids(table: pa.Table) -> Ints:
    """A number per row, from 0 up, which equal rows share."""
    ids = np.zeros(len(table), np.int64)
    for index, column in enumerate(table.columns):
        codes, count = _codes(_comparable(column.combine_chunks(), as_key=False))
        ids = _codes(pa.array(ids * count + codes))[0] if index else codes
    return ids


def combined_ids(*numbers: npt.NDArray[np.integer]) -> Ints:
    """`row_ids` of columns of numbers."""
    return row_ids(pa.table({str(index): each for index, each in enumerate(numbers)}))


def occurrence(ids: Ints) -> Ints:
    """For each id, how many equal ones come before it."""
    order = np.argsort(ids, kind="stable")
    counts = np.empty(len(ids), np.int64)
    counts[order] = np.arange(len(ids)) - ids[order].searchsorted(ids[order])
    return counts


def counterparts(ours: Ints, theirs: Ints) -> Ints:
    """Pair equal ids one to one, in order. Each of ours gets its index in theirs, or else -1."""
    order = np.argsort(theirs, kind="stable")
    place = theirs[order].searchsorted(ours) + occurrence(ours)
    found = place < theirs[order].searchsorted(ours, "right")
    return np.append(order, -1)[np.where(found, place, -1)]


def _comparable(column: pa.Array, *, as_key: bool) -> pa.Array:
    """As bigints, or as bytes."""
    kind = column.type
    if pa.types.is_floating(kind):  # NaN has many bit patterns
        plain = pc.if_else(pc.is_nan(column), float("nan"), column.cast(pa.float64()))
        return (pc.add(plain, 0.0) if as_key else plain).view(pa.int64())
    if pa.types.is_nested(kind):
        texts = [None if value is None else repr(value) for value in column.to_pylist()]
        return pa.array(texts, pa.large_binary())
    if pa.types.is_decimal(kind):
        return column.view(pa.binary(kind.byte_width)).cast(pa.large_binary())
    if pa.types.is_date32(kind):
        column = column.view(pa.int32())
    is_number = pa.types.is_integer(kind) or pa.types.is_temporal(kind) or pa.types.is_boolean(kind)
    return column.cast(pa.int64() if is_number else pa.large_binary())


def _codes(column: pa.Array) -> tuple[Ints, int]:
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)
