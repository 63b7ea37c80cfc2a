"""Notice, without a JVM, that a sink has lost what was written to it."""

import logging

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.plan import planner
from airflow_provider_pglogical.plan.job_specs import ApplyJob
from airflow_provider_pglogical.sinks.access import access_to
from airflow_provider_pglogical.steps.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.steps.wording import some

logger = logging.getLogger(__name__)


def audit(bound: BoundPipeline, job: ApplyJob) -> None:
    """Compare the sink's watermarks with its receipt, and note there what the job must look at.

    A table that went back stops counting as current at once. If any watermark cannot be read from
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
    secrets, found = bound.secrets(job, sink), dict[str, Watermark | None]()
    try:
        found = access_to(sink, log.store.uri, secrets).read_watermarks(expected.keys())
    except Exception as error:  # Spark may have a way to the sink that this machine lacks
        reason = error if isinstance(error, PglogicalError) else type(error).__name__
        logger.info("Sink %s cannot be read from here, so Spark checks it: %s", sink.name, reason)
    lost = {
        name: found[target]
        for target, (name, mark) in expected.items()
        if target in found and receipts.went_back(found[target], mark)
    }
    if lost:
        logger.warning("Sink %s lacks what was written to %s", sink.name, some(list(lost)))
    if lost or found.keys() != expected.keys():
        receipts.suspect(log, sink, lost.keys())
