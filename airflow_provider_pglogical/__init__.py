"""Keep lakehouse tables and other databases equal to PostgreSQL, from Apache Airflow.

Names load on first use: Airflow imports this package before it is configured, and Spark's nodes
have no Airflow at all.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_MODULES = {
    "pipeline": "DeltaSink IcebergSink PgLogical PgOutput Pipeline PostgresSink SparkOptions Table",
    "errors": "PglogicalError",
    "operators.group": "ReplicationTaskGroup",
    "operators.source": (
        "CaptureOperator CreateSlotOperator DropSlotOperator NegotiateOperator SnapshotOperator"
    ),
    "operators.sink": "ApplyOperator MaintainOperator VerifyOperator",
    "operators.assets": "table_asset",
    "sensors.sensors": "FreshnessSensor SlotHealthSensor SlotLagSensor",
    "triggers.backlog": "BacklogTrigger",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
