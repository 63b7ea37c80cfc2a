"""Delta Lake tables, through delta-spark's own MERGE.

Each commit carries its watermark as user metadata, and its number as a transaction version. Delta
skips a write whose version is not newer than the table's, so only one job ever makes commit n + 1.
A copy of the watermark in the table's properties outlives the table's history.
"""

import contextlib
import threading
from collections.abc import Iterator

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log.records import Watermark
from airflow_provider_pglogical.names import TableName
from airflow_provider_pglogical.pipeline import DeltaSink, local_path
from airflow_provider_pglogical.schema.layout import Layout
from airflow_provider_pglogical.sinks import base, lake
from airflow_provider_pglogical.sinks.base import DivergedError, LostRaceError, SinkWriter, Write
from airflow_provider_pglogical.sinks.locking import locked
from airflow_provider_pglogical.spark.sql import quoted

_PREFIX, _CONF = "pglogical ", "spark.databricks.delta."
_ABSENT = (
    "PATH_NOT_FOUND",
    "DELTA_PATH_DOES_NOT_EXIST",
    "TABLE_OR_VIEW_NOT_FOUND",
    "DELTA_TABLE_ONLY_OPERATION",
)


class DeltaWriter(SinkWriter):
    def __init__(self, spark: SparkSession, sink: DeltaSink) -> None:
        self._spark, self._sink = spark, sink
        self._settings = threading.Lock()  # a commit's number is a setting of the whole session
        scheme = sink.warehouse.partition("://")[0]
        if scheme.startswith("s3") and not spark.conf.get(
            f"spark.delta.logStore.{scheme}.impl", None
        ):
            raise ConfigurationError(
                "On S3, Delta's default log store lets two drivers overwrite each other's commits. "
                f"Set spark.delta.logStore.{scheme}.impl to a safe one in SparkOptions."
            )

    def watermark(self, target: str) -> Watermark | None:
        return self._state(target)[1]

    def write(self, write: Write) -> None:
        target, mark = write.layout.target, write.watermark
        with self._locked(target):
            version, found = self._state(target)
            if found != write.previous:
                raise LostRaceError(f"{target} has had another commit. Retry.")
            if version is not None and not found and not self._read(target, version).isEmpty():
                raise base.foreign_rows(self._name(target))
            try:
                self._commit(write, version)
            except Exception:
                if self._state(target)[0] != version and self.watermark(target) != found:
                    raise LostRaceError(f"{target} has had another commit. Retry.") from None
                raise
            if self.watermark(target) != mark:
                raise LostRaceError(f"Another job made commit {mark.commit} of {target}. Retry.")
            properties = {**write.options.properties} | lake.stamp(mark)
            with self._settings:
                self._spark.sql(
                    f"ALTER TABLE {self._name(target)} {lake.set_properties(properties)}"
                )

    def _commit(self, write: Write, version: int | None) -> None:
        edit, target = write.edit, write.layout.target
        if edit.replace:
            self._replace(
                write, lake.rows_to_add(self._spark, edit, lambda: self._read(target, version))
            )
            return
        assert write.previous
        self._evolve(write.previous.layout, write.layout)
        rows = lake.rows_to_add(self._spark, edit, lambda: self._read(target))
        if edit.remove is None:
            with self._numbered(write.watermark):
                rows.write.format("delta").mode("append").save(self._path(target))
            return
        removed, condition = lake.removal(edit)
        names = [quoted(name) for name in rows.columns]
        added = rows.withColumn("_cdc_add", F.lit(True))
        source = added.unionByName(removed, allowMissingColumns=True)
        with lake.view_of(source) as view, self._numbered(write.watermark):
            self._spark.sql(
                f"MERGE INTO {self._name(target)} t USING {view} s ON {condition} "
                "WHEN MATCHED THEN DELETE WHEN NOT MATCHED AND s._cdc_add THEN "
                f"INSERT ({', '.join(names)}) VALUES ({', '.join(f's.{name}' for name in names)})"
            )

    def _replace(self, write: Write, rows: DataFrame) -> None:
        writer = rows.write.format("delta").mode("overwrite").option("overwriteSchema", "true")
        writer = writer.options(**write.options.properties)
        partitions = [] if write.layout.changelog else write.options.partitioning()
        with self._numbered(write.watermark):
            writer.partitionBy(*(name for _, _, name in partitions)).save(
                self._path(write.layout.target)
            )

    def _evolve(self, old: Layout, new: Layout) -> None:
        """Without column mapping, which many readers lack, Delta can only add columns."""
        actual = {f.name: f.dataType.simpleString() for f in self._read(new.target).schema}
        if not set(old.fields) <= set(new.fields) or any(
            actual.get(f.name) != f.type for f in old.fields
        ):
            raise DivergedError(f"The columns of {new.target} cannot be changed in place.")
        for before, field in zip(new.fields, new.fields[1:], strict=False):
            if field.name not in actual:
                column = f"{quoted(field.name)} {field.type} AFTER {quoted(before.name)}"
                with self._settings:
                    self._spark.sql(f"ALTER TABLE {self._name(new.target)} ADD COLUMN {column}")

    @contextlib.contextmanager
    def reading(self, target: str) -> Iterator[tuple[Watermark, DataFrame]]:
        version, watermark = self._state(target)
        if watermark is None:
            raise base.never_written(target)
        yield watermark, self._read(target, version)

    def maintain(self, target: str) -> None:
        with self._locked(target), self._settings:
            self._spark.sql(f"OPTIMIZE {self._name(target)}")
            self._spark.sql(f"VACUUM {self._name(target)}")

    def _state(self, target: str) -> tuple[int | None, Watermark | None]:
        """The table's version, if it exists, and its watermark."""
        name = self._name(target)
        try:
            for limit in ("LIMIT 10", ""):
                history = self._spark.sql(f"DESCRIBE HISTORY {name} {limit}")
                commits = history.select("version", "userMetadata").collect()
                notes = [commit.userMetadata or "" for commit in commits]
                if note := next((note for note in notes if note.startswith(_PREFIX)), None):
                    return commits[0].version, lake.unstamp(note.removeprefix(_PREFIX), name)
        except AnalysisException as error:
            if error.getCondition() in _ABSENT:
                return None, None
            raise
        copy = dict(map(tuple, self._spark.sql(f"SHOW TBLPROPERTIES {name}").collect())).get(
            lake.STATE
        )
        return commits[0].version, lake.unstamp(copy, name) if copy else None

    @contextlib.contextmanager
    def _numbered(self, mark: Watermark) -> Iterator[None]:
        settings = {
            "write.txnAppId": "airflow-provider-pglogical",
            "write.txnVersion": str(mark.commit),
            "commitInfo.userMetadata": _PREFIX + lake.stamp(mark)[lake.STATE],
        }
        with self._settings:
            for key, value in settings.items():
                self._spark.conf.set(_CONF + key, value)
            try:
                yield
            finally:
                for key in settings:
                    self._spark.conf.unset(_CONF + key)

    def _read(self, target: str, version: int | None = None) -> DataFrame:
        reader = self._spark.read.format("delta")
        return (reader if version is None else reader.option("versionAsOf", version)).load(
            self._path(target)
        )

    def _path(self, target: str) -> str:
        return "/".join([self._sink.warehouse, *TableName.parse(target)])

    def _name(self, target: str) -> str:
        return quoted("delta", self._path(target))

    def _locked(self, target: str) -> contextlib.AbstractContextManager[None]:
        return locked(local_path(self._sink.warehouse), target)
