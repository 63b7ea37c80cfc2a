"""A run's range as positions in the log, which are the same on every try."""

from dataclasses import dataclass
from datetime import UTC, datetime

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.edges import Edge
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError, TransientError
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.times import PrunedError, position_at, time_of
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.wording import moment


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
    if (found := position_at(log, edge)) is None:
        raise TransientError(
            f"No capture has begun since {edge.isoformat()}, so the range has no end yet. "
            "Run CaptureOperator before this task, or give this task retries. If a capture has "
            "run, see whether it warned that the source's clock is behind."
        )
    return found


def _present(run_start: datetime | None) -> datetime:
    return min(filter(None, [run_start, datetime.now(UTC)]))
