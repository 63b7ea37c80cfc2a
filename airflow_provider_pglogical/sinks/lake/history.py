"""How much of its past a lake table keeps, unless its own properties name a period."""

import time

RATIO = "pglogical.history.max-size-ratio"  # to the table, of the files that only its past needs
READER_SECONDS = 600.0  # a query has this long to read the version that it began with
ALWAYS_KEPT = 24  # versions, whatever they weigh
RECENT = 100  # versions, however close together they are
_MIN_BYTES = 4 << 20


def now() -> int:
    """In milliseconds, as both formats date their versions."""
    return time.time_ns() // 1_000_000


def oldest_reader() -> float:
    """When the oldest query began that must not lose its files."""
    return now() - READER_SECONDS * 1000


def is_dense(millis: float, commits: int) -> bool:
    """Whether commits came less than a minute apart, as in a continuous run."""
    return millis < commits * READER_SECONDS * 100


def room(ratio: str | None, table_bytes: int) -> float:
    """For the files that only its past needs."""
    return max(float(ratio) * table_bytes, _MIN_BYTES) if ratio else float("inf")
