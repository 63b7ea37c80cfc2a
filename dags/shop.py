"""The pipeline that the example DAGs share."""

import os
from pathlib import Path

from airflow_provider_pglogical import IcebergSink, Pipeline

DATA = os.environ.get("SHOP_DATA", Path.home() / "shop")

pipeline = Pipeline(
    name="shop",
    conn_id="shop_db",
    tables=["public.customers", "public.orders"],
    log_uri=f"{DATA}/log",
    sinks=[IcebergSink(warehouse=f"{DATA}/lake")],
)
