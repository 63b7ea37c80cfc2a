"""How the steps and the jobs reach an Iceberg sink."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from airflow_provider_pglogical.config.sinks import iceberg_properties
from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.config.validation import require_choice
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.sinks.access import SinkAccess

if TYPE_CHECKING:
    from airflow_provider_pglogical.kernel.tasks import Tasks
    from airflow_provider_pglogical.sinks.interface import SinkWriter


class IcebergAccess(SinkAccess[IcebergSink], kind="iceberg"):
    """Through its catalog."""

    @property
    def hidden_properties(self) -> dict[str, str]:
        """The catalog's undeclared properties. By default, S3 is reached as the log is."""
        secrets = self.secrets
        as_the_log = "aws" in self.sink.clouds and not self.log_uri.startswith(
            ("gs:", "az:", "abfs")
        )
        defaults = iceberg_properties.of_storage(secrets.storage) if as_the_log else {}
        if "s3.access-key-id" in secrets.catalog:
            defaults.pop("s3.session-token", None)
        return defaults | secrets.catalog

    @property
    def properties(self) -> dict[str, str]:
        """All of the catalog's properties, with its secrets."""
        return self.hidden_properties | self.sink.properties

    def check_catalog(self) -> None:
        from airflow_provider_pglogical.sinks.iceberg.arrow.catalog import check

        what = f"The catalog's type in sink {self.sink.name}"
        require_choice(what, self.sink.catalog_type or "rest", *iceberg_properties.TYPES)
        if not self.sink.file_system:
            check(self.sink, self.properties)

    def read_watermarks(self, targets: Collection[str]) -> dict[str, Watermark | None]:
        from airflow_provider_pglogical.sinks.iceberg.stored_marks import watermarks

        return watermarks(self.sink, self.properties, targets)

    def open_writer(self, tasks: "Tasks", log: Log) -> "SinkWriter":
        from airflow_provider_pglogical.sinks.iceberg.choice import open_writer

        return open_writer(tasks, self.sink, self.hidden_properties, log.store)
