"""Edit a table on a branch, and publish the branch if nobody else has committed meanwhile."""

import contextlib
import fcntl
import uuid
from collections.abc import Iterator
from pathlib import Path

from pyspark.sql import Column, DataFrame, DataFrameWriterV2, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical import documents
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.log.records import Watermark
from airflow_provider_pglogical.pipeline import IcebergSink, Table, local_path
from airflow_provider_pglogical.schema.layout import RESCUED, lake_name
from airflow_provider_pglogical.sinks import lake
from airflow_provider_pglogical.sinks.base import LostRaceError, SinkWriter, Write, never_written
from airflow_provider_pglogical.sinks.iceberg import schema
from airflow_provider_pglogical.sinks.iceberg.table import IcebergTable, State, stamp
from airflow_provider_pglogical.source.connection import wait_until
from airflow_provider_pglogical.spark.sql import quoted

_DEFAULTS = {
    "format-version": "2",
    "write.merge.mode": "merge-on-read",
    "write.update.mode": "merge-on-read",
    "write.metadata.delete-after-commit.enabled": "true",
}


class IcebergWriter(SinkWriter):
    def __init__(self, spark: SparkSession, sink: IcebergSink, secrets: dict[str, str]) -> None:
        self._spark, self._sink = spark, sink
        prefix = f"spark.sql.catalog.{sink.name}"
        spark.conf.set(prefix, "org.apache.iceberg.spark.SparkCatalog")
        for key, value in (secrets | sink.properties | {"cache-enabled": "false"}).items():
            spark.conf.set(f"{prefix}.{key}", value)

    def watermark(self, target: str) -> Watermark | None:
        state = self._table(target).state()
        return state.watermark if state else None

    def write(self, write: Write) -> None:
        table = self._table(write.layout.target)
        with self._locked(table):
            state = table.state()
            if (state.watermark if state else None) != write.previous:
                raise LostRaceError(f"{table.name} has had another commit. Retry.")
            snapshot = self._commit(table, state, write)
            table.settle(write.watermark, snapshot, {**write.options.properties})

    def _commit(self, table: IcebergTable, state: State | None, write: Write) -> int | None:
        if state and not write.previous and not table.read().isEmpty():
            raise PglogicalError(
                f"{table.name} holds rows that no pipeline wrote, and they would be lost. "
                "Drop that table, or choose another name with Table(sink_name=...)."
            )
        branch = None
        try:
            if state is None or _needs_new_schema(table, write):
                self._create(table, write, replace=state is not None)
                return None
            if write.previous and not write.edit.replace:
                schema.evolve(table, write.previous.layout, write.layout)
            branch = table.branch(state, write.watermark)
            self._edit(table, f"{table.name}.branch_{branch}", write)
            return table.publish(branch, state)
        except Exception:
            # If the outcome is unknown, the branch stays: it may be all that records the commit.
            now = table.state()
            if branch and now and now.watermark != write.watermark:
                table.drop_branch(branch)
            table.require_unchanged(state)
            raise

    def _create(self, table: IcebergTable, write: Write, *, replace: bool) -> None:
        """Schema, rows and watermark in one commit."""
        with contextlib.suppress(Exception):  # if it is needed, creating the table says why not
            if not replace and not self._sink.file_system:
                namespace = quoted(table.catalog, table.target.schema)
                self._spark.sql(f"CREATE NAMESPACE IF NOT EXISTS {namespace}")
        writer = self._stamped(self._rows(table, write), table.name, write).using("iceberg")
        properties = {} if replace else _DEFAULTS
        for key, value in (
            properties | {**write.options.properties} | stamp(write.watermark)
        ).items():
            writer = writer.tableProperty(key, value)
        if partitions := _partitions(write.options):
            writer = writer.partitionedBy(*partitions)
        writer.replace() if replace else writer.create()

    def _edit(self, table: IcebergTable, branch: str, write: Write) -> None:
        edit, rows = write.edit, self._rows(table, write)
        if edit.replace:
            self._stamped(rows, branch, write).overwrite(F.lit(True))
            return
        assert write.previous
        if renamed := lake.renamed_rescued(write.previous.layout, write.layout):
            self._spark.sql(
                f"UPDATE {branch} SET {RESCUED} = {renamed} WHERE {RESCUED} IS NOT NULL"
            )
        if edit.remove is not None:
            source, condition = lake.removal(edit)
            view = f"removed_{uuid.uuid4().hex}"
            source.createTempView(view)
            self._spark.sql(
                f"MERGE INTO {branch} t USING {view} ON {condition} WHEN MATCHED THEN DELETE"
            )
            self._spark.catalog.dropTempView(view)
        for name, kind in schema.column_types(table).items():
            if name not in rows.columns:  # someone else's column
                rows = rows.withColumn(name, F.lit(None).cast(kind))
        self._stamped(rows, branch, write).append()

    def _rows(self, table: IcebergTable, write: Write) -> DataFrame:
        rows = lake.rows_to_add(write.edit, table.read)
        if rows is not None:
            return rows
        nulls = (F.lit(None).cast(t).alias(n) for n, t in lake.column_types(write.layout).items())
        return self._spark.range(0).select(*nulls)

    def _stamped(self, rows: DataFrame, name: str, write: Write) -> DataFrameWriterV2:
        summary = {f"snapshot-property.{k}": v for k, v in stamp(write.watermark).items()}
        return rows.writeTo(name).options(**summary)

    @contextlib.contextmanager
    def reading(self, target: str) -> Iterator[tuple[Watermark, DataFrame]]:
        table = self._table(target)
        state = table.state()
        if not state or not state.watermark:
            raise never_written(target)
        rows = self._spark.sql(f"SELECT * FROM {table.name} VERSION AS OF {state.snapshot}")
        yield state.watermark, rows

    def _table(self, target: str) -> IcebergTable:
        return IcebergTable(self._spark, self._sink.name, target)

    @contextlib.contextmanager
    def _locked(self, table: IcebergTable) -> Iterator[None]:
        """In the file-system catalog, two commits at once can both believe that they won."""
        if not self._sink.file_system:
            yield
            return
        warehouse = Path(local_path(self._sink.properties["warehouse"]) or "")
        warehouse.mkdir(parents=True, exist_ok=True)
        with (warehouse / f".pglogical-{documents.digest(table.target)}.lock").open("a") as file:

            def acquired() -> bool:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return True
                return False

            if not wait_until(acquired, timeout=3600):
                raise TransientError(
                    f"Another job has held {table.name} for an hour. End it, and retry."
                )
            yield


def _needs_new_schema(table: IcebergTable, write: Write) -> bool:
    """Branches share one schema, so a new one cannot be swapped in through a branch."""
    if not write.edit.replace:
        return False
    return (
        not write.previous
        or write.previous.layout.partition_by != write.layout.partition_by
        or schema.column_types(table) != lake.column_types(write.layout)
    )


def _partitions(options: Table) -> list[Column]:
    partitions = []
    for transform, number, name in options.partitioning():
        column = F.col(quoted(lake_name(name)))
        if transform is None:
            partitions.append(column)
        elif number is None:
            partitions.append(getattr(F.partitioning, f"{transform}s")(column))
        else:
            partitions.append(F.partitioning.bucket(number, column))
    return partitions
