"""Where the kernel's work runs: on Spark's executors, or in this process."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")
M = TypeVar("M")
R = TypeVar("R")


class Tasks(Protocol):
    """Runs a function on many items. The function and the items are pickled.

    A task may run twice, so nothing that it does may show until its result is used.
    """

    def each(self, items: Sequence[T], work: Callable[[T], R]) -> list[R]:
        """One task per item. The results are small, and come back in the items' order."""

    def shuffle(
        self,
        items: Sequence[T],
        produce: Callable[[T], Iterable[tuple[int, M]]],
        consume: Callable[[Iterable[M]], R],
        buckets: int,
    ) -> list[R]:
        """Each item produces messages for numbered buckets, and a task consumes whole buckets."""


class InProcess:
    """Runs the tasks one after another, right here. A task uses it for its own subtasks."""

    def each(self, items: Sequence[T], work: Callable[[T], R]) -> list[R]:
        return list(map(work, items))

    def shuffle(
        self,
        items: Sequence[T],
        produce: Callable[[T], Iterable[tuple[int, M]]],
        consume: Callable[[Iterable[M]], R],
        buckets: int,
    ) -> list[R]:
        if buckets == 1:  # so that no message waits in memory
            return [consume(message for item in items for _, message in produce(item))]
        messages: list[list[M]] = [[] for _ in range(buckets)]
        for item in items:
            for bucket, message in produce(item):
                messages[bucket].append(message)
        return list(map(consume, messages))


def packed(items: Iterable[T], size_of: Callable[[T], int], limit: float) -> list[list[T]]:
    """The items in their order, in groups that end as soon as they reach the limit."""
    groups: list[list[T]] = []
    size = limit
    for item in items:
        if size >= limit:
            groups.append([])
            size = 0
        groups[-1].append(item)
        size += size_of(item)
    return groups
