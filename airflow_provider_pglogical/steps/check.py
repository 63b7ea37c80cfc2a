"""The `check` command: list every problem of a pipeline at once, and change nothing."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.postgres.connection import scalar
from airflow_provider_pglogical.sinks.access import access_to
from airflow_provider_pglogical.steps import setup, type_checks

logger = logging.getLogger(__name__)


def check(bound: BoundPipeline) -> list[str]:
    pipeline, problems = bound.pipeline, list[str]()
    parts: list[Callable[[], Iterable[str] | None]] = [
        partial(setup.source_problems, bound),
        partial(type_checks.problems, bound),
        partial(_hash_key_problems, bound),
        partial(_standby_problems, bound),
        partial(_warn_of_settings, bound),
        partial(_folder_problems, "log_uri", pipeline.log_uri),
        *(partial(_sink_problems, bound, sink) for sink in pipeline.sinks),
        bound.check_spark,
    ]
    for part in parts:
        try:
            problems.extend(part() or ())
        except PglogicalError as error:
            problems.append(str(error))
    return list(dict.fromkeys(problems))  # several parts may fail for one connection


def _hash_key_problems(bound: BoundPipeline) -> None:
    bound.hash_key()


def _standby_problems(bound: BoundPipeline) -> Iterator[str]:
    """Runs go on without the setting, until the primary's vacuum costs them the slot."""
    query = "SELECT pg_is_in_recovery() AND NOT current_setting('hot_standby_feedback')::bool"
    with bound.source.connect() as connection:
        if scalar(connection, query):
            yield (
                "The source is a standby with hot_standby_feedback = off, so a vacuum on its "
                "primary will invalidate the slot. Have a DBA run this on the standby: "
                "ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();"
            )


def _warn_of_settings(bound: BoundPipeline) -> None:
    setting = "SELECT current_setting(%s, true)"
    with bound.source.connect() as connection:
        if (
            bound.pipeline.failover
            and scalar(connection, setting, "synchronized_standby_slots") == ""
        ):
            logger.warning(
                "failover is on, but synchronized_standby_slots is empty. So the log can get ahead "
                "of a standby, whose promotion is then a gap. Have a DBA put the standbys' "
                "physical slots in that setting."
            )
        if scalar(connection, setting, "max_slot_wal_keep_size") == "-1":
            logger.warning(
                "max_slot_wal_keep_size is unlimited, so the slot fills the source's disk with WAL "
                "while the DAG is paused or fails. Past a limit, the server gives up the slot "
                "instead. With a size that the disk has to spare, have a DBA run: "
                "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf();"
            )


def _sink_problems(bound: BoundPipeline, sink: Sink) -> Iterator[str]:
    if sink.location and not bound.launcher.remote:
        yield from _folder_problems(f"The warehouse of sink {sink.name}", sink.location)
    access = access_to(sink, bound.pipeline.log_uri, bound.sink_secrets(sink))
    yield from access.problems()
    access.check_catalog()


def _folder_problems(what: str, uri: str) -> Iterator[str]:
    if path := local_path(uri):
        nearest = next(filter(os.path.exists, [Path(path), *Path(path).parents]))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            yield (
                f"{what} is {path}, but {nearest} is not a folder that this user may write. "
                "Create it for Airflow's user, or choose another."
            )
