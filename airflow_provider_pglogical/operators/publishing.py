"""What tasks leave for the status page and the gauges. None of it can fail a task."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from airflow.sdk import Context
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.exceptions import AirflowFailException, AirflowTaskTimeout
from airflow.sdk.log import redact  # type: ignore[attr-defined]

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.operators import metrics
from airflow_provider_pglogical.ui.link import FAILURE_KEY, STATUS_KEY, WINDOWS_KEY

if TYPE_CHECKING:
    from airflow_provider_pglogical.bound_pipeline import BoundPipeline

logger = logging.getLogger(__name__)

ERRORS = (Exception, AirflowTaskTimeout)  # Airflow's timeout is no `Exception`
_WINDOWS = 48
_CAUSE_LENGTH = 4000
_SECONDS_BETWEEN_UPDATES = 30.0


def status(context: Context, bound: "BoundPipeline") -> None:
    from airflow_provider_pglogical.steps import status as statuses

    with _harmless():
        present = statuses.status(bound)
        metrics.gauge_status(bound.pipeline, present)
        _push(context, STATUS_KEY, present)


def windows(context: Context, bound: "BoundPipeline") -> None:
    """These come from the log, so they outlive the XCom of a task that is cleared."""
    from airflow_provider_pglogical.steps import status as statuses

    with _harmless():
        if recent := statuses.windows(bound.log, _WINDOWS):
            name, at = bound.pipeline.name, recent[-1].captured_at
            _push(context, WINDOWS_KEY, {"pipeline": name, "at": at, "windows": recent})


def failure(context: Context, error: BaseException) -> None:
    with _harmless():
        if isinstance(error, AirflowTaskTimeout):
            message = "It ran for longer than its execution_timeout."
        elif isinstance(error, PglogicalError | AirflowFailException):
            message = str(error)
        else:
            message = f"{type(error).__name__}: {error}"
        _push(context, FAILURE_KEY, {"message": str(redact(message))[:_CAUSE_LENGTH]})


@contextlib.contextmanager
def status_meanwhile(context: Context, bound: "BoundPipeline") -> Iterator[None]:
    """Keep the status up to date during long work, in which no other task may run."""
    done = threading.Event()

    def update() -> None:
        while not done.wait(_SECONDS_BETWEEN_UPDATES):
            status(context, replace(bound))  # with a log of its own

    thread = threading.Thread(target=update, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(timeout=60)


def _push(context: Context, key: str, value: object) -> None:
    """Past any custom XCom backend, as Airflow stores a task's links: the page runs none."""
    task = context["ti"]
    BaseXCom.set(
        key,
        serialization.plain(value),
        dag_id=task.dag_id,
        run_id=task.run_id,
        task_id=task.task_id,
        map_index=-1 if task.map_index is None else task.map_index,
    )


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except ERRORS as error:
        logger.warning("The status page was not updated: %s: %s", type(error).__name__, error)
