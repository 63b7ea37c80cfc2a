"""Many byte strings in one Arrow buffer, seen from NumPy without a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Ints = npt.NDArray[np.int64]
Octets = npt.NDArray[np.uint8]
Mask = npt.NDArray[np.bool_]


def pack(values: Sequence[bytes | None]) -> pa.LargeBinaryArray:
    return pa.array(values, pa.large_binary())


def from_offsets(data: Any, offsets: Sequence[int] | Ints) -> pa.LargeBinaryArray:
    buffers = [None, pa.py_buffer(np.asarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def buffers(values: pa.LargeBinaryArray) -> tuple[Octets, Ints]:
    """The bytes, and where each value starts in them, with the last one's end."""
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int64)[values.offset : values.offset + len(values) + 1]
    return np.frombuffer(data or b"", np.uint8), bounds


def gather(data: Octets, at: Ints, size: int) -> Ints:
    """The unsigned big-endian integers of `size` bytes at these offsets.

    One that would cross the buffer's end reads as something else: callers check bounds.
    """
    if len(data) < size:
        return np.zeros(len(at), np.int64)
    if size == 1:  # which is three times as fast
        return data.take(at, mode="clip").astype(np.int64)
    numbers = np.ndarray(len(data) - size + 1, f">u{size}", data, strides=(1,))
    return numbers[np.minimum(at, len(numbers) - 1)].astype(np.int64)


def first_bytes(values: pa.LargeBinaryArray) -> Ints:
    """Each message's kind, or 0 for an empty one."""
    data, bounds = buffers(values)
    return np.where(bounds[1:] > bounds[:-1], gather(data, bounds[:-1], 1), 0)


def among(kinds: npt.NDArray[Any], allowed: bytes) -> Mask:
    table = np.zeros(256, np.bool_)
    table[list(allowed)] = True
    return np.asarray(table[kinds])


def mask(flags: pa.BooleanArray) -> Mask:
    """Null counts as false."""
    filled = flags.fill_null(False) if flags.null_count else flags
    return np.asarray(filled.to_numpy(zero_copy_only=False))
