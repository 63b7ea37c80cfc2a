"""The commands that run several steps in one process, as the task group does in a run."""

from collections.abc import Sequence

from airflow_provider_pglogical.errors import PglogicalError, raise_all
from airflow_provider_pglogical.planning.failures import failure
from airflow_provider_pglogical.planning.job_specs import Failure
from airflow_provider_pglogical.planning.modes import mode_of
from airflow_provider_pglogical.sink import Sink
from airflow_provider_pglogical.steps import setup, snapshot
from airflow_provider_pglogical.steps.apply import Applied, apply
from airflow_provider_pglogical.steps.capture import capture
from airflow_provider_pglogical.steps.maintain import maintain
from airflow_provider_pglogical.steps.negotiate import negotiate
from airflow_provider_pglogical.steps.ranges import Edge, Request, require_repairable
from airflow_provider_pglogical.steps.runtime import Runtime, raise_failures
from airflow_provider_pglogical.validation import require


def sync(runtime: Runtime) -> dict[str, Applied]:
    setup.create(runtime)
    negotiate(runtime)
    capture(runtime)
    try:
        failures = snapshot.take_missing(runtime).failures
    except PglogicalError as error:
        failures = {"snapshot": failure(error)}
    return _finish(runtime, failures)


def resnapshot(runtime: Runtime, tables: Sequence[str] = ()) -> dict[str, Applied]:
    """New bases of these tables, or of all. After a gap, all get one."""
    again = [snapshot.ALL] if setup.recover(runtime) or not tables else tables
    return _finish(runtime, snapshot.take_missing(runtime, again).failures)


def repair(
    runtime: Runtime, only: str | None = None, tables: Sequence[str] = (), start: Edge = None
) -> dict[str, Applied]:
    """Write again, from the log, the rows that changed since `start`, or else whole tables."""
    runtime.obey_newest_declaration()
    require_repairable(start, None, field="--start")
    names, followed = runtime.followed(tables), runtime.log.head().definitions
    chosen = [runtime.pipeline.sink(only)] if only else runtime.pipeline.sinks
    sinks = [sink for sink in chosen if not mode_of(sink).only_grows]
    require(sinks, "There is no mirror or history table to repair. A changelog is never rewritten.")
    raise_all(
        f"No sink that is repaired takes {name}. Name another table, or another sink."
        for name in names
        if not any(sink.takes(name, followed[name].ancestors) for sink in sinks)
    )
    failures: dict[str, Failure] = {}
    applied = _apply_each(runtime, sinks, Request(start, tables=names, repair=True), failures)
    waits = Failure("It waits for a base. `airflow pglogical sync FILE` takes that, and loads it.")
    for sink_name, report in applied.items():
        failures |= {f"{name} in {sink_name}": waits for name in report.waiting}
    raise_failures(failures)
    return applied


def _finish(runtime: Runtime, failures: dict[str, Failure]) -> dict[str, Applied]:
    applied = _apply_each(runtime, runtime.pipeline.sinks, Request(), failures)
    raise_failures(failures | maintain(runtime).failures)
    return applied


def _apply_each(
    runtime: Runtime, sinks: Sequence[Sink], request: Request, failures: dict[str, Failure]
) -> dict[str, Applied]:
    """A sink's trouble is added to `failures`, and holds up no other sink."""
    applied = {}
    for sink in sinks:
        try:
            applied[sink.name] = report = apply(runtime, sink, request)
            failures |= {f"{name} in {sink.name}": each for name, each in report.failures.items()}
        except PglogicalError as error:
            failures[f"sink {sink.name}"] = failure(error)
    return applied
