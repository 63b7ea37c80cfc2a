"""What all operators share."""

from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.garbage import seldom_collected
from airflow_provider_pglogical.operators import assets, metrics, trigger_form
from airflow_provider_pglogical.operators.dates import pinned_at
from airflow_provider_pglogical.operators.spark_job import JobLauncher
from airflow_provider_pglogical.ui.link import StatusLink, Use

if TYPE_CHECKING:
    from airflow_provider_pglogical.bound_pipeline import BoundPipeline


class PipelineOperator(BaseOperator):
    """An operator that runs one of a pipeline's steps.

    Steps are imported at run time, so that parsing a DAG loads no Arrow.
    """

    ui_color = "#d6e4f0"
    operator_extra_links = (StatusLink(),)
    step: ClassVar[str]
    announces: ClassVar[bool] = False  # it sends the asset events that are still due, of any sink
    captures: ClassVar[bool] = False  # it may add windows, which the status page shows
    prepares: ClassVar[bool] = False  # its success changes nothing on the status page

    launcher: JobLauncher | None = None
    _running: "BoundPipeline | None" = None
    _lineage: Any = None

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pipeline = pipeline
        StatusLink.attach(self, Use(pipeline.name, self.step))
        if self.announces:
            assets.add_outlets(self, pipeline, [sink.name for sink in pipeline.sinks])

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        """Run the step, and return its report for XCom."""
        raise NotImplementedError

    def execute(self, context: Context) -> Any:
        from airflow_provider_pglogical.hooks.binding import bind
        from airflow_provider_pglogical.operators import reporting
        from airflow_provider_pglogical.operators.users_launcher import UsersLauncher

        self._running = bound = bind(self.pipeline)
        if self.launcher:
            bound.launcher = UsersLauncher(self.launcher, self.pipeline, context)
        try:
            with metrics.timed(self.pipeline, self.step), seldom_collected():
                bound.declared_at = min(bound.declared_at, pinned_at(context) or bound.declared_at)
                trigger_form.check(context, bound)
                report = self.run_step(bound, context)
            self._lineage = reporting.lineage(bound, self.step, getattr(self, "sink", None), report)
            for sink in self.pipeline.sinks if self.announces else ():
                assets.announce(context, bound.log, self.pipeline, bound.pipeline.sink(sink.name))
        except reporting.ERRORS as error:
            reporting.failure(context, error)
            reporting.status(context, bound, windows=self.captures)
            if isinstance(error, PglogicalError) and not isinstance(error, TransientError):
                raise AirflowFailException(str(error)) from None  # which skips the retries
            raise
        finally:
            self._running = None
        if not self.prepares:
            reporting.status(context, bound, windows=self.captures)
        return serialization.plain(report)

    def on_kill(self) -> None:
        """Stop the Spark job. The server ends the task's queries when their connections go."""
        if self._running:
            self._running.kill_job()

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        """What the task has moved. Airflow's OpenLineage provider calls this, if installed."""
        from airflow.providers.openlineage.extractors import OperatorLineage

        return self._lineage or OperatorLineage()


class JobOperator(PipelineOperator):
    """An operator whose step may start Spark jobs."""

    def __init__(self, *, launcher: JobLauncher | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(
            launcher is None or callable(launcher),
            f"launcher is {launcher!r}, but a function that takes a SparkJob is needed.",
        )
        require(  # or its jobs would quietly run on the worker
            not hasattr(self, "launch"),
            f"{type(self).__name__} has a method launch, which is not called. Pass a function as "
            "launcher=, which gets job.uri and job.context.",
        )
        self.launcher = launcher

    def fail_for_tables(self, context: Context, report: object, failures: Any) -> None:
        """Fail if any table did, and keep the report of the others in XCom."""
        from airflow_provider_pglogical.plan.failures import raise_failures

        if failures:
            context["ti"].xcom_push("return_value", serialization.plain(report))
            raise_failures(failures)
