"""Where a window ends."""

from dataclasses import dataclass


@dataclass
class Window:
    """The transactions with `start <= commit_lsn < end`, while they are being read."""

    start: int
    end: int
    max_changes: int | None = None
    closed: bool = False  # every transaction below `end` has been seen
    reached: int = 0  # the end of the last whole transaction

    def admits(self, lsn: int) -> bool:
        """Both transports can overshoot. The first record beyond the end closes the window."""
        self.closed |= lsn >= self.end
        return not self.closed

    def reach(self, end_lsn: int) -> None:
        self.reached = max(self.reached, end_lsn)
        self.admits(end_lsn)

    def close_early(self) -> None:
        self.end, self.closed = max(self.start, min(self.end, self.reached)), True
