"""Let one `sync` start Spark, and write to a lake, while it is still capturing."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.sinks.lake import LakeSink
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.steps.apply import Applied
from airflow_provider_pglogical.steps.continuous import Director
from airflow_provider_pglogical.threads import in_background, meanwhile

logger = logging.getLogger(__name__)

LEAST_CHANGES = 50_000  # fewer are captured in less time than a job takes to start
_POLL = timedelta(seconds=0.25)


@contextlib.contextmanager
def applying_meanwhile(bound: BoundPipeline) -> Iterator[dict[str, Applied]]:
    """Start a continuous job once the block has captured much, and end it after the block.

    Only the first sink gets one, as all jobs may share one machine. The result, by sink, is there
    after the block. Errors are left to the ordinary apply step, which must follow.
    """
    own = replace(bound)  # with a log and a launcher of its own
    first_ordinal, stop = bound.log.head().next_ordinal, threading.Event()
    running: dict[str, Future[Applied]] = {}
    applied: dict[str, Applied] = {}

    def start_if_due() -> bool:
        with contextlib.suppress(PglogicalError):
            if own.log.head().next_ordinal - first_ordinal < LEAST_CHANGES:
                return False
            for sink in own.pipeline.sinks[:1]:
                # A database takes longer to replace an early batch's rows than the overlap saves.
                director = Director(own, sink, _POLL, stop, waits=not isinstance(sink, LakeSink))
                running[sink.name] = in_background(director.run)
        return True

    try:
        with meanwhile(start_if_due, every=_POLL.total_seconds(), join=60):
            yield applied
        stop.set()
        for name, job in running.items():
            try:
                applied[name] = job.result()
            except PglogicalError as error:
                logger.info("Sink %s is tried again. %s", name, error)
    finally:
        stop.set()
        if not all(job.done() for job in running.values()):
            own.kill_job()
