"""Sink tables as Airflow assets."""

from urllib.parse import quote

from airflow.sdk import Asset, AssetAlias

from airflow_provider_pglogical.names import TableName
from airflow_provider_pglogical.pipeline import Pipeline


def table_asset(pipeline: Pipeline, table: str, sink: str | None = None) -> Asset:
    """The asset that is updated when this source table's mirror in a sink changes."""
    name = quote(str(TableName.parse(table)), safe="")
    return Asset(f"pglogical://{pipeline.name}/{pipeline.sink(sink).name}/{name}")


def sink_alias(pipeline: Pipeline, sink: str) -> AssetAlias:
    """A plain outlet would be updated by every run, changed or not."""
    return AssetAlias(f"pglogical.{pipeline.name}.{sink}")
