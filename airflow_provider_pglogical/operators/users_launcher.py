"""Hand jobs to a managed Spark, through an operator's `launcher`."""

from functools import partial

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowTaskTimeout, TaskDeferred
from airflow.sdk.log import mask_secret

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.operators.spark_job import JobLauncher, SparkJob
from airflow_provider_pglogical.plan.job_specs import Secrets
from airflow_provider_pglogical.spark.launchers import settings


class UsersLauncher:
    """Gives each job to the function that an operator has as `launcher`."""

    remote = True

    def __init__(self, function: JobLauncher, pipeline: Pipeline, context: Context) -> None:
        self._function, self._pipeline, self._context = function, pipeline, context
        self._running: BaseOperator | None = None

    def check(self) -> None:
        """Java and Spark are the platform's business."""

    def launch(self, job_uri: str, secrets: Secrets, sink: Sink | None) -> None:
        mask_secret(text := serialization.dumps(secrets).decode())
        conf = partial(self._conf, sink)
        job = SparkJob(uri=job_uri, conf=conf, secrets=text, context=self._context)
        if isinstance(operator := self._function(job), BaseOperator):
            self._execute(operator)

    def kill(self) -> None:
        if self._running:
            self._running.on_kill()

    def _execute(self, operator: BaseOperator) -> None:
        if hasattr(operator, "deferrable"):  # Airflow's `default_deferrable` may have set it
            operator.deferrable = False
        self._running = operator
        try:
            operator.execute(self._context)
        except TaskDeferred:
            self.kill()
            raise ConfigurationError(
                f"The launcher's {type(operator).__name__} deferred, but a job must end within its "
                "task. Return an operator that waits, or wait in the launcher itself."
            ) from None
        except AirflowTaskTimeout:  # Airflow calls `on_kill` only when the job is forgotten here
            self.kill()
            raise
        finally:
            self._running = None

    def _conf(self, sink: Sink | None, spark_version: str) -> dict[str, str]:
        minor = ".".join(spark_version.split(".")[:2])
        needs = settings.of_sink(self._pipeline, sink, minor)
        return settings.merged(needs, settings.of_user(self._pipeline))
