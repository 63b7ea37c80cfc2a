"""The `check` command: list every problem of a pipeline at once, and change nothing."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.locations import local_path
from airflow_provider_pglogical.planning.job_specs import Secrets
from airflow_provider_pglogical.postgres.connection import scalar
from airflow_provider_pglogical.sink import Sink
from airflow_provider_pglogical.steps import setup, type_checks
from airflow_provider_pglogical.steps.runtime import Runtime

logger = logging.getLogger(__name__)


def check(runtime: Runtime) -> list[str]:
    pipeline, problems = runtime.pipeline, list[str]()
    parts: list[Callable[[], Iterable[str] | None]] = [
        partial(setup.source_problems, runtime),
        partial(type_checks.problems, runtime),
        partial(_hash_key_problems, runtime),
        partial(_standby_problems, runtime),
        partial(_warn_of_settings, runtime),
        partial(_folder_problems, "log_uri", pipeline.log_uri),
        *(partial(_sink_problems, runtime, sink) for sink in pipeline.sinks),
        runtime.check_spark,
    ]
    for part in parts:
        try:
            problems.extend(part() or ())
        except PglogicalError as error:
            problems.append(str(error))
    return list(dict.fromkeys(problems))  # several parts may fail for one connection


def _hash_key_problems(runtime: Runtime) -> None:
    runtime.hash_key()


def _standby_problems(runtime: Runtime) -> Iterator[str]:
    """Runs go on without the setting, until the primary's vacuum costs them the slot."""
    query = "SELECT pg_is_in_recovery() AND NOT current_setting('hot_standby_feedback')::bool"
    with runtime.source.connect() as connection:
        if scalar(connection, query):
            yield (
                "The source is a standby with hot_standby_feedback = off, so a vacuum on its "
                "primary will invalidate the slot. Have a DBA run this on the standby: "
                "ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf();"
            )


def _warn_of_settings(runtime: Runtime) -> None:
    setting = "SELECT current_setting(%s, true)"
    with runtime.source.connect() as connection:
        if (
            runtime.pipeline.failover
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


def _sink_problems(runtime: Runtime, sink: Sink) -> Iterator[str]:
    yield from sink.problems(runtime.database)
    if sink.location and not runtime.launcher.remote:
        yield from _folder_problems(f"The warehouse of sink {sink.name}", sink.location)
    secrets = Secrets(
        storage=runtime.storage_options(),
        catalog=sink.secret_properties(runtime.connections.properties),
    )
    sink.check_catalog(runtime.pipeline.log_uri, secrets)


def _folder_problems(what: str, uri: str) -> Iterator[str]:
    if path := local_path(uri):
        nearest = next(filter(os.path.exists, [Path(path), *Path(path).parents]))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            yield (
                f"{what} is {path}, but {nearest} is not a folder that this user may write. "
                "Create it for Airflow's user, or choose another."
            )
