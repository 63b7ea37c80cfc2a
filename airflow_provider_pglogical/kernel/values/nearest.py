"""What a lake column holds in place of a value that its type has no room for.

It is the nearest value of that type, so that filters, joins and sorting still find the row.
"""

import contextlib
import decimal
import re
from datetime import date, datetime
from decimal import Decimal
from functools import partial

import pyarrow as pa

NUMBER = re.compile(rb"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_EARLY = re.compile(rb"-infinity|\d{4,}-\d\d-\d\d.* BC")
_LATE = re.compile(rb"infinity|\d{5,}-\d\d-\d\d.*")
_ROUNDING = decimal.Context(38, decimal.ROUND_HALF_EVEN)


def values(text: pa.LargeBinaryArray, kind: pa.DataType) -> pa.Array:
    """Null where no value is near, as for NaN, or for words in a column of numbers."""
    texts = text.to_pylist()
    if pa.types.is_decimal(kind) or pa.types.is_integer(kind):
        unit = Decimal(f"1e-{kind.scale if pa.types.is_decimal(kind) else 0}")
        numbers = pa.array(
            map(partial(_number, *limits(kind), unit), texts),
            kind if pa.types.is_decimal(kind) else pa.decimal128(19),
        )
        return numbers.cast(kind)
    if pa.types.is_date(kind):
        return pa.array(map(_date, texts), kind)
    if pa.types.is_timestamp(kind):
        return pa.array(map(_time, texts), kind)
    if pa.types.is_string(kind):
        return pa.array([each.decode(errors="replace") for each in texts], kind)
    return pa.nulls(len(text), kind)


def limits(kind: pa.DataType) -> tuple[Decimal, Decimal]:
    """The least and the greatest value of a decimal or an integer type."""
    if pa.types.is_integer(kind):
        return Decimal(-(2 ** (kind.bit_width - 1))), Decimal(2 ** (kind.bit_width - 1) - 1)
    greatest = Decimal(f"{'9' * kind.precision}e-{kind.scale}")
    return greatest.copy_negate(), greatest


def _number(least: Decimal, greatest: Decimal, unit: Decimal, text: bytes) -> Decimal | None:
    if NUMBER.fullmatch(text) or text in (b"Infinity", b"-Infinity"):
        with contextlib.suppress(decimal.InvalidOperation):  # an exponent beyond any limit
            within = max(least, min(Decimal(text.decode()), greatest))
            return within.quantize(unit, context=_ROUNDING)
    return None


def _time(text: bytes) -> datetime | None:
    if _EARLY.fullmatch(text):
        return datetime.min
    return datetime.max if _LATE.fullmatch(text) else None


def _date(text: bytes) -> date | None:
    if limit := _time(text):
        return limit.date()
    with contextlib.suppress(ValueError):  # a timestamp loses its time of day
        return date.fromisoformat(text[:10].decode())
    return None
