"""Edit a table on a branch, and publish the branch if nobody else has committed meanwhile."""

import contextlib
import time
from collections.abc import Callable, Iterator

import pyarrow as pa
from pyspark.sql import DataFrame, DataFrameWriterV2, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.kernel.records import RecordSchema
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import RESCUED
from airflow_provider_pglogical.sinks.iceberg import erasure, marks
from airflow_provider_pglogical.sinks.iceberg.sql import bounds, files, partitions, schema
from airflow_provider_pglogical.sinks.iceberg.sql.table import ALL_EARLIER, IcebergTable, State
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    SinkWriter,
    SmallWrite,
    Write,
    foreign_rows,
    lost_race,
    never_written,
)
from airflow_provider_pglogical.sinks.lake import disk, folders, frames
from airflow_provider_pglogical.sinks.lake.locking import locked
from airflow_provider_pglogical.sinks.lake.watermarks import clear_names, stamp
from airflow_provider_pglogical.spark.edit import Edit
from airflow_provider_pglogical.spark.sql import quoted


class SqlWriter(SinkWriter):
    """Writes Iceberg tables through Spark SQL, with a dozen statements for each batch."""

    def __init__(self, spark: SparkSession, sink: IcebergSink, secrets: dict[str, str]) -> None:
        self._spark, self._sink = spark, sink
        prefix = f"spark.sql.catalog.{sink.catalog_name}"
        spark.conf.set(prefix, "org.apache.iceberg.spark.SparkCatalog")
        if sink.clouds:
            secrets = {"io-impl": "org.apache.iceberg.io.ResolvingFileIO"} | secrets
        settings = secrets | sink.properties | {"cache-enabled": "false"}
        self._own_settings = [f"{prefix}.{key}" for key in settings.keys() - secrets.keys()]
        for key, value in settings.items():
            spark.conf.set(f"{prefix}.{key}", value)
        # Spark writes a session's settings to its event log unredacted, with every job. A catalog
        # reads its own only once, so load it now and take them away.
        for catalog in (sink.catalog_name, spark.catalog.currentCatalog()):
            spark.sql(f"SET CATALOG {quoted(catalog)}")
        for key in secrets:
            spark.conf.unset(f"{prefix}.{key}")

    def watermark(self, target: str) -> Watermark | None:
        with self._changing(table := self._table(target)):
            state = table.completed_state()
        return state.watermark if state else None

    def write(self, write: Write) -> None:
        table = self._table(write.layout.target)
        with self._changing(table) as flush:
            state = table.state()
            if (state.watermark if state else None) != write.previous:
                raise lost_race(table.name)
            snapshot = partitions.despite_old_specs(
                table, lambda: self._commit(table, state, write, flush)
            )
            flush()
            table.copy_watermark(write.watermark, snapshot, {**write.options.properties})
            for clause in frames.comment_clauses(write):
                table.alter(clause)
            if state and write.edit.replace:
                partitions.despite_old_specs(table, lambda: schema.drop_others(table, write.layout))

    def small_write(self, commit: Commit) -> SmallWrite:
        return SmallWrite.through_driver(self._spark, commit, self.write)

    def close(self) -> None:
        """A later job in this session would take our settings for the user's."""
        for key in self._own_settings:
            self._spark.conf.unset(key)

    def _commit(
        self, table: IcebergTable, state: State | None, write: Write, flush: Callable[[], None]
    ) -> int | None:
        if state and not write.previous and not table.read().isEmpty():
            raise foreign_rows(table.name)
        if state is None and (warehouse := self._sink.properties.get("warehouse")):
            folders.require_own("/".join([warehouse, *table.target]), folders.ICEBERG)
        branch = None
        try:
            if state:
                bounds.forget_other_columns(table, state, write.layout)
            # No catalog fences the replacing of a table. The file-system catalog has our lock.
            if state is None or (self._sink.file_system and _needs_new_schema(table, write)):
                self._create(table, write, replace=state is not None)
                made = table.state()
                return made.snapshot if made and made.watermark == write.watermark else None
            old = write.previous.layout if write.previous else None
            if write.edit.replace:
                schema.make_room(table, old, write.layout)
                partitions.evolve(table, old, write.layout)
            elif old:
                schema.evolve(table, old, write.layout)
            bounds.turn_off(table, state, write.layout)
            branch = table.branch(state, write.watermark)
            self._edit(table, f"{table.name}.branch_{branch}", write)
            flush()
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
        properties = ({} if replace else marks.DEFAULTS) | bounds.properties(write.layout)
        for key, value in (
            properties | {**write.options.properties} | stamp(write.watermark)
        ).items():
            writer = writer.tableProperty(key, value)
        if write.layout.partition_by:
            writer = writer.partitionedBy(*partitions.transforms(write.options))
        writer.replace() if replace else writer.create()

    def _edit(self, table: IcebergTable, branch: str, write: Write) -> None:
        edit, rows = write.edit, self._rows(table, write)
        for name, kind in schema.column_types(table).items():
            if name not in rows.columns:  # someone else's column, or one that is about to go
                rows = rows.withColumn(name, F.lit(None).cast(kind))
        if edit.replace:
            self._stamped(rows, branch, write).overwrite(F.lit(True))
            return
        assert write.previous
        if renamed := frames.renamed_rescued(write.previous.layout, write.layout):
            self._spark.sql(
                f"UPDATE {branch} SET {RESCUED} = {renamed} WHERE {RESCUED} IS NOT NULL"
            )
        if edit.remove is not None:
            source, condition = frames.removal(edit)
            with frames.view_of(source) as view:
                self._spark.sql(
                    f"MERGE INTO {branch} t USING {view} ON {condition} WHEN MATCHED THEN DELETE"
                )
        self._stamped(rows, branch, write).append()

    def _rows(self, table: IcebergTable, write: Write) -> DataFrame:
        return frames.rows_to_add(self._spark, write, table.read)

    def _stamped(self, rows: DataFrame, name: str, write: Write) -> DataFrameWriterV2:
        summary = {f"snapshot-property.{k}": v for k, v in stamp(write.watermark).items()}
        # Older tables lack the property that turns fanout off.
        return rows.writeTo(name).options(**summary).option("fanout-enabled", "false")

    @contextlib.contextmanager
    def reading(
        self, target: str, first_keys: pa.Array | None = None
    ) -> Iterator[tuple[Watermark, DataFrame]]:
        table = self._table(target)
        state = table.state()
        if not state or not state.watermark:
            raise never_written(target)
        yield (
            state.watermark,
            frames.narrowed(table.read_at(state.snapshot), state.watermark.layout, first_keys),
        )

    def clean_up_commit(self, watermark: Watermark) -> None:
        with self._changing(table := self._table(watermark.layout.target)):
            table.drop_branches(watermark)

    def compact(self, target: str) -> None:
        table = self._table(target)
        with self._changing(table) as flush:
            if not (state := table.completed_state()) or not state.watermark:
                return
            folders.require_own(location := table.location(), folders.ICEBERG)
            bounds.turn_off(table, state, state.watermark.layout)
            options = "options => map('remove-dangling-deletes', 'true')"
            partitions.despite_old_specs(table, lambda: table.call("rewrite_data_files", options))
            table.completed_state()  # while the ancestors are there to show it
            flush()
            if state.may_delete_files:
                table.call("expire_snapshots")
                in_cloud = location.startswith(("s3", "gs:", "abfs")) and bool(
                    self._sink.clouds or self._sink.catalog_type == "rest"
                )
                files.delete_old_orphans(table, location, in_cloud=in_cloud)

    def mend(self, target: str) -> None:
        """SQL cannot tell which files are at fault, so all are written again if any may be."""
        table = self._table(target)
        with self._changing(table):
            if not (state := table.completed_state()) or not state.watermark:
                return
            if files.may_be_faulty(table, state.watermark.layout):
                bounds.turn_off(table, state, state.watermark.layout)
                table.call("rewrite_data_files", "options => map('rewrite-all', 'true')")
                table.completed_state()

    def former_columns(self, target: str) -> set[str]:
        return clear_names(self._table(target).stamps())

    def erase(self, watermark: Watermark) -> None:
        table = self._table(target := watermark.layout.target)
        if not (state := table.state()) or state.watermark != watermark:
            raise lost_race(target)
        if not state.may_delete_files:
            erasure.warn_of_kept_snapshots(target)
            return
        # An older orphan cannot belong to a commit that may still succeed.
        times = disk.files_below(location := table.location())
        last = f"metadata/{table.manifest_list(state.snapshot).rpartition('/')[2]}"
        earlier = [path for path, at in times.items() if at < times.get(last, 0)]
        with self._changing(table):  # first, since an earlier partitioning may be in the way
            erasure.warn_of_dropped_refs(target, table.drop_other_refs())
            table.call("expire_snapshots", ALL_EARLIER)
        # Manifests keep the bounds of the files that their snapshot removed, until the next one.
        nothing = Edit(RecordSchema(watermark.layout))
        self.write(Write(watermark, watermark, Table(watermark.table), nothing))
        with self._changing(table):
            table.call("expire_snapshots", ALL_EARLIER)
            files.delete_unlisted(table, location, earlier)
            disk.delete_empty_partitions(location)

    def _table(self, target: str) -> IcebergTable:
        return IcebergTable(self._spark, self._sink.catalog_name, target)

    @contextlib.contextmanager
    def _changing(self, table: IcebergTable) -> Iterator[Callable[[], None]]:
        """Hold the table's lock, if it has one, and flush what is written to a local disk.

        It gives a function that flushes what has been written so far.
        """
        warehouse = local_path(self._sink.location or "")
        lock = warehouse if self._sink.file_system else None

        def location() -> str:
            if lock:
                return "/".join([lock.rstrip("/"), *table.target])
            return table.location() if warehouse and table.state() else ""

        with locked(lock, str(table.target)):
            start = time.time()
            try:
                yield lambda: disk.flush_since(location(), start)
            except Exception as error:
                if not disk.is_full(error):
                    raise
                if lock:
                    files.delete_unlisted(table, location(), disk.written_since(location(), start))
                raise disk.write_error(location() or str(table.target), error) from None
            disk.flush_since(location(), start)


def _needs_new_schema(table: IcebergTable, write: Write) -> bool:
    """Branches share one schema, so a new one cannot be swapped in through a branch."""
    if not write.edit.replace:
        return False
    return (
        not write.previous
        or write.previous.layout.partition_by != write.layout.partition_by
        or [*schema.column_types(table).items()] != [*frames.column_types(write.layout).items()]
    )
