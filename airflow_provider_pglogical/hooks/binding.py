"""Bind a pipeline to Airflow's connections. Each task and command starts with this."""

import contextlib

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.hooks.connections import AirflowConnections
from airflow_provider_pglogical.spark.launchers import leftovers
from airflow_provider_pglogical.spark.launchers.spark_submit import SubmitLauncher


def bind(pipeline: Pipeline, connections: AirflowConnections | None = None) -> BoundPipeline:
    """It also removes the logins that tasks left behind when they were killed on this machine."""
    bound = BoundPipeline(pipeline, connections or AirflowConnections())
    if abandoned := leftovers.remove_abandoned():
        with contextlib.suppress(ConfigurationError):  # this task may need no Spark
            if isinstance(bound.launcher, SubmitLauncher):
                bound.launcher.clean_up_after(abandoned)
    return bound
