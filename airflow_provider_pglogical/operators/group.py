"""The whole pipeline as one task group."""

from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import BaseOperator, TaskGroup, TriggerRule

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.validation import require_type
from airflow_provider_pglogical.operators.continuous import (
    ContinuousApplyOperator,
    ContinuousCaptureOperator,
    ContinuousSnapshotOperator,
    ContinuousStartOperator,
)
from airflow_provider_pglogical.operators.sink import ApplyOperator, MaintainOperator
from airflow_provider_pglogical.operators.source import (
    CaptureOperator,
    CreateSlotOperator,
    NegotiateOperator,
    SnapshotOperator,
)
from airflow_provider_pglogical.operators.spark_job import JobLauncher

_AFTER_ALL = TriggerRule.ALL_DONE_MIN_ONE_SUCCESS


class ReplicationTaskGroup(TaskGroup):
    """All steps of a pipeline, as the tasks of one run.

    They are ``slot >> negotiate >> capture >> snapshot >> apply_<sink> >> maintain >> done``. A
    table or a sink in trouble holds up no other, but fails the run. Other arguments are
    ``TaskGroup``'s. See ``docs/concepts.md``.

    :param pipeline: The pipeline to run.
    :param group_id: The prefix of the task ids. By default, the pipeline's name.
    :param continuous: Capture, take snapshots and apply side by side, each ``commit_interval``,
        until the next run takes over. See ``docs/continuous.md``.
    :param launcher: Hands each Spark job to a managed Spark. It takes a ``SparkJob``, and either
        runs it to its end or returns an operator that does.
    """

    def __init__(
        self,
        *,
        pipeline: Pipeline,
        group_id: str | None = None,
        launcher: JobLauncher | None = None,
        continuous: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(group_id=group_id or pipeline.name, **kwargs)
        require_type("continuous", continuous, bool, "True or False")
        shared: dict[str, Any] = {"pipeline": pipeline, "dag": self.dag, "task_group": self}
        slot = CreateSlotOperator(task_id="slot", **shared)
        negotiate = slot >> NegotiateOperator(task_id="negotiate", **shared)
        steps = (_side_by_side if continuous else _in_turn)(negotiate, launcher, shared)
        # Trouble with one table or one sink must hold up nothing else, and still fail the run.
        maintain = steps >> MaintainOperator(
            task_id="maintain", launcher=launcher, trigger_rule=_AFTER_ALL, **shared
        )
        [*steps, maintain] >> EmptyOperator(task_id="done", dag=self.dag, task_group=self)


def _in_turn(
    negotiate: BaseOperator, launcher: JobLauncher | None, shared: dict[str, Any]
) -> list[BaseOperator]:
    capture = negotiate >> CaptureOperator(task_id="capture", **shared)
    snapshot = capture >> SnapshotOperator(task_id="snapshot", launcher=launcher, **shared)
    shared = shared | {"launcher": launcher, "trigger_rule": _AFTER_ALL}
    steps = [capture, snapshot]
    for sink in shared["pipeline"].sinks:
        apply = ApplyOperator(task_id=f"apply_{sink.name}", sink=sink.name, **shared)
        steps.append([capture, snapshot] >> apply)
    return steps


def _side_by_side(
    negotiate: BaseOperator, launcher: JobLauncher | None, shared: dict[str, Any]
) -> list[BaseOperator]:
    """The success of `continuous` starts all steps at once. If it is skipped, they go in turn."""
    start = negotiate >> ContinuousStartOperator(task_id="continuous", **shared)
    shared = shared | {"start": start}
    capture = [negotiate, start] >> ContinuousCaptureOperator(
        task_id="capture", trigger_rule=TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS, **shared
    )
    shared["launcher"] = launcher
    snapshot = [start, capture] >> ContinuousSnapshotOperator(
        task_id="snapshot", trigger_rule=TriggerRule.ONE_SUCCESS, **shared
    )
    shared["trigger_rule"] = TriggerRule.ONE_DONE
    steps = [capture, snapshot]
    for sink in shared["pipeline"].sinks:
        apply = ContinuousApplyOperator(task_id=f"apply_{sink.name}", sink=sink.name, **shared)
        steps.append([start, snapshot] >> apply)
    start.require_room(steps)
    return steps
