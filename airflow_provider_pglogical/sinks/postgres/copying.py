"""COPY rows of text into a table.

The binary format costs the server less than half of what CSV does. So a batch is sent in it if
each of its columns has an encoder here, and each value is one that the encoder takes.
"""

import binascii
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.values import printing
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import UNIX_OFFSET

_HEADER, _TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_FEWEST_ROWS = 500  # that repay the encoders' fixed cost
_DAYS_TO_2000 = 10_957
_NEGATIVE, _PLACES = 0x4000, 16  # of a numeric: its sign, and the most places that are encoded


class Encoded(NamedTuple):
    """All that one COPY is sent."""

    format: str
    parts: Sequence[bytes | memoryview]


def send(connection: Connection, table: str, names: Sequence[str], rows: Encoded) -> None:
    command = f"COPY {table} ({', '.join(map(quote, names))}) FROM STDIN (FORMAT {rows.format})"
    with connection.cursor().copy(command) as stream:
        for part in rows.parts:
            stream.write(part)


def encoded(batch: pa.RecordBatch, types: Sequence[str]) -> Encoded:
    """`types` are those of the table's columns, without their modifiers."""
    if len(batch) < _FEWEST_ROWS or not _ENCODERS.keys() >= set(types):
        return as_csv(batch)
    try:
        return as_binary(batch, types)
    except ValueError:  # such as infinity, or a numeric of many digits
        return as_csv(batch)


def as_csv(batch: pa.RecordBatch) -> Encoded:
    return Encoded("csv", [copy.csv_bytes(batch)])


def as_binary(batch: pa.RecordBatch, types: Sequence[str]) -> Encoded:
    fields = [pa.scalar(struct.pack(">h", len(types)), pa.large_binary())]
    for text, kind in zip(batch.columns, types, strict=True):
        values = _ENCODERS[kind](text)
        if text.null_count:
            values = pc.if_else(text.is_valid(), values, None)
        fields += [_bytes(pc.binary_length(values).fill_null(-1).to_numpy(), ">i4"), values]
    nothing = pa.scalar(b"", pa.large_binary())
    rows = pc.binary_join_element_wise(*fields, nothing, null_handling="replace")
    data, bounds = arrays.buffers(rows)
    return Encoded("binary", [_HEADER, data[bounds[0] : bounds[-1]].data, _TRAILER])


def _bytes(numbers: npt.NDArray[Any], form: str) -> pa.LargeBinaryArray:
    """A value for each number, or for each row of numbers."""
    data = numbers.astype(form, order="C")
    return arrays.from_offsets(data, np.arange(len(data) + 1) * (data.nbytes // len(data)))


def _numbers(kind: pa.DataType, form: str, text: pa.Array, zero: int = 0) -> pa.Array:
    numbers = text.cast(kind).view(pa.from_numpy_dtype(np.dtype(form[1:]))).fill_null(0)
    return _bytes(numbers.to_numpy() - zero, form)


def _numerics(text: pa.Array) -> pa.Array:
    """Each gets five digits of base 10,000 before its point, and four after. The server trims."""
    text = text.fill_null("0")
    point, length = (e.to_numpy() for e in (pc.find_substring(text, "."), pc.binary_length(text)))
    places = np.where(point < 0, 0, length - point - 1).astype(np.int64)
    unscaled = pc.replace_substring(text, ".", "").cast(pa.int64()).to_numpy()
    if places.max() > _PLACES or unscaled.min() == np.iinfo(np.int64).min:
        raise ValueError
    whole, fraction = np.divmod(np.abs(unscaled), 10**places)
    fraction *= 10 ** (_PLACES - places)
    digits = (
        part // 10_000**power % 10_000
        for part, count in ((whole, 5), (fraction, 4))
        for power in reversed(range(count))
    )
    count, weight = np.full_like(whole, 9), np.full_like(whole, 4)
    return _bytes(np.array([count, weight, (unscaled < 0) * _NEGATIVE, places, *digits]).T, ">i2")


def _unhexed(digits: pa.Array) -> pa.Array:
    data, bounds = arrays.buffers(digits)
    return arrays.from_offsets(binascii.unhexlify(data[: bounds[-1]].data), bounds // 2)


def _same(text: pa.Array) -> pa.Array:
    return text.cast(pa.large_binary())


_ENCODERS: dict[str, Callable[[pa.Array], pa.Array]] = {
    **dict.fromkeys(("text", "character varying", "bpchar", "json"), _same),
    "jsonb": lambda text: printing.enclosed("\x01", _same(text), ""),
    "boolean": lambda text: _bytes(arrays.mask(pc.starts_with(text, "t")), "i1"),
    "smallint": partial(_numbers, pa.int16(), ">i2"),
    "integer": partial(_numbers, pa.int32(), ">i4"),
    "bigint": partial(_numbers, pa.int64(), ">i8"),
    "real": partial(_numbers, pa.float32(), ">f4"),
    "double precision": partial(_numbers, pa.float64(), ">f8"),
    "numeric": _numerics,
    "date": partial(_numbers, pa.date32(), ">i4", zero=_DAYS_TO_2000),
    "timestamp without time zone": partial(_numbers, pa.timestamp("us"), ">i8", zero=UNIX_OFFSET),
    "timestamp with time zone": partial(
        _numbers, pa.timestamp("us", "UTC"), ">i8", zero=UNIX_OFFSET
    ),
    "uuid": lambda text: _unhexed(pc.replace_substring(_same(text), "-", "")),
    "bytea": lambda text: _unhexed(pc.binary_replace_slice(_same(text), 0, 2, b"")),
    "pg_lsn": lambda text: printing.each(text, lambda lsn: struct.pack(">Q", LSN.parse(lsn))),
}
