"""Delta Lake tables, through delta-spark's own MERGE.

Each commit carries its watermark as user metadata, and its number as a transaction version. Delta
skips a write whose version is not newer than the table's, so only one job ever makes commit n + 1.
A copy of the watermark in the table's properties outlives the table's history.
"""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.sinks.delta import DeltaSink
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks import interface
from airflow_provider_pglogical.sinks.delta import history, partitions, statistics, vacuum
from airflow_provider_pglogical.sinks.delta.sessions import Sessions
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    DivergedError,
    LostRaceError,
    SinkWriter,
    SmallWrite,
    Write,
    lost_race,
)
from airflow_provider_pglogical.sinks.lake import disk, folders, frames
from airflow_provider_pglogical.sinks.lake.locking import locked
from airflow_provider_pglogical.sinks.lake.watermarks import clear_names
from airflow_provider_pglogical.spark.sql import quoted

logger = logging.getLogger(__name__)

_CONF = "spark.databricks.delta."


class DeltaWriter(SinkWriter):
    def __init__(self, spark: SparkSession, sink: DeltaSink) -> None:
        self._spark, self._sink = spark, sink
        self._sessions = Sessions(spark)
        scheme = sink.warehouse.partition("://")[0]
        if scheme.startswith("s3") and not spark.conf.get(
            f"spark.delta.logStore.{scheme}.impl", None
        ):
            raise ConfigurationError(
                "On S3, Delta's default log store lets two drivers overwrite each other's commits. "
                f"Set spark.delta.logStore.{scheme}.impl to a safe one in SparkOptions."
            )

    def watermark(self, target: str) -> Watermark | None:
        return self._state(target).watermark

    def write(self, write: Write) -> None:
        target, mark = write.layout.target, write.watermark
        with self._changing(target) as start:
            version, stored = self._state(target)
            if stored != write.previous:
                raise lost_race(target)
            if version is None:
                folders.require_own(self._path(target), folders.DELTA)
            elif not stored and not self._read(target, version).isEmpty():
                raise interface.foreign_rows(self._name(target))
            before = disk.files_below(self._path(target))
            try:
                self._commit(write, version)
                disk.flush_since(self._path(target), start)
            except Exception as error:
                now = self._state(target)
                if disk.is_full(error) and now.watermark == stored:
                    vacuum.delete_uncommitted(self._path(target), before)
                if now.version != version and now.watermark != stored:
                    raise lost_race(target) from None
                raise
            if (now := self._state(target)).watermark != mark:
                raise LostRaceError(f"Another job made commit {mark.commit} of {target}. Retry.")
            self._copy_watermark(target, now, {**write.options.properties})
            for clause in frames.comment_clauses(write):
                self._alter(target, clause)

    def small_write(self, commit: Commit) -> SmallWrite:
        return SmallWrite.through_driver(self._spark, commit, self.write)

    def _copy_watermark(self, target: str, state: history.State, more: dict[str, str]) -> None:
        if state.version is not None and state.watermark:
            copy = history.copy(self._spark, self._name(target), state.version, state.watermark)
            self._alter(target, frames.set_properties(more | copy))

    def _commit(self, write: Write, version: int | None) -> None:
        edit, target = write.edit, write.layout.target
        if version is not None:
            self._allow_types(write.layout, version)
            if edit.replace or statistics.floats(write.layout):
                self._choose_statistics(write.layout, write.options.properties)
        if edit.replace:
            rows = frames.rows_to_add(self._spark, write, lambda: self._read(target, version))
            self._replace(write, rows, is_new=version is None)
            return
        assert write.previous
        self._evolve(write.previous.layout, write.layout)
        rows = frames.rows_to_add(self._spark, write, lambda: self._read(target))
        self._require_fit_partitions(write, rows)
        if edit.remove is None:
            with self._numbered(write.watermark, rows) as numbered:
                numbered.write.format("delta").mode("append").save(self._path(target))
            return
        removed, condition = frames.removal(edit)
        names = [quoted(name) for name in rows.columns]
        added = rows.withColumn("_cdc_add", F.lit(True))
        source = added.unionByName(removed, allowMissingColumns=True)
        with self._numbered(write.watermark, source) as numbered, frames.view_of(numbered) as view:
            numbered.sparkSession.sql(
                f"MERGE INTO {self._name(target)} t USING {view} s ON {condition} "
                "WHEN MATCHED THEN DELETE WHEN NOT MATCHED AND s._cdc_add THEN "
                f"INSERT ({', '.join(names)}) VALUES ({', '.join(f's.{name}' for name in names)})"
            )

    def _choose_statistics(self, layout: Layout, declared: Mapping[str, str]) -> None:
        (detail,) = self._spark.sql(f"DESCRIBE DETAIL {self._name(layout.target)}").collect()
        types = self._column_types(layout.target)
        for clause in statistics.clauses(layout, declared, detail, types):
            self._alter(layout.target, clause)

    def _column_types(self, target: str) -> dict[str, str]:
        return {field.name: field.dataType.simpleString() for field in self._read(target).schema}

    def _replace(self, write: Write, rows: DataFrame, *, is_new: bool) -> None:
        layout, properties = write.layout, {**write.options.properties}
        if is_new and not statistics.are_chosen_by_user(properties):
            properties |= statistics.properties(layout)
        unfit = partitions.unfit(rows, layout, layout.partition_columns)
        for name in unfit:
            logger.warning(
                "%s is not partitioned by %r: Delta cannot keep one of its values in a partition "
                "column, such as an empty, a very long or a binary one",
                layout.target,
                name,
            )
        with self._numbered(write.watermark, rows) as numbered:
            writer = numbered.write.format("delta").mode("overwrite")
            writer = writer.option("overwriteSchema", "true").options(**properties)
            writer = writer.partitionBy([n for n in layout.partition_columns if n not in unfit])
            writer.save(self._path(layout.target))

    def _require_fit_partitions(self, write: Write, rows: DataFrame) -> None:
        layout = write.layout
        if not layout.partition_by:
            return
        (detail,) = self._spark.sql(f"DESCRIBE DETAIL {self._name(layout.target)}").collect()
        names = detail.partitionColumns
        if unfit := partitions.unfit(rows, layout, names):
            raise DivergedError(f"Delta cannot keep a value of {unfit[0]!r} in a partition column.")
        unchecked = write.previous and write.previous.format == 1
        if unchecked and partitions.maybe_damaged(self._read(layout.target), layout, names):
            raise DivergedError("An earlier release may have stored a partition's value as NULL.")

    def _allow_types(self, layout: Layout, version: int) -> None:
        """Delta turns the feature on by itself only for a new table."""
        if not any("timestamp_ntz" in field.type for field in layout.fields):
            return
        schema = self._read(layout.target, version).schema
        if not any("timestamp_ntz" in field.dataType.simpleString() for field in schema):
            feature = {"delta.feature.timestampNtz": "supported"}
            self._alter(layout.target, frames.set_properties(feature))

    def _evolve(self, old: Layout, new: Layout) -> None:
        """Without column mapping, which many readers lack, Delta can only add columns."""
        actual = self._column_types(new.target)
        if not set(old.fields) <= set(new.fields) or any(
            actual.get(f.name) != f.type for f in old.fields
        ):
            raise DivergedError(f"The columns of {new.target} cannot be changed in place.")
        for before, field in zip(new.fields, new.fields[1:], strict=False):
            if field.name not in actual:
                column = f"{quoted(field.name)} {field.type} AFTER {quoted(before.name)}"
                self._alter(new.target, f"ADD COLUMN {column}")

    def _alter(self, target: str, clause: str) -> None:
        self._sessions.sql(f"ALTER TABLE {self._name(target)} {clause}")

    @contextlib.contextmanager
    def reading(
        self, target: str, first_keys: pa.Array | None = None
    ) -> Iterator[tuple[Watermark, DataFrame]]:
        version, watermark = self._state(target)
        if watermark is None:
            raise interface.never_written(target)
        yield watermark, frames.narrowed(self._read(target, version), watermark.layout, first_keys)

    def compact(self, target: str) -> None:
        name = self._name(target)
        with self._changing(target) as start:
            if not self.watermark(target):
                return
            also = history.properties(self._spark, name).get("delta.universalFormat.enabledFormats")
            formats = [folders.ICEBERG] if "iceberg" in (also or "") else []
            folders.require_own(self._path(target), folders.DELTA, *formats)
            self._sessions.sql(f"OPTIMIZE {name}")
            disk.flush_since(path := self._path(target), start)
            vacuum.delete(
                self._spark, path, vacuum.unused_files(self._spark, path), self._sessions.sql
            )
            # Keep the copy within reach of the history, however long the table is quiet.
            self._copy_watermark(target, self._state(target), {})

    def mend(self, target: str) -> None:
        """Files that have a NaN are written again, without statistics of its column."""
        with self._changing(target):
            if not ((mark := self.watermark(target)) and statistics.floats(mark.layout)):
                return
            self._choose_statistics(mark.layout, {})
            names = [quoted(name) for name in statistics.floats(mark.layout)]
            self._sessions.sql(
                f"UPDATE {self._name(target)} SET {names[0]} = {names[0]} "
                f"WHERE {' OR '.join(f'isnan({name})' for name in names)}"
            )

    def former_columns(self, target: str) -> set[str]:
        return clear_names(history.notes(self._spark, self._name(target)))

    def erase(self, watermark: Watermark) -> None:
        path = self._path(target := watermark.layout.target)
        with self._changing(target) as start:
            self._require_at(watermark)
            forgetful = vacuum.forgetful(history.properties(self._spark, self._name(target)))
            self._copy_watermark(target, self._state(target), forgetful)
            try:
                unused = vacuum.unused_files(self._spark, path)
                # Or else some may be those of another job's next commit.
                self._require_at(watermark)
                vacuum.delete(self._spark, path, unused, self._sessions.sql)
                self._copy_watermark(target, self._state(target), {})
                disk.flush_since(path, start)
                if not vacuum.delete_log_before(path, self._state(target).version or 0):
                    logger.warning(
                        "The log of %s keeps the bounds and partitions of its deleted files, with "
                        "clear values, until delta.logRetentionDuration has passed",
                        target,
                    )
            finally:
                for clause in vacuum.restoring(forgetful):
                    self._alter(target, clause)

    def _require_at(self, watermark: Watermark) -> None:
        if self.watermark(watermark.layout.target) != watermark:
            raise lost_race(watermark.layout.target)

    def _state(self, target: str) -> history.State:
        return history.state(self._spark, self._name(target))

    def _numbered(
        self, mark: Watermark, rows: DataFrame
    ) -> contextlib.AbstractContextManager[DataFrame]:
        """These rows, in a session whose next commit has this watermark."""
        settings = {
            f"{_CONF}write.txnAppId": "airflow-provider-pglogical",
            f"{_CONF}write.txnVersion": str(mark.commit),
            f"{_CONF}commitInfo.userMetadata": history.note(mark),
        }
        return self._sessions.rows_with(settings, rows)

    def _read(self, target: str, version: int | None = None) -> DataFrame:
        reader = self._spark.read.format("delta")
        return (reader if version is None else reader.option("versionAsOf", version)).load(
            self._path(target)
        )

    def _path(self, target: str) -> str:
        return "/".join([self._sink.warehouse, *TableName.parse(target)])

    def _name(self, target: str) -> str:
        return quoted("delta", self._path(target))

    @contextlib.contextmanager
    def _changing(self, target: str) -> Iterator[float]:
        """On a local disk, hold the table's lock, and flush what is written from this time on."""
        with locked(local_path(self._sink.warehouse), target):
            start = time.time()
            try:
                yield start
            except Exception as error:
                if disk.is_full(error):
                    raise disk.write_error(self._path(target), error) from None
                raise
            disk.flush_since(self._path(target), start)
