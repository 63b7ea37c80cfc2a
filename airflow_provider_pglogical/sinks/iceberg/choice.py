"""Which writer an Iceberg table gets."""

import contextlib
import importlib.util
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from airflow_provider_pglogical.config.sinks import iceberg_properties
from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.kernel.edit import StoredRows, Within
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.iceberg.sql import session
from airflow_provider_pglogical.sinks.iceberg.sql.writer import SqlWriter
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    Draft,
    EarlierVersions,
    SinkWriter,
    Version,
)

logger = logging.getLogger(__name__)
T = TypeVar("T")


def open_writer(
    tasks: Tasks, sink: IcebergSink, hidden: dict[str, str], store: Store
) -> SinkWriter:
    """`hidden` has the catalog's undeclared properties, and `store` is the log's."""

    def open_sql(reason: str) -> SinkWriter:
        return SqlWriter(session.of(tasks), sink, hidden, store, reason)

    try:
        arrow = _arrow_writer(tasks, sink, hidden)
    except UnsupportedError as error:
        if sink.writer == "arrow":
            raise
        logger.info("Sink %s uses the SQL writer, since %s", sink.name, error.reason)
        return open_sql(error.reason)
    logger.info("Sink %s uses the Arrow writer", sink.name)
    return arrow if sink.writer == "arrow" else AutoWriter(arrow, open_sql)


def _arrow_writer(tasks: Tasks, sink: IcebergSink, hidden: dict[str, str]) -> SinkWriter:
    """Its modules are imported only here, since the SQL writer needs no PyIceberg."""
    if obstacle := sink.needs_sql or _catalog_obstacle(tasks, sink, hidden):
        raise UnsupportedError(obstacle)
    from airflow_provider_pglogical.sinks.iceberg.arrow.folder_catalog import FolderCatalog
    from airflow_provider_pglogical.sinks.iceberg.arrow.writer import ArrowWriter

    if sink.file_system:
        return ArrowWriter(tasks, FolderCatalog(sink.location or ""))
    module = iceberg_properties.MODULES.get(sink.catalog_type or "")
    if module and not importlib.util.find_spec(module):
        raise ConfigurationError(
            f"Spark's driver lacks {module}, which a {sink.catalog_type} catalog needs. Install it "
            "there, or use IcebergSink(writer='spark')."
        )
    from airflow_provider_pglogical.sinks.iceberg.arrow.catalog import ServedCatalog

    return ArrowWriter(tasks, ServedCatalog(sink, hidden | sink.properties))


def _catalog_obstacle(tasks: Tasks, sink: IcebergSink, hidden: dict[str, str]) -> str | None:
    """What keeps the Arrow writer from a catalog, though its declaration does not show it."""
    if sink.file_system:
        return None
    if obstacle := iceberg_properties.catalog_obstacle(hidden | sink.properties):
        return obstacle
    key = session.own_setting(session.of(tasks), sink)
    return key and f"Spark's own configuration has {key}"


class AutoWriter(SinkWriter):
    """The Arrow writer, but for the tables that it turns out not to support.

    The SQL writer is opened only once something needs it, so only then is Iceberg's JAR loaded.
    """

    def __init__(self, arrow: SinkWriter, open_sql: Callable[[str], SinkWriter]) -> None:
        self._arrow, self._open_sql = arrow, open_sql
        self._sql: SinkWriter | None = None
        self._opening = threading.Lock()
        self._left_to_sql: dict[str, str] = {}  # why each is

    def watermark(self, target: str) -> Watermark | None:
        return self._by_either(target, lambda writer: writer.watermark(target))

    def begin(self, commit: Commit) -> Draft:
        return self._by_either(commit.layout.target, lambda writer: writer.begin(commit))

    def publish(self, commit: Commit, finished: Any) -> None:
        """Only the writer that began a commit can publish it."""
        self._writer_of(commit.layout.target).publish(commit, finished)

    def recovers_from(self, target: str, error: Exception) -> bool:
        if not isinstance(error, UnsupportedError) or target in self._left_to_sql:
            return False
        logger.info("%s is left to the SQL writer, since %s", target, error.reason)
        self._left_to_sql[target] = error.reason
        return True

    @contextlib.contextmanager
    def reading(self, target: str) -> Iterator[tuple[Watermark, StoredRows]]:
        with contextlib.ExitStack() as stack:
            yield self._by_either(
                target, lambda writer: stack.enter_context(writer.reading(target))
            )

    def clean_up_commit(self, watermark: Watermark) -> None:
        self._by_either(watermark.layout.target, lambda writer: writer.clean_up_commit(watermark))

    def version(self, target: str) -> Version | None:
        return self._by_either(target, lambda writer: writer.version(target))

    def compact(self, target: str, named: int | None = None) -> None:
        self._by_either(target, lambda writer: writer.compact(target, named))

    def mend(self, target: str, within: Within) -> None:
        self._by_either(target, lambda writer: writer.mend(target, within))

    def former_columns(self, target: str) -> set[str]:
        return self._by_either(target, lambda writer: writer.former_columns(target))

    def earlier_versions(self, target: str) -> EarlierVersions:
        return self._by_either(target, lambda writer: writer.earlier_versions(target))

    def erase(self, watermark: Watermark) -> None:
        self._by_either(watermark.layout.target, lambda writer: writer.erase(watermark))

    def close(self) -> None:
        self._arrow.close()
        if self._sql:
            self._sql.close()

    def _by_either(self, target: str, work: Callable[[SinkWriter], T]) -> T:
        try:
            return work(self._writer_of(target))
        except UnsupportedError as error:
            if not self.recovers_from(target, error):
                raise
        return work(self._writer_of(target))

    def _writer_of(self, target: str) -> SinkWriter:
        if target not in self._left_to_sql:
            return self._arrow
        with self._opening:
            self._sql = self._sql or self._open_sql(self._left_to_sql[target])
            return self._sql
