"""Run a job on a standing Spark Connect server. This process is its driver."""

import tempfile
from concurrent.futures import wait
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.hooks.spark_connect import SparkConnectHook
from airflow.sdk import Connection

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError, TransientError
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan.job_specs import Secrets, log_uri_of
from airflow_provider_pglogical.spark.launchers import dependencies, installation
from airflow_provider_pglogical.spark.launchers.connect_sessions import Lease
from airflow_provider_pglogical.threads import in_background

_PREPARED = "spark.pglogical.prepared"


class _ConnectHook(SparkConnectHook):
    """The Spark provider's hook, with its connection ready-made."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.conn_id)
        self._given = connection

    def get_connection(self, conn_id: str) -> Connection:  # type: ignore[override]
        return self._given


class ConnectLauncher:
    """Runs each job on a Spark Connect server."""

    remote = True

    def __init__(self, pipeline: Pipeline, connection: Connection) -> None:
        self._pipeline, self._connection = pipeline, connection
        self._lease: Lease | None = None

    def check(self) -> None:
        """Java and the JARs are the server's business."""
        if problem := installation.mixed_pyspark():
            raise ConfigurationError(problem)

    def launch(self, job_uri: str, secrets: Secrets, sink: Sink | None) -> None:
        self.check()
        from pyspark.errors import PySparkException

        from airflow_provider_pglogical.spark import job

        url = _ConnectHook(self._connection).get_connection_url()
        log, conf = Log(secrets.store(log_uri_of(job_uri))), {**self._pipeline.spark.conf}
        # The date keeps a session from growing for ever.
        fixed = [dependencies.digest(), conf, sink, datetime.now(UTC).toordinal()]
        name = sink.name if sink else None
        self._lease = lease = Lease(url, log, name, fixed, [secrets.catalog, secrets.storage])
        try:
            session = lease.take()
            if not session.conf.get(_PREPARED, None):
                _prepare(session, conf)
            if job.run(session, job_uri, secrets):
                lease.pass_on(keeps_keys=bool(session.conf.get(f"spark.sql.catalog.{name}", None)))
        except PySparkException as error:
            raise TransientError(
                f"Spark Connect ({self._connection.conn_id}) failed: {str(error).splitlines()[0]} "
                "Check that the server is up, and retry."
            ) from None
        finally:
            self.kill()

    def kill(self) -> None:
        """A server that hangs is not waited for."""
        if self._lease:
            wait([in_background(self._lease.end)], timeout=10)


def _prepare(session: Any, conf: dict[str, str]) -> None:
    for key, value in conf.items():
        if session.conf.isModifiable(key):
            session.conf.set(key, value)
    with tempfile.TemporaryDirectory(prefix="pglogical-") as folder:
        session.addArtifacts(str(dependencies.zipped(Path(folder))), pyfile=True)
    session.conf.set(_PREPARED, "true")
