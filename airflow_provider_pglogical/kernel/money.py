"""`money` in the source's currency.

The log has it as `lc_monetary=C` prints it, whatever the source's setting: 1,234 yen are `$12.34`.
That names the stored number exactly, and any PostgreSQL reads it back.
"""

import re
from collections.abc import Callable
from decimal import Decimal

import pyarrow as pa

from airflow_provider_pglogical.log.currency import Currency
from airflow_provider_pglogical.protocol import arrays

_LOGGED = Currency()
_ELEMENT = re.compile(r'(?<=[{,])(?!NULL[,}])(?:"([^"]*)"|([^{},"]+))')
_NEEDS_QUOTES = re.compile(r"[, ]")
# Changes from before a column became money have other text, which is left alone.
_AS_LOGGED = re.compile(r"-?\$[0-9,]+\.[0-9]{2}")
_AMOUNT = re.compile(r"-?[0-9]+(\.[0-9]*)?(E[-+]?[0-9]+)?")


def printed(logged: pa.LargeBinaryArray, currency: Currency | None) -> pa.LargeBinaryArray:
    """As the source prints it. Without a currency, the text stays as it is."""
    return _from_units(logged, currency.printed) if currency else logged


def amounts(logged: pa.LargeBinaryArray, currency: Currency | None) -> pa.LargeBinaryArray:
    """As the source's cast to `numeric` prints it."""
    places = (currency or _LOGGED).places
    return _from_units(logged, lambda units: f"{Decimal(units).scaleb(-places):f}")


def as_logged(stored: pa.LargeBinaryArray, currency: Currency | None) -> pa.LargeBinaryArray:
    """The inverse of both, for values that a sink has stored in this currency."""
    old = currency or _LOGGED

    def logged(text: str) -> str:
        if _AMOUNT.fullmatch(text):
            return _LOGGED.printed(round(Decimal(text).scaleb(old.places)))
        units = old.units(text)
        return _LOGGED.printed(units) if old.printed(units) == text else text

    return _each(stored, logged)


def _from_units(logged: pa.LargeBinaryArray, show: Callable[[int], str]) -> pa.LargeBinaryArray:
    return _each(logged, lambda t: show(_LOGGED.units(t)) if _AS_LOGGED.fullmatch(t) else t)


def _each(texts: pa.LargeBinaryArray, change: Callable[[str], str]) -> pa.LargeBinaryArray:
    """Change each value, or each element of an array."""

    def element(match: re.Match[str]) -> str:
        text = change(match[2] or match[1])
        return f'"{text}"' if _NEEDS_QUOTES.search(text) else text

    def value(text: str) -> str:
        return _ELEMENT.sub(element, text) if text.endswith("}") else change(text)

    distinct = texts.dictionary_encode()
    changed = [value(text.decode()).encode() for text in distinct.dictionary.to_pylist()]
    return arrays.pack(changed).take(distinct.indices)
