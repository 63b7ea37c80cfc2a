"""What the log says of a table, as DataFrames: its changes, its rows, or some keys' rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.kernel import key_fold, statistics
from airflow_provider_pglogical.kernel.decoder import Decoder, Input, slices
from airflow_provider_pglogical.kernel.records import NEW_KEY, TOMBSTONE, RecordSchema
from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.log.formats import Base, BasePart
from airflow_provider_pglogical.log.table_log import Span
from airflow_provider_pglogical.spark import executors, shuffle_fold
from airflow_provider_pglogical.spark.edit import Edit

BROADCAST_KEYS = 200_000
_Part = TypeVar("_Part", bound=Input)


@dataclass(frozen=True)
class SparkReplay:
    """Turns a table's part of the log into edits, of any size, in several Spark jobs."""

    spark: SparkSession
    decoder: Decoder

    def changes(self, span: Span) -> Edit:
        """From the table at the span's start to the table at its end."""
        if span.truncations:
            return self.table(None, span)
        parts = slices(span)
        counted = self._collect_statistics(parts)
        record_schema = statistics.record_schema(self.decoder.layout, counted)
        edit = Edit(
            record_schema, key_bounds=counted.key_bounds, few=_few(counted), statistics=counted
        )
        if not counted.changes:
            return edit
        if counted.appends:
            return replace(edit, add=self._records(parts, record_schema, record_schema.values))
        if not record_schema.keys:
            net = shuffle_fold.net_copies(self._records(parts, record_schema), record_schema)
            return replace(
                edit, add=shuffle_fold.added_copies(net), remove=shuffle_fold.removed_copies(net)
            )
        rows = (
            None
            if counted.changes == counted.deletes
            else self._last_rows(parts, record_schema, counted)
        )
        return replace(edit, add=rows, remove=self._stale_keys(parts, counted))

    def table(self, base: Base | None, span: Span) -> Edit:
        """The whole table at the span's end. The span starts at the base."""
        stored = base.parts if base and not span.truncations else ()
        rows, record_schema, counted = self._rows(stored, slices(span))
        return Edit(record_schema, rows, replace=True, statistics=counted)

    def repair(self, touched: Span, base: Base, since: Span) -> Edit:
        """Every key that `touched` has, set to its state at the end of `since`."""
        parts = slices(touched)
        keys = self._for_keys()._collect_statistics(parts, folding=False)
        if not keys.changes:
            return Edit(RecordSchema(self.decoder.layout))
        wanted, few = self._keys(parts).distinct(), _few(keys)
        # The changes from `touched` on say all about its keys, unless one of them lacks a value.
        recent = slices(since.starting_at(touched.start))
        counted = self._collect_statistics(recent) if touched.start >= since.start else None
        if counted is not None and not counted.unchanged:
            rows, record_schema, _ = self._rows((), recent, counted=counted)
        else:
            stored = () if since.truncations else base.parts
            rows, record_schema, _ = self._rows(
                stored, slices(since), keys=wanted, bounds=keys.key_bounds
            )
        rows = rows.join(F.broadcast(wanted) if few else wanted, record_schema.keys, "left_semi")
        keys.rewritten = rows.count()
        return Edit(
            record_schema, rows, wanted, key_bounds=keys.key_bounds, few=few, statistics=keys
        )

    def readable(self, parts: Sequence[Input], record_schema: RecordSchema) -> DataFrame:
        """The records of changes that the table can do without. A damaged chunk gives none."""
        decoder, types = self.decoder, record_schema.types

        def batches(task: list[Input]) -> Iterator[pa.RecordBatch]:
            for part in task:
                try:
                    yield from [record_schema.batch(c, list(types)) for c in decoder.decode(part)]
                except PglogicalError as error:
                    if isinstance(error, TransientError):
                        raise

        schema = ", ".join(f"{name} {kind}" for name, kind in types.items())
        return executors.produce(self.spark, tasks_of(parts), batches, schema)

    def _rows(
        self,
        stored: Sequence[BasePart],
        parts: Sequence[Input],
        *,
        counted: ChangeStatistics | None = None,
        keys: DataFrame | None = None,
        bounds: tuple[int, int] | None = None,
    ) -> tuple[DataFrame, RecordSchema, ChangeStatistics]:
        """The rows after these changes to these stored ones; with `keys`, at least theirs."""
        counted = counted or self._collect_statistics(parts)
        if not counted.toast_changes_key:  # or else a value may come from under any key
            stored = _within(stored, bounds)
        both = statistics.total([counted, self._collect_statistics(stored, folding=False)])
        record_schema = statistics.record_schema(self.decoder.layout, both)
        whole = replace(record_schema, unchanged=())
        if counted.appends:
            return self._records([*stored, *parts], whole, record_schema.values), whole, both
        if not record_schema.keys:
            net = shuffle_fold.net_copies(
                self._records([*stored, *parts], record_schema), record_schema
            )
            return shuffle_fold.added_copies(net), whole, both
        before = self._records(stored, whole, record_schema.values)
        changed = self._last_rows(parts, record_schema, counted)
        if keys is not None:
            changed = changed.join(keys, record_schema.keys, "left_semi")
        rows = shuffle_fold.fill(changed, record_schema, before)
        if stored and (stale := self._stale_keys(parts, counted)) is not None:
            stale = F.broadcast(stale) if _few(counted) else stale
            before = before.join(stale, record_schema.keys, "left_anti")
        return rows.unionByName(before) if stored else rows, whole, both

    def _last_rows(
        self, parts: Sequence[Input], record_schema: RecordSchema, counted: ChangeStatistics
    ) -> DataFrame:
        if counted.folded is None or counted.toast_changes_key:
            return shuffle_fold.last_rows(
                self._records(parts, record_schema), record_schema, counted.toast_changes_key
            )
        if counted.unchanged:
            records = self._records(counted.folded.last, record_schema, tombstones=False)
            return shuffle_fold.last_rows(records, record_schema, toast_changes_key=False)
        return self._records(
            counted.folded.last, record_schema, record_schema.values, tombstones=False
        )

    def _stale_keys(self, parts: Sequence[Input], counted: ChangeStatistics) -> DataFrame | None:
        """Each changed key that may have had a row before these changes, once."""
        if counted.filtered:
            return self._keys(parts).distinct()
        if counted.folded and not counted.folded.stale:
            return None
        records = self._keys(counted.folded.stale if counted.folded else parts, NEW_KEY)
        keys = records.where(~F.col(NEW_KEY)).drop(NEW_KEY)
        return keys if counted.folded else keys.distinct()

    def _collect_statistics(
        self, parts: Sequence[Input], *, folding: bool = True
    ) -> ChangeStatistics:
        if not parts:
            return ChangeStatistics()
        changes = sum(part.extent.rows for part in parts)
        folding &= bool(self.decoder.layout.key) and changes <= key_fold.MAX_CHANGES
        look = partial(statistics.look, statistics.without_safe_columns(self.decoder), folding)
        return executors.combine(self.spark, parts, look, statistics.conclude, len(tasks_of(parts)))

    def _records(
        self,
        parts: Sequence[Input],
        record_schema: RecordSchema,
        names: list[str] | None = None,
        *,
        tombstones: bool = True,
    ) -> DataFrame:
        decoder, wanted = self.decoder, names or list(record_schema.types)

        def batches(task: list[Input]) -> Iterator[pa.RecordBatch]:
            decoded = (columns for part in task for columns in decoder.decode(part))
            return (
                record_schema.batch(c, wanted) for c in decoded if tombstones or TOMBSTONE not in c
            )

        schema = ", ".join(f"{name} {record_schema.types[name]}" for name in wanted)
        return executors.produce(self.spark, tasks_of(parts), batches, schema)

    def _for_keys(self) -> "SparkReplay":
        return SparkReplay(
            self.spark, replace(self.decoder, layout=self.decoder.layout.identifying)
        )

    def _keys(self, parts: Sequence[Input], *flags: str) -> DataFrame:
        narrow = self._for_keys()
        record_schema = RecordSchema(narrow.decoder.layout)
        return narrow._records(parts, record_schema, [*record_schema.keys, *flags])


def _few(counted: ChangeStatistics) -> bool:
    return counted.changes <= BROADCAST_KEYS


def _within(parts: Sequence[BasePart], bounds: tuple[int, int] | None) -> list[BasePart]:
    return [
        part
        for part in parts
        if bounds is None
        or part.low is None
        or part.high is None
        or (part.low <= bounds[1] and part.high >= bounds[0])
    ]


def tasks_of(parts: Sequence[_Part]) -> list[list[_Part]]:
    """Tasks that are enough to keep a few cores busy, and large enough to write good files."""
    target = min(max(sum(part.extent.size for part in parts) // 8, 32 << 20), 256 << 20)
    return executors.packed(parts, lambda part: part.extent.size, target)
