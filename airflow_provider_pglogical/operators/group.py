"""The whole pipeline as one task group."""

from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import BaseOperator, TaskGroup, TriggerRule

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.operators.sink import ApplyOperator, MaintainOperator
from airflow_provider_pglogical.operators.source import (
    CaptureOperator,
    CreateSlotOperator,
    NegotiateOperator,
    SnapshotOperator,
)
from airflow_provider_pglogical.operators.spark_job import JobLauncher


class ReplicationTaskGroup(TaskGroup):
    """All steps of a pipeline, as the tasks of one run.

    They are ``slot >> negotiate >> capture >> snapshot >> apply_<sink> >> maintain >> done``. A
    table or a sink in trouble holds up no other, but fails the run. Other arguments are
    ``TaskGroup``'s. See ``docs/concepts.md``.

    :param pipeline: The pipeline to run.
    :param group_id: The prefix of the task ids. By default, the pipeline's name.
    :param launcher: Hands each Spark job to a managed Spark. It takes a ``SparkJob``, and either
        runs it to its end or returns an operator that does.
    """

    def __init__(
        self,
        *,
        pipeline: Pipeline,
        group_id: str | None = None,
        launcher: JobLauncher | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(group_id=group_id or pipeline.name, **kwargs)
        shared: dict[str, Any] = {"pipeline": pipeline, "dag": self.dag, "task_group": self}
        slot = CreateSlotOperator(task_id="slot", **shared)
        negotiate = NegotiateOperator(task_id="negotiate", **shared)
        capture = CaptureOperator(task_id="capture", **shared)
        shared["launcher"] = launcher
        snapshot = SnapshotOperator(task_id="snapshot", **shared)
        slot >> negotiate >> capture >> snapshot
        # Trouble with one table or one sink must hold up nothing else, and still fail the run.
        shared["trigger_rule"] = TriggerRule.ALL_DONE_MIN_ONE_SUCCESS
        tasks: list[BaseOperator] = [capture, snapshot]
        for sink in pipeline.sinks:
            apply = ApplyOperator(task_id=f"apply_{sink.name}", sink=sink.name, **shared)
            tasks.append([capture, snapshot] >> apply)
        maintain = tasks >> MaintainOperator(task_id="maintain", **shared)
        [*tasks[1:], maintain] >> EmptyOperator(task_id="done", dag=self.dag, task_group=self)
