"""What the log says of a table, as DataFrames: its changes, its rows, or some keys' rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.log.history import Span
from airflow_provider_pglogical.log.records import Base, BasePart
from airflow_provider_pglogical.spark import fold, sieve, survey, tasks
from airflow_provider_pglogical.spark.decode import ChunkPart, Decoder, Input
from airflow_provider_pglogical.spark.records import FRESH, GONE, Shape
from airflow_provider_pglogical.spark.survey import Survey

_BROADCAST_KEYS = 200_000


@dataclass(frozen=True)
class Edit:
    """What to do to a table: empty it or remove some rows, and then add some."""

    shape: Shape
    add: DataFrame | None = None  # where `shape` has unsent fields, with flags and origin keys
    remove: DataFrame | None = None  # distinct keys; without a key, rows and copies
    replace: bool = False
    key_bounds: tuple[int, int] | None = None
    few: bool = False  # `remove` is small enough to be broadcast
    survey: Survey = field(default_factory=Survey)


@dataclass(frozen=True)
class Replay:
    spark: SparkSession
    decoder: Decoder

    def changes(self, span: Span) -> Edit:
        """From the table at the span's start to the table at its end."""
        if span.truncations:
            return self.table(None, span)
        parts = _parts(span)
        found = self._survey(parts)
        shape = self._shape(found)
        edit = Edit(shape, key_bounds=found.key_bounds, few=_few(found), survey=found)
        if not found.changes:
            return edit
        if found.appends:
            return replace(edit, add=self._records(parts, shape, shape.values))
        if not shape.keys:
            net = fold.net_copies(self._records(parts, shape), shape)
            return replace(edit, add=fold.added_copies(net), remove=fold.removed_copies(net))
        rows = None if found.changes == found.deletes else self._last_rows(parts, shape, found)
        return replace(edit, add=rows, remove=self._stale_keys(parts, found))

    def table(self, base: Base | None, span: Span) -> Edit:
        """The whole table at the span's end. The span starts at the base."""
        stored = base.parts if base and not span.truncations else ()
        rows, shape, found = self._rows(stored, _parts(span))
        return Edit(shape, rows, replace=True, survey=found)

    def repair(self, touched: Span, base: Base, since: Span) -> Edit:
        """Every key that `touched` has, set to its state at the end of `since`."""
        parts = _parts(touched)
        keys = self._for_keys()._survey(parts, sifting=False)
        if not keys.changes:
            return Edit(Shape(self.decoder.layout))
        wanted, few = self._keys(parts).distinct(), _few(keys)
        # The changes from `touched` on say all about its keys, unless one of them lacks a value.
        recent = _parts(since.starting_at(touched.start))
        found = self._survey(recent) if touched.start >= since.start else None
        if found is not None and not found.unsent:
            rows, shape, _ = self._rows((), recent, found=found)
        else:
            stored = () if since.truncations else base.parts
            rows, shape, _ = self._rows(stored, _parts(since), keys=wanted, bounds=keys.key_bounds)
        rows = rows.join(F.broadcast(wanted) if few else wanted, shape.keys, "left_semi")
        return Edit(shape, rows, wanted, key_bounds=keys.key_bounds, few=few, survey=keys)

    def _rows(
        self,
        stored: Sequence[BasePart],
        parts: Sequence[Input],
        *,
        found: Survey | None = None,
        keys: DataFrame | None = None,
        bounds: tuple[int, int] | None = None,
    ) -> tuple[DataFrame, Shape, Survey]:
        """The rows after these changes to these stored ones; with `keys`, at least theirs."""
        found = found or self._survey(parts)
        if not found.carries:  # or else a value may come from under any key
            stored = _within(stored, bounds)
        both = survey.total([found, self._survey(stored, sifting=False)])
        shape = self._shape(both)
        whole = replace(shape, unsent=())
        if found.appends:
            return self._records([*stored, *parts], whole, shape.values), whole, both
        if not shape.keys:
            net = fold.net_copies(self._records([*stored, *parts], shape), shape)
            return fold.added_copies(net), whole, both
        before = self._records(stored, whole, shape.values)
        changed = self._last_rows(parts, shape, found)
        if keys is not None:
            changed = changed.join(keys, shape.keys, "left_semi")
        rows = fold.fill(changed, shape, before)
        if stored and (stale := self._stale_keys(parts, found)) is not None:
            stale = F.broadcast(stale) if _few(found) else stale
            before = before.join(stale, shape.keys, "left_anti")
        return rows.unionByName(before) if stored else rows, whole, both

    def _shape(self, found: Survey) -> Shape:
        layout = self.decoder.layout
        # An unsent value may turn out to be a rescued one.
        rescued = {*found.rescued, *found.unsent} if layout.typed else ()
        return Shape(layout, tuple(sorted(found.unsent)), tuple(sorted(rescued)))

    def _last_rows(self, parts: Sequence[Input], shape: Shape, found: Survey) -> DataFrame:
        if found.sifted is None or found.unsent:
            return fold.last_rows(self._records(parts, shape), shape, found.carries)
        return self._records(found.sifted.last, shape, shape.values, tombstones=False)

    def _stale_keys(self, parts: Sequence[Input], found: Survey) -> DataFrame | None:
        """Each changed key that may have had a row before these changes, once."""
        if found.filtered:
            return self._keys(parts).distinct()
        if found.sifted and not found.sifted.stale:
            return None
        records = self._keys(found.sifted.stale if found.sifted else parts, FRESH)
        keys = records.where(~F.col(FRESH)).drop(FRESH)
        return keys if found.sifted else keys.distinct()

    def _survey(self, parts: Sequence[Input], *, sifting: bool = True) -> Survey:
        if not parts:
            return Survey()
        changes = sum(part.extent.rows for part in parts)
        sifting &= bool(self.decoder.layout.key) and changes <= sieve.MAX_CHANGES
        look = partial(survey.look, survey.skimming(self.decoder), sifting)
        return tasks.combine(self.spark, parts, look, survey.conclude, len(_tasks(parts)))

    def _records(
        self,
        parts: Sequence[Input],
        shape: Shape,
        names: list[str] | None = None,
        *,
        tombstones: bool = True,
    ) -> DataFrame:
        decoder, wanted = self.decoder, names or list(shape.types)

        def batches(task: list[Input]) -> Iterator[pa.RecordBatch]:
            decoded = (columns for part in task for columns in decoder.decode(part))
            return (shape.batch(c, wanted) for c in decoded if tombstones or GONE not in c)

        schema = ", ".join(f"{name} {shape.types[name]}" for name in wanted)
        return tasks.produce(self.spark, _tasks(parts), batches, schema)

    def _for_keys(self) -> "Replay":
        layout = self.decoder.layout
        narrow = replace(layout, fields=tuple(layout.key_fields))
        return Replay(self.spark, replace(self.decoder, layout=narrow))

    def _keys(self, parts: Sequence[Input], *flags: str) -> DataFrame:
        narrow = self._for_keys()
        shape = Shape(narrow.decoder.layout)
        return narrow._records(parts, shape, [*shape.keys, *flags])


def _few(found: Survey) -> bool:
    return found.changes <= _BROADCAST_KEYS


def _parts(span: Span) -> list[ChunkPart]:
    """What follows the span's last truncation."""
    last = max(span.truncations, key=lambda each: each.ordinal, default=None)
    start = last.commit_lsn if last else span.start.lsn
    parts = []
    for chunk, dialect, _ in span.parts:
        if chunk.last_lsn >= start:
            assert chunk.attnums, "a chunk in doubt is older than any usable base"
            after = last.ordinal if last else -1
            parts.append(
                ChunkPart(chunk.extent, chunk.attnums, dialect, start, span.end.lsn, after)
            )
    return parts


def _within(parts: Sequence[BasePart], bounds: tuple[int, int] | None) -> list[BasePart]:
    return [
        part
        for part in parts
        if bounds is None
        or part.low is None
        or part.high is None
        or (part.low <= bounds[1] and part.high >= bounds[0])
    ]


def _tasks(parts: Sequence[Input]) -> list[list[Input]]:
    """Tasks that are enough to keep a few cores busy, and large enough to write good files."""
    target = min(max(sum(part.extent.size for part in parts) // 8, 32 << 20), 256 << 20)
    groups: list[list[Input]] = []
    size = target
    for part in parts:
        if size >= target:
            groups.append([])
            size = 0
        groups[-1].append(part)
        size += part.extent.size
    return groups
