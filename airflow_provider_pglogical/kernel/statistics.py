"""A first pass over the input, which checks every file and finds out what the fold must handle."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import key_fold, records
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Columns, Decoder, Input
from airflow_provider_pglogical.kernel.records import (
    KEY_CHANGED,
    NEW_KEY,
    ORDINAL,
    TOMBSTONE,
    RecordSchema,
)
from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.log.layout import Layout, lake_type

_ROOMY = ("boolean", "int", "bigint", "float", "double", "binary")


@dataclass
class ChangeStatistics:
    """How many changes there are, and which of the harder cases are among them."""

    inserts: int = 0
    updates: int = 0
    deletes: int = 0
    unchanged: set[int] = field(default_factory=set)
    rescued: Counter[int] = field(default_factory=Counter)
    toast_changes_key: bool = False  # a key change takes an unchanged value along
    filtered: bool = False  # by origin, so even an insert's key may have a row already
    key_bounds: tuple[int, int] | None = None  # of the first key column, if that is an integer
    folded: key_fold.Folded | None = None
    rewritten: int = 0  # rows, if these changes are being repaired

    @property
    def changes(self) -> int:
        return self.inserts + self.updates + self.deletes

    @property
    def appends(self) -> bool:
        """Every change is a whole new row."""
        return self.changes == self.inserts and not self.unchanged and not self.filtered

    def add(self, other: "ChangeStatistics") -> None:
        self.inserts += other.inserts
        self.updates += other.updates
        self.deletes += other.deletes
        self.unchanged |= other.unchanged
        self.rescued += other.rescued
        self.toast_changes_key |= other.toast_changes_key
        self.filtered |= other.filtered
        if edges := [*(self.key_bounds or ()), *(other.key_bounds or ())]:
            self.key_bounds = min(edges), max(edges)


class Seen(NamedTuple):
    """What the first pass keeps of one part."""

    part: Input
    statistics: ChangeStatistics
    keys: list[pa.RecordBatch]


def total(parts: Iterable[ChangeStatistics]) -> ChangeStatistics:
    result = ChangeStatistics()
    for part in parts:
        result.add(part)
    return result


def record_schema(layout: Layout, counted: ChangeStatistics) -> RecordSchema:
    """The columns that these changes' records need."""
    # An unchanged value may turn out to be a rescued one.
    rescued = {*counted.rescued, *counted.unchanged} if layout.typed else ()
    return RecordSchema(layout, tuple(sorted(counted.unchanged)), tuple(sorted(rescued)))


def without_safe_columns(decoder: Decoder) -> Decoder:
    """A decoder that spends no time on values that are sure to fit their types."""
    layout, columns = decoder.layout, decoder.definition.by_attnum
    natural = (f for f in layout.source_fields if f.type == lake_type(columns[f.attnum]))
    sure = {f.attnum for f in natural if f.type in _ROOMY} if layout.typed else set(columns)
    return replace(decoder, skipped=frozenset(sure - set(layout.key)))


def look(decoder: Decoder, folding: bool, part: Input) -> Seen:
    seen = Seen(part, ChangeStatistics(filtered=_is_filtered(part)), [])
    for columns in decoder.decode(part):
        seen.statistics.add(counted := of(decoder, part, columns))
        if folding:
            keys = _keys(decoder, columns)
            seen.keys.append(key_fold.ranked(keys, columns, counted.unchanged))
    return seen


def conclude(parts: Iterable[Seen]) -> ChangeStatistics:
    keys: dict[ChunkSlice, list[pa.RecordBatch]] = {}
    result, size = ChangeStatistics(), 0
    for seen in parts:
        result.add(seen.statistics)
        size += sum(batch.nbytes for batch in seen.keys)
        if size > key_fold.MAX_BYTES:
            keys.clear()
        elif seen.keys and isinstance(seen.part, ChunkSlice):
            keys[seen.part] = seen.keys
    if keys and not result.appends and not result.filtered:
        result.folded = key_fold.fold(keys)
    return result


def _has_integer_key(decoder: Decoder) -> bool:
    layout = decoder.layout
    if bases.integer_key(decoder.definition) is None or layout.key_fields[0].hashed:
        return False
    return not layout.typed or layout.key_fields[0].type in ("int", "bigint")


def _is_filtered(part: Input) -> bool:
    return isinstance(part, ChunkSlice) and part.dialect.local_only


def _keys(decoder: Decoder, columns: Columns) -> list[pa.Array]:
    keys = [columns[records.value(attnum)] for attnum in decoder.layout.key]
    return [keys[0].cast("int64"), *keys[1:]] if _has_integer_key(decoder) else keys


def of(decoder: Decoder, part: Input, columns: Columns) -> ChangeStatistics:
    """Of one batch of records that this part was decoded to."""

    def count(flag: str) -> int:
        return int(columns[flag].true_count) if flag in columns else 0

    counted, size = ChangeStatistics(filtered=_is_filtered(part)), len(columns[ORDINAL])
    if _has_integer_key(decoder):
        low, high = pc.min_max(_keys(decoder, columns)[0]).as_py().values()
        counted.key_bounds = low, high
    if TOMBSTONE not in columns:
        counted.inserts = count(NEW_KEY) - count(KEY_CHANGED)
        counted.updates = size - counted.inserts
        # Without a key, each update has a tombstone too, which is not to be counted as a delete.
        counted.deletes = 0 if decoder.layout.key else -counted.updates
    else:
        counted.deletes = size - count(KEY_CHANGED)
    for attnum in (each.attnum for each in decoder.layout.fields):
        if (unchanged := columns.get(records.unchanged(attnum))) is not None:
            counted.unchanged.add(attnum)
            counted.toast_changes_key |= bool(pc.and_(unchanged, columns[KEY_CHANGED]).true_count)
        if (rescued := columns.get(records.rescued(attnum))) is not None:
            counted.rescued[attnum] = size - rescued.null_count
    return counted
