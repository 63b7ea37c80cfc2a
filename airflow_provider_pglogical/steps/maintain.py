"""Keep the log from growing without end."""

import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime

from airflow_provider_pglogical.jobs.description import Failure, FoldJob
from airflow_provider_pglogical.log import retention
from airflow_provider_pglogical.log.history import histories
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.records import Manifest
from airflow_provider_pglogical.steps.runtime import Runtime

logger = logging.getLogger(__name__)


@dataclass
class Maintained:
    pruned_segments: int = 0
    failures: dict[str, Failure] = field(default_factory=dict)


def maintain(runtime: Runtime) -> Maintained:
    report = Maintained()
    retention.sweep(runtime.log)
    _prune(runtime, report)
    return report


def _prune(runtime: Runtime, report: Maintained) -> None:
    pipeline, log = runtime.pipeline, runtime.log
    floor, before = log.floor(), datetime.now(UTC) - pipeline.retention
    pin = retention.oldest_pin(log, histories(log), pipeline.sinks)
    horizon = retention.horizon(log, log.head(), before, pin)
    if tables := _needing(log, horizon):
        # Folding writes whole tables, so it waits until a seventh of the retention can go at once.
        if log.segment(floor + 1).captured_at > before - pipeline.retention / 7:
            return
        logger.info("Folding the changes up to %s into new bases of %s", horizon.end.lsn, tables)
        report.failures |= runtime.run(FoldJob(tables, horizon.end), dict[str, Failure])
        if _needing(log, horizon):
            return
        retention.sweep(log)
    retention.prune(log, horizon)
    report.pruned_segments = horizon.number - floor
    if report.pruned_segments:
        logger.info("Pruned %d segments, up to %s", report.pruned_segments, horizon.end.lsn)


def _needing(log: Log, horizon: Manifest) -> tuple[str, ...]:
    """The tables whose bases are older than some change up to the horizon."""
    found = histories(log).items()
    return tuple(n for n, h in found if h.base and h.span(h.base.position, horizon.end))
