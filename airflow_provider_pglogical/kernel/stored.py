"""A sink's stored rows as events."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import events, output, records
from airflow_provider_pglogical.kernel.conversion import Conversion
from airflow_provider_pglogical.kernel.edit import ADDRESS, Lookup, Reader
from airflow_provider_pglogical.kernel.events import Operation
from airflow_provider_pglogical.kernel.inputs import TIMELINE, Inputs, Role
from airflow_provider_pglogical.kernel.key_set import KeySet
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.values.lake_types import arrow_type
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import RESCUED, Layout
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Mask

_VALID_TO, _DELETED = records.value(cdc_columns.VALID_TO), records.value(cdc_columns.DELETED)
_LONG_AGO = -(1 << 60)  # so that a time can serve as an ordinal, below all changes


@dataclass(frozen=True)
class StoredInput:
    """Reads a table's rows as records of the layout that it is to have."""

    inputs: Inputs
    layout: Layout  # as they are stored
    rewrites: bool = False  # all of them are written again, so they may need converting
    fixed: Mapping[int, object] = field(default_factory=dict)  # new values of `_cdc_*` columns
    other_columns: Sequence[str] = ()

    def lookup(self, keys: KeySet | None, attnums: Collection[int] | None = None) -> Lookup:
        """For the rows of these keys, with their identity and these attnums. None means all."""
        layout, identity = self.layout, self.inputs.identity
        names = self._names(layout.attnums if attnums is None else {*identity, *attnums})
        if self.rewrites:
            return Lookup(names)
        valid_to = self._names([cdc_columns.VALID_TO], rescued=False)
        tested = [*(self._names(identity) if keys else ()), *valid_to]
        exact = keys.keys if keys else None
        key_names = {records.value(each.attnum): each.name for each in layout.key_fields}
        return Lookup(
            [*names, *self.other_columns],
            partial(self._matches, keys) if tested else None,
            tested,
            next(iter(valid_to), None),
            exact and exact.rename_columns([key_names[name] for name in exact.column_names]),
            keys.bounds if keys else None,
        )

    def read(self, reader: Reader) -> Iterator[Columns]:
        for rows in filter(len, reader()):
            columns = self._records(rows)
            if self.rewrites:
                columns = self._conversion.of(columns, len(rows))
            if ADDRESS in rows.schema.names and self.layout.typed:
                columns[ADDRESS] = rows[ADDRESS]
            columns |= {records.other(name): rows[name] for name in self.other_columns}
            yield self.as_stored(columns, len(rows))

    def as_stored(self, columns: Columns, size: int) -> Columns:
        """These records as the events of stored rows."""
        fixed = {attnum: pa.repeat(value, size) for attnum, value in self.fixed.items()}
        columns = columns | output.as_records(self.inputs.decoder.layout, fixed)
        operations = np.where(
            _is_deleted(columns, size), Operation.STORED_DELETED, Operation.STORED
        )
        ordinals = np.full(size, _LONG_AGO)
        if not self.inputs.keyed and (times := columns.get(records.value(cdc_columns.TIME))):
            # Of equal rows, a delete takes the newest.
            ordinals += times.cast(arrow_type("timestamp")).cast(pa.int64()).fill_null(0).to_numpy()
        return columns | {
            events.OPERATION: pa.array(operations.astype(np.int8)),
            events.ORDINAL: pa.array(ordinals),
            events.STREAM: pa.array(np.full(size, TIMELINE, np.int32)),
        }

    @cached_property
    def _conversion(self) -> Conversion:
        arriving = self.inputs.numbers(Role.ARRIVING)
        samples = [part for stream, part in self.inputs.parts if stream in arriving]
        return Conversion(self.layout, self.inputs.decoder, samples)

    def _names(self, attnums: Collection[int], *, rescued: bool = True) -> list[str]:
        fields = [each for each in self.layout.fields if each.attnum in attnums]
        may_rescue = self.layout.typed and any(f.attnum not in self.layout.key for f in fields)
        return [each.name for each in fields] + [RESCUED] * (rescued and may_rescue)

    def _records(self, rows: pa.RecordBatch) -> Columns:
        """Without a rewrite, a column can only have been renamed, dropped or widened."""
        if self.rewrites:
            return records.from_rows(rows, self.layout)
        own = (each for each in self.layout.fields if each.attnum >= cdc_columns.FIRST)
        new = {each.attnum: each for each in (*own, *self.inputs.decoder.layout.fields)}
        kept = (replace(new[f.attnum], name=f.name) for f in self.layout.fields if f.attnum in new)
        return records.from_rows(rows, replace(self.layout, fields=tuple(kept)))

    def _matches(self, keys: KeySet | None, rows: pa.RecordBatch) -> Mask:
        columns = self._records(rows)
        wanted = ~records.is_set(columns, _VALID_TO, len(rows))
        return wanted & keys.contains(self.inputs.hashes(columns, len(rows))) if keys else wanted


def is_final(columns: Columns, size: int, *, keyed: bool) -> Mask:
    """The stored rows that no change can touch: ended versions, and deleted rows without a key."""
    return records.is_set(columns, _VALID_TO, size) | (_is_deleted(columns, size) & (not keyed))


def _is_deleted(columns: Columns, size: int) -> Mask:
    if _DELETED not in columns:
        return np.zeros(size, np.bool_)
    flags = columns[_DELETED]
    return arrays.mask(flags if pa.types.is_boolean(flags.type) else pc.starts_with(flags, "t"))
