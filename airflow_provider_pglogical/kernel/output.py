"""From what a fold has decided to the rows of a sink's table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import events as ev
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.bucket import Bucket
from airflow_provider_pglogical.kernel.edit import ADDRESS
from airflow_provider_pglogical.kernel.events import MOMENT, OPERATION, ROW, TIME, Events, Operation
from airflow_provider_pglogical.kernel.folds import Folded
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.values.lake_types import arrow_type
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.protocol.arrays import Ints
from airflow_provider_pglogical.protocol.lsn import LSN

_NAMES = pa.array([operation.name.lower() for operation in Operation])


@dataclass(frozen=True)
class Output:
    """Makes the two halves of edits for one table."""

    layout: Layout
    synced_at: int | None = None  # microseconds since 1970
    addressed: bool = False
    other_columns: Sequence[str] = ()

    def added(self, bucket: Bucket, folded: Folded) -> Iterator[pa.RecordBatch]:
        order = np.argsort(folded.added[ROW], kind="stable")  # so the spool is read in turn
        added = folded.added.take(order)
        ends = None if folded.ended_by is None else folded.ended_by.take(order)
        amended, amending_rows = folded.amended or ((), added[ROW])
        attnums = [field.attnum for field in self.layout.fields if field.attnum not in amended]
        sources = bucket.sources(attnums, added[ROW])
        if amended:
            sources += bucket.sources(amended, amending_rows[order])
        if self.other_columns:
            sources.append((list(map(records.other, self.other_columns)), folded.heirs_of[order]))
        for part, columns in bucket.values(sources):
            yield self.rows(columns, added[part], None if ends is None else ends[part])

    def removed(self, bucket: Bucket, rows: Ints) -> Iterator[pa.RecordBatch]:
        """These stored rows, as a writer finds them again."""
        names = [ADDRESS] if self.addressed else records.of(self.layout.identifying.attnums)
        for part, columns in bucket.values([(names, np.sort(rows))]):
            yield self.identified(columns, part.stop - part.start)

    def identified(self, columns: Columns, size: int) -> pa.RecordBatch:
        if self.addressed:
            return pa.record_batch({ADDRESS: columns[ADDRESS]})
        rows = records.to_rows(columns, self.layout.identifying, size)
        return rows.select([f.name for f in self.layout.key_fields]) if self.layout.key else rows

    def rows(self, columns: Columns, events: Events, ends: Events | None = None) -> pa.RecordBatch:
        """Records as rows. One that was stored keeps its `_cdc_*` columns, but for its end."""
        if cdc_columns.OPERATION in self.layout.attnums:
            columns = columns | self._cdc_columns(columns, events) | self._ends(events, ends)
        rows = records.to_rows(columns, self.layout, len(events))
        for name in self.other_columns:
            if records.other(name) in columns:
                rows = rows.append_column(name, columns[records.other(name)])
        return rows

    def _cdc_columns(self, stored: Columns, events: Events) -> Columns:
        values = {
            cdc_columns.OPERATION: _NAMES.take(events[OPERATION]),
            cdc_columns.TIME: pa.array(events[TIME]),
            cdc_columns.LSN: pa.array(events[MOMENT].clip(min=0) // ev.MOMENTS_PER_LSN),
            cdc_columns.SYNCED_AT: pa.repeat(pa.scalar(self.synced_at, pa.int64()), len(events)),
            cdc_columns.DELETED: pa.array(ev.is_tombstone(events)),
        }
        is_stored = ev.is_stored(events)
        return {
            name: pc.if_else(is_stored, stored[name], own) if name in stored else own
            for name, own in as_records(self.layout, values).items()
        }

    def _ends(self, events: Events, ends: Events | None) -> Columns:
        if ends is None:
            return {}
        is_open = ends[MOMENT] == events[MOMENT]
        values = {
            cdc_columns.VALID_TO: pa.array(ends[TIME], mask=is_open),
            cdc_columns.ENDED_BY: _NAMES.take(pa.array(ends[OPERATION], mask=is_open)),
        }
        return as_records(self.layout, values)


def as_records(layout: Layout, values: Mapping[int, pa.Array]) -> Columns:
    """Those of these `_cdc_*` columns that a layout has, in its types. Times come as integers."""
    return {
        records.value(attnum): _in_type(attnum, values[attnum], typed=layout.typed)
        for attnum in values.keys() & layout.attnums
    }


def _in_type(attnum: int, values: pa.Array, *, typed: bool) -> pa.Array:
    values = values.cast(arrow_type(cdc_columns.TYPES[attnum][0]))
    if typed:
        return values
    distinct = values.dictionary_encode()
    if attnum != cdc_columns.LSN:
        return distinct.dictionary.cast(pa.string()).take(distinct.indices)
    texts = [str(LSN(lsn)) for lsn in distinct.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(distinct.indices)
