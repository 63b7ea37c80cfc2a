"""Where a window ends."""

from dataclasses import dataclass

import numpy as np

from airflow_provider_pglogical.protocol import arrays


@dataclass(frozen=True)
class Visibility:
    """Which transactions a snapshot does not see. Xids have 32 bits here, and wrap around."""

    xmax: int
    running: frozenset[int]

    @classmethod
    def parse(cls, snapshot: str) -> "Visibility":
        _, xmax, running = snapshot.split(":")
        return cls(int(xmax), frozenset(int(xid) % 2**32 for xid in running.split(",") if xid))

    def hides(self, xid: int) -> bool:
        return xid in self.running or (xid - self.xmax) % 2**32 < 2**31

    def hidden(self, xids: arrays.Ints) -> arrays.Mask:
        """`hides`, of many."""
        return np.isin(xids, list(self.running)) | ((xids - self.xmax) % 2**32 < 2**31)


@dataclass
class Window:
    """The transactions with `start <= commit_lsn < end`, while they are being read."""

    start: int
    end: int
    max_changes: int | None = None
    visibility: Visibility | None = None
    closed: bool = False  # every transaction below `end` has been seen
    held_back: bool = False  # closed at a commit that is not visible yet
    reached: int = 0  # the end of the last whole transaction

    def admits(self, lsn: int, xid: int | None = None) -> bool:
        """Both transports can overshoot. The first record beyond the end closes the window.

        So does a commit that the catalog was read without, as one that waits for a standby: the
        DDL in it would be missed.
        """
        if xid is not None and self.visibility and not self.closed and self.visibility.hides(xid):
            self.end, self.held_back = min(self.end, lsn), lsn < self.end
        self.closed |= lsn >= self.end
        return not self.closed

    def make_room(self, end_lsn: int, size: int) -> None:
        """Take in a WAL record with this much data, if it may have begun before the end.

        The server goes by where a record begins, and so would not send it for the next window.
        """
        headers = 256 + size // 32  # at most: its own, and those of the pages that it spans
        if not self.closed and end_lsn - size - headers < self.end:
            self.end = max(self.end, end_lsn)

    def reach(self, end_lsn: int) -> None:
        self.reached = max(self.reached, end_lsn)
        self.admits(end_lsn)

    def close_early(self) -> None:
        self.end, self.closed = max(self.start, min(self.end, self.reached)), True
