"""Offer a writer the rows that got another key between a table's two watermarks."""

from collections.abc import Mapping
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.kernel.decoder import slices
from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.sinks.interface import Commit, SinkWriter
from airflow_provider_pglogical.spark import key_changes
from airflow_provider_pglogical.spark.decoders import decoder_of
from airflow_provider_pglogical.spark.each_table import each_table


def offer(
    spark: SparkSession,
    writer: SinkWriter,
    plans: Mapping[str, Plan],
    commits: Mapping[str, Commit],
    hash_key: str | None,
) -> dict[str, ChangeStatistics | Exception]:
    """Return the errors of the tables that cannot be written for it."""
    errors = each_table(plans, lambda n: _offer(spark, writer, plans[n], commits[n], hash_key))
    return {name: error for name, error in errors.items() if error}


def _offer(
    spark: SparkSession, writer: SinkWriter, plan: Plan, commit: Commit, hash_key: str | None
) -> None:
    """A changelog and a history table have none: their rows stay what they are."""
    table_log, before, after = plan.table_log, plan.previous, plan.watermark
    if after.layout.changelog or cdc_columns.VALID_TO in after.layout.attnums or before is None:
        return
    if (before.log_id, before.position.epoch) != (after.log_id, after.position.epoch):
        return
    span, present = table_log.span(before.position, after.position), table_log.definition
    chunks = tuple(
        each
        for each in span.chunks
        if (each.definition.relation, each.definition.key) == (present.relation, present.key)
        and table_log.is_legible(each, span.start)
    )

    def moves() -> DataFrame:
        decoder = decoder_of(plan, hash_key)
        layout = replace(decoder.layout, fields=tuple(decoder.layout.source_fields)).identifying
        parts = slices(replace(span, chunks=chunks))
        return key_changes.moves(spark, replace(decoder, layout=layout), parts)

    if any(each.chunk.updates for each in chunks):
        writer.follow_keys(commit, moves)
