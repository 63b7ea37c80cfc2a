"""The writer that a job uses."""

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan.job_specs import Secrets
from airflow_provider_pglogical.sinks.access import access_to
from airflow_provider_pglogical.sinks.interface import SinkWriter
from airflow_provider_pglogical.sinks.merged.writer import MergingWriter


def open_writer(tasks: Tasks, log: Log, sink: Sink, secrets: Secrets) -> SinkWriter:
    own = access_to(sink, log.store.uri, secrets).open_writer(tasks, log)
    return MergingWriter(own, tasks, log, sink.name)
