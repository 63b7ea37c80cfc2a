"""Airflow's metrics. Names hold the pipeline's, since plain StatsD has no tags."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from airflow.sdk.observability.stats import Stats

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline

if TYPE_CHECKING:
    from airflow_provider_pglogical.steps.status import Status


def gauge(pipeline: Pipeline, name: str, value: int | None) -> None:
    if value is not None:
        Stats.gauge(f"pglogical.{pipeline.name}.{name}", value)


def gauge_status(pipeline: Pipeline, status: "Status") -> None:
    gauge(pipeline, "slot.retained_bytes", status.slot.retained_bytes)
    if status.complete_at:
        gauge(pipeline, "age_seconds", int((status.at - status.complete_at).total_seconds()))
    for table in status.tables:
        if table.age_seconds is not None:
            name = ".".join(map(_escaped, TableName.parse(table.table)))
            gauge(pipeline, f"table.{table.sink}.{name}.age_seconds", table.age_seconds)


def _escaped(identifier: str) -> str:
    """Airflow drops a metric whose name has other characters."""
    return re.sub(r"[^A-Za-z0-9_]", lambda other: f"_x{ord(other[0]):02X}", identifier)


def count(pipeline: Pipeline, name: str, value: int) -> None:
    Stats.incr(f"pglogical.{pipeline.name}.{name}", count=value)


@contextmanager
def timed(pipeline: Pipeline, step: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    elapsed = timedelta(seconds=time.monotonic() - began)
    Stats.timing(f"pglogical.{pipeline.name}.{step}.duration", elapsed)
