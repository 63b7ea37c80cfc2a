"""A slot's and a table's state in words, as the sensors, the command and the page all say it."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.wording import duration, moment, size

if TYPE_CHECKING:  # sensors import this module while a DAG is parsed
    from airflow_provider_pglogical.source.health import Health


class Progress(NamedTuple):
    """How far a sink's table is. What is not known is empty."""

    age: str
    complete_at: str
    watermark: str


def progress(watermark: Position | None, complete_at: datetime | None, now: datetime) -> Progress:
    age, time = (duration(now - complete_at), moment(complete_at)) if complete_at else ("", "")
    return Progress(age, time, str(watermark.lsn) if watermark else "")


def freshness(table: str, sink: str, reached: Progress, target: object) -> str:
    state = f"has the watermark {reached.watermark}" if reached.watermark else "is not loaded yet"
    if reached.age:
        state = f"is complete up to {reached.complete_at}, {reached.age} ago, and {state}"
    wanted = moment(target) if isinstance(target, datetime) else target
    return f"{table} in {sink} {state} (target: {wanted})."


def lag(slot: str, lag_bytes: int, limit: int | None) -> str:
    return f"Slot {slot} lags by {size(lag_bytes)} of WAL{_threshold('lag_bytes', limit)}."


def oldest_change(age: timedelta | None, limit: timedelta) -> str:
    state = "No change waits" if age is None else f"Its oldest change is {duration(age)} old"
    return f"{state} (threshold age: {duration(limit)})."


def retained(slot: "Health") -> str:
    return size(slot.retained_bytes or 0)


def headroom(slot: "Health") -> str:
    """The server reports less than nothing until the checkpoint that gives the slot up."""
    return "no limit" if slot.headroom_bytes is None else size(max(0, slot.headroom_bytes))


def health(slot: "Health", max_retained: int | None, min_headroom: int | None) -> str:
    return slot.detail or (
        f"Slot {slot.name} retains {retained(slot)} of WAL"
        f"{_threshold('max_retained_bytes', max_retained)}. "
        f"Headroom: {headroom(slot)}{_threshold('min_headroom_bytes', min_headroom)}."
    )


def troubles(slot: "Health", max_retained: int | None, min_headroom: int | None) -> list[str]:
    """A sentence for each way in which a slot is unwell, or past a threshold."""
    found, left = [slot.detail] if slot.detail else [], slot.headroom_bytes
    if max_retained is not None and (slot.retained_bytes or 0) > max_retained:
        found.append(f"Slot {slot.name} retains {retained(slot)} of WAL.")
    if min_headroom is not None and left is not None and left < min_headroom:
        found.append(f"Slot {slot.name} will be lost after {headroom(slot)} more of WAL.")
    if found and slot.pinned_by:
        found.append(f"Its restart_lsn cannot pass {slot.pinned_by}.")
    return found


def _threshold(name: str, count: int | None) -> str:
    return "" if count is None else f" (threshold {name}: {size(count)})"
