"""Keep the log from growing without end, and lake tables fast."""

import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import receipts, retention
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.receipts import Compaction
from airflow_provider_pglogical.log.table_log import table_logs
from airflow_provider_pglogical.plan import planner
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import CompactJob, Failure, RebaseJob
from airflow_provider_pglogical.plan.planner import oldest_needed
from airflow_provider_pglogical.steps.merge_segments import merge_segments
from airflow_provider_pglogical.wording import counted

logger = logging.getLogger(__name__)


@dataclass
class Maintained:
    """What a maintain step did. This is its XCom value."""

    pruned_segments: int = 0
    compacted: dict[str, list[str]] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)


def maintain(bound: BoundPipeline) -> Maintained:
    report = Maintained()
    bound.obey_newest_declaration()
    retention.sweep(bound.log)
    _prune(bound, report)
    merge_segments(bound)
    for sink in bound.pipeline.sinks:
        if sink.needs_compaction:
            _compact(bound, sink, report)
    return report


def _compact(bound: BoundPipeline, sink: Sink, report: Maintained) -> None:
    """Compact the tables that are due, but none whose folder also holds something else."""
    pipeline, due = bound.pipeline, _due(bound, sink)
    if not due:
        return
    shared = planner.shared_folders(pipeline, sink, due, bound.log.head().definitions.values())
    failures = {name: Failure(why) for name, why in shared.items()}
    if tables := tuple(name for name in due if name not in shared):
        names = dict.fromkeys(due[name].table if due[name].member else name for name in tables)
        logger.info("Compacting %s in sink %s", ", ".join(names), sink.name)
        job = CompactJob(sink, tables, only_mends=pipeline.compact_every is None)
        try:
            failures |= bound.run(job, dict[str, Failure], sink)
        except PglogicalError as error:
            failures |= dict.fromkeys(tables, failure(error))
        report.compacted[sink.name] = [name for name in tables if name not in failures]
    report.failures |= {f"{name} in {sink.name}": each for name, each in failures.items()}


def _due(bound: BoundPipeline, sink: Sink) -> dict[str, Layout]:
    """The tables to compact: by `compact_every`, and daily, since snapshots expire by age.

    One that has files of an earlier release is due at once, to have them mended.
    """
    every, log = bound.pipeline.compact_every, bound.log
    receipt, never = receipts.read(log, sink), Compaction(0, log.identity.created_at)

    def due(name: str) -> bool:
        last = receipt.compacted.get(name, never)
        if receipt.watermarks[name].has_old_files and not last.mended:
            return True
        return every is not None and (
            receipt.watermarks[name].commit - last.commit >= every
            or not clock.within_a_day(last.at)
        )

    taken = {name for name, e in log.head().definitions.items() if sink.takes(name, e.ancestors)}
    healthy = sorted(receipt.watermarks.keys() & taken - receipt.errors.keys())
    layouts = {name: receipt.watermarks[name].layout for name in healthy}
    tables = {layouts[name].table for name in healthy if due(name)}  # with all their members
    return {name: layout for name, layout in layouts.items() if layout.table in tables}


def _prune(bound: BoundPipeline, report: Maintained) -> None:
    """Prune the log. Start again after an error if another run has pruned it meanwhile."""

    def state() -> object:
        return bound.log.floor(), bound.log.list("bases").keys()

    while True:
        planned_on, tried = state(), Maintained()
        try:
            _try_to_prune(bound, tried)
        except PglogicalError:
            if state() == planned_on:
                raise
        else:
            if not tried.failures or state() == planned_on:
                break
        logger.info("The log has changed since pruning was planned, so it is planned again")
    report.pruned_segments = tried.pruned_segments
    report.failures |= tried.failures


def _try_to_prune(bound: BoundPipeline, report: Maintained) -> None:
    pipeline, log = bound.pipeline, bound.log
    floor, before = log.floor(), datetime.now(UTC) - pipeline.retention
    needed = oldest_needed(log, table_logs(log), pipeline.sinks)
    horizon = retention.horizon(log, log.head(), before, needed.position if needed else None)
    if tables := _to_rebase(log, horizon):
        # Rebasing writes whole tables, so it waits until a seventh of the retention can go at once.
        if log.segment(floor + 1).captured_at > before - pipeline.retention / 7:
            return
        logger.info(
            "Rebasing: the changes up to %s are folded into the bases of %s",
            horizon.end.lsn,
            tables,
        )
        report.failures |= bound.run(RebaseJob(tables, horizon.end), dict[str, Failure])
        if _to_rebase(log, horizon):
            return
        retention.sweep(log)
    retention.prune(log, horizon)
    report.pruned_segments = horizon.number - floor
    if report.pruned_segments:
        pruned = counted(report.pruned_segments, "segment")
        logger.info("Pruned %s, up to %s", pruned, horizon.end.lsn)


def _to_rebase(log: Log, horizon: Manifest) -> tuple[str, ...]:
    """The tables whose bases are older than some change up to the horizon."""
    return tuple(
        name
        for name, table in table_logs(log).items()
        if table.base and table.span(table.base.position, horizon.end)
    )
