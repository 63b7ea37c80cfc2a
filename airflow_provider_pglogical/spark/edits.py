"""From a plan to the rows that carry it out."""

from dataclasses import replace

from pyspark.sql import SparkSession

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.plan.plan import Action, Plan
from airflow_provider_pglogical.spark import changelog_rows, exchange
from airflow_provider_pglogical.spark.edit import Edit
from airflow_provider_pglogical.spark.replay import SparkReplay


def build_edit(spark: SparkSession, plan: Plan, options: Table, decoder: Decoder) -> Edit:
    """This reads and checks every file that the plan needs, before any sink changes."""
    table_log, mark = plan.table_log, plan.watermark
    if plan.action is Action.APPEND:
        edit = changelog_rows.edit(
            spark, table_log, plan.span, mark.layout, options, plan.gap, decoder.hash_key
        )
        return replace(edit, replace=plan.previous is None)
    replay, base = SparkReplay(spark, decoder), table_log.base
    assert base
    if plan.action is Action.LOAD:
        return exchange.with_layers(replay, replay.table(plan.stored, plan.span), (), plan.arriving)
    if plan.action is Action.MERGE:
        return exchange.with_layers(replay, replay.changes(plan.span), plan.leaving, plan.arriving)
    assert plan.action is Action.REPAIR
    return replay.repair(plan.span, base, table_log.span(base.position, mark.position))
