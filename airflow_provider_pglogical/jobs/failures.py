"""Keep one table's trouble from the others, and put it in a form that a result can carry."""

import logging
import re
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.jobs.description import Failure

logger = logging.getLogger(__name__)
T = TypeVar("T")

_TABLES_AT_ONCE = 8


def each_table(names: Iterable[str], work: Callable[[str], T]) -> dict[str, T | Exception]:
    """Work on tables side by side."""

    def attempt(name: str) -> tuple[str, T | Exception]:
        try:
            return name, work(name)
        except Exception as error:
            return name, error

    with ThreadPoolExecutor(_TABLES_AT_ONCE) as pool:
        return dict(pool.map(attempt, names))


def failure(error: Exception) -> Failure:
    if isinstance(error, PglogicalError):
        return Failure(str(error), isinstance(error, TransientError))
    text = str(error).strip()
    # One of ours that was raised on an executor comes back inside Spark's traceback.
    if ours := re.findall(r"^airflow_provider_pglogical\.[\w.]+\.(\w+Error): (.+)", text, re.M):
        return Failure(ours[-1][1], transient=ours[-1][0] == TransientError.__name__)
    logger.error("Unexpected error:\n%s", "".join(traceback.format_exception(error))[:6000])
    lines = [
        line for line in text.splitlines() if line.strip() and not line.startswith(("\t", "  "))
    ]
    found = " ".join(lines[:3])[:1000]
    advice = "The job's output has the details. Check that Spark and the sink are well, and retry."
    return Failure(f"{type(error).__name__}: {found} {advice}", transient=True)
