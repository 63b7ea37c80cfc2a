"""The whole pipeline as one task group."""

from typing import Any

from airflow.sdk import TaskGroup, TriggerRule

from airflow_provider_pglogical.operators.sink import ApplyOperator, MaintainOperator
from airflow_provider_pglogical.operators.source import (
    CaptureOperator,
    CreateSlotOperator,
    NegotiateOperator,
    SnapshotOperator,
)
from airflow_provider_pglogical.pipeline import Pipeline


class ReplicationTaskGroup(TaskGroup):
    """``slot >> negotiate >> capture >> snapshot >> apply_<sink> >> maintain``.

    Other arguments are ``TaskGroup``'s. Its ``group_id`` is the pipeline's name by default.
    """

    def __init__(self, *, pipeline: Pipeline, group_id: str | None = None, **kwargs: Any) -> None:
        super().__init__(group_id=group_id or pipeline.name, **kwargs)
        shared: dict[str, Any] = {"pipeline": pipeline, "dag": self.dag, "task_group": self}
        slot = CreateSlotOperator(task_id="slot", **shared)
        negotiate = NegotiateOperator(task_id="negotiate", **shared)
        capture = CaptureOperator(task_id="capture", **shared)
        snapshot = SnapshotOperator(task_id="snapshot", **shared)
        maintain = MaintainOperator(task_id="maintain", **shared)
        slot >> negotiate >> capture >> snapshot >> maintain
        for sink in pipeline.sinks:
            # One table's failed snapshot must not hold up the others. It still fails the run.
            rule = TriggerRule.ALL_DONE_MIN_ONE_SUCCESS
            apply = ApplyOperator(
                task_id=f"apply_{sink.name}", sink=sink.name, trigger_rule=rule, **shared
            )
            [capture, snapshot] >> apply >> maintain
