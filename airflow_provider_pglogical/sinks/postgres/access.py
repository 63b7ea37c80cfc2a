"""How the steps and the jobs reach a PostgreSQL sink."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from airflow_provider_pglogical.config.sinks.postgres import PostgresSink
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.postgres.connection import Database
from airflow_provider_pglogical.sinks.access import SinkAccess
from airflow_provider_pglogical.sinks.postgres import watermarks
from airflow_provider_pglogical.sinks.postgres.privileges import role_problems

if TYPE_CHECKING:
    from airflow_provider_pglogical.kernel.tasks import Tasks
    from airflow_provider_pglogical.sinks.interface import SinkWriter


class PostgresAccess(SinkAccess[PostgresSink], kind="postgres"):
    """Through the sink's own connection."""

    @property
    def database(self) -> Database:
        return self.secrets.database(self.sink.conn_id)

    def problems(self, tables: Collection[str]) -> Iterable[str]:
        with self.database.connect() as connection:
            return list(role_problems(connection, self.sink.name, tables))

    def read_watermarks(self, targets: Collection[str]) -> dict[str, Watermark | None]:
        with self.database.connect() as connection:
            return watermarks.read_all(connection, targets)

    def open_writer(self, tasks: "Tasks", log: Log) -> "SinkWriter":
        from airflow_provider_pglogical.sinks.postgres.writer import PostgresWriter

        return PostgresWriter(self.database, log)
