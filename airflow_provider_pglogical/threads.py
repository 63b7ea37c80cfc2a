"""Threads that an interrupt does not wait for.

`execution_timeout` and Ctrl-C raise in the main thread. The standard pool would then wait for its
threads, once as the block ends and again as the process does, however long they hang.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_background(work: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()
    _start(iter([(work, future)]))
    return future


def side_by_side(work: Callable[[T], R], items: Iterable[T], at_once: int) -> Iterator[R]:
    """The results in order. If the caller stops early, the items not yet begun never are."""
    calls: list[tuple[Callable[[], R], Future[R]]] = [(partial(work, i), Future()) for i in items]
    shared = iter(calls)
    try:
        for _ in calls[:at_once]:
            _start(shared)
        for _, future in calls:
            yield future.result()
    finally:
        for _, future in calls:
            future.cancel()


@contextlib.contextmanager
def meanwhile(work: Callable[[], object], *, every: float, join: float) -> Iterator[None]:
    """Call `work` on a thread `every` so many seconds, until it returns true or the block ends.

    The block's end waits at most `join` seconds for a call that is under way.
    """
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(every):
            if work():
                return

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(join)


def _start(calls: Iterator[tuple[Callable[[], R], Future[R]]]) -> None:
    def run() -> None:
        for work, future in calls:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
