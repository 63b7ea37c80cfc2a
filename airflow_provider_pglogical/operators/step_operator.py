"""What all operators share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, Context

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.hooks.failing import failing_for_good
from airflow_provider_pglogical.operators import assets, lineage, metrics, publishing, trigger_form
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
    announces: ClassVar[bool] = False  # the changes that no asset event has told of yet
    captures: ClassVar[bool] = False  # so it has windows for the status page
    prepares: ClassVar[bool] = False  # only, so its success is no news for the status page

    _flows: "Sequence[lineage.Flow]" = ()  # once the step has run

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pipeline = pipeline
        StatusLink.attach(self, Use(pipeline.name, self.step))
        if self.announces:
            assets.prepare_announcing(self, pipeline, [sink.name for sink in pipeline.sinks])

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        """Run the step, and return its report for XCom."""
        raise NotImplementedError

    def execute(self, context: Context) -> Any:
        bound = self._bound(context)
        try:
            with failing_for_good(), metrics.timed(self.pipeline, self.step):
                report = self._work(bound, context)
        except publishing.ERRORS as error:
            publishing.failure(context, error)
            self._publish(bound, context)
            raise
        if not self.prepares:
            self._publish(bound, context)
        return serialization.plain(report)

    def get_openlineage_facets_on_complete(self, task_instance: object) -> Any:
        """What the task has moved. Airflow's OpenLineage provider calls this, if installed."""
        return lineage.facets(self._flows)

    def _work(self, bound: "BoundPipeline", context: Context) -> object:
        bound.declared_at = min(bound.declared_at, pinned_at(context) or bound.declared_at)
        trigger_form.check(context, bound)
        report = self.run_step(bound, context)
        self._flows = lineage.gather(bound, self.step, getattr(self, "sink", None), report)
        for sink in self.pipeline.sinks if self.announces else ():
            assets.announce(context, bound.log, self.pipeline, bound.pipeline.sink(sink.name))
        return report

    def _publish(self, bound: "BoundPipeline", context: Context) -> None:
        publishing.status(context, bound)
        if self.captures:
            publishing.windows(context, bound)

    def _bound(self, context: Context) -> "BoundPipeline":
        from airflow_provider_pglogical.hooks.binding import bind

        return bind(self.pipeline)

    def fail_for_tables(self, context: Context, report: Any) -> None:
        """Fail if any table did, and keep the report of the others in XCom."""
        from airflow_provider_pglogical.plan.failures import raise_failures

        if failures := report.failures:
            context["ti"].xcom_push("return_value", serialization.plain(report))
            raise_failures(failures)


class JobOperator(PipelineOperator):
    """An operator whose step may start Spark jobs."""

    _running: "BoundPipeline | None" = None  # while the task runs

    def __init__(self, *, launcher: JobLauncher | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(
            launcher is None or callable(launcher),
            f"launcher is {launcher!r}, but a function that takes a SparkJob is needed.",
        )
        self.launcher = launcher

    def execute(self, context: Context) -> Any:
        try:
            return super().execute(context)
        finally:
            self._running = None

    def on_kill(self) -> None:
        """Stop the Spark job. The server ends the task's queries when their connections go."""
        if self._running:
            self._running.kill_job()

    def _bound(self, context: Context) -> "BoundPipeline":
        from airflow_provider_pglogical.operators.users_launcher import UsersLauncher

        self._running = bound = super()._bound(context)
        if self.launcher:
            bound.launcher = UsersLauncher(self.launcher, self.pipeline, context)
        return bound
