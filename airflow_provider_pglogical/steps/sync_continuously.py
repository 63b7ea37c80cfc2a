"""All of a continuous pipeline's tasks, as the threads of one process."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Protocol

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.plan.failures import failure, raise_failures
from airflow_provider_pglogical.plan.job_specs import Failure
from airflow_provider_pglogical.steps import setup
from airflow_provider_pglogical.steps.capture_continuously import capture_continuously
from airflow_provider_pglogical.steps.continuous import RESTART_SECONDS, apply_continuously
from airflow_provider_pglogical.steps.maintain import maintain
from airflow_provider_pglogical.steps.negotiate import negotiate
from airflow_provider_pglogical.steps.snapshot import snapshot_continuously
from airflow_provider_pglogical.threads import in_background
from airflow_provider_pglogical.waiting import wait_until

logger = logging.getLogger(__name__)

_MAINTAIN_EVERY = timedelta(hours=1)
_RETRY_SECONDS, _HANDOVER_SECONDS = 60, 300


class _Report(Protocol):
    @property
    def failures(self) -> Mapping[str, Failure]: ...


def sync_continuously(bound: BoundPipeline, stop: threading.Event) -> None:
    """Run until `stop` is set, a later run takes over, or capture fails for good.

    The sinks then get all that has been captured. Trouble in another step holds up nothing else,
    and is raised at the end if it has lasted.
    """
    setup.create(bound)
    negotiate(bound)
    run_at, captured = datetime.now(UTC), threading.Event()
    steps: dict[str, Callable[[BoundPipeline], _Report | None]] = {
        "snapshot": partial(snapshot_continuously, run_at=run_at, stop=captured),
        "maintain": partial(_maintain_regularly, stop=captured),
    }
    for sink in bound.pipeline.sinks:
        apply = partial(apply_continuously, sink=sink, run_at=run_at, stop=captured)
        steps[f"sink {sink.name}"] = apply
    own = {name: replace(bound) for name in steps}  # a launcher runs one job at a time
    running = {
        name: in_background(partial(_persist, name, partial(step, own[name]), captured))
        for name, step in steps.items()
    }
    try:
        capture_continuously(bound, run_at, stop)
        # A later run has taken over, unless `stop` is set. Its jobs take longer to get ready.
        leased = [step for name, step in running.items() if name != "maintain"]
        wait_until(lambda: stop.is_set() or all(e.done() for e in leased), _HANDOVER_SECONDS)
        captured.set()
        failures = {name: e for step in running.values() for name, e in step.result().items()}
    except PglogicalError:
        captured.set()
        wait(running.values())
        raise
    finally:
        captured.set()
        for name, step in running.items():
            if not step.done():  # as after a second signal
                own[name].kill_job()
    raise_failures(failures)


def _persist(
    name: str, step: Callable[[], _Report | None], stop: threading.Event
) -> dict[str, Failure]:
    """Run a step, and again while it fails as a whole. Return the failures of its last try."""
    while True:
        try:
            report = step()
        except Exception as error:
            logger.warning("%s failed: %s", name.capitalize(), (failed := failure(error)).message)
            if stop.wait(RESTART_SECONDS if failed.transient else _RETRY_SECONDS):
                return {name: failed}
        else:
            return {f"{k} in {name}": v for k, v in report.failures.items()} if report else {}


def _maintain_regularly(bound: BoundPipeline, stop: threading.Event) -> _Report | None:
    report = None
    while not stop.wait(min(_MAINTAIN_EVERY, bound.pipeline.retention).total_seconds()):
        for name, each in (report := maintain(bound)).failures.items():
            logger.warning("%s: %s", name, each.message)
    return report
