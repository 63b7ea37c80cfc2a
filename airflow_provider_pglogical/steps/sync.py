"""The commands that run several steps in one process, as the task group does in a run."""

from collections.abc import Sequence

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.edges import Edge
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.errors import PglogicalError, raise_all
from airflow_provider_pglogical.plan.failures import failure, raise_failures
from airflow_provider_pglogical.plan.job_specs import Failure
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.ranges import Request, require_repairable
from airflow_provider_pglogical.steps import setup, snapshot
from airflow_provider_pglogical.steps.apply import Applied, apply
from airflow_provider_pglogical.steps.capture import capture
from airflow_provider_pglogical.steps.early_apply import applying_meanwhile
from airflow_provider_pglogical.steps.maintain import maintain
from airflow_provider_pglogical.steps.negotiate import negotiate


def sync(bound: BoundPipeline) -> dict[str, Applied]:
    setup.create(bound)
    negotiate(bound)
    with applying_meanwhile(bound) as early:
        capture(bound)
    try:
        failures = snapshot.take_missing(bound).failures
    except PglogicalError as error:
        failures = {"snapshot": failure(error)}
    applied = _finish(bound, failures)
    return {name: each.after(early.get(name)) for name, each in applied.items()}


def resnapshot(bound: BoundPipeline, tables: Sequence[str] = ()) -> dict[str, Applied]:
    """New bases of these tables, or of all. After a gap, so do the others that have changed."""
    again = [snapshot.ALL, *tables] if setup.recover(bound) or not tables else tables
    with snapshot.taken(bound, again) as report:
        return _finish(bound, report.failures)


def repair(
    bound: BoundPipeline, only: str | None = None, tables: Sequence[str] = (), start: Edge = None
) -> dict[str, Applied]:
    """Write again, from the log, the rows that changed since `start`, or else whole tables."""
    bound.obey_newest_declaration()
    require_repairable(start, None, field="--start")
    names, followed = bound.followed(tables), bound.log.head().definitions
    chosen = [bound.pipeline.sink(only)] if only else bound.pipeline.sinks
    sinks = [sink for sink in chosen if not mode_of(sink).only_grows]
    require(sinks, "There is no mirror or history table to repair. A changelog is never rewritten.")
    raise_all(
        f"No sink that is repaired takes {name}. Name another table, or another sink."
        for name in names
        if not any(sink.takes(name, followed[name].ancestors) for sink in sinks)
    )
    failures: dict[str, Failure] = {}
    applied = _apply_each(bound, sinks, Request(start, tables=names, repair=True), failures)
    waits = Failure("It waits for a base. `airflow pglogical sync FILE` takes that, and loads it.")
    for sink_name, report in applied.items():
        failures |= {f"{name} in {sink_name}": waits for name in report.waiting}
    raise_failures(failures)
    return applied


def _finish(bound: BoundPipeline, failures: dict[str, Failure]) -> dict[str, Applied]:
    applied = _apply_each(bound, bound.pipeline.sinks, Request(), failures)
    raise_failures(failures | maintain(bound).failures)
    return applied


def _apply_each(
    bound: BoundPipeline, sinks: Sequence[Sink], request: Request, failures: dict[str, Failure]
) -> dict[str, Applied]:
    """A sink's trouble is added to `failures`, and holds up no other sink."""
    applied = {}
    for sink in sinks:
        try:
            applied[sink.name] = report = apply(bound, sink, request)
            failures |= {f"{name} in {sink.name}": each for name, each in report.failures.items()}
        except PglogicalError as error:
            failures[f"sink {sink.name}"] = failure(error)
    return applied
