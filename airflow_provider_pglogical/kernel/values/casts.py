"""PostgreSQL's casts, from the text of one type to that of another.

They are for the values from before an `ALTER COLUMN ... TYPE`. Its `USING` clause and its session's
time zone are not known, so the plain cast is assumed, in UTC. A value that the cast would refuse
keeps its text.
"""

import contextlib
import decimal
import re
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.values import money, nearest, printing
from airflow_provider_pglogical.log.currency import Currency
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.log.layout import numeric_digits
from airflow_provider_pglogical.protocol import binary, oids

_INTEGERS = {oids.INT2: 16, oids.INT4: 32, oids.INT8: 64}  # with their bits
_FLOAT_DIGITS = {oids.FLOAT4: 6, oids.FLOAT8: 15}  # that a cast to numeric keeps
_BOOLEANS = {
    **dict.fromkeys(("t", "true", "y", "yes", "on", "1"), "t"),
    **dict.fromkeys(("f", "false", "n", "no", "off", "0"), "f"),
}
_ANY_SIZE = decimal.Context(decimal.MAX_PREC, Emax=131_071, Emin=-16_383)  # as `numeric` has it
_EPOCH = datetime(2000, 1, 1)

# From a value's text and its old type's OID, to its new text and whether that lost nothing.
_Cast = Callable[[str, int, Column], tuple[str, bool]]


class Cast(NamedTuple):
    """Values after a cast, and the former text of those that it rounded."""

    text: pa.LargeBinaryArray
    rounded: pa.LargeBinaryArray | None = None


def cast(
    text: pa.LargeBinaryArray, was: int, column: Column, currency: Currency | None = None
) -> Cast:
    """To a column's type, from the type with the OID `was`. If that is money, it had `currency`.

    Of arrays, each element is cast.
    """
    now = column.base_oid
    if (was == now and column.typmod < 0) or (was in _INTEGERS and now == oids.INT8):
        return Cast(text)
    if now == oids.MONEY:
        return Cast(money.as_logged(text, column.currency))
    if was == oids.MONEY:
        text = (money.printed if _CASTS.get(now) is _characters else money.amounts)(text, currency)
    if now not in _CASTS:
        return Cast(text)
    exact = True

    def changed(value: str, *, if_exact: bool = False) -> str:
        nonlocal exact
        with contextlib.suppress(ValueError, ArithmeticError):
            result, is_exact = _CASTS[now](value, was, column)
            exact &= is_exact
            return result if is_exact or not if_exact else value
        return value

    result = printing.each_element(text, changed, of_arrays=column.is_array)
    if exact:
        return Cast(result)
    unrounded = printing.each_element(
        text, lambda value: changed(value, if_exact=True), of_arrays=column.is_array
    )
    return Cast(result, pc.if_else(pc.equal(result, unrounded), None, text))


def _number(text: str, was: int) -> Decimal:
    text = text.strip()
    if was == oids.BOOL:
        return Decimal("ft".index(text))
    if not nearest.NUMBER.fullmatch(text.encode()):
        raise ValueError(text)
    return _ANY_SIZE.create_decimal(text)


def _integer(text: str, was: int, column: Column) -> tuple[str, bool]:
    number = _number(text, was)
    ties = decimal.ROUND_HALF_EVEN if was in _FLOAT_DIGITS else decimal.ROUND_HALF_UP
    whole, limit = number.to_integral(ties), 2 ** (_INTEGERS[column.base_oid] - 1)
    if not -limit <= whole < limit:
        raise ValueError(text)
    if was in _FLOAT_DIGITS:  # a large float prints fewer digits than it has
        return str(round(float(_float_value(text, was)))), whole == number
    return str(int(whole)), whole == number


def _numeric(text: str, was: int, column: Column) -> tuple[str, bool]:
    number = result = _number(text, was)
    if was in _FLOAT_DIGITS:
        result = Decimal(f"{float(_float_value(text, was)):.{_FLOAT_DIGITS[was]}g}")
    precision, scale = numeric_digits(column) or (None, -int(result.as_tuple().exponent))
    result = result.quantize(Decimal(f"1e{-scale}"), decimal.ROUND_HALF_UP, _ANY_SIZE)
    if precision and result and result.adjusted() >= precision - scale:
        raise ValueError(text)
    return printing.numeric(result, max(scale, 0)), result == number


def _float_value(text: str, oid: int) -> np.float32 | np.float64:
    return np.float32(text) if oid == oids.FLOAT4 else np.float64(text)


def _float(text: str, was: int, column: Column) -> tuple[str, bool]:
    number = _number(text, was)
    value = _float_value(str(number), was)
    with np.errstate(over="raise"):
        result = np.float32(value) if column.base_oid == oids.FLOAT4 else np.float64(value)
    if not np.isfinite(result) or bool(result) != bool(number):
        raise ValueError(text)
    shown = binary.float_text(result)
    return shown, was == oids.FLOAT4 or Decimal(shown) == number


def _boolean(text: str, was: int, column: Column) -> tuple[str, bool]:
    known = _BOOLEANS.get(text.strip().lower())
    return (known, True) if known else ("t" if int(text) else "f", False)


def _time(text: str, was: int, column: Column) -> tuple[str, bool]:
    """To a date, a time, or a timestamp with or without a zone."""
    now, is_clock = column.base_oid, re.match(r"\d\d:", text)
    if is_clock and now != oids.TIME:
        raise ValueError(text)
    moment = datetime.fromisoformat(f"2000-01-01 {text}" if is_clock else text.strip())
    if moment.tzinfo and now == oids.TIMESTAMPTZ:
        moment = moment.astimezone(UTC)
    moment = moment.replace(tzinfo=None)
    if now == oids.DATE:
        return moment.date().isoformat(), moment.time() == _EPOCH.time()
    start = datetime.combine(moment, _EPOCH.time()) if now == oids.TIME else _EPOCH
    unit = timedelta(microseconds=10 ** (6 - column.typmod) if column.typmod >= 0 else 1)
    rounded = (abs(moment - start) + unit // 2) // unit * unit
    result = start + rounded if moment >= start else start - rounded
    shown = result.isoformat(" ", "microseconds").rstrip("0").rstrip(".")
    if now == oids.TIME:
        clock = shown[11:] if result.day == moment.day else "24:00:00"
        return clock, bool(is_clock) and result == moment
    return shown + "+00" * (now == oids.TIMESTAMPTZ), result == moment


def _characters(text: str, was: int, column: Column) -> tuple[str, bool]:
    if was == oids.BOOL:
        text = {"t": "true", "f": "false"}.get(text, text)
    if oids.BPCHAR in (was, column.base_oid):
        text = text.rstrip(" ")
    return text.ljust(column.typmod - 4 if column.base_oid == oids.BPCHAR else 0), True


def _bytes(text: str, was: int, column: Column) -> tuple[str, bool]:
    is_hex = text.startswith("\\x")
    data = bytes.fromhex(text[2:]) if is_hex else text.encode(errors="surrogateescape")
    return f"\\x{data.hex()}", True


_CASTS: dict[int, _Cast] = {
    **dict.fromkeys(_INTEGERS, _integer),
    **dict.fromkeys(_FLOAT_DIGITS, _float),
    **dict.fromkeys((oids.DATE, oids.TIME, oids.TIMESTAMP, oids.TIMESTAMPTZ), _time),
    **dict.fromkeys((oids.TEXT, oids.VARCHAR, oids.BPCHAR), _characters),
    oids.NUMERIC: _numeric,
    oids.BOOL: _boolean,
    oids.BYTEA: _bytes,
    oids.UUID: lambda text, was, column: (str(uuid.UUID(text)), True),
}
