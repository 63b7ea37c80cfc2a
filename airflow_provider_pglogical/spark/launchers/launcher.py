"""What a launcher is, and which one a pipeline's `spark_conn_id` calls for."""

from typing import Protocol

from airflow_provider_pglogical.config.connections import Connections
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.plan.job_specs import Secrets


class Launcher(Protocol):
    """Runs `jobs/main.py` on a Spark."""

    @property
    def remote(self) -> bool:
        """Whether executors run on other machines."""

    def check(self) -> None:
        """Raise if no job could start."""

    def launch(self, job_uri: str, secrets: Secrets, sink: Sink | None) -> None:
        """Run the job to its end. It writes its result to the log."""

    def kill(self) -> None:
        """Stop the running job, if there is one."""


def for_pipeline(pipeline: Pipeline, connections: Connections) -> Launcher:
    # These import Airflow's Spark provider, which a step without a job has no use for.
    from airflow_provider_pglogical.spark.launchers.spark_connect import ConnectLauncher
    from airflow_provider_pglogical.spark.launchers.spark_submit import SubmitLauncher

    connection = connections.spark(pipeline.spark_conn_id) if pipeline.spark_conn_id else None
    if connection and connection.conn_type == "spark_connect":
        return ConnectLauncher(pipeline, connection)
    return SubmitLauncher(pipeline, connection)
