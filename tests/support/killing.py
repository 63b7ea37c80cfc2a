"""Steps in a process of their own, which can be killed or measured."""

import itertools
import os
import resource
import signal
from types import SimpleNamespace

from psycopg.conninfo import conninfo_to_dict

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.log import snapshot_progress
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.plan.ranges import Request
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.source import slot
from airflow_provider_pglogical.steps import apply as applying
from airflow_provider_pglogical.steps import capture, setup
from airflow_provider_pglogical.steps import sync as syncing

DURABLE = [
    (Store, "_write"),
    (Store, "delete"),
    (setup, "_publish"),
    (slot, "create"),
    (slot, "advance"),
]


def _bound(pipeline, uris, launcher=None):
    connections = SimpleNamespace(
        postgres=lambda conn_id: conninfo_to_dict(uris[conn_id]), properties=lambda conn_id: {}
    )
    return BoundPipeline(pipeline, connections, launcher or SimpleNamespace(remote=False))


def _die_at(point, steps):
    """Die at the given one of the moments before and after each of these steps."""
    points = itertools.count()

    def maybe_die():
        if next(points) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def mortal(step):
        def run(*arguments, **options):
            maybe_die()
            result = step(*arguments, **options)
            maybe_die()
            return result

        return run

    for owner, name in steps:
        setattr(owner, name, mortal(getattr(owner, name)))


def sync(pipeline, uris, point):
    _die_at(point, DURABLE)
    syncing.sync(_bound(pipeline, uris))


def snapshot_until(pipeline, uris, range_bytes, fraction):
    """Die while the range at this fraction of the table is being stored."""
    copy.RANGE_BYTES, record = range_bytes, snapshot_progress.record

    def mortal(log, attempt, copied):
        (plan,) = snapshot_progress.plans(log)
        if copied.number >= fraction * plan.leaves[0].count:
            os.kill(os.getpid(), signal.SIGKILL)
        record(log, attempt, copied)

    snapshot_progress.record = mortal
    syncing.sync(_bound(pipeline, uris))


def apply(pipeline, uris, point):
    """Over Spark Connect, so that this process is both the task and the driver."""
    from airflow.sdk import Connection

    from airflow_provider_pglogical.sinks.iceberg.arrow.folder_catalog import FolderTable
    from airflow_provider_pglogical.sinks.iceberg.sql import editing
    from airflow_provider_pglogical.sinks.iceberg.sql.table import IcebergTable
    from airflow_provider_pglogical.sinks.postgres import staging
    from airflow_provider_pglogical.sinks.postgres.writer import PostgresWriter
    from airflow_provider_pglogical.spark.launchers.spark_connect import ConnectLauncher

    iceberg = [(IcebergTable, "alter"), (editing, "apply"), (IcebergTable, "call")]
    iceberg += [(FolderTable, "publish"), (FolderTable, "_hint")]
    postgres = [(PostgresWriter, "end_batch"), (staging, "drop_tables")]
    _die_at(point, [(Store, "_write"), *iceberg, *postgres])
    launcher = ConnectLauncher(pipeline, Connection.from_uri(uris["spark"], "spark"))
    request = Request(run=str(point))
    applied = applying.apply(_bound(pipeline, uris, launcher), pipeline.sinks[0], request)
    assert applied.tables and not applied.failures


def apply_here(pipeline, uris, point):
    """Apply to every sink, with the jobs' tasks in this process."""
    from airflow_provider_pglogical.sinks.iceberg.arrow.folder_catalog import FolderTable
    from airflow_provider_pglogical.sinks.postgres.writer import PostgresWriter
    from tests.support.spark import WithoutSpark

    _die_at(point, [(Store, "_write"), (FolderTable, "publish"), (PostgresWriter, "end_batch")])
    for sink in pipeline.sinks:
        assert not applying.apply(
            _bound(pipeline, uris, WithoutSpark(None)), sink, Request()
        ).failures


def peak_of_capture(pipeline, uris):
    capture.capture(_bound(pipeline, uris))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
