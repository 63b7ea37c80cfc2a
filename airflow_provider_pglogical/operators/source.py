"""The operators that work on the source."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context

from airflow_provider_pglogical.config.validation import require_count
from airflow_provider_pglogical.operators import metrics, trigger_form
from airflow_provider_pglogical.operators.step_operator import JobOperator, PipelineOperator
from airflow_provider_pglogical.protocol.lsn import LSN

if TYPE_CHECKING:
    from airflow_provider_pglogical.bound_pipeline import BoundPipeline
    from airflow_provider_pglogical.steps.capture import Captured
    from airflow_provider_pglogical.steps.snapshot import SnapshotReport


class CreateSlotOperator(PipelineOperator):
    """Check the server, then create the publication and the slot. Safe to repeat.

    On later runs it keeps the pipeline's own publication in step with its ``tables``. Returns the
    slot's name and the log's head. See ``docs/postgresql.md``.

    :param pipeline: The pipeline to set up.
    """

    step = "slot"
    prepares = True

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        from airflow_provider_pglogical.steps import setup, snapshot

        if snapshot.ALL in trigger_form.names(trigger_form.given(context, "resnapshot")):
            setup.recover(bound)
        return {"slot": self.pipeline.slot, "head": setup.create(bound).end}


class NegotiateOperator(PipelineOperator):
    """Settle the plugin's parameters against the server, and record them in the log.

    Capture then uses them. Returns the parameters, the plugin's answer, and a note for each option
    that was not granted. See ``docs/protocol.md``.

    :param pipeline: The pipeline whose ``plugin`` options are asked for.
    """

    step = "negotiate"
    prepares = True

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        from airflow_provider_pglogical.steps.negotiate import negotiate

        return negotiate(bound)


class CaptureOperator(PipelineOperator):
    """Store the slot's changes in the log, and advance the slot.

    It reads up to the present whatever the run's dates, in as many windows as that takes, and needs
    no Spark. Returns the range, the lag before it, and the changes per table. See
    ``docs/concepts.md``.

    :param pipeline: The pipeline whose slot is read.
    :param end_lsn: An LSN to stop at, instead of the present. (templated)
    :param max_changes: End a window at the first commit after about this many changes.
    :param max_bytes: End a window after this many bytes of WAL. A transaction is never cut.
    """

    step = "capture"
    captures = True
    announces = True
    template_fields: Sequence[str] = ("end_lsn",)

    def __init__(
        self,
        *,
        end_lsn: str | None = None,
        max_changes: int | None = None,
        max_bytes: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count("max_changes", max_changes)
        require_count("max_bytes", max_bytes)
        self.end_lsn, self.max_changes, self.max_bytes = end_lsn, max_changes, max_bytes

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        report = self._work(bound, context)
        metrics.gauge(self.pipeline, "slot.lag_bytes", report.lag_bytes)
        metrics.count(self.pipeline, "capture.changes", sum(report.changes.values()))
        return report

    def _work(self, bound: "BoundPipeline", context: Context) -> "Captured":
        from airflow_provider_pglogical.source.capture import Bounds
        from airflow_provider_pglogical.steps.capture import capture

        end_lsn = LSN.parse(self.end_lsn) if self.end_lsn else None
        return capture(bound, Bounds(end_lsn, self.max_changes, self.max_bytes))


class SnapshotOperator(JobOperator):
    """Take a snapshot of each table that needs one, and store it in the log as the table's base.

    A table needs one when it is new, or when DDL may have changed its rows. The task fails for the
    tables that cannot be followed, after the others are done. It adds ``resnapshot`` to its DAG's
    trigger form. Returns the rows copied per table. See ``docs/schema-changes.md``.

    :param pipeline: The pipeline whose tables are copied.
    :param resnapshot: Tables that are to be copied again in any case; ``"*"`` for all. (templated)
    :param launcher: Hands each Spark job to a managed Spark, as in ``ReplicationTaskGroup``.
    """

    step = "snapshot"
    captures = True
    template_fields: Sequence[str] = ("resnapshot",)

    def __init__(self, *, resnapshot: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.resnapshot = resnapshot
        trigger_form.offer(self, "resnapshot")

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        report = self._work(bound, context)
        metrics.count(self.pipeline, "snapshot.rows", sum(report.rows.values()))
        self.fail_for_tables(context, report, report.failures)
        return report

    def _work(self, bound: "BoundPipeline", context: Context) -> "SnapshotReport":
        from airflow_provider_pglogical.operators.reporting import status_meanwhile
        from airflow_provider_pglogical.steps.snapshot import take_missing

        again = trigger_form.names(self.resnapshot or trigger_form.given(context, "resnapshot"))
        with status_meanwhile(context, bound):
            return take_missing(bound, again)


class DropSlotOperator(PipelineOperator):
    """Delete the slot, the publication and the log, where the pipeline created them.

    Sink tables stay. Returns what it deleted.

    :param pipeline: The pipeline to drop.
    """

    step = "drop"

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        from airflow_provider_pglogical.steps.drop import drop

        return drop(bound)
