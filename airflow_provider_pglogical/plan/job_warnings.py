"""A job's warnings, which travel in its result: a driver's output may never reach the task."""

import contextlib
import logging
from collections.abc import Iterator

_MOST = 1000


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and len(self.messages) < _MOST:
            self.messages.append(record.getMessage())


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """The warnings that the provider logs in this process, while the block lasts."""
    ours, collector = logging.getLogger("airflow_provider_pglogical"), _Collector()
    ours.addHandler(collector)
    try:
        yield collector.messages
    finally:
        ours.removeHandler(collector)
