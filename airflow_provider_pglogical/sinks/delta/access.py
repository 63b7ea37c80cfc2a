"""How the steps and the jobs reach a Delta sink."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow_provider_pglogical.config.locations import folder
from airflow_provider_pglogical.config.sinks.delta import DeltaSink
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.sinks.access import SinkAccess

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from airflow_provider_pglogical.sinks.interface import SinkWriter


class DeltaAccess(SinkAccess[DeltaSink], kind="delta"):
    """Through the files of its warehouse."""

    def read_watermarks(self, targets: Collection[str]) -> dict[str, Watermark | None]:
        from airflow_provider_pglogical.sinks.delta.commits import watermarks

        # Only Spark has the credentials for another store than the log's.
        warehouse = folder(self.sink.warehouse) or ""
        if warehouse.startswith("/") or warehouse.split(":")[0] == self.log_uri.split(":")[0]:
            return watermarks(warehouse.rstrip("/"), self.secrets.storage, targets)
        return {}

    def open_writer(self, spark: "SparkSession", log: Log) -> "SinkWriter":
        from airflow_provider_pglogical.sinks.delta.writer import DeltaWriter

        return DeltaWriter(spark, self.sink)
