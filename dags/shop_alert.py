"""Fail, and so alert, when the data is old, or the slot falls behind or is in danger."""

from datetime import timedelta

from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException
from shop import pipeline

from airflow_provider_pglogical import FreshnessSensor, SlotHealthSensor, SlotLagSensor

GB = 10**9


@task
def alert(finding):
    """Give this task an on_failure_callback, or replace it with your pager's operator."""
    raise AirflowFailException(f"Slot {pipeline.slot} needs attention. {finding['message']}")


# One look in each run. If all is well, the slot's sensors and their alerts are skipped.
with DAG("shop_alert", schedule="*/10 * * * *", default_args={"timeout": 0, "soft_fail": True}):
    late = SlotLagSensor(task_id="late", pipeline=pipeline, age=timedelta(minutes=30))
    unhealthy = SlotHealthSensor(
        task_id="unhealthy",
        pipeline=pipeline,
        max_retained_bytes=20 * GB,
        min_headroom_bytes=5 * GB,
    )
    alert(late.output)
    alert(unhealthy.output)

    # The slot is well while applies are stuck. This one looks at the sink, and fails by itself.
    FreshnessSensor(
        task_id="fresh",
        pipeline=pipeline,
        table="public.orders",
        target="{{ dag_run.run_after - macros.timedelta(minutes=30) }}",
        soft_fail=False,
    )
