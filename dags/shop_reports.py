"""Two ways for other DAGs to follow a mirrored table, and a nightly comparison with the source."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG
from shop import pipeline

from airflow_provider_pglogical import FreshnessSensor, VerifyOperator, table_asset

with DAG("shop_orders_changed", schedule=table_asset(pipeline, "public.orders")):
    EmptyOperator(task_id="refresh_dashboard")

with DAG("shop_daily_report", schedule="@daily"):
    (
        FreshnessSensor(
            task_id="whole_day", pipeline=pipeline, table="public.orders", deferrable=True
        )
        >> VerifyOperator(task_id="verify", pipeline=pipeline, tables=["public.orders"])
        >> EmptyOperator(task_id="report")
    )
