"""Looking along a DAG's schedule.

Airflow has no public API for this. `tests/test_private_apis.py` pins what is used instead.
"""

from datetime import UTC, datetime
from typing import Any

import pendulum

_BEFORE_ANY_LOG = datetime(2000, 1, 1, tzinfo=UTC)


def previous_tick(timetable: Any, time: datetime) -> datetime | None:
    """The schedule's last tick before this time. None for a timetable that cannot tell."""
    timetable = _of_time(timetable)
    if hasattr(timetable, "event_dates"):
        return max((date for date in timetable.event_dates if date < time), default=_BEFORE_ANY_LOG)
    ticks = (part._get_prev(pendulum.instance(time)) for part in _periodic_parts(timetable))
    return max(ticks, default=None)


def next_tick(timetable: Any, time: datetime) -> datetime | None:
    """The schedule's first tick after this time. None if it has none, or cannot tell."""
    timetable = _of_time(timetable)
    if hasattr(timetable, "event_dates"):
        return min((date for date in timetable.event_dates if date > time), default=None)
    ticks = (part._get_next(pendulum.instance(time)) for part in _periodic_parts(timetable))
    return min(ticks, default=None)


def _of_time(timetable: Any) -> Any:
    return getattr(timetable, "timetable", timetable)  # of a schedule by assets or time


def _periodic_parts(timetable: Any) -> list[Any]:
    from airflow.serialization.encoders import coerce_to_core_timetable

    core = coerce_to_core_timetable(timetable)
    return [part for part in getattr(core, "_timetables", [core]) if hasattr(part, "_get_prev")]
