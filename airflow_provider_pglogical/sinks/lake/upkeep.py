"""What a writer does for a table between its own commits, where it is not in its own way."""

import contextlib
import logging
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.lake import history
from airflow_provider_pglogical.threads import in_background

logger = logging.getLogger(__name__)

MERGE_EVERY = 8  # commits
EXPIRE_EVERY = 32
_SWEEPS_AT_ONCE = 4


def is_due(commit: Commit, every: int) -> bool:
    """Tables that always commit together take turns, so that no batch is much slower."""
    number, turn = commit.watermark.commit, zlib.crc32(commit.layout.target.encode())
    return commit.compacts and number >= every and (number + turn) % every == 0


@contextlib.contextmanager
def attempting(target: str) -> Iterator[None]:
    """The commit has been made, and the next ones try again."""
    try:
        yield
    except Exception as error:
        logger.warning("The upkeep of %s is put off: %s", target, failure(error).message)


class Sweeps:
    """Deletes tables' unused files every few minutes. That is slow, so no commit waits for it."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, Future[None]]] = {}
        self._turn = threading.Semaphore(_SWEEPS_AT_ONCE)

    def is_due(self, target: str) -> bool:
        if target not in self._last:
            return True
        began, sweep = self._last[target]
        return sweep.done() and history.now() - began >= history.READER_SECONDS * 1000 / 4

    def start(self, target: str, delete: Callable[[], None]) -> None:
        def sweep() -> None:
            with self._turn, attempting(target):
                delete()

        self._last[target] = history.now(), in_background(sweep)

    def finish(self) -> None:
        wait(sweep for _, sweep in self._last.values())
