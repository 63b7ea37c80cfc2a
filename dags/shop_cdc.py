"""Keep the shop's Iceberg tables equal to its database."""

import os
from datetime import datetime

from airflow.sdk import DAG
from shop import pipeline

from airflow_provider_pglogical import ReplicationTaskGroup

with DAG(
    "shop_cdc",
    schedule=os.environ.get("SHOP_SCHEDULE", "*/5 * * * *"),
    start_date=datetime(2026, 1, 1),
    default_args={"retries": 2},
):
    ReplicationTaskGroup(pipeline=pipeline)
