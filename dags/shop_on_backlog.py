"""Run when a thousand changes wait, and hourly in any case, so that the slot keeps moving."""

from airflow.sdk import DAG, Asset, AssetOrTimeSchedule, AssetWatcher, CronTriggerTimetable
from shop import pipeline

from airflow_provider_pglogical import BacklogTrigger, ReplicationTaskGroup

watcher = AssetWatcher("shop_slot", BacklogTrigger(pipeline=pipeline, min_changes=1000))
schedule = AssetOrTimeSchedule(
    assets=Asset("shop_backlog", watchers=[watcher]),
    timetable=CronTriggerTimetable("0 * * * *", timezone="UTC"),
)

with DAG("shop_on_backlog", schedule=schedule):
    ReplicationTaskGroup(pipeline=pipeline)
