"""Sink tables as Airflow assets."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from airflow.sdk import Asset, AssetAlias, BaseOperator, Context

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.sinks.sink import Sink

if TYPE_CHECKING:
    from airflow_provider_pglogical.log.log import Log


def table_asset(pipeline: Pipeline, table: str, sink: str | None = None) -> Asset:
    """The asset that is updated when this source table's copy in a sink changes.

    Use it as a DAG's ``schedule``. See ``docs/monitoring.md``.

    :param pipeline: The pipeline that copies the table.
    :param table: The source table, such as ``public.orders``; or a merged table, as
        ``merge_into`` names it. A member has the asset of its merged table.
    :param sink: The sink's name. Needed if the pipeline has several.
    """
    chosen = pipeline.sink(sink)
    name = chosen.merged_into(pipeline.selection, table) or str(TableName.parse(table))
    return Asset(f"pglogical://{pipeline.name}/{chosen.name}/{quote(name, safe='')}")


def sink_alias(pipeline: Pipeline, sink: str) -> AssetAlias:
    """The outlet for a sink's tables. A plain one would be updated by every run, changed or not."""
    return AssetAlias(f"pglogical.{pipeline.name}.{sink}")


def add_outlets(operator: BaseOperator, pipeline: Pipeline, sinks: Iterable[str]) -> None:
    """Give an operator the outlets through which `announce` sends these sinks' events."""
    operator.outlets = [*operator.outlets, *(sink_alias(pipeline, sink) for sink in sinks)]


def announce(
    context: Context, log: "Log", pipeline: Pipeline, sink: Sink, extra: Mapping[str, str] = {}
) -> None:
    """Add an event for each table of a sink that has changed since its last one."""
    from airflow_provider_pglogical.log import announcements
    from airflow_provider_pglogical.plan.job_specs import TableReport

    if not (pending := announcements.pending(log, sink)):
        return
    alias = context["outlet_events"][sink_alias(pipeline, sink.name)]
    by_asset, selection = defaultdict(list), pipeline.selection
    for name in pending:
        by_asset[sink.merged_into(selection, name) or name].append(name)
    for names in by_asset.values():
        news = [pending[name] for name in names]
        position = max(each.announcement.position for each in news)
        span = {"start": str(min(each.since for each in news)), "end": str(position)}
        counts = sum((each.counts for each in news), Counter[str]())
        report = serialization.plain(TableReport.from_totals(position, counts))
        alias.add(table_asset(pipeline, names[0], sink.name), extra={**span, **extra, **report})
    # Airflow calls this once it has stored the task's success, and the events with it.
    task: Any = context["task"]
    task.on_success_callback = [
        lambda _: announcements.record(log, sink, pending),
        *task.on_success_callback,
    ]
