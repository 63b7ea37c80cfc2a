"""The kernel's side of one commit: from the log and the stored rows to staged edits."""

import abc
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from airflow_provider_pglogical.kernel.counts import Counts
from airflow_provider_pglogical.kernel.edit import Edit, StoredRows
from airflow_provider_pglogical.kernel.tasks import InProcess, Tasks

R = TypeVar("R")
Stage = Callable[[Iterable[Edit]], Any]  # takes one task's edits; it can be pickled
ONE_TASK_BYTES = 64 << 20


class Outcome(NamedTuple):
    staged: list[Any]  # what each call of the `Stage` returned
    counts: Counts
    latest: datetime | None = None  # of a history table's times, if that has moved


class Work(abc.ABC):
    """What is to be done to one table. It can be pickled."""

    replace: bool  # its edits add all the table's rows
    reads_stored: bool = False

    @property
    def size(self) -> int:
        """How much of the log it reads, in bytes, uncompressed."""
        return 0

    def fits_one_task(self, stored: StoredRows) -> bool:
        """Whether it reads few enough of these rows."""
        return stored.size <= ONE_TASK_BYTES // 2

    @abc.abstractmethod
    def run(
        self, stored: StoredRows | None, stage: Stage, tasks: Tasks, *, spread: bool
    ) -> Outcome:
        """It is given the table's rows if it `reads_stored`. With `spread`, it makes many tasks."""


def run_alone(tasks: Tasks, size: int, work: Callable[[Tasks, bool], R]) -> R:
    """Give work of this size one task, or else tell it to spread over many."""
    if size > ONE_TASK_BYTES:
        return work(tasks, True)
    return tasks.each([InProcess()], lambda own: work(own, False))[0]
