"""Compare sinks with the source, while the source takes writes."""

import logging
import shlex
from collections.abc import Iterator, Sequence

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.log.layout import RESCUED
from airflow_provider_pglogical.plan.job_specs import (
    Comparison,
    Failure,
    VerifyJob,
    VerifyReport,
)
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.ranges import Request
from airflow_provider_pglogical.protocol.identifiers import spell
from airflow_provider_pglogical.steps import apply, snapshot
from airflow_provider_pglogical.steps.capture import capture
from airflow_provider_pglogical.wording import counted, some

logger = logging.getLogger(__name__)

_COLUMNS_NAMED = 20


def verify(
    bound: BoundPipeline, only: str | None = None, tables: Sequence[str] = ()
) -> dict[str, VerifyReport]:
    """Take snapshots, bring each sink up to their LSN, and compare."""
    bound.obey_newest_declaration()
    chosen = [bound.pipeline.sink(only)] if only else bound.pipeline.sinks
    sinks = [sink for sink in chosen if mode_of(sink).verifiable]
    require(sinks, "There is no mirror to compare: a changelog has no equal in the source.")
    capture(bound)
    followed = bound.log.head().definitions
    takes = {s.name: {n for n, e in followed.items() if s.takes(n, e.ancestors)} for s in sinks}
    names = bound.followed(tables) or tuple(followed)
    names = tuple(name for name in names if any(name in each for each in takes.values()))
    require(
        names or not tables,
        f"No sink that is compared takes {', '.join(tables)}. Name another table, or another sink.",
    )
    failures = dict.fromkeys(
        names, Failure("It cannot be read. Run `airflow pglogical check FILE`.")
    )
    with bound.source.connect() as connection:
        taken = snapshot.take(bound, connection, names, failures)
    snapshots = tuple(base for base, _ in taken)
    reports = {sink.name: VerifyReport() for sink in sinks}
    try:
        capture(bound)
        for sink in sinks:
            if own := tuple(each for each in snapshots if each.definition.name in takes[sink.name]):
                job = apply.describe(bound, sink, Request(end=own[0].position.lsn))
                apply.audit(bound, job)
                reports[sink.name] = bound.run(VerifyJob(job, own), VerifyReport, sink)
    finally:
        for _, attempt in taken:
            attempt.discard(bound.log)
    for sink_name, report in reports.items():
        _show(sink_name, report)
        unread = {name: failure for name, failure in failures.items() if name in takes[sink_name]}
        report.failures = unread | report.failures
    return reports


def _show(sink: str, report: VerifyReport) -> None:
    for name, each in report.tables.items():
        if each.equal:
            rows = counted(each.rows, "row")
            logger.info("%s in %s: %s, equal at %s", name, sink, rows, each.position.lsn)
        for inexact in _inexact(each):
            logger.warning("%s in %s: %s", name, sink, inexact)


def findings(reports: dict[str, VerifyReport]) -> dict[str, Failure]:
    """Every table that differs, or that could not be compared. No row's values are told."""
    failures: dict[str, Failure] = {}
    for sink, report in reports.items():
        failures |= {f"{name} in {sink}": failure for name, failure in report.failures.items()}
        for name, each in report.tables.items():
            if not each.equal:
                texts = [*_faults(each), _advice(each, name, sink)]
                failures[f"{name} in {sink}"] = Failure(" ".join(texts))
    return failures


def _inexact(comparison: Comparison) -> Iterator[str]:
    for column, count in comparison.rescued.items():
        text = f"Column {column!r} is inexact in {counted(count, 'row')}: see {RESCUED}."
        if beyond := comparison.out_of_range.get(column):
            text += (
                f" In {beyond:,} of them the value is too large or no number, so sums are wrong. "
                "Table(column_types=...) chooses another type, such as double or string."
            )
        yield text


def _faults(comparison: Comparison) -> Iterator[str]:
    if counts := ", ".join(f"{keys.count:,} {kind}" for kind, keys in comparison.kinds.items()):
        yield f"Its rows differ from the source's at {comparison.position.lsn}: {counts}."
    if columns := [spell(name) for name in comparison.columns]:
        yield f"Values differ in {some(columns, _COLUMNS_NAMED)}."
    if hidden := [f"{counted(n, 'row')} by {spell(name)}" for name, n in comparison.hidden.items()]:
        yield f"Wrong statistics hide rows from filtered reads: {some(hidden, _COLUMNS_NAMED)}."


def _advice(comparison: Comparison, table: str, sink: str) -> str:
    arguments = f"FILE --table {shlex.quote(table)}"
    repair = f"`airflow pglogical repair {arguments} --sink {sink}`"
    resnapshot = f"`airflow pglogical resnapshot {arguments}` copies the table from the source."
    if not comparison.kinds:
        return f"Its rows are right, and {repair} writes those files again."
    if comparison.log_differs is None:
        return f"Run {repair}. If the difference stays, the log has it too, and {resnapshot}"
    if comparison.log_differs:
        return f"The log differs from the source too, so a repair cannot help. {resnapshot}"
    return f"The log is right, so {repair} mends it."
