"""Run one job. Its description and its result go through the log, as a driver may be far away."""

import contextlib
import logging
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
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

# What a task does while its continuous job runs, given the job's folder and first secrets.
Directing = Callable[[str, Secrets], AbstractContextManager[None]]


def run_job(
    job: Job,
    sink: Sink | None,
    secrets: Secrets,
    log: Log,
    launcher: Launcher,
    connections: Connections,
    directing: Directing | None = None,
) -> Any:
    """Return the job's report as plain data, or raise its failure."""
    folder = f"jobs/{uuid.uuid4().hex}"
    path, crash = f"{folder}/job.json", None
    if secrets.databases or directing:
        secrets = replace(secrets, refresh=CredentialRefresh.new(log.store.uri, folder))
    log.put(path, job_specs.Description(job))
    try:
        try:
            with (
                job_warnings.collected() as logged,
                _answering_logins(secrets, log, connections),
                directing(folder, secrets) if directing else contextlib.nullcontext(),
            ):
                launcher.launch(f"{log.store.uri}/{path}", secrets, sink)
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


def _answering_logins(
    secrets: Secrets, log: Log, connections: Connections
) -> AbstractContextManager[None]:
    """Give a job newer database logins, whenever it asks."""
    if not (secrets.databases and secrets.refresh):
        return contextlib.nullcontext()
    return secrets.refresh.answering(
        log.store, lambda: {each: connections.postgres(each) for each in secrets.databases}
    )
