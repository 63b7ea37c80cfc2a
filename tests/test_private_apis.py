"""The private names of Airflow, its Spark provider and PySpark that we use. Each has one user."""

import contextlib
import inspect
from datetime import timedelta

import pendulum
import pytest
from airflow import sdk
from airflow.dag_processing.bundles.local import LocalDagBundle
from airflow.models.taskinstance import TaskInstance, uuid7
from airflow.providers.apache.spark.hooks.spark_submit import SparkSubmitHook
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from pyspark.sql.connect.client import SparkConnectClient

from airflow_provider_pglogical.hooks.timetables import next_tick, previous_tick
from airflow_provider_pglogical.operators.dates import pinned_at
from airflow_provider_pglogical.spark.launchers.connect_sessions import limit_retries
from airflow_provider_pglogical.spark.launchers.spark_submit import SubmitHook
from tests.support.airflow import dag_run

TICK = pendulum.datetime(2030, 1, 1, 12)


@pytest.mark.parametrize(
    "name",
    [
        n
        for n in vars(SubmitHook)
        if n[0] == "_" and n[1] != "_" and callable(getattr(SubmitHook, n))
    ],
)
def test_the_hook_still_calls_what_we_override(name):
    ours, theirs = (
        inspect.signature(getattr(hook, name)) for hook in (SubmitHook, SparkSubmitHook)
    )
    assert list(ours.parameters) == list(theirs.parameters)
    assert f"self.{name}(" in inspect.getsource(SparkSubmitHook)


def test_a_connect_client_takes_our_retry_policy():
    # It connects on first use. Left open, it would call its server when Python exits, and retry.
    with contextlib.closing(SparkConnectClient("sc://127.0.0.1:1")) as client:
        limit_retries(client)
        assert [policy.max_retries for policy in client.get_retry_policies()] == [5]


def test_timetables_still_look_back_and_ahead():
    crons = sdk.MultipleCronTriggerTimetable("0 12 * * *", "0 9 * * *", timezone="UTC")
    assert previous_tick(crons, TICK) == TICK - timedelta(hours=3)
    assert next_tick(crons, TICK) == TICK + timedelta(hours=21)


def test_only_a_run_of_a_versioned_bundle_can_be_older_than_its_file(tmp_path):
    def pinned(version="1a2b3c", try_number=1, **run):
        bundle = LocalDagBundle(name="b", path=str(tmp_path))
        bundle.version = version
        instance = RuntimeTaskInstance.model_construct(
            id=uuid7(), bundle_instance=bundle, try_number=try_number
        )
        return pinned_at({"ti": instance, "dag_run": dag_run(run_after=TICK, **run)})

    assert "bundle_instance" in RuntimeTaskInstance.model_fields
    assert TaskInstance.id.default.arg.__name__ == uuid7.__name__
    assert (pinned(), pinned(None)) == (TICK, None)
    assert abs(pinned(run_type="backfill") - pendulum.now()) < timedelta(minutes=1)
    assert pinned(run_type="backfill", clear_number=1) == TICK
    assert pinned(run_type="backfill", try_number=2) == TICK
