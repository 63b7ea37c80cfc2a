"""The operators that work from the log."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context

from airflow_provider_pglogical.config.edges import parse_edge
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.operators import assets, metrics, trigger_form
from airflow_provider_pglogical.operators.dates import interval
from airflow_provider_pglogical.operators.step_operator import JobOperator

if TYPE_CHECKING:
    from airflow_provider_pglogical.bound_pipeline import BoundPipeline
    from airflow_provider_pglogical.plan.ranges import Request
    from airflow_provider_pglogical.steps.apply import Applied


class ApplyOperator(JobOperator):
    """Bring one sink's tables up to the end of the run's range, from the log.

    In a backfill it also repairs that range: each key that the range touched is set right. It
    starts Spark only if there is something to do. It adds ``range_start``, ``range_end``,
    ``tables`` and ``repair`` to its DAG's trigger form, and updates each changed table's
    ``table_asset``. Returns the range, and each table's counts and watermark. See
    ``docs/backfills.md``.

    :param pipeline: The pipeline whose log is applied.
    :param sink: The sink's name. Needed if the pipeline has several.
    :param range_start: An LSN or a time, instead of the run's own start. It only bounds a repair,
        since each table goes on from its own watermark. (templated)
    :param range_end: An LSN or a time, instead of the run's own end. (templated)
    :param tables: Source tables, such as ``public.orders``. By default, all. (templated)
    :param repair: Repair the range even if the run is no backfill. Without a start, the tables are
        loaded whole from the log.
    :param launcher: Hands each Spark job to a managed Spark, as in ``ReplicationTaskGroup``.
    """

    step = "apply"
    template_fields: Sequence[str] = ("range_start", "range_end", "tables")

    def __init__(
        self,
        *,
        sink: str | None = None,
        range_start: str | datetime | None = None,
        range_end: str | datetime | None = None,
        tables: Sequence[str] = (),
        repair: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sink = self.pipeline.sink(sink).name
        self.range_start, self.range_end = range_start, range_end
        self.tables, self.repair = tables, repair
        assets.add_outlets(self, self.pipeline, [self.sink])
        trigger_form.offer(self, "range_start", "range_end", "tables", "repair")

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        from airflow_provider_pglogical.plan.job_specs import COUNTS

        report = self._work(bound, context)
        for count in COUNTS:
            total = sum(table.counts[count] for table in report.tables.values())
            metrics.count(self.pipeline, f"apply.{self.sink}.{count}", total)
        self.fail_for_tables(context, report, report.failures)
        span = {"start": str(report.start), "end": str(report.end)}
        assets.announce(context, bound.log, self.pipeline, bound.pipeline.sink(self.sink), span)
        return report

    def _work(self, bound: "BoundPipeline", context: Context) -> "Applied":
        from airflow_provider_pglogical.steps.apply import apply

        return apply(bound, self.pipeline.sink(self.sink), self._request(context))

    def _request(self, context: Context) -> "Request":
        from airflow_provider_pglogical.plan.ranges import Request

        def chosen(name: str) -> Any:
            return getattr(self, name) or trigger_form.given(context, name)

        run = context["dag_run"]
        start, end = (parse_edge(chosen(name), name) for name in ("range_start", "range_end"))
        backfill = run.run_type == "backfill"
        if start is not None and not (backfill or chosen("repair")):
            self.log.warning("range_start has no effect without repair, so nothing is repaired")
        # The trigger form fills in a date by itself, which must not narrow what was asked for.
        if start is None and end is None and (backfill or not chosen("repair")):
            start, end = interval(context)
        if backfill and start is None and not chosen("repair"):
            raise ConfigurationError(
                "This backfill has no start, since its DAG's timetable gives neither a data "
                "interval nor a previous tick, so it would repair nothing. Set range_start in its "
                "configuration, or set repair to load the tables whole."
            )
        return Request(
            start,
            end,
            trigger_form.names(chosen("tables")),
            repair=bool(chosen("repair")) or backfill,
            run=f"{run.dag_id} {run.run_id} {run.run_after.isoformat()}",
            run_start=run.start_date,
        )


class MaintainOperator(JobOperator):
    """Prune the log, delete the files that failed tasks left in it, and compact lake tables.

    It goes by the pipeline's ``retention`` and ``compact_every``, and starts Spark only when a
    table needs a newer base or a compaction. Returns what it pruned and compacted. See
    ``docs/concepts.md``.

    :param pipeline: The pipeline whose log and sinks are maintained.
    :param launcher: Hands each Spark job to a managed Spark, as in ``ReplicationTaskGroup``.
    """

    step = "maintain"
    announces = True

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        from airflow_provider_pglogical.steps.maintain import maintain

        report = maintain(bound)
        self.fail_for_tables(context, report, report.failures)
        return report


class VerifyOperator(JobOperator):
    """Compare mirror tables with a fresh snapshot of the source, and fail if they differ.

    It first applies pending changes, so it writes to the sinks. The source may take writes
    meanwhile. Returns, per sink and table, how many rows were compared, how many differ, and in
    which columns. It shows no row's values. See ``docs/on-call.md``.

    :param pipeline: The pipeline whose sinks are checked.
    :param sink: The name of one sink. By default, every sink except changelogs.
    :param tables: Source tables, such as ``public.orders``. By default, all. (templated)
    :param launcher: Hands each Spark job to a managed Spark, as in ``ReplicationTaskGroup``.
    """

    step = "verify"
    captures = True
    announces = True
    template_fields: Sequence[str] = ("tables",)

    def __init__(
        self, *, sink: str | None = None, tables: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.sink, self.tables = sink and self.pipeline.sink(sink).name, tables

    def run_step(self, bound: "BoundPipeline", context: Context) -> object:
        from airflow_provider_pglogical.steps.verify import findings, verify

        reports = verify(bound, self.sink, trigger_form.names(self.tables))
        reports = {name: report.without_values() for name, report in reports.items()}
        self.fail_for_tables(context, reports, findings(reports))
        return reports
