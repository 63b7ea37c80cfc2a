"""Merge the tenants of two databases, a schema each, into one Iceberg table for each of theirs."""

import os
from datetime import datetime
from pathlib import Path

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, AssetAny

from airflow_provider_pglogical import (
    IcebergSink,
    Pipeline,
    ReplicationTaskGroup,
    Table,
    table_asset,
)

DATA = os.environ.get("SAAS_DATA", Path.home() / "saas")

shards = [
    Pipeline(
        name=f"saas_{region}",
        conn_id=f"saas_{region}_db",
        tables=[Table("tenant_*.*", merge_into="saas.*")],
        log_uri=f"{DATA}/log/{region}",
        sinks=[IcebergSink(warehouse=f"{DATA}/lake")],
    )
    for region in ("eu", "us")
]

with DAG(
    "saas_cdc",
    schedule="*/5 * * * *",
    start_date=datetime(2026, 1, 1),
    default_args={"retries": 2},
):
    for shard in shards:
        ReplicationTaskGroup(pipeline=shard)

orders = AssetAny(*(table_asset(shard, "saas.orders") for shard in shards))

with DAG("saas_orders_changed", schedule=orders):
    EmptyOperator(task_id="refresh_dashboard")
