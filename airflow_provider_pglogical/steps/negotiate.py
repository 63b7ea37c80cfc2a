"""Settle the plugin's parameters, record them, and show them."""

import logging

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.log.formats import Negotiation
from airflow_provider_pglogical.log.log import AGREEMENT
from airflow_provider_pglogical.protocol.startup import Agreement
from airflow_provider_pglogical.source import continuity, negotiation, slot, table_reader

logger = logging.getLogger(__name__)


def negotiate(bound: BoundPipeline) -> Agreement:
    """What capture will use. The plugin is asked again only if proposal or server has changed."""
    with bound.holding_slot() as connection:
        pipeline, log = bound.pipeline, bound.log
        definitions = {}
        if pipeline.plugin.binary:  # no other parameter depends on the tables
            definitions = table_reader.published(connection, pipeline, log).definitions
        proposal = negotiation.propose(
            connection, pipeline.name, pipeline.plugin, definitions.values()
        )
        agreement = negotiation.settled(connection, log, proposal)
        if agreement is None:
            released = slot.released(connection, pipeline.slot)
            ours = continuity.require_slot(connection, pipeline.slot, released, log.head())
            agreement = negotiation.confirm(bound.source, ours, proposal)
            log.put(AGREEMENT, Negotiation(connection.info.server_version, proposal, agreement))
    logger.info("Parameters of %s: %s", agreement.plugin, agreement.parameters)
    if agreement.answer:
        logger.info("Its answer: %s", agreement.answer)
    for note in agreement.notes:
        logger.warning("%s", note)
    return agreement
