"""Capture every minute, and apply at Spark's own pace."""

from airflow.sdk import DAG, Asset
from shop import pipeline

from airflow_provider_pglogical import (
    ApplyOperator,
    CaptureOperator,
    CreateSlotOperator,
    MaintainOperator,
    NegotiateOperator,
    SnapshotOperator,
)

log = Asset("shop_log")
shared = {"pipeline": pipeline, "retries": 2}

with DAG("shop_capture", schedule="* * * * *", max_active_runs=1, default_args=shared):
    (
        CreateSlotOperator(task_id="slot")
        >> NegotiateOperator(task_id="negotiate")
        >> CaptureOperator(task_id="capture", outlets=[log])
    )

with DAG("shop_apply", schedule=log, max_active_runs=1, default_args=shared):
    snapshot = SnapshotOperator(task_id="snapshot")
    apply = ApplyOperator(task_id="apply", trigger_rule="all_done")
    snapshot >> apply
    [snapshot, apply] >> MaintainOperator(task_id="maintain")
