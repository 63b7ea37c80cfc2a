"""A run's range: the same on every try."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError, TransientError
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.cuts import PrunedError, cut
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.times import time_of
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.wording import moment

Edge = Position | LSN | datetime | None

_POSITION = re.compile(r"(\d+:)?[0-9a-f]{1,8}/[0-9a-f]{1,8}", re.IGNORECASE)
# Times as Airflow, psql and the status page show them, which ISO 8601 spells more strictly.
_TIME = re.compile(
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"
    r"(?:(?:T|,?\s+)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?))?"
    r"\s*(?:Z|UTC|GMT)?\s*(?P<offset>[-+]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_YEAR_LAST = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d{2,4}\b")
_DAY, _MONTH, _YEAR = r"(0?[1-9]|[12]\d|3[01])", r"(0?[1-9]|1[0-2])", r"(19|20)\d\d"
_PART_OF_A_DATE = re.compile(f"{_MONTH}/({_DAY}|{_YEAR})|({_DAY}|{_YEAR})/{_MONTH}")


@dataclass(frozen=True)
class Range:
    """A request's start and end, as positions. It is stored, so that every try gets the same."""

    start: Position
    end: Position


@dataclass(frozen=True)
class Request:
    """What a run asks of an apply step, with its start and end as the user gave them."""

    start: Edge = None
    end: Edge = None
    tables: tuple[str, ...] = ()
    repair: bool = False
    run: str | None = None  # names the run, so that its later tries find its range
    run_start: datetime | None = None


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
        time = datetime.fromisoformat(_as_iso(text))
    except ValueError:
        cause = "is neither an LSN nor a time"
        if _YEAR_LAST.match(text):
            cause = "lacks the year at its start, so day and month could be mixed up"
        raise ConfigurationError(
            f"{field} is {text!r}, which {cause}. Write a time such as 2026-01-31 12:00, "
            "2026/01/31 12:00:00 UTC or 2026-01-31T13:00+01:00, or an LSN such as 0/16B3748."
        ) from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _as_iso(text: str) -> str:
    if (parts := _TIME.fullmatch(text)) is None:
        return text
    month, day, hour = (int(parts[name] or 0) for name in ("month", "day", "hour"))
    clock = f"{hour:02}{parts['rest'] or ':00'}{parts['offset'] or ''}"
    return f"{parts['year']}-{month:02}-{day:02}T{clock}"


def require_repairable(
    start: Edge, end: Edge, now: datetime | None = None, field: str = "range_start"
) -> None:
    """Raise for a repair of a period in which nothing can have happened."""
    now = _present(now)
    if isinstance(start, datetime) and start > now:
        raise ConfigurationError(
            f"{field} is {moment(start)}, but this run began at {moment(now)}, so there is "
            "nothing to repair. Times are UTC unless they have an offset, such as +01:00."
        )
    if isinstance(start, datetime) and isinstance(end, datetime) and start > end:
        raise ConfigurationError(
            f"{field} is {moment(start)}, after range_end at {moment(end)}. Swap the two."
        )


def purpose(log: Log, request: Request, start: Position, end: Position) -> str:
    """What an apply step is about to do, in times, for its log."""
    head, floor = log.head(), log.segment(log.floor())

    def when(edge: Edge, place: Position) -> str:
        if isinstance(edge, datetime) and edge <= head.reached:
            return f"{moment(edge)} (LSN {place.lsn})"
        time = time_of(log, head, floor, place)
        about = "" if place == head.end else "about "
        return f"{about}{moment(time)} (LSN {place.lsn})" if time else f"LSN {place.lsn}"

    until = when(request.end, end)
    if not request.repair:
        return f"applying the changes up to {until}"
    if request.start is None:
        return f"loading whole tables from the log, up to {until}"
    return f"repairing the changes from {when(request.start, start)} to {until}"


def resolve(log: Log, sink: Sink, request: Request) -> Range:
    path = f"runs/{serialization.digest([request.run, sink.name, request.start, request.end])}.json"
    resolved = log.read_replaceable(Range, path) if request.run else None
    if resolved is None:
        resolved = _range(log, sink, request)
        resolved = log.create_or_read(path, resolved) if request.run else resolved
    floor = log.segment(log.floor())
    if (
        request.repair
        and request.start
        and floor.number
        and resolved.start < min(resolved.end, floor.end)
    ):
        raise PrunedError(request.start, floor)
    return resolved


def _range(log: Log, sink: Sink, request: Request) -> Range:
    now = request.run_start
    if request.repair:
        require_repairable(request.start, request.end, now)
    end = position(log, request.end, now)
    if request.start is None:
        marks = receipts.read(log, sink).watermarks.values()
        return Range(min(end, max((m.position for m in marks), default=log.segment(0).end)), end)
    try:
        start = position(log, request.start, now)
    except PrunedError:
        if request.repair:
            raise
        start = min(end, log.segment(log.floor()).end)  # only a repair needs to look back
    if start > end:
        raise ConfigurationError(
            f"The range starts at {request.start}, after its end at {end.lsn}. Swap the two."
        )
    return Range(start, end)


def placed(edge: LSN | Position, head: Position) -> Position:
    """The edge as a position. A bare LSN lies in the present epoch."""
    return edge if isinstance(edge, Position) else head.at(edge)


def position(log: Log, edge: Edge, now: datetime | None = None) -> Position:
    """The position of an edge. No edge, or a time after `now`, stands for the head."""
    head = log.head().end
    if isinstance(edge, LSN | Position):
        if (place := placed(edge, head)) > head:
            raise ConfigurationError(
                f"{edge} is beyond the log's head at {head.lsn} in epoch {head.epoch}. "
                "Choose an LSN up to that."
            )
        return place
    if edge is None or edge > _present(now):
        return head
    if (cut_position := cut(log, edge)) is None:
        raise TransientError(
            f"No capture has begun since {edge.isoformat()}, so the range has no end yet. "
            "Run CaptureOperator before this task, or give this task retries. If a capture has "
            "run, see whether it warned that the source's clock is behind."
        )
    return cut_position


def _present(run_start: datetime | None) -> datetime:
    return min(filter(None, [run_start, datetime.now(UTC)]))
