"""Airflow's metrics. Names hold the pipeline's, since plain StatsD has no tags."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from airflow.sdk.observability.stats import Stats

from airflow_provider_pglogical.config.pipeline import Pipeline


def gauge(pipeline: Pipeline, name: str, value: int | None) -> None:
    if value is not None:
        Stats.gauge(f"pglogical.{pipeline.name}.{name}", value)


def escaped(identifier: str) -> str:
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
