"""Work on tables side by side, and keep one table's trouble from the others."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from airflow_provider_pglogical.threads import side_by_side

T = TypeVar("T")

_AT_ONCE = 8


def each_table(names: Iterable[str], work: Callable[[str], T]) -> dict[str, T | Exception]:
    """Each table's result, or the error that its work raised."""

    def attempt(name: str) -> tuple[str, T | Exception]:
        try:
            return name, work(name)
        except Exception as error:
            return name, error

    return dict(side_by_side(attempt, names, _AT_ONCE))
