"""From each row's events to what a table with stamps adds and removes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.window import WindowSpec

from airflow_provider_pglogical.kernel.records import TOMBSTONE, RecordSchema, value
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.spark.stamped.events import MOMENT, STORED

ADDED, REMOVED = "added", "removed"
_OPERATION, _TIME = value(cdc_columns.OPERATION), value(cdc_columns.TIME)


@dataclass(frozen=True)
class Fold:
    """Each fold gives records, with the flags `ADDED` and `REMOVED`.

    A record that is removed has the key of a stored row or, where there is no key, is that row.
    """

    schema: RecordSchema
    in_order: WindowSpec

    def last_states(self, events: DataFrame, synced_at: Column) -> DataFrame:
        """For a mirror: each key's last change. With soft deletes, also what that has deleted."""
        attnums = [field.attnum for field in self.schema.layout.source_fields]
        tombstone, stored, keyless = F.col(TOMBSTONE), F.col(MOMENT) == STORED, not self.schema.keys
        confirms = (F.col(_OPERATION) == "snapshot") & self._was_live & self._same(attnums)
        counts = F.when(tombstone, self._was_live).otherwise(~confirms)
        events = self._committed(events).withColumn("counts", counts).where("counts")
        is_last = F.lead(MOMENT).over(self.in_order).isNull()
        # Without a key, no row can take the place of a deleted one.
        written = ~stored & (is_last | (tombstone & keyless))
        soft = cdc_columns.DELETED in self.schema.layout.attnums
        columns = {
            ADDED: written & (~tombstone | soft),
            REMOVED: stored & ~is_last if keyless else written,
            value(cdc_columns.SYNCED_AT): self._unless_stored(cdc_columns.SYNCED_AT, synced_at),
        }
        if soft:
            columns[value(cdc_columns.DELETED)] = self._unless_stored(
                cdc_columns.DELETED, tombstone
            )
            for name in self.schema.of(n for n in attnums if n not in self.schema.layout.key):
                last_value = F.lag(name).over(self.in_order)
                columns[name] = F.when(tombstone, last_value).otherwise(F.col(name))
        return self._result(events.withColumns(columns))

    def versions(
        self, events: DataFrame, untracked: Collection[int], dropped: Collection[int]
    ) -> DataFrame:
        """For a history table: each version that begins, ends, or changes in place."""
        tracked = [f.attnum for f in self.schema.layout.source_fields if f.attnum not in untracked]
        tombstone, stored = F.col(TOMBSTONE), F.col(MOMENT) == STORED
        snapshot, same = F.col(_OPERATION) == "snapshot", self._same(tracked)
        if dropped:  # which no snapshot has
            present = self._same([n for n in tracked if n not in dropped])
            same = F.when(snapshot, present).otherwise(same)
        begins = F.when(tombstone, self._was_live).otherwise(~(self._was_live & same))
        # What a transaction did to a key in all, whatever its statements were.
        net = F.when(self._was_live, "update").otherwise("insert")
        columns = {
            "begins": begins,
            "amends": ~tombstone & ~self._same(list(untracked)) if untracked else F.lit(False),
            _OPERATION: F.when(tombstone | stored | snapshot, F.col(_OPERATION)).otherwise(net),
        }
        events = self._committed(events).withColumns(columns).where("begins OR amends")
        events = self._amended(events, untracked) if untracked else events
        ended_by = F.lead(_OPERATION).over(self.in_order)
        changed = ~tombstone & (~stored | F.col("amends") | ended_by.isNotNull())
        columns = {
            ADDED: changed,
            REMOVED: changed & stored,
            value(cdc_columns.VALID_TO): F.lead(_TIME).over(self.in_order),
            value(cdc_columns.ENDED_BY): ended_by,
        }
        return self._result(events.withColumns(columns))

    def _amended(self, events: DataFrame, untracked: Collection[int]) -> DataFrame:
        """Only the events that begin a version, each with the version's last untracked values."""
        so_far = self.in_order.rowsBetween(Window.unboundedPreceding, Window.currentRow)
        events = events.withColumn("version", F.sum(F.col("begins").cast("int")).over(so_far))
        version = self.in_order.orderBy("version").rangeBetween(0, 0)
        names = self.schema.of(untracked)
        latest = F.max_by(F.struct(*names), MOMENT).over(version)
        columns = {name: latest[name] for name in names} | {
            "amends": F.count("*").over(version) > 1
        }
        return events.withColumns(columns).where("begins")

    def _committed(self, events: DataFrame) -> DataFrame:
        """Nobody could see any but a key's last event of a moment."""
        superseded = F.lead(MOMENT).over(self.in_order).eqNullSafe(F.col(MOMENT))
        return events.withColumn("superseded", superseded).where("NOT superseded")

    @property
    def _was_live(self) -> Column:
        return F.coalesce(~F.lag(TOMBSTONE).over(self.in_order), F.lit(False))

    def _same(self, attnums: Sequence[int]) -> Column:
        """Whether these values are those of the event before. To Spark, -0.0 is 0.0."""
        types = self.schema.types
        values = F.struct(
            *(
                F.col(name).cast("string").alias(name)
                if "float" in types[name] or "double" in types[name]
                else F.col(name)
                for name in self.schema.of(attnums)
            )
        )
        return values.eqNullSafe(F.lag(values).over(self.in_order))

    def _unless_stored(self, attnum: int, new: Column) -> Column:
        name = value(attnum)
        return F.when(F.col(MOMENT) == STORED, F.col(name)).otherwise(
            new.cast(self.schema.types[name])
        )

    def _result(self, events: DataFrame) -> DataFrame:
        return events.where(F.col(ADDED) | F.col(REMOVED)).select(
            *self.schema.values, ADDED, REMOVED
        )
