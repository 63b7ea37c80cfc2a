"""Run a job on a standing Spark Connect server. This process is its driver."""

import tempfile
import threading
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
from airflow_provider_pglogical.spark.launchers.connect_sessions import SharedSession
from airflow_provider_pglogical.threads import in_background

_PREPARED = "spark.pglogical.prepared"
# PySpark's modules import each other, which fails if two threads begin at different ones.
_importing = threading.Lock()


class ConnectLauncher:
    """Runs each job on a Spark Connect server."""

    remote = True

    def __init__(self, pipeline: Pipeline, connection: Connection) -> None:
        self._pipeline, self._connection = pipeline, connection
        self._shared: SharedSession | None = None

    def check(self) -> None:
        """Raise if the client cannot work. Java and the JARs are the server's business."""
        if problem := installation.mixed_pyspark():
            raise ConfigurationError(problem)

    def launch(self, job_uri: str, secrets: Secrets, sink: Sink | None) -> None:
        self.check()
        with _importing:
            import pyspark.sql.connect.session  # noqa: F401
            from pyspark.errors import PySparkException

            from airflow_provider_pglogical.spark import job

        hook: Any = SparkConnectHook(self._connection.conn_id)
        hook.get_connection = lambda _: self._connection  # a command's hook would not see it
        url = hook.get_connection_url()
        log, conf = Log(secrets.store(log_uri_of(job_uri))), {**self._pipeline.spark.conf}
        # The date keeps a session from growing for ever.
        fixed = [dependencies.digest(), conf, sink, datetime.now(UTC).toordinal()]
        name = sink.name if sink else None
        self._shared = shared = SharedSession(
            url, log, name, fixed, [secrets.catalog, secrets.storage]
        )
        try:
            session = shared.take()
            if not session.conf.get(_PREPARED, None):
                _prepare(session, conf)
            if job.run(session, job_uri, secrets):
                shared.pass_on(keeps_keys=bool(session.conf.get(f"spark.sql.catalog.{name}", None)))
        except PySparkException as error:
            raise TransientError(
                f"Spark Connect ({self._connection.conn_id}) failed: {str(error).splitlines()[0]} "
                "Check that the server is up, and retry."
            ) from None
        finally:
            self.kill()

    def kill(self) -> None:
        """End the session, without waiting long for a server that hangs."""
        if self._shared:
            wait([in_background(self._shared.end)], timeout=10)


def _prepare(session: Any, conf: dict[str, str]) -> None:
    for key, value in conf.items():
        if session.conf.isModifiable(key):
            session.conf.set(key, value)
    with tempfile.TemporaryDirectory(prefix="pglogical-") as folder:
        session.addArtifacts(str(dependencies.zipped(Path(folder))), pyfile=True)
    session.conf.set(_PREPARED, "true")
