"""Python's collector of cycles, tuned for a process that holds thousands of tables' metadata."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """By default, it goes through all that has been read of the log again and again, in vain."""
    before = gc.get_threshold()
    gc.set_threshold(20_000, 20, 20)
    try:
        yield
    finally:
        gc.set_threshold(*before)
