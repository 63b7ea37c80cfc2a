"""Run one job. Its description and its result go through the log, as a driver may be far away."""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from airflow_provider_pglogical.config.connections import Connections
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import TransientError, raise_all
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan import job_specs, job_warnings
from airflow_provider_pglogical.plan.credentials import CredentialRefresh
from airflow_provider_pglogical.plan.job_specs import Job, Secrets
from airflow_provider_pglogical.spark.launchers.launcher import Launcher

logger = logging.getLogger(__name__)


def run_job(
    job: Job,
    sink: Sink | None,
    secrets: Secrets,
    log: Log,
    launcher: Launcher,
    connections: Connections,
) -> Any:
    """Return the job's report as plain data, or raise its failure."""
    folder = f"jobs/{uuid.uuid4().hex}"
    path, crash = f"{folder}/job.json", None
    log.put(path, job_specs.Description(job))
    try:
        try:
            with (
                job_warnings.collected() as logged,
                _refreshing(secrets, log, folder, connections) as refreshable,
            ):
                launcher.launch(f"{log.store.uri}/{path}", refreshable, sink)
        except Exception as error:  # a job that has failed may still have said why
            crash = error
        result = log.read(job_specs.Result, job_specs.result_path(path))
    finally:
        log.store.delete_folder(folder)
    if result is None:
        raise crash or TransientError("Spark ended without a result. See its output, and retry.")
    for warning in result.warnings:
        if warning not in logged:
            logger.warning("%s", warning)
    if result.failure:
        raise_all([result.failure.message], transient=result.failure.transient)
    return result.value


@contextlib.contextmanager
def _refreshing(
    secrets: Secrets, log: Log, folder: str, connections: Connections
) -> Iterator[Secrets]:
    """Give a job newer database logins, whenever it asks."""
    if not secrets.databases:
        yield secrets
        return
    refresh = CredentialRefresh.new(log.store.uri, folder)
    with refresh.answering(
        log.store, lambda: {each: connections.postgres(each) for each in secrets.databases}
    ):
        yield replace(secrets, refresh=refresh)
