"""Apply a range to one sink. Spark is only started if there is something to do."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from threading import Event

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.log import erasures, receipts
from airflow_provider_pglogical.log.layout import RESCUED
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan import erasure, planner, ranges, taken_out, versions
from airflow_provider_pglogical.plan.job_specs import (
    ApplyJob,
    ApplyReport,
    Failure,
    TableReport,
)
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.plan import TableState
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.sinks.access import access_to
from airflow_provider_pglogical.sinks.merged.roster import read_watermarks
from airflow_provider_pglogical.wording import counted, some

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Applied:
    """What an apply step did. This is its XCom value."""

    start: Position
    end: Position
    tables: dict[str, TableReport]
    waiting: list[str]  # for a base
    failures: dict[str, Failure]

    def after(self, earlier: "Applied | None") -> "Applied":
        """With the counts of the step before it."""
        if earlier is None:
            return self
        both = ApplyReport(dict(earlier.tables))
        for name, table in self.tables.items():
            both.add(name, table)
        return replace(self, start=earlier.start, tables=both.tables)


def describe(bound: BoundPipeline, sink: Sink, request: ranges.Request) -> ApplyJob:
    """The job that meets a request, with its range resolved to positions."""
    resolved = ranges.resolve(bound.log, sink, request)
    return ApplyJob(
        sink,
        bound.pipeline.selection,
        resolved.start,
        resolved.end,
        tables=bound.followed(request.tables) or None,
        repair=request.repair and request.start is not None,
        reload=request.repair and request.start is None,
        compacts=bound.pipeline.compact_every is not None,
    )


def as_declared(bound: BoundPipeline, sink: Sink) -> Sink:
    """The sink of this name in the newest declaration."""
    bound.obey_newest_declaration()
    require(
        any(each.name == sink.name for each in bound.pipeline.sinks),
        f"Sink {sink.name} has been removed from the pipeline since this run was made. "
        "Start a new run.",
    )
    return bound.pipeline.sink(sink.name)


def apply(bound: BoundPipeline, sink: Sink, request: ranges.Request) -> Applied:
    sink = as_declared(bound, sink)
    job = describe(bound, sink, request)
    logger.info("Sink %s: %s", sink.name, ranges.purpose(bound.log, request, job.start, job.end))
    with noting_failure(bound.log, sink):
        audit(bound, job)
        earlier = [_run(bound, each) for each in taken_out.last_jobs(bound.log, job)]
        applied = _run(bound, job)
    for each in earlier:
        applied.tables.update(each.tables)
        applied.failures.update(each.failures)
    return applied


@contextlib.contextmanager
def noting_failure(log: Log, sink: Sink, unless: Event | None = None) -> Iterator[None]:
    """Keep in the receipt, for `status`, whether the last apply failed as a whole."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Airflow's timeout is no `Exception`
        if unless and unless.is_set() and isinstance(error, TransientError):
            raise
        # Spark's output and other programs' errors may hold secrets, which the log must not.
        ours = isinstance(error, PglogicalError)
        cause = str(error).splitlines()[0] if ours else f"It ended with {type(error).__name__}."
        with contextlib.suppress(PglogicalError):
            receipts.record_outcome(log, sink, cause)
        raise
    receipts.record_outcome(log, sink, None)


def _run(bound: BoundPipeline, job: ApplyJob) -> Applied:
    """Start the job, unless the receipt shows that it would find nothing to do."""
    sink = job.sink
    receipt, tables = receipts.read(bound.log, sink), planner.tables_of(bound.log, sink)
    layouts, problems = planner.ready(job, tables, bound.hash_key())
    goal, index = planner.goal_of(job), erasures.index(bound.log)
    doubted = receipts.to_look_at(receipt, layouts.keys(), whole_sink=job.tables is None)
    if (
        doubted
        or versions.are_due(sink, receipt, tables)
        or any(
            erasure.next_step(
                job, TableState(tables[name], layout, receipt.watermarks.get(name)), goal, index
            )
            for name, layout in layouts.items()
        )
    ):
        report = bound.run(job, ApplyReport, sink)
    else:
        logger.info("Sink %s has nothing to %s", sink.name, "repair" if job.repair else "apply")
        receipts.record(bound.log, sink, errors=problems)
        report = ApplyReport(failures={name: Failure(text) for name, text in problems.items()})
    return concluded(bound, job, report)


def concluded(bound: BoundPipeline, job: ApplyJob, report: ApplyReport) -> Applied:
    """Log what a job did, and give that as the step's result."""
    mode, tables = mode_of(job.sink), planner.tables_of(bound.log, job.sink)
    chosen = (name for name in job.tables or tables if name in tables)
    waiting = [name for name in chosen if not mode.is_ready(tables[name])]
    for name in waiting:
        logger.warning("%s waits for a base, and stays at its watermark", name)
    for name, table in report.tables.items():
        _show(name, table)
    return Applied(job.start, job.end, report.tables, waiting, report.failures)


def audit(bound: BoundPipeline, job: ApplyJob) -> None:
    """Notice, without a JVM, that a sink has lost what was written to it.

    Its watermarks are compared with its receipt, where it is noted what the job must look at. A
    table that went back stops counting as current at once. If any watermark cannot be read from
    here, the job opens every table.
    """
    log, sink = bound.log, job.sink
    receipt = receipts.read(log, sink)  # first, since the sink is written before its receipt
    layouts = planner.ready(job, planner.tables_of(log, sink), bound.hash_key()).usable
    expected = {
        mark.layout.target: (name, mark)
        for name, mark in receipt.watermarks.items()
        if name in layouts and layouts[name].target == mark.layout.target
    }
    if not expected:
        return
    secrets, found = bound.secrets(job, sink), {}
    try:
        found = read_watermarks(access_to(sink, log.store.uri, secrets), log, expected.keys())
    except Exception as error:  # Spark may have a way to the sink that this machine lacks
        reason = error if isinstance(error, PglogicalError) else type(error).__name__
        logger.info("Sink %s cannot be read from here, so Spark checks it: %s", sink.name, reason)
    lost = [
        name
        for target, (name, mark) in expected.items()
        if target in found and receipts.went_back(found[target], mark)
    ]
    if lost:
        logger.warning("Sink %s lacks what was written to %s", sink.name, some(lost))
    if lost or found.keys() != expected.keys():
        receipts.request_audit(log, sink, lost)


def _show(name: str, table: TableReport) -> None:
    parts = ["loaded"] if table.loaded else []
    counts = table.counts
    if changes := counts.pop("repaired"):
        rows = counted(table.rewritten, "row")
        parts.append(f"{rows} rewritten, to repair {counted(changes, 'change')}")
    parts += [counted(count, what.removesuffix("s")) for what, count in counts.items() if count]
    parts += [] if any(table.counts.values()) else ["no rows" if table.loaded else "no changes"]
    logger.info("%s: %s; watermark %s", name, ", ".join(parts), table.watermark.lsn)
    if table.reason and not table.loaded:
        logger.warning(
            "%s was compared with the log's rows, because %s. %s had to be written, and any "
            "change that the log does not have is dated at that comparison.",
            *(name, table.reason, counted(table.rewritten, "row")),
        )
    elif table.reason:  # a driver's own lines do not reach the task's log from every cluster
        logger.info("%s was loaded whole, because %s", name, table.reason)
    for column, count in table.rescued.items():
        logger.warning(
            "%s: %s of column %r %s not fit its type. It has the nearest values that do, which "
            "are rounded, or its greatest or least; and NULL where none is near, as for NaN. "
            "Their exact text is in %s. Table(column_types=...) chooses another type.",
            *(name, counted(count, "value"), column, "does" if count == 1 else "do", RESCUED),
        )
