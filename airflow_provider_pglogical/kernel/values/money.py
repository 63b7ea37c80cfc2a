"""`money` in the source's currency.

The log has it as `lc_monetary=C` prints it, whatever the source's setting: 1,234 yen are `$12.34`.
That names the stored number exactly, and any PostgreSQL reads it back.
"""

import re
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Decimal

import pyarrow as pa

from airflow_provider_pglogical.kernel.values.printing import each_element
from airflow_provider_pglogical.log.currency import Currency

_LOGGED = Currency()
# Changes from before a column became money have other text, which is left alone.
_AS_LOGGED = re.compile(r"-?\$[0-9,]+\.[0-9]{2}")
_AMOUNT = re.compile(r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?")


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
            return _LOGGED.printed(int(Decimal(text).scaleb(old.places).to_integral(ROUND_HALF_UP)))
        units = old.units(text)
        return _LOGGED.printed(units) if old.printed(units) == text else text

    return each_element(stored, logged)


def _from_units(logged: pa.LargeBinaryArray, show: Callable[[int], str]) -> pa.LargeBinaryArray:
    return each_element(logged, lambda t: show(_LOGGED.units(t)) if _AS_LOGGED.fullmatch(t) else t)
