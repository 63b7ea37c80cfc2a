"""All that happens to each row in a plan, in one frame.

An event is a record with its place in time. The rows that the sink has stored come first. Then come
the changes, a tombstone for each row that an ending takes, and the rows of a reconciliation.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql.window import WindowSpec

from airflow_provider_pglogical.kernel import records, stamping, statistics
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Columns, Decoder
from airflow_provider_pglogical.kernel.records import ORDINAL, TOMBSTONE, RecordSchema
from airflow_provider_pglogical.kernel.stamping import Stamping
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.replay import Replay
from airflow_provider_pglogical.plan.plan import Plan, Removal
from airflow_provider_pglogical.spark import counterparts, executors, shuffle_fold
from airflow_provider_pglogical.spark.replay import SparkReplay, tasks_of
from airflow_provider_pglogical.spark.stamped.stored import widened
from airflow_provider_pglogical.spark.stamped.survey import Survey

# Events of one moment took effect together. A commit's is its LSN, with room for what follows it.
MOMENT, STORED = "moment", -1
_MOMENTS, _PURGE, _RECONCILIATION = 4, 1, 2
_PASSED = "passed"  # how many of the plan's endings come before the event
_ENDING = "ending"  # the number of the first later one that takes its leaf's rows
_ROW, _COPY = "row", "copy"  # with `_ENDING`, these stand in for a key where there is none
_PLACE = [MOMENT, ORDINAL, TOMBSTONE, _PASSED, _ENDING]


@dataclass(frozen=True)
class Events:
    """Builds that frame. `decoder` and `schema` have the source's key, and not the sink's."""

    spark: SparkSession
    decoder: Decoder
    schema: RecordSchema
    plan: Plan
    leaves: dict[ChunkSlice, int | None]  # the changes, each with the leaf that it is of
    survey: Survey

    @property
    def in_order(self) -> WindowSpec:
        """Each row's events. Where both halves of a change have one key, the tombstone is older."""
        key = self.schema.keys or [_ROW, _ENDING, _COPY]
        return Window.partitionBy(*key).orderBy(MOMENT, ORDINAL, F.desc(TOMBSTONE))

    def frame(self, live: DataFrame | None, *, narrowed: bool) -> DataFrame:
        """`live` has the stored rows that are not ended; if `narrowed`, little more than needed."""
        changes, arriving = self._changes(), self._arriving()
        stored = widened(self.spark.range(0) if live is None else live, self.schema)
        stored = self._stored(stored, [] if narrowed or live is None else [changes, *arriving])
        counted = statistics.record_schema(self.schema.layout, self.survey.counted)
        if counted.unchanged:
            lacking = replace(self.schema, unchanged=counted.unchanged)
            changes = shuffle_fold.look_back(
                changes, lacking, self.survey.counted.toast_changes_key
            )
            incomplete = self.plan.incomplete
            changes = shuffle_fold.fill(changes, lacking, stored, _PLACE, or_leave_out=incomplete)
        events = self._numbered(self._sparing_archived(self._union([stored, changes]), arriving))
        if self.plan.removals:
            events = events.unionByName(self._ended(events))
        if arriving:
            events = events.unionByName(self._numbered(self._union(arriving)))
        return events

    def _changes(self) -> DataFrame:
        counted = statistics.record_schema(self.schema.layout, self.survey.counted)
        schema = replace(self.schema, unchanged=counted.unchanged)
        decoder, leaves, removals = self.decoder, self.leaves, _bare(self.plan.removals)
        names = list(schema.types)

        def batches(task: list[ChunkSlice]) -> Iterator[pa.RecordBatch]:
            for part in task:
                for columns in decoder.decode(part):
                    batch, place = (
                        schema.batch(columns, names),
                        _place(columns, removals, leaves[part]),
                    )
                    yield pa.record_batch(
                        [*batch.columns, *place], [*names, MOMENT, _PASSED, _ENDING]
                    )

        types = schema.types | dict.fromkeys([MOMENT, _PASSED, _ENDING], "bigint")
        columns = ", ".join(f"{name} {kind}" for name, kind in types.items())
        return executors.produce(self.spark, tasks_of(list(leaves)), batches, columns)

    def _arriving(self) -> list[DataFrame]:
        if not self.plan.arriving:
            return []
        number, removal = len(self.plan.removals) - 1, self.plan.removals[-1]
        fixed = {cdc_columns.OPERATION: "snapshot", cdc_columns.LSN: removal.lsn}
        fixed[cdc_columns.TIME] = self.survey.ending_times[-1]
        decoder = replace(self.decoder, stamping=Stamping(fixed))
        return [
            _placed(self._rows(decoder, replay_), _moment(removal), 1, F.lit(number))
            for replay_ in self.plan.arriving
        ]

    def _stored(self, live: DataFrame, others: Sequence[DataFrame]) -> DataFrame:
        """The stored rows that an ending takes, or that these others name."""
        removals, same = self.plan.removals, self.schema.keys or [_ROW]
        whole = next((n for n, removal in enumerate(removals) if removal.leaves is None), None)
        narrow = self.decoder.layout.identifying
        members = [
            self._identified(self._rows(replace(self.decoder, layout=narrow), replay_)).select(
                *same, F.lit(number).alias("member")
            )
            for number, removal in enumerate(removals)
            for replay_ in removal.members
        ]
        live, first = self._identified(live), F.lit(whole).cast("bigint")
        if whole is None and others:
            named = [each.select(*same) for each in (*map(self._identified, others), *members)]
            live = live.join(union(named), same, "left_semi")
        if members:
            by_row = union(members).groupBy(*same).agg(F.min("member").alias("member"))
            live, first = live.join(by_row, same, "left"), F.least(first, F.col("member"))
        return _placed(live, STORED, 0, first)

    def _sparing_archived(self, events: DataFrame, arriving: list[DataFrame]) -> DataFrame:
        """A reconciliation ends only those rows of an append-only table that it has anew."""
        if not self.plan.pairing:
            return events
        awaits = F.col(_ENDING).eqNullSafe(len(self.plan.removals) - 1)
        rounds = list(map(self.schema.of, self.plan.pairing))
        flagged = counterparts.paired(events.where(awaits), union(arriving), rounds)
        spared = flagged.withColumn(_ENDING, F.when(F.col(counterparts.PAIRED), F.col(_ENDING)))
        return self._union([events.where(~awaits), spared])

    def _ended(self, events: DataFrame) -> DataFrame:
        """A tombstone for each row that no change has replaced by the time of its ending."""
        following = F.lead(_PASSED).over(self.in_order)
        last = F.coalesce(following > F.col(_ENDING), F.lit(True))
        taken = events.withColumn("last", last).where(F.col("last") & ~F.col(TOMBSTONE))
        removals = self._endings
        own = taken.drop(*(name for name in removals.columns if name != _ENDING))
        tombstones = own.join(F.broadcast(removals), _ENDING).withColumn(TOMBSTONE, F.lit(True))
        return tombstones.select(*events.columns)

    @cached_property
    def _endings(self) -> DataFrame:
        removals = self.plan.removals
        values = {
            cdc_columns.OPERATION: [removal.operation for removal in removals],
            cdc_columns.TIME: self.survey.ending_times,
            cdc_columns.LSN: [int(removal.lsn) for removal in removals],
        }
        own = stamping.columns(self.schema.layout, {n: pa.array(v) for n, v in values.items()})
        place = {
            _ENDING: range(len(removals)),
            MOMENT: [_moment(removal) for removal in removals],
            ORDINAL: [removal.ordinal or 0 for removal in removals],
        }
        batch = pa.record_batch(own | {name: pa.array(v, pa.int64()) for name, v in place.items()})
        types = self.schema.types
        columns = ", ".join(f"{name} {types.get(name, 'bigint')}" for name in batch.schema.names)
        return executors.produce(self.spark, [batch], lambda each: [each], columns)

    def _numbered(self, events: DataFrame) -> DataFrame:
        """Without a key, equal rows form a stack: a delete takes the copy that came last."""
        if self.schema.keys:
            return events
        age = map(records.value, (cdc_columns.TIME, cdc_columns.LSN))
        so_far = (
            Window.partitionBy(_ROW, _ENDING)
            .orderBy(MOMENT, ORDINAL, F.desc(TOMBSTONE), *age)
            .rowsBetween(Window.unboundedPreceding, Window.currentRow)
        )
        tombstone = F.col(TOMBSTONE).cast("int")
        copy = F.sum(1 - 2 * tombstone).over(so_far) + tombstone
        return self._identified(events).withColumn(_COPY, copy)

    def _identified(self, rows: DataFrame) -> DataFrame:
        if self.schema.keys:
            return rows
        present = {column.attnum for column in self.plan.table_log.definition.mirrored}
        attnums = [f.attnum for f in self.schema.layout.source_fields if f.attnum in present]
        return rows.withColumn(_ROW, F.expr(shuffle_fold.fingerprint(self.schema.of(attnums))))

    def _rows(self, decoder: Decoder, replay_: Replay) -> DataFrame:
        rows = SparkReplay(self.spark, decoder).table(*replay_).add
        assert rows is not None
        return widened(rows, self.schema)

    def _union(self, frames: Sequence[DataFrame]) -> DataFrame:
        return union(f.select(*self.schema.values, *_PLACE) for f in frames)


def union(frames: Iterable[DataFrame]) -> DataFrame:
    return reduce(lambda one, other: one.union(other), frames)


def _placed(rows: DataFrame, moment: int, ordinal: int, removal: Column) -> DataFrame:
    numbers = {MOMENT: F.lit(moment), ORDINAL: F.lit(ordinal), _PASSED: F.lit(0), _ENDING: removal}
    place = {name: number.cast("bigint") for name, number in numbers.items()}
    return rows.withColumns(place | {TOMBSTONE: F.lit(False)})


def _moment(removal: Removal) -> int:
    after_commit = {"purge": _PURGE, "missing": _RECONCILIATION}.get(removal.operation, 0)
    return int(removal.lsn) * _MOMENTS + after_commit


def _bare(removals: Sequence[Removal]) -> list[Removal]:
    return [removal._replace(members=()) for removal in removals]


def _place(columns: Columns, removals: Sequence[Removal], leaf: int | None) -> list[pa.Array]:
    """The moment of each record, how many endings it has passed, and the one that awaits it."""
    lsns, ordinals = (columns[name].to_numpy() for name in (records.COMMIT_LSN, ORDINAL))
    passed = np.searchsorted([e.ordinal for e in removals if e.ordinal is not None], ordinals)
    passed += np.searchsorted([int(e.lsn) for e in removals if e.ordinal is None], lsns)
    own = [
        n for n, removal in enumerate(removals) if removal.leaves is None or leaf in removal.leaves
    ]
    awaiting = pa.array([*own, None], pa.int64()).take(np.searchsorted(own, passed))
    return [pa.array(lsns * _MOMENTS), pa.array(passed), awaiting]
