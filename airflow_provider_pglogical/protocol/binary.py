"""Binary values (a type's send format), turned into the very text that PostgreSQL would print.

Snapshots are read as text, so this lets every value pass through one converter, and keys from a
snapshot and from the stream compare equal.
"""

import binascii
import struct
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import ROUND_DOWN, ROUND_HALF_EVEN, ROUND_UP, Context, Decimal
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.protocol import arrays, oids
from airflow_provider_pglogical.protocol.messages import BINARY, UNIX_OFFSET

_DAY = 86_400_000_000
_EPOCH = date(2000, 1, 1).toordinal()
_FIRST_DAY, _LAST_DAY = date.min.toordinal() - _EPOCH, date.max.toordinal() - _EPOCH
_ERA = 146_097  # days in 400 years, after which the calendar repeats


def as_copied(
    values: pa.LargeBinaryArray, kinds: arrays.Octets, type_oid: int, encoding: str
) -> pa.LargeBinaryArray:
    """A stream's values, whether text or binary, as a snapshot has them: text, in UTF-8."""
    is_binary = kinds == BINARY
    if not is_binary.any():
        return _in_utf8(values, encoding)
    if is_binary.sum() == len(values) - values.null_count:
        return to_text(values, type_oid)
    printed = to_text(pc.if_else(is_binary, values, None), type_oid)
    return pc.coalesce(printed, _in_utf8(pc.if_else(is_binary, None, values), encoding))


def _in_utf8(values: pa.LargeBinaryArray, encoding: str) -> pa.LargeBinaryArray:
    if encoding == "utf-8" or arrays.buffers(values)[0].max(initial=0) < 128:
        return values
    return arrays.pack([v and v.decode(encoding).encode() for v in values.to_pylist()])


def to_text(values: pa.LargeBinaryArray, type_oid: int) -> pa.LargeBinaryArray:
    present = values.drop_null()
    if not len(present):
        return values
    try:
        text = PRINTERS[type_oid](present).cast(pa.large_binary())
    except (KeyError, ValueError, OverflowError, struct.error) as error:
        raise ProtocolError(f"a value is not of type {type_oid} in binary", b"b", 0) from error
    return pc.replace_with_mask(values, values.is_valid(), text) if values.null_count else text


def _fixed(values: pa.LargeBinaryArray, layout: str) -> npt.NDArray[Any]:
    data, bounds = arrays.buffers(values)
    kind = np.dtype(layout)
    if (np.diff(bounds) != kind.itemsize).any():
        raise ValueError("wrong length")
    return data[bounds[0] : bounds[-1]].view(kind).astype(kind.newbyteorder("="))


def _except(
    text: pa.Array, unusual: arrays.Mask, values: npt.NDArray[Any], show: Callable[[Any], str]
) -> pa.Array:
    """Print the few values that Arrow prints differently one by one."""
    if not unusual.any():
        return text
    return pc.replace_with_mask(text, unusual, pa.array(map(show, values[unusual]), text.type))


def _join(*parts: Any) -> pa.Array:
    kind = pa.large_binary()
    pieces = [pa.scalar(p, kind) if isinstance(p, bytes) else p.cast(kind) for p in (*parts, b"")]
    return pc.binary_join_element_wise(*pieces)


def _integers(layout: str, values: pa.LargeBinaryArray) -> pa.Array:
    return pa.array(_fixed(values, layout)).cast(pa.string())


def _floats(layout: str, values: pa.LargeBinaryArray) -> pa.Array:
    numbers = _fixed(values, layout)
    size = np.abs(numbers)
    usual = (size == 0) | ((size > 1e-4) & (size < (1e10 if layout == ">f8" else 1e6)))
    return _except(pa.array(numbers).cast(pa.string()), ~usual, numbers, float_text)


def float_text(number: np.floating[Any]) -> str:
    """As PostgreSQL prints a `real` or a `double precision`."""
    if not np.isfinite(number):
        return str(Decimal(float(number)))
    sign, size, kind = "-" if np.signbit(number) else "", abs(number), np.finfo(number.dtype)
    digits = Decimal(np.format_float_scientific(size))
    if size >= 2 ** (kind.nmant + 1):
        # PostgreSQL never prints a number that lies exactly halfway to the next float.
        exact = int(size)
        below = exact - int(np.nextafter(size, size.dtype.type(0)))
        above = 1 << (exact.bit_length() - kind.nmant - 1)
        digits = next(
            near
            for places in range(len(digits.normalize().as_tuple().digits), 18)
            for rounding in (ROUND_HALF_EVEN, ROUND_DOWN, ROUND_UP)
            if -below
            < 2 * (int(near := Context(places, rounding).create_decimal(exact)) - exact)
            < above
        )
    digits = digits.normalize()
    if -4 <= digits.adjusted() < kind.precision:
        return f"{sign}{digits:f}"
    return f"{sign}{digits.scaleb(-digits.adjusted()):f}e{digits.adjusted():+03}"


def _calendar(days: int, clock: str = "") -> str:
    eras, day = divmod(days, _ERA)
    moment = date.fromordinal(_EPOCH + day)
    year = moment.year + 400 * eras
    text = f"{year if year > 0 else 1 - year:04}-{moment:%m-%d}{clock}"
    return text if year > 0 else f"{text} BC"


def _clock(microseconds: int) -> str:
    moment = datetime.min + timedelta(microseconds=microseconds)
    return f"{microseconds // 3_600_000_000:02}:{moment:%M:%S.%f}".rstrip("0").rstrip(".")


def _infinity(number: np.integer[Any]) -> str | None:
    limits = np.iinfo(number.dtype)
    return {limits.max: "infinity", limits.min: "-infinity"}.get(int(number))


def _dates(values: pa.LargeBinaryArray) -> pa.Array:
    days = _fixed(values, ">i4")
    unusual = (days < _FIRST_DAY) | (days > _LAST_DAY)
    since_1970 = np.where(unusual, 0, days) + UNIX_OFFSET // _DAY
    text = pa.array(since_1970, pa.date32()).cast(pa.string())
    return _except(text, unusual, days, lambda day: _infinity(day) or _calendar(int(day)))


def _timestamps(zone: str, values: pa.LargeBinaryArray) -> pa.Array:
    def show(time: np.int64) -> str:
        days, rest = divmod(int(time), _DAY)
        return _infinity(time) or _calendar(days, f" {_clock(rest)}{zone}")

    times = _fixed(values, ">i8")
    unusual = (times < _FIRST_DAY * _DAY) | (times >= (_LAST_DAY + 1) * _DAY)
    moments = pa.array(np.where(unusual, 0, times) + UNIX_OFFSET, pa.timestamp("us"))
    text = pc.ascii_rtrim(pc.ascii_rtrim(moments.cast(pa.string()), "0"), ".")
    return _except(_join(text, zone.encode()), unusual, times, show)


def _numeric(data: bytes) -> str:
    count, weight, sign, scale = struct.unpack_from(">HhHH", data)
    if sign > 0x4000:
        return {0xC000: "NaN", 0xD000: "Infinity", 0xF000: "-Infinity"}[sign]
    digits = "%04d" * count % struct.unpack(f">{count}H", data[8:])
    point = 4 * (weight + 1)
    whole = digits[: max(point, 0)].ljust(point, "0").lstrip("0") or "0"
    fraction = ("0" * -point + digits[max(point, 0) :]).ljust(scale, "0")[:scale]
    return ("-" if sign else "") + whole + ("." + fraction if scale else "")


def _one_by_one(show: Callable[[bytes], str], values: pa.LargeBinaryArray) -> pa.Array:
    distinct = values.dictionary_encode()
    text = pa.array(map(show, distinct.dictionary.to_pylist()), pa.large_string())
    return text.take(distinct.indices)


def hexadecimal(values: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    r"""Bytes as `\x` and their digits."""
    data, bounds = arrays.buffers(values)
    digits = binascii.hexlify(data[bounds[0] : bounds[-1]].data)
    return _join(b"\\x", arrays.from_offsets(digits, 2 * (bounds - bounds[0])))


def _uuids(values: pa.LargeBinaryArray) -> pa.Array:
    digits = np.frombuffer(binascii.hexlify(_fixed(values, "V16").tobytes()), np.uint8)
    text = np.insert(digits.reshape(-1, 32), [8, 12, 16, 20], ord("-"), axis=1)
    return arrays.from_offsets(text.ravel(), np.arange(len(values) + 1) * 36)


PRINTERS: dict[int, Callable[[pa.LargeBinaryArray], pa.Array]] = {
    oids.BOOL: lambda values: pc.if_else(_fixed(values, "u1") != 0, "t", "f"),
    oids.INT2: partial(_integers, ">i2"),
    oids.INT4: partial(_integers, ">i4"),
    oids.INT8: partial(_integers, ">i8"),
    oids.OID: partial(_integers, ">u4"),
    oids.FLOAT4: partial(_floats, ">f4"),
    oids.FLOAT8: partial(_floats, ">f8"),
    oids.NUMERIC: partial(_one_by_one, _numeric),
    oids.DATE: _dates,
    oids.TIME: partial(_one_by_one, lambda data: _clock(*struct.unpack(">q", data))),
    oids.TIMESTAMP: partial(_timestamps, ""),
    oids.TIMESTAMPTZ: partial(_timestamps, "+00"),
    oids.BYTEA: hexadecimal,
    oids.UUID: _uuids,
    oids.JSONB: lambda values: pc.binary_replace_slice(values, 0, 1, b""),  # a version byte
    **dict.fromkeys((oids.TEXT, oids.VARCHAR, oids.BPCHAR, oids.NAME, oids.JSON), lambda v: v),
}
