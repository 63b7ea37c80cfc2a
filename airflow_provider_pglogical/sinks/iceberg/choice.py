"""Which writer an Iceberg table gets."""

import contextlib
import importlib.util
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.config.sinks import iceberg_properties
from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.iceberg.sql.writer import SqlWriter
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    SinkWriter,
    SmallWrite,
    Write,
)
from airflow_provider_pglogical.spark import executors, jars

logger = logging.getLogger(__name__)
T = TypeVar("T")


def open_writer(spark: SparkSession, sink: IcebergSink, hidden: dict[str, str]) -> SinkWriter:
    open_sql = partial(_sql_writer, spark, sink, hidden)
    try:
        arrow = _arrow_writer(spark, sink, hidden)
    except UnsupportedError as error:
        if sink.writer == "arrow":
            raise
        logger.info("Sink %s uses the SQL writer, since %s", sink.name, error.reason)
        return open_sql(error.reason)
    logger.info("Sink %s uses the Arrow writer", sink.name)
    return arrow if sink.writer == "arrow" else AutoWriter(arrow, open_sql)


def _arrow_writer(spark: SparkSession, sink: IcebergSink, hidden: dict[str, str]) -> SinkWriter:
    if obstacle := sink.needs_sql or _obstacle(spark, sink, hidden):
        raise UnsupportedError(obstacle)
    from airflow_provider_pglogical.sinks.iceberg.arrow.folder_catalog import FolderCatalog
    from airflow_provider_pglogical.sinks.iceberg.arrow.writer import ArrowWriter

    if sink.file_system:
        return ArrowWriter(spark, FolderCatalog(sink.location or ""))
    from airflow_provider_pglogical.sinks.iceberg.arrow.catalog import ServedCatalog

    return ArrowWriter(spark, ServedCatalog(sink, hidden | sink.properties))


def _sql_writer(
    spark: SparkSession, sink: IcebergSink, hidden: dict[str, str], reason: str
) -> SqlWriter:
    if spark.conf.get(jars.WITHHELD, None):
        raise jars.JarsNeeded
    try:
        return SqlWriter(spark, sink, hidden)
    except Exception as error:
        if "Cannot find catalog plugin class" not in str(error):
            raise
        minor = ".".join(spark.version.split(".")[:2])
        raise ConfigurationError(sink.lacks_jar(reason, minor)) from None


def _obstacle(spark: SparkSession, sink: IcebergSink, hidden: dict[str, str]) -> str | None:
    """What keeps the Arrow writer from a sink, though its declaration does not show it."""
    if not _has_pyiceberg():
        return "Spark's driver lacks PyIceberg 0.11"
    if not sink.file_system:
        if obstacle := iceberg_properties.catalog_obstacle(hidden | sink.properties):
            return obstacle
        if (module := iceberg_properties.MODULES.get(sink.catalog_type or "")) and not _has(module):
            return f"Spark's driver lacks {module}"
        keys = (row.key for row in spark.sql("SET").collect())
        prefix = f"spark.sql.catalog.{sink.catalog_name}."
        if key := next((key for key in keys if key.startswith(prefix)), None):
            return f"Spark's own configuration has {key}"
    shares_python = spark.conf.get(jars.WITHHELD, None)
    if not (shares_python or executors.each(spark, [None], lambda _: _has_pyiceberg())[0]):
        return "Spark's executors lack PyIceberg 0.11"
    return None


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _has_pyiceberg() -> bool:
    if not _has("pyiceberg"):
        return False
    major, minor, *_ = importlib.import_module("pyiceberg").__version__.split(".")
    return (int(major), int(minor)) >= (0, 11)


class AutoWriter(SinkWriter):
    """The Arrow writer, but for the tables that it turns out not to support.

    The SQL writer is opened only once something needs it, so only then is Iceberg's JAR loaded.
    """

    def __init__(self, arrow: SinkWriter, open_sql: Callable[[str], SqlWriter]) -> None:
        self._arrow, self._open_sql = arrow, open_sql
        self._sql: SqlWriter | None = None
        self._opening = threading.Lock()
        self._left_to_sql: dict[str, str] = {}  # why each is

    def watermark(self, target: str) -> Watermark | None:
        return self._by_either(target, lambda writer: writer.watermark(target))

    def small_write(self, commit: Commit) -> SmallWrite | None:
        return self._by_either(commit.layout.target, lambda writer: writer.small_write(commit))

    def write(self, write: Write) -> None:
        self._by_either(write.layout.target, lambda writer: writer.write(write))

    @contextlib.contextmanager
    def reading(
        self, target: str, first_keys: pa.Array | None = None
    ) -> Iterator[tuple[Watermark, DataFrame]]:
        with contextlib.ExitStack() as stack:
            yield self._by_either(
                target, lambda writer: stack.enter_context(writer.reading(target, first_keys))
            )

    def clean_up_commit(self, watermark: Watermark) -> None:
        self._by_either(watermark.layout.target, lambda writer: writer.clean_up_commit(watermark))

    def compact(self, target: str) -> None:
        self._by_either(target, lambda writer: writer.compact(target))

    def mend(self, target: str) -> None:
        self._by_either(target, lambda writer: writer.mend(target))

    def former_columns(self, target: str) -> set[str]:
        return self._by_either(target, lambda writer: writer.former_columns(target))

    def erase(self, watermark: Watermark) -> None:
        self._by_either(watermark.layout.target, lambda writer: writer.erase(watermark))

    def close(self) -> None:
        self._arrow.close()
        if self._sql:
            self._sql.close()

    def _by_either(self, target: str, work: Callable[[SinkWriter], T]) -> T:
        if target not in self._left_to_sql:
            try:
                return work(self._arrow)
            except UnsupportedError as error:
                logger.info("%s is left to the SQL writer, since %s", target, error.reason)
                self._left_to_sql[target] = error.reason
        with self._opening:
            self._sql = self._sql or self._open_sql(self._left_to_sql[target])
        return work(self._sql)
