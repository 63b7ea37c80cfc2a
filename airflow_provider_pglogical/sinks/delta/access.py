"""How the steps and the jobs reach a Delta sink."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow_provider_pglogical.config.sinks.delta import DeltaSink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.access import SinkAccess
from airflow_provider_pglogical.sinks.delta import watermarks
from airflow_provider_pglogical.sinks.delta.log import DeltaLog
from airflow_provider_pglogical.threads import side_by_side

if TYPE_CHECKING:
    from airflow_provider_pglogical.sinks.interface import SinkWriter

_READS_AT_ONCE = 8
_CLOUDS = {
    "s3": "aws",
    "s3a": "aws",
    "gs": "google",
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
}


class DeltaAccess(SinkAccess[DeltaSink], kind="delta"):
    """Through the files of its warehouse."""

    def check_catalog(self) -> None:
        self._warehouse().list("_delta_log")  # nothing is there, but asking takes the credentials

    def read_watermarks(self, targets: Collection[str]) -> dict[str, Watermark | None]:
        warehouse = self._warehouse()

        def read(target: str) -> dict[str, Watermark | None]:
            found = watermarks.find(log := DeltaLog(warehouse, target), log.latest())
            if isinstance(found, watermarks.Doubt):  # only a job reads the rows, which tell more
                return {target: None} if found.went_back else {}
            return {target: found}

        marks = side_by_side(read, targets, _READS_AT_ONCE)
        return {target: mark for each in marks for target, mark in each.items()}

    def open_writer(self, tasks: Tasks, log: Log) -> "SinkWriter":
        from airflow_provider_pglogical.sinks.delta.writer import DeltaWriter

        return DeltaWriter(tasks, self._warehouse())

    def _warehouse(self) -> Store:
        uri = self.sink.warehouse
        if uri.startswith("hdfs:"):
            raise ConfigurationError(
                f"Sink {self.sink.name} has its warehouse on HDFS, which a DeltaSink cannot reach. "
                "Mount that folder on every node, and give its path."
            )
        if self.secrets.warehouse is not None:
            return Store(uri, self.secrets.warehouse)
        # The log's connection is of no use on another cloud.
        own, logs = (_CLOUDS.get(each.partition(":")[0]) for each in (uri, self.log_uri))
        return Store(uri, self.secrets.storage if logs in (own, None) else {})
