"""What a task tells the status page, the gauges and OpenLineage. None of it can fail the task."""

import contextlib
import importlib.util
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from airflow.sdk import Context
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.exceptions import AirflowTaskTimeout
from airflow.sdk.log import redact  # type: ignore[attr-defined]

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log.leases import RunLease
from airflow_provider_pglogical.operators import metrics
from airflow_provider_pglogical.steps import status as statuses
from airflow_provider_pglogical.threads import meanwhile
from airflow_provider_pglogical.ui.link import FAILURE_KEY, STATUS_KEY, WINDOWS_KEY

logger = logging.getLogger(__name__)

ERRORS = (Exception, AirflowTaskTimeout)  # Airflow's timeout is no `Exception`
_WINDOWS = 48
_CAUSE_LENGTH = 4000
_SECONDS_BETWEEN_UPDATES = 30.0
_SECONDS_BETWEEN_LIVE_UPDATES = 5.0
_LIVE_SHARE = 0.1  # of the time, which the status of very many tables would exceed


def status(
    context: Context, bound: BoundPipeline, *, windows: bool = False, live: bool = False
) -> None:
    with _only_logged():
        present = statuses.status(bound)
        _gauge(bound.pipeline, present)
        if live:  # or else capture tells what it was beforehand
            metrics.gauge(bound.pipeline, "slot.lag_bytes", present.slot.lag_bytes)
        _push(context, STATUS_KEY, present)
    with _only_logged():
        # These come from the log, so they outlive the XCom of a task that is cleared.
        if windows and (recent := statuses.windows(bound.log, _WINDOWS)):
            name, at = bound.pipeline.name, recent[-1].captured_at
            _push(context, WINDOWS_KEY, {"pipeline": name, "at": at, "windows": recent})


def status_meanwhile(
    context: Context, bound: BoundPipeline
) -> contextlib.AbstractContextManager[None]:
    """Keep the status up to date during long work, in which no other task may run."""
    # A copy opens the log anew, so that the two threads share none.
    return meanwhile(
        lambda: status(context, replace(bound)), every=_SECONDS_BETWEEN_UPDATES, join=60
    )


@contextlib.contextmanager
def live_status(context: Context, bound: BoundPipeline, run_at: datetime) -> Iterator[None]:
    """Keep the status up to date in a continuous run. Of all its tasks, one at a time does."""
    own, due = replace(bound), 0.0

    def update() -> None:
        nonlocal due
        with _only_logged():
            if lease.take() and time.monotonic() >= due:
                began = time.monotonic()
                status(context, own, windows=True, live=True)
                cost = (time.monotonic() - began) / _LIVE_SHARE
                due = time.monotonic() + min(cost, _SECONDS_BETWEEN_UPDATES)

    with (
        RunLease(own.log, "status", run_at) as lease,
        meanwhile(update, every=_SECONDS_BETWEEN_LIVE_UPDATES, join=1),
    ):
        yield


def failure(context: Context, error: BaseException) -> None:
    if isinstance(error, AirflowTaskTimeout):
        message = "It ran for longer than its execution_timeout."
    elif isinstance(error, PglogicalError):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}"
    with _only_logged():
        _push(context, FAILURE_KEY, {"message": str(redact(message))[:_CAUSE_LENGTH]})


def lineage(bound: BoundPipeline, step: str, sink: str | None, report: object) -> Any:
    """A step's `OperatorLineage`, or None if OpenLineage is not in use.

    Its provider asks in a fork, with little time, so the task works this out beforehand.
    """
    if importlib.util.find_spec("airflow.providers.openlineage"):
        with _only_logged("This task reports no lineage"):
            from airflow.providers.openlineage import conf

            if not conf.is_disabled():
                from airflow_provider_pglogical.operators.lineage import of_step

                return of_step(bound, step, sink, report)
    return None


def _gauge(pipeline: Pipeline, status: statuses.Status) -> None:
    metrics.gauge(pipeline, "slot.retained_bytes", status.slot.retained_bytes)
    metrics.gauge(pipeline, "stopped_tables", sum(t.state == "stopped" for t in status.tables))
    metrics.gauge(pipeline, "failed_sinks", len(status.failed_sinks))
    if status.complete_at:
        age = status.at - status.complete_at
        metrics.gauge(pipeline, "age_seconds", int(age.total_seconds()))
    for table in status.tables:
        name = ".".join(map(metrics.escaped, TableName.parse(table.table)))
        metrics.gauge(pipeline, f"table.{table.sink}.{name}.age_seconds", table.age_seconds)


def _push(context: Context, key: str, value: object) -> None:
    """Store an XCom without any custom backend, as Airflow does for links: the page runs none."""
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
def _only_logged(consequence: str = "The status page was not updated") -> Iterator[None]:
    try:
        yield
    except ERRORS as error:
        logger.warning("%s: %s: %s", consequence, type(error).__name__, error)
