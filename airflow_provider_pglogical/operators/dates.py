"""The times that a run covers."""

from datetime import UTC, datetime
from typing import Any

from airflow.sdk import Context

from airflow_provider_pglogical.hooks.timetables import previous_tick


def interval(context: Context) -> tuple[datetime | None, datetime | None]:
    """A run's start and end. One whose data interval has no width starts at the previous tick."""
    start = context.get("data_interval_start")
    end = (
        context.get("data_interval_end")
        or context.get("logical_date")
        or getattr(context["dag_run"], "partition_date", None)  # from Airflow 3.3 on
    )
    if end is None or (start is not None and start < end):
        return start, end
    return previous_tick(context["dag"].timetable, end), end


def pinned_at(context: Context) -> datetime | None:
    """When this run's code was the newest, if it is pinned to a version of its DAG bundle.

    Airflow has no public API for this. `tests/test_private_apis.py` pins what is used instead.
    """
    run, instance, bundle = context["dag_run"], context["ti"], _bundle(context)
    if not (bundle and bundle.version):
        return None
    # A backfill's `run_after` is long past, but its code is that of the moment when it was made.
    # So is each task's id, a UUIDv7, until the task is retried, cleared or mapped.
    as_made = not run.clear_number and instance.try_number == 1 and instance.map_index in (-1, None)
    if run.run_type == "backfill" and as_made:
        return datetime.fromtimestamp((instance.id.int >> 80) / 1000, UTC)
    return run.run_after


def is_test(context: Context) -> bool:
    """Whether this is `airflow dags test`, which runs one task at a time."""
    return _bundle(context) is None


def _bundle(context: Context) -> Any:
    return getattr(context["ti"], "bundle_instance", None)
