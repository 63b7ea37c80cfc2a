"""PostgreSQL's casts, from the text of one type to that of another.

They are for the values from before an `ALTER COLUMN ... TYPE`. Its `USING` clause is not known, so
the plain cast is assumed. A value that the cast would refuse keeps its text.

Some casts rest on a *guess*: the time zone that the statement ran in or, for a type that has no
cast here, that it prints a value as it was written. A value is unknown, and keeps its text too,
unless some guesses are left and they all agree on it.
"""

import decimal
import json
import re
import uuid
import zoneinfo
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.values import money, nearest, printing
from airflow_provider_pglogical.log.currency import Currency
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.log.layout import numeric_digits
from airflow_provider_pglogical.protocol import binary, oids

AS_WRITTEN = ""  # a guess; the others are names of time zones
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
    """Values after a cast, and the former text of those that it rounded or that are unknown."""

    text: pa.LargeBinaryArray
    inexact: pa.LargeBinaryArray | None = None
    has_unknown: bool = False


def possible_guesses(was: int, column: Column) -> Collection[str]:
    """All that a cast may rest on. Most need none."""
    if _needs_zone(was, column.base_oid):
        return zoneinfo.available_timezones()
    return [AS_WRITTEN] * _needs_spelling(was, column.base_oid)


def cast(
    text: pa.LargeBinaryArray,
    was: int,
    column: Column,
    currency: Currency | None = None,
    guesses: Collection[str] = (),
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
        is_unknown = _needs_spelling(was, now) and not guesses and text.null_count < len(text)
        return Cast(text, text, has_unknown=True) if is_unknown else Cast(text)
    one, needs_zone = _CASTS[now], _needs_zone(was, now)
    if needs_zone:
        one = partial(_time_in, [ZoneInfo(name) for name in guesses if name != AS_WRITTEN])
    exact, has_unknown = True, False

    def changed(value: str, *, if_exact: bool = False) -> str:
        nonlocal exact, has_unknown
        try:
            result, is_exact = one(value, was, column)
        except (ValueError, ArithmeticError, RecursionError):
            if not needs_zone or value.endswith("infinity"):
                return value
            result, is_exact, has_unknown = value, False, True
        exact &= is_exact
        return result if is_exact or not if_exact else f"not {result}"

    result = printing.each_element(text, changed, of_arrays=column.is_array)
    if exact:
        return Cast(result)
    marked = printing.each_element(text, partial(changed, if_exact=True), of_arrays=column.is_array)
    return Cast(result, pc.if_else(pc.equal(result, marked), None, text), has_unknown)


def _needs_zone(was: int, now: int) -> bool:
    return was != now and oids.TIMESTAMPTZ in (was, now) and _CASTS.get(now) is _time


def _needs_spelling(was: int, now: int) -> bool:
    return was != now and now not in (*_CASTS, oids.MONEY, oids.JSON, oids.NAME, oids.OID)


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


def _time_in(zones: Sequence[ZoneInfo], text: str, was: int, column: Column) -> tuple[str, bool]:
    """To or from a timestamp with a zone. Raises unless these zones all give one result."""
    moment = datetime.fromisoformat(text.strip())
    if column.base_oid != oids.TIMESTAMPTZ:
        moments = {moment.astimezone(zone).replace(tzinfo=None) for zone in zones}
    elif moment.tzinfo:
        moments = {moment}
    else:  # of a time that a change of clocks skips or repeats, PostgreSQL takes the later reading
        readings = moment, moment.replace(fold=1)
        moments = {moment - min(z.utcoffset(e) or timedelta() for e in readings) for z in zones}
    results = [_time(str(each), was, column) for each in moments]
    (result,) = {result for result, _ in results}
    return result, all(is_exact for _, is_exact in results)


def _jsonb(text: str, was: int, column: Column) -> tuple[str, bool]:
    def shown(value: object) -> str:
        if isinstance(value, dict):
            keys = sorted(value, key=lambda key: (len(key.encode()), key.encode()))
            return "{" + ", ".join(f"{shown(key)}: {shown(value[key])}" for key in keys) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(shown, value))}]"
        if isinstance(value, Decimal):
            return printing.numeric(value, max(-int(value.as_tuple().exponent), 0))
        return json.dumps(value, ensure_ascii=False)

    number = _ANY_SIZE.create_decimal
    return shown(json.loads(text, parse_int=number, parse_float=number)), True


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
    oids.JSONB: _jsonb,
    oids.BYTEA: _bytes,
    oids.UUID: lambda text, was, column: (str(uuid.UUID(text)), True),
}
