"""The start or the end of a range, as users type it."""

import re
from datetime import datetime
from typing import cast

import pendulum

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.protocol.lsn import LSN, Position

Edge = Position | LSN | datetime | None

_POSITION = re.compile(r"(\d+:)?[0-9a-f]{1,8}/[0-9a-f]{1,8}", re.IGNORECASE)
# Times as Airflow, psql and the status page show them, which ISO 8601 spells more strictly.
_TIME = re.compile(
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"
    r"(?:(?:T|,?\s+)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)?)?"
    r"\s*(?:Z|UTC|GMT)?\s*(?P<offset>[-+]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_COMPACT_TIME = re.compile(r"\d{8}(T[\d.:+Z-]+)?")  # as Airflow's `ts_nodash`
_YEAR_LAST = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d{2,4}\b")
_DAY, _MONTH, _YEAR = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])", r"(19|20)\d\d"
_PART_OF_A_DATE = re.compile(f"{_MONTH}/({_DAY}|{_YEAR})|({_DAY}|{_YEAR})/{_MONTH}")


def parse_edge(value: object, field: str = "The range's edge") -> Edge:
    """A position, an LSN, or a time, which is UTC unless it says otherwise."""
    if value is None or not (text := str(value).strip()):
        return None
    if _PART_OF_A_DATE.fullmatch(text):
        high, low = text.split("/")
        raise ConfigurationError(
            f"{field} is {text!r}, which could be a date or an LSN. Write a whole date, such as "
            f"2026-01-31, or the LSN as {high}/{low:0>8}."
        )
    if position := _POSITION.fullmatch(text):
        return (Position if position[1] else LSN).parse(text)
    try:
        return cast(datetime, pendulum.parse(_as_iso(text)))
    except ValueError:
        cause = "is neither an LSN nor a time"
        if _YEAR_LAST.match(text):
            cause = "lacks the year at its start, so day and month could be mixed up"
        raise ConfigurationError(
            f"{field} is {text!r}, which {cause}. Write a time such as 2026-01-31 12:00, "
            "2026/01/31 12:00:00 UTC or 2026-01-31T13:00+01:00, or an LSN such as 0/16B3748."
        ) from None


def _as_iso(text: str) -> str:
    """Left alone, pendulum would guess a date for "12:00", and leniently take CET for UTC."""
    if _COMPACT_TIME.fullmatch(text):
        return text
    if (parts := _TIME.fullmatch(text)) is None:
        raise ValueError(text)
    month, day, hour = (int(parts[name] or 0) for name in ("month", "day", "hour"))
    clock = f"{hour:02}{parts['rest'] or ':00'}{parts['offset'] or ''}"
    return f"{parts['year']}-{month:02}-{day:02}T{clock}"
