"""The one entry point of all Spark jobs: `spark-submit main.py JOB_URI`."""

import logging
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.sql import SparkSession

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan import job_specs, job_warnings
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.instructions import JobFolder
from airflow_provider_pglogical.sinks.iceberg import jars
from airflow_provider_pglogical.sinks.interface import SinkWriter
from airflow_provider_pglogical.spark import compact, erase, proof, rebase, session, verify
from airflow_provider_pglogical.spark.apply import Apply
from airflow_provider_pglogical.spark.continuous import ContinuousApply
from airflow_provider_pglogical.spark.tasks import SparkTasks
from airflow_provider_pglogical.spark.writers import open_writer

logger = logging.getLogger("airflow_provider_pglogical")

_JOB_ARGUMENT = re.compile(r"(?:--[\w-]+=)?(.+/jobs/[^/]+/job\.json)", re.DOTALL)


def run(spark: SparkSession, job_uri: str, secrets: job_specs.Secrets) -> bool:
    """Run the job, write its result beside it, and say whether all went well."""
    return run_on(lambda: SparkTasks(session.configured(spark)), job_uri, secrets)


def run_on(open_tasks: Callable[[], Tasks], job_uri: str, secrets: job_specs.Secrets) -> bool:
    log_uri = job_specs.log_uri_of(job_uri)
    log, path = Log(secrets.store(log_uri)), job_uri.removeprefix(f"{log_uri}/")
    description = log.read(job_specs.Description, path) if log_uri else None
    if description is None:
        raise ConfigurationError(
            f"There is no job at {job_uri}. Spark must reach the log by the same URI as Airflow."
        )
    value, failed = None, None
    with job_warnings.collected() as warnings:
        try:
            value = _dispatch(open_tasks(), log, path.rpartition("/")[0], description.job, secrets)
        except Exception as error:
            failed = failure(error)
    log.put(job_specs.result_path(path), job_specs.Result(value, failed, tuple(warnings)))
    return not (failed or getattr(value, "failures", None))


def _dispatch(
    tasks: Tasks, log: Log, folder: str, job: job_specs.Job, secrets: job_specs.Secrets
) -> Any:
    def writer_of(sink: Sink) -> SinkWriter:
        return open_writer(tasks, log, sink, secrets)

    match job:
        case job_specs.SnapshotJob():
            copying = replace(job.copying, hash_key=secrets.hash_key)
            copy = partial(copying.copy, secrets.database(job.conn_id), log.store)
            groups = packed(job.ranges, lambda _: 1, len(job.ranges) / job.connections)
            return [
                each for own in tasks.each(groups, lambda g: list(map(copy, g))) for each in own
            ]
        case job_specs.RebaseJob():
            return rebase.run(tasks, log, job, secrets.hash_key)
        case job_specs.ProofJob():
            return proof.run(tasks, log, job, secrets.hash_key)
        case job_specs.ApplyJob():
            with writer_of(job.sink) as writer:
                return Apply(tasks, log, job, writer, secrets.hash_key).run()
        case job_specs.ContinuousJob():
            return ContinuousApply(tasks, JobFolder(log, folder), job, secrets).run()
        case job_specs.SearchJob():
            with writer_of(job.sink) as writer:
                return erase.search(tasks, log, job, writer, secrets)
        case job_specs.EraseJob():
            with writer_of(job.sink) as writer:
                return erase.run(tasks, log, job, writer, secrets.hash_key)
        case job_specs.CompactJob():
            with writer_of(job.sink) as writer:
                return compact.run(log, job, writer)
        case job_specs.VerifyJob():
            with writer_of(job.apply.sink) as writer:
                return verify.run(tasks, log, job, writer, secrets.hash_key)


def main(job_uri: str) -> int:
    logging.basicConfig(stream=sys.stdout, format="pglogical: %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    spark = SparkSession.builder.getOrCreate()
    try:
        text = spark.conf.get(job_specs.SECRETS_CONF, None) or os.environ.get(
            job_specs.SECRETS_VARIABLE, "{}"
        )
        return 0 if run(spark, job_uri, serialization.loads(job_specs.Secrets, text)) else 1
    except jars.JarsNeeded:
        logger.info(jars.STARTING_AGAIN)
        return 1
    finally:
        spark.stop()


def script(arguments: list[str]) -> None:
    """Run the job that one of the arguments names. Glue, for one, adds many of its own."""
    uris = [found[1] for each in arguments if (found := _JOB_ARGUMENT.fullmatch(each))]
    if not uris:
        sys.exit("No argument names a job. Pass the job's URI, which ends in /job.json.")
    if status := main(uris[0]):  # Glue and Databricks take any SystemExit for a failure
        sys.exit(status)
