"""Keep the shop's Iceberg tables seconds behind its database. Each run hands over to the next."""

import os
from datetime import datetime

from airflow.sdk import DAG
from shop import pipeline

from airflow_provider_pglogical import ReplicationTaskGroup

with DAG(
    "shop_continuous",
    schedule=os.environ.get("SHOP_SCHEDULE", "@hourly"),
    start_date=datetime(2026, 1, 1),
    default_args={"retries": 2},
):
    ReplicationTaskGroup(pipeline=pipeline, continuous=True)
