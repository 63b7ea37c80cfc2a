"""A first pass over the input, which checks every file and finds out what the fold must handle."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.schema.layout import lake_type
from airflow_provider_pglogical.spark import records, sieve
from airflow_provider_pglogical.spark.decode import ChunkPart, Columns, Decoder, Input
from airflow_provider_pglogical.spark.records import FRESH, GONE, MOVED, ORDINAL

_ROOMY = ("boolean", "int", "bigint", "float", "double", "binary")


@dataclass
class Survey:
    inserts: int = 0
    updates: int = 0
    deletes: int = 0
    unsent: set[int] = field(default_factory=set)
    rescued: Counter[int] = field(default_factory=Counter)
    carries: bool = False  # a key change takes an unsent value along
    filtered: bool = False  # by origin, so even an insert's key may have a row already
    key_bounds: tuple[int, int] | None = None  # of the first key column, if that is an integer
    sifted: sieve.Sifted | None = None

    @property
    def changes(self) -> int:
        return self.inserts + self.updates + self.deletes

    @property
    def appends(self) -> bool:
        """Every change is a whole new row."""
        return self.changes == self.inserts and not self.unsent and not self.filtered

    def add(self, other: "Survey") -> None:
        self.inserts += other.inserts
        self.updates += other.updates
        self.deletes += other.deletes
        self.unsent |= other.unsent
        self.rescued += other.rescued
        self.carries |= other.carries
        self.filtered |= other.filtered
        if edges := [*(self.key_bounds or ()), *(other.key_bounds or ())]:
            self.key_bounds = min(edges), max(edges)


class Seen(NamedTuple):
    part: Input
    survey: Survey
    keys: list[pa.RecordBatch]


def total(surveys: Iterable[Survey]) -> Survey:
    result = Survey()
    for survey in surveys:
        result.add(survey)
    return result


def skimming(decoder: Decoder) -> Decoder:
    """A decoder that spends no time on values that are sure to fit their types."""
    layout, columns = decoder.layout, decoder.definition.by_attnum
    natural = (f for f in layout.fields if f.type == lake_type(columns[f.attnum]))
    sure = {f.attnum for f in natural if f.type in _ROOMY} if layout.typed else set(columns)
    return replace(decoder, skipped=frozenset(sure - set(layout.key)))


def look(decoder: Decoder, sifting: bool, part: Input) -> Seen:
    seen = Seen(part, Survey(filtered=isinstance(part, ChunkPart) and part.dialect.local_only), [])
    for columns in decoder.decode(part):
        found, keys = _of(decoder, columns), [columns[records.value(n)] for n in decoder.layout.key]
        if _has_integer_key(decoder):
            keys[0] = keys[0].cast("int64")
            found.key_bounds = pc.min(keys[0]).as_py(), pc.max(keys[0]).as_py()
        seen.survey.add(found)
        if sifting:
            seen.keys.append(sieve.ranked(keys, columns))
    return seen


def conclude(parts: Iterable[Seen]) -> Survey:
    keys: dict[ChunkPart, list[pa.RecordBatch]] = {}
    result, size = Survey(), 0
    for seen in parts:
        result.add(seen.survey)
        size += sum(batch.nbytes for batch in seen.keys)
        if size > sieve.MAX_BYTES:
            keys.clear()
        elif seen.keys and isinstance(seen.part, ChunkPart):
            keys[seen.part] = seen.keys
    if keys and not result.appends and not result.filtered:
        result.sifted = sieve.sift(keys)
    return result


def _has_integer_key(decoder: Decoder) -> bool:
    layout = decoder.layout
    return bases.integer_key(decoder.definition) is not None and (
        not layout.typed or layout.key_fields[0].type in ("int", "bigint")
    )


def _of(decoder: Decoder, columns: Columns) -> Survey:
    def count(flag: str) -> int:
        return int(columns[flag].true_count) if flag in columns else 0

    found, size = Survey(), len(columns[ORDINAL])
    if GONE not in columns:
        found.inserts = count(FRESH) - count(MOVED)
        found.updates = size - found.inserts
        # Without a key, each update has a tombstone too, which is not to be counted as a delete.
        found.deletes = 0 if decoder.layout.key else -found.updates
    else:
        found.deletes = size - count(MOVED)
    for attnum in (each.attnum for each in decoder.layout.fields):
        if (unsent := columns.get(records.unsent(attnum))) is not None:
            found.unsent.add(attnum)
            found.carries |= bool(pc.and_(unsent, columns[MOVED]).true_count)
        if (rescued := columns.get(records.rescued(attnum))) is not None:
            found.rescued[attnum] = size - rescued.null_count
    return found
