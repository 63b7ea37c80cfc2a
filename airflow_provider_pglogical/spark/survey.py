"""A first pass over the input, which checks every file and finds out what the fold must handle."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow.compute as pc

from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.spark import records
from airflow_provider_pglogical.spark.decode import Columns, Decoder, Input
from airflow_provider_pglogical.spark.records import FRESH, GONE, MOVED, ORDINAL


@dataclass
class Survey:
    inserts: int = 0
    updates: int = 0
    deletes: int = 0
    unsent: set[int] = field(default_factory=set)
    rescued: Counter[int] = field(default_factory=Counter)
    carries: bool = False  # a key change takes an unsent value along
    key_bounds: tuple[int, int] | None = None  # of the first key column, if that is an integer

    @property
    def changes(self) -> int:
        return self.inserts + self.updates + self.deletes

    def add(self, other: "Survey") -> None:
        self.inserts += other.inserts
        self.updates += other.updates
        self.deletes += other.deletes
        self.unsent |= other.unsent
        self.rescued += other.rescued
        self.carries |= other.carries
        if edges := [*(self.key_bounds or ()), *(other.key_bounds or ())]:
            self.key_bounds = min(edges), max(edges)


def total(surveys: Iterable[Survey]) -> Survey:
    result = Survey()
    for survey in surveys:
        result.add(survey)
    return result


def survey(decoder: Decoder, parts: Iterable[Input]) -> Survey:
    return total(_of(decoder, columns) for part in parts for columns in decoder.decode(part))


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
    key = bases.integer_key(decoder.definition)
    layout = decoder.layout
    if key is not None and (not layout.typed or layout.key_fields[0].type in ("int", "bigint")):
        numbers = columns[records.value(key)].cast("int64")
        found.key_bounds = pc.min(numbers).as_py(), pc.max(numbers).as_py()
    return found
