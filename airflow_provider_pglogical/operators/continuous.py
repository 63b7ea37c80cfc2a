"""The tasks of a continuous task group. In a run that is not continuous, they work as usual."""

import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSkipException

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.hooks.timetables import next_tick
from airflow_provider_pglogical.operators import dates, trigger_form
from airflow_provider_pglogical.operators.shift import Shift, end_of_run
from airflow_provider_pglogical.operators.sink import ApplyOperator
from airflow_provider_pglogical.operators.source import CaptureOperator, SnapshotOperator
from airflow_provider_pglogical.operators.step_operator import PipelineOperator
from airflow_provider_pglogical.threads import in_background
from airflow_provider_pglogical.ui.link import StatusLink, Use
from airflow_provider_pglogical.wording import duration, some

if TYPE_CHECKING:
    from airflow_provider_pglogical.bound_pipeline import BoundPipeline

_LATE_SHIFT = timedelta(minutes=1)  # of a task that starts after its run's end, so as to catch up
_WAIT_FOR_A_WORKER = timedelta(minutes=5)
_WAITING = ("scheduled", "queued")
_SECONDS_TO_STOP = 3.5  # Airflow kills a task five seconds after it has told it to end


class ContinuousStartOperator(BaseOperator):
    """Decide whether a run is continuous, and until when. It is skipped in any other run."""

    ui_color = PipelineOperator.ui_color

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.do_xcom_push = True  # whatever `default_args` say, since the other tasks read it
        StatusLink.attach(self, Use(pipeline.name, "continuous"))

    def require_room(self, steps: Sequence[BaseOperator]) -> None:
        """Raise for a setting under which these tasks could not work side by side to their end."""
        dag = self.dag
        at_once = sum(isinstance(task, _Continuous) for task in dag.tasks)
        for setting, limit in {
            "max_active_tasks": dag.max_active_tasks,
            "[core] parallelism": conf.getint("core", "parallelism", fallback=at_once),
        }.items():
            require(
                limit >= at_once,
                f"{setting} is {limit}, but a continuous run of DAG {dag.dag_id} has {at_once} "
                f"tasks at work at once. Raise it to {at_once + 1} or more.",
            )
        if dag.dagrun_timeout:
            now = datetime.now(UTC)
            tick = next_tick(dag.timetable, now) or now
            length = end_of_run(dag, steps, tick) - tick
            require(
                dag.dagrun_timeout > length,
                f"dagrun_timeout is {duration(dag.dagrun_timeout)}, but a continuous run of DAG "
                f"{dag.dag_id} may work for {duration(length)}. Raise it, or leave it out: such a "
                "run ends by itself.",
            )

    def execute(self, context: Context) -> dict[str, str]:
        run = context["dag_run"]
        until = end_of_run(self.dag, self.downstream_list, run.run_after)
        for reason, holds in {
            "it is a backfill": run.run_type == "backfill",
            "its trigger form is filled in": trigger_form.is_filled_in(context),
            "a later run is due": until <= datetime.now(UTC),
            "a test runs one task at a time": dates.is_test(context),
        }.items():
            if holds:
                raise AirflowSkipException(f"This run does each step once, since {reason}.")
        return {"until": until.isoformat()}


class _Continuous(PipelineOperator):
    """A step that goes on until its run ends. If it is interrupted, Airflow starts it again."""

    _shift: Shift | None = None

    def __init__(self, *, start: ContinuousStartOperator, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.start_id = start.task_id

    def _work_continuously(
        self, bound: "BoundPipeline", run_at: datetime, stop: threading.Event
    ) -> Any:
        raise NotImplementedError

    def _work(self, bound: "BoundPipeline", context: Context) -> Any:
        from airflow_provider_pglogical.operators.reporting import live_status

        if not (started := context["ti"].xcom_pull(task_ids=self.start_id)):
            return super()._work(bound, context)  # type: ignore[misc]
        until, now = datetime.fromisoformat(started["until"]), datetime.now(UTC)
        self._shift = shift = Shift(context, until if until > now else now + _LATE_SHIFT)
        run_at = context["dag_run"].run_after
        with shift.watched(), live_status(context, bound, run_at):
            report = self._work_continuously(bound, run_at, shift.stop)
        if not shift.is_interrupted and datetime.now(UTC) - shift.began > _WAIT_FOR_A_WORKER:
            self._require_the_others_ran(context)
        return report

    def _require_the_others_ran(self, context: Context) -> None:
        """Pools and workers cannot be seen when the DAG is parsed."""
        run_id, steps = context["run_id"], self.dag.get_task(self.start_id).downstream_task_ids
        states = context["ti"].get_task_states(self.dag_id, task_ids=[*steps], run_ids=[run_id])
        waiting = [task for task, state in states[run_id].items() if state in _WAITING]
        require(
            not waiting,
            f"No worker slot came free for {some(waiting)} in this run. A continuous run needs "
            f"{len(steps)} at once, and one more to hand over. Give the pool or the workers more.",
        )

    @property
    def _is_interrupted(self) -> bool:
        return bool(self._shift and self._shift.is_interrupted)

    def execute(self, context: Context) -> Any:
        report = super().execute(context)
        if self._is_interrupted:
            raise AirflowRescheduleException(datetime.now(UTC))
        return report

    def fail_for_tables(self, context: Context, report: object, failures: Any) -> None:
        if not self._is_interrupted:  # or else the other tables would not go on afterwards
            super().fail_for_tables(context, report, failures)  # type: ignore[misc]

    def on_kill(self) -> None:
        """Let the step end by itself, and kill its Spark job only if that takes too long."""
        if not (shift := self._shift):
            return super().on_kill()
        kill_job = super().on_kill

        def end() -> None:
            shift.interrupt("it was told to")
            time.sleep(_SECONDS_TO_STOP)
            kill_job()

        in_background(end)  # this is a signal's handler, and its thread may hold the event's lock
        return None


class ContinuousCaptureOperator(_Continuous, CaptureOperator):
    """Store a window each commit interval."""

    def _work_continuously(
        self, bound: "BoundPipeline", run_at: datetime, stop: threading.Event
    ) -> Any:
        from airflow_provider_pglogical.steps.capture_continuously import capture_continuously

        return capture_continuously(bound, run_at, stop)


class ContinuousSnapshotOperator(_Continuous, SnapshotOperator):
    """Take bases as tables come to need them."""

    def _work_continuously(
        self, bound: "BoundPipeline", run_at: datetime, stop: threading.Event
    ) -> Any:
        from airflow_provider_pglogical.steps.snapshot import snapshot_continuously

        return snapshot_continuously(bound, run_at, stop)


class ContinuousApplyOperator(_Continuous, ApplyOperator):
    """Apply each window as it arrives."""

    def _work_continuously(
        self, bound: "BoundPipeline", run_at: datetime, stop: threading.Event
    ) -> Any:
        from airflow_provider_pglogical.steps.continuous import apply_continuously

        return apply_continuously(bound, self.pipeline.sink(self.sink), run_at, stop)
