"""Keep lakehouse tables and other databases equal to PostgreSQL, from Apache Airflow.

The names that need Airflow load on first use: Airflow imports this package before it is
configured, and Spark's nodes have no Airflow at all.
"""

import importlib
from typing import TYPE_CHECKING

from airflow_provider_pglogical.config.pipeline import PgLogical, PgOutput, Pipeline, SparkOptions
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.delta import DeltaSink
from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.config.sinks.postgres import PostgresSink
from airflow_provider_pglogical.errors import PglogicalError

if TYPE_CHECKING:
    from airflow_provider_pglogical.operators.assets import table_asset
    from airflow_provider_pglogical.operators.erase import EraseOperator
    from airflow_provider_pglogical.operators.group import ReplicationTaskGroup
    from airflow_provider_pglogical.operators.sink import (
        ApplyOperator,
        MaintainOperator,
        VerifyOperator,
    )
    from airflow_provider_pglogical.operators.source import (
        CaptureOperator,
        CreateSlotOperator,
        DropSlotOperator,
        NegotiateOperator,
        SnapshotOperator,
    )
    from airflow_provider_pglogical.operators.spark_job import SparkJob
    from airflow_provider_pglogical.sensors.sensors import (
        FreshnessSensor,
        SlotHealthSensor,
        SlotLagSensor,
    )
    from airflow_provider_pglogical.triggers.backlog import BacklogTrigger

__version__ = "0.3.0"
__all__ = [
    "ApplyOperator",
    "BacklogTrigger",
    "CaptureOperator",
    "CreateSlotOperator",
    "DeltaSink",
    "DropSlotOperator",
    "EraseOperator",
    "FreshnessSensor",
    "IcebergSink",
    "MaintainOperator",
    "NegotiateOperator",
    "PgLogical",
    "PgOutput",
    "PglogicalError",
    "Pipeline",
    "PostgresSink",
    "ReplicationTaskGroup",
    "SlotHealthSensor",
    "SlotLagSensor",
    "SnapshotOperator",
    "SparkJob",
    "SparkOptions",
    "Table",
    "VerifyOperator",
    "table_asset",
]
_LAZY_MODULES = (
    "operators.assets",
    "operators.source",
    "operators.sink",
    "operators.erase",
    "operators.group",
    "operators.spark_job",
    "sensors.sensors",
    "triggers.backlog",
)


def __getattr__(name: str) -> object:
    for path in _LAZY_MODULES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"{__name__}.{path}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
