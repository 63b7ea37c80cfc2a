"""The launcher that a pipeline's `spark_conn_id` calls for."""

import contextlib
from functools import cached_property

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.hooks.connections import AirflowConnections
from airflow_provider_pglogical.plan.job_specs import Secrets
from airflow_provider_pglogical.spark.launchers import leftovers
from airflow_provider_pglogical.spark.launchers.spark_connect import ConnectLauncher
from airflow_provider_pglogical.spark.launchers.spark_submit import SubmitLauncher
from airflow_provider_pglogical.steps.bound_pipeline import BoundPipeline, Launcher


class SparkLauncher:
    """Passes jobs on to `spark-submit` or to Spark Connect.

    The Spark connection is not looked up until it is needed, so capture works without one.
    """

    def __init__(self, pipeline: Pipeline, connections: AirflowConnections) -> None:
        self._pipeline, self._connections = pipeline, connections
        self._started = False

    @cached_property
    def _route(self) -> Launcher:
        conn_id = self._pipeline.spark_conn_id
        connection = self._connections.get(conn_id) if conn_id else None
        if connection and connection.conn_type == "spark_connect":
            return ConnectLauncher(self._pipeline, connection)
        return SubmitLauncher(self._pipeline, connection)

    @property
    def remote(self) -> bool:
        return self._route.remote

    def check(self) -> None:
        self._route.check()

    def launch(self, job_uri: str, secrets: Secrets, sink: Sink | None) -> None:
        self._started = True
        self._route.launch(job_uri, secrets, sink)

    def kill(self) -> None:
        if self._started:
            self._route.kill()

    def clean_up(self) -> None:
        """Remove the logins that tasks left behind when they were killed on this machine."""
        if abandoned := leftovers.remove_abandoned():
            with contextlib.suppress(ConfigurationError):  # this task may need no Spark
                if isinstance(self._route, SubmitLauncher):
                    self._route.clean_up_after(abandoned)


def bind(pipeline: Pipeline, connections: AirflowConnections | None = None) -> BoundPipeline:
    """A pipeline's runtime inside Airflow. Each task and command starts with this."""
    connections = connections or AirflowConnections()
    launcher = SparkLauncher(pipeline, connections)
    launcher.clean_up()
    return BoundPipeline(pipeline, connections, launcher)
