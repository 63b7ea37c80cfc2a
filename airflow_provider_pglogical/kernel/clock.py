"""The times that events get in a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

from airflow_provider_pglogical.kernel import events
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.plan.plan import Removal
from airflow_provider_pglogical.protocol.arrays import Ints

_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


@dataclass(frozen=True)
class Clock:
    """Commit times can go back where LSNs go forward, but a history table's times must not."""

    removal_times: Ints
    latest: datetime | None = None  # of all times in a history table
    # The commits whose times are to be later than they say: their LSNs in order, and those times.
    delayed: tuple[Ints, Ints] | None = None

    @staticmethod
    def commits_of(columns: Columns) -> Ints:
        """A row per commit of these changes, with its LSN and its time."""
        lsns, times = (columns[name].to_numpy() for name in (events.LSN, events.TIME))
        first = np.flatnonzero(np.diff(lsns, prepend=-1))
        return np.stack([lsns[first], times[first]], 1)

    @classmethod
    def as_committed(cls, removals: Sequence[Removal]) -> "Clock":
        return cls(np.array([microseconds(each.time) for each in removals], np.int64))

    @classmethod
    def monotonic(
        cls, removals: Sequence[Removal], commits: Sequence[Ints], latest: datetime | None
    ) -> "Clock":
        """No time is earlier than `latest`, or than that of a lower LSN."""
        own = np.array([(each.lsn, microseconds(each.time)) for each in removals], np.int64)
        lsns, times = np.concatenate([*commits, own.reshape(-1, 2)]).T
        least, count = microseconds(latest or _EPOCH), len(lsns) - len(removals)
        order, held = np.argsort(lsns, kind="stable"), np.empty_like(times)
        held[order] = np.maximum.accumulate(times[order]).clip(min=least)
        if removals and removals[-1].operation == "missing":
            # Its LSN may be that of an earlier version too, so its time must not be.
            held[-1] = max(held[-1], held[:-1].max(initial=least) + 1)
        late = np.flatnonzero(held[:count] > times[:count])
        late_lsns, first = np.unique(lsns[late], return_index=True)
        newest = _EPOCH + int(held.max(initial=least)) * _MICROSECOND
        return cls(held[count:], newest, (late_lsns, held[late[first]]))

    def times(self, lsns: Ints, committed: Ints) -> Ints:
        if self.delayed is None:
            return committed
        late, times = np.isin(lsns, self.delayed[0]), committed.copy()
        times[late] = self.delayed[1][self.delayed[0].searchsorted(lsns[late])]
        return times


def microseconds(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND
