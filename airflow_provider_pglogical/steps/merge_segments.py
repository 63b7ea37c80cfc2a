"""The part of maintenance that merges the log's small segments."""

import logging

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import merging, retention
from airflow_provider_pglogical.postgres.connection import try_lock
from airflow_provider_pglogical.wording import counted

logger = logging.getLogger(__name__)


def merge_segments(bound: BoundPipeline) -> int:
    """Return how many segments fewer a reader has to go through."""
    log, fewer = bound.log, 0
    try:
        for block in merging.due(log):
            # For one block at a time, so that an erasure that waits for this lock gets its turn.
            with bound.source.connect() as connection:
                if not try_lock(connection, "rewrite", log.identity.id):
                    break
                fewer += merging.merge(log, block)
    except TransientError as error:  # the rest of maintenance needs no source
        logger.warning("Merging small segments is left for the next run. %s", error)
    retention.delete_originals(log)
    if fewer:
        logger.info("Merged %s into later ones", counted(fewer, "small segment"))
    return fewer
