"""From one chunk, or one part of a base, to events with typed values."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.errors import PglogicalError, ProtocolError
from airflow_provider_pglogical.kernel import events, records
from airflow_provider_pglogical.kernel.edit import UnfitError
from airflow_provider_pglogical.kernel.events import Operation
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.values import casts, lake_types
from airflow_provider_pglogical.log import data_files, hashing, masks
from airflow_provider_pglogical.log.currency import Currency
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.formats import BasePart, Chunk, Extent
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.log.masks import MaskedError
from airflow_provider_pglogical.log.segment_writer import described
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.log.table_log import Span
from airflow_provider_pglogical.plan.modes import pending
from airflow_provider_pglogical.protocol import arrays, columnar, oids
from airflow_provider_pglogical.protocol.arrays import Ints, Mask
from airflow_provider_pglogical.protocol.binary import PRINTERS
from airflow_provider_pglogical.protocol.columnar import Cells, Rows
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import (
    DELETE,
    HASHED,
    INSERT,
    NULL,
    UNCHANGED,
    UNIX_OFFSET,
    UPDATE,
)


class ChunkSlice(NamedTuple):
    """The changes of a chunk that fall into a range."""

    chunk: Chunk
    dialect: Dialect
    start: LSN
    end: LSN
    after_ordinal: int = -1
    columns: tuple[Column, ...] = ()  # the table's, as the chunk's capture saw them

    @property
    def extent(self) -> Extent:
        return self.chunk.extent


Part = ChunkSlice | BasePart


class _Sent(NamedTuple):
    """A slice's messages, and how their values are written."""

    rows: Rows
    lsns: Ints
    encoding: str
    columns: dict[int, Column]  # by attnum, with the types that they were sent as


def slices(span: Span) -> list[ChunkSlice]:
    """What follows the span's last truncation."""
    last = max(span.truncations, key=lambda each: each.ordinal, default=None)
    start, after = (last.commit_lsn, last.ordinal) if last else (span.start.lsn, -1)
    return [
        ChunkSlice(chunk, dialect, start, span.end.lsn, after, definition.columns)
        for chunk, dialect, definition in span.chunks
        if chunk.last_lsn >= start
    ]


@dataclass(frozen=True)
class Decoder:
    """Reads one table's files of the log, as events in one layout. It can be pickled.

    A tombstone has only the key or, without a key, the whole old row.
    """

    store: Store
    definition: Definition
    layout: Layout  # whose key is the source's
    hash_key: str | None = dataclasses.field(default=None, repr=False)
    keys_only: bool = False  # of other columns, it only tells which values are unchanged
    # A row counts as absent while its key is NULL. That is for tables that outlive a new base.
    skips_null_keys: bool = False
    casts_old_types: bool = False  # changes may be from before a column got its type
    # By attnum, what `casts` may assume of that change of type.
    guesses: Mapping[int, Collection[str]] = dataclasses.field(default_factory=dict)

    def decode(self, part: Part) -> Iterator[Columns]:
        return self._base(part) if isinstance(part, BasePart) else self._changes(part)

    def _wants(self, field: Field) -> bool:
        return not (self.keys_only and self.layout.key) or field.attnum in self.layout.key

    def _base(self, part: BasePart) -> Iterator[Columns]:
        batch = data_files.read(self.store, part.extent)
        columns = {
            events.ORDINAL: pa.repeat(-1, len(batch)),
            events.OPERATION: pa.array(np.full(len(batch), Operation.SNAPSHOT, np.int8)),
        }
        key_ids = masks.key_ids_of(batch)
        for field in filter(self._wants, self.layout.source_fields):
            if (name := str(field.attnum)) not in batch.schema.names:
                columns |= self.missing(field, len(batch))
            elif name not in key_ids:
                columns |= self.converted(field, batch[name])
            elif key_ids[name] == self._key_id(field):
                columns |= self._typed(field, batch[name])
            else:
                raise MaskedError(field.name)
        yield columns

    def _changes(self, part: ChunkSlice) -> Iterator[Columns]:
        """The events that leave a row, and then the tombstones."""
        batch, attnums = data_files.read(self.store, part.extent), part.chunk.attnums
        assert attnums, "a chunk whose columns are unknown is older than any usable base"
        first, stop = batch["commit_lsn"].to_numpy().searchsorted([part.start, part.end])
        first = max(first, batch["ordinal"].to_numpy().searchsorted(part.after_ordinal + 1))
        if not len(batch := batch[first : max(first, stop)]):
            return
        lsns, keyed = batch["commit_lsn"].to_numpy(), bool(self.layout.key)
        rows = columnar.decode(batch["message"], len(attnums), part.dialect, lsns)
        old = dict(zip(attnums, rows.old, strict=True))
        new = {n: cells.completed_by(old[n]) for n, cells in zip(attnums, rows.new, strict=True)}
        was_null, is_null = self._null_key(rows, old), self._null_key(rows, new)
        moved = self._key_changed(rows, old, new) if keyed else rows.operations == UPDATE
        moved &= ~(was_null | is_null)
        lacking = np.zeros(len(batch), np.bool_)
        for attnum in new.keys() & self.layout.attnums:
            lacking |= new[attnum].kinds == UNCHANGED
        places = {
            events.ORDINAL: batch["ordinal"].to_numpy(),
            events.LSN: lsns,
            events.TIME: batch["commit_time"].to_numpy() + UNIX_OFFSET,
            events.MOVED: moved,
            events.CARRIES: moved & lacking,
        }
        sent = _Sent(rows, lsns, part.dialect.encoding, self._columns_sent(batch, part))
        deletes, inserts = rows.operations == DELETE, (rows.operations == INSERT) | was_null
        written = np.where(inserts | (moved & keyed), Operation.INSERT, Operation.UPDATE)
        ended = rows.has_old & (deletes | moved | is_null) & ~was_null
        fields, gone = self.layout.source_fields, np.full(len(batch), Operation.DELETE)
        for which, operations, tuples, wanted in (
            (~deletes & ~is_null, written, new, fields),
            (ended, gone, old, self.layout.key_fields or fields),
        ):
            if len(chosen := np.flatnonzero(which)):
                own = places | {events.OPERATION: operations.astype(np.int8)}
                columns = {name: pa.array(values[chosen]) for name, values in own.items()}
                yield columns | self._values(sent, tuples, chosen, wanted)

    def _null_key(self, rows: Rows, tuples: dict[int, Cells]) -> Mask:
        nulls = np.zeros(len(rows.operations), np.bool_)
        for attnum in self.layout.key if self.skips_null_keys else ():
            nulls |= tuples[attnum].kinds == NULL
        return nulls

    def _key_changed(self, rows: Rows, old: dict[int, Cells], new: dict[int, Cells]) -> Mask:
        """An old tuple does not imply a key change: a TOASTed key and FULL send one too."""
        key_changed = np.zeros(len(rows.operations), np.bool_)
        updates = np.flatnonzero(rows.has_old & (rows.operations == UPDATE))
        for attnum in self.layout.key if len(updates) else ():
            before, after = (rows.values(cells[attnum].pick(updates)) for cells in (old, new))
            key_changed[updates] |= arrays.mask(pc.not_equal(before, after))
        return key_changed

    def _values(
        self, sent: _Sent, tuples: dict[int, Cells], chosen: Ints, fields: list[Field]
    ) -> Columns:
        rows, lsns = sent.rows, sent.lsns
        columns: Columns = {}
        for field in fields:
            if field.attnum not in tuples:
                nothing = pa.nulls(len(chosen), pa.large_binary())
                is_unknown = pending.UNKNOWN_COLUMN in tuples  # and may be this one
                columns |= (
                    self._typed(field, nothing) if is_unknown else self.missing(field, len(chosen))
                )
                continue
            cells = tuples[field.attnum]
            cells = cells if len(chosen) == len(lsns) else cells.pick(chosen)
            if masks.unusable(rows, cells, self._key_id(field)).any():
                raise MaskedError(field.name)
            unchanged = cells.kinds == UNCHANGED
            unknown = (
                ~cells.sent
                if field.attnum in self.layout.key
                else unchanged & (not self.layout.key)
            )
            if unknown.any():
                row = chosen[unknown.argmax()]
                problem = f"column {field.name!r} identifies the row, but was not sent"
                raise ProtocolError(problem, bytes([rows.operations[row]]), 0, LSN(lsns[row]))
            if unchanged.any():
                columns[records.unchanged(field.attnum)] = pa.array(unchanged)
            if not self._wants(field):
                continue
            column = self.definition.by_attnum[field.attnum]
            was = sent.columns.get(field.attnum, column)
            text_of = partial(masks.text_of, rows, cells, was, sent.encoding, self.hash_key)
            if self.casts_old_types and _is_retyped(was, column) and HASHED not in cells.kinds:
                columns |= self.retyped(field, text_of(hashed=False), was.base_oid, was.currency)
            else:
                columns |= self._typed(field, text_of(hashed=field.hashed))
        return columns

    def _columns_sent(self, batch: pa.RecordBatch, part: ChunkSlice) -> dict[int, Column]:
        """As its Relation message has them, since DDL may have changed their types since."""
        if not (part.dialect.binary or self.casts_old_types):
            return {}
        columns = {column.attnum: column for column in part.columns}
        sent = described(batch, part.dialect)
        attributes = sent.relation.attributes if sent else ()
        for attnum, (_, _, oid, typmod) in zip(part.chunk.attnums or (), attributes, strict=False):
            column = columns.get(attnum) or self.definition.by_attnum.get(attnum)
            # A domain's OID says nothing of its values, so those count as the column's.
            if column and oid and (oid in PRINTERS or oid == oids.MONEY):
                columns[attnum] = replace(column, type_oid=oid, base_oid=oid, typmod=typmod)
            elif column and oid and oid != column.type_oid:
                base_oid = column.base_oid if part.dialect.binary else oids.TEXT
                columns[attnum] = replace(column, type_oid=oid, base_oid=base_oid)
        return columns

    def _key_id(self, field: Field) -> str | None:
        """Of the key that a hash in the log must have, if the field takes hashes at all."""
        return self.layout.hash_key_id if field.hashed else None

    def missing(self, field: Field, size: int) -> Columns:
        """The column's value in rows that were written before it was added."""
        column = self.definition.by_attnum[field.attnum]
        if column.hashed and column.missing and not field.hashed:
            raise MaskedError(field.name)
        text = pa.repeat(pa.scalar(column.missing, pa.large_binary()), size)
        return self._typed(field, text) if column.hashed else self.converted(field, text)

    def converted(self, field: Field, text: pa.LargeBinaryArray) -> Columns:
        """A column's clear text as the field's values, and as those that are rescued."""
        return self._typed(field, hashing.digests(text, self.hash_key) if field.hashed else text)

    def retyped(
        self, field: Field, text: pa.LargeBinaryArray, was: int, currency: Currency | None
    ) -> Columns:
        """Likewise for text of an earlier type, as in `casts.cast`. What is inexact is rescued."""
        column, guesses = self.definition.by_attnum[field.attnum], self.guesses.get(field.attnum)
        if guesses is None or not (guesses or self.layout.typed):  # PostgreSQL spells it itself
            guesses = [casts.AS_WRITTEN]
        text, inexact, has_unknown = casts.cast(text, was, column, currency, guesses)
        if has_unknown and not (self.layout.typed or field.type == "text"):
            raise UnfitError(frozenset([field.attnum]))
        columns, name = self.converted(field, text), records.rescued(field.attnum)
        if inexact is None or field.hashed or field.rounded or not self.layout.typed:
            return columns
        if has_unknown and field.type == "string" and field.attnum in self.layout.key:
            return columns
        self._require_outside_key(field)
        former = lake_types.readable(inexact)
        return columns | {name: pc.coalesce(former, columns[name]) if name in columns else former}

    def _typed(self, field: Field, text: pa.LargeBinaryArray) -> Columns:
        column = self.definition.by_attnum[field.attnum]
        values, rescued = (
            lake_types.typed(text, field.type, column, rounded=field.rounded)
            if self.layout.typed
            else lake_types.untyped(text)
        )
        if rescued is None:
            return {records.value(field.attnum): values}
        self._require_outside_key(field)
        return {records.value(field.attnum): values, records.rescued(field.attnum): rescued}

    def _require_outside_key(self, field: Field) -> None:
        """For a field with a rescued value, since the nearest one may be another row's key."""
        if field.attnum in self.layout.key:
            column = self.definition.by_attnum[field.attnum]
            other = "binary" if field.type == "string" else "string"
            raise PglogicalError(
                f"Its key column {column.name!r} holds a value that the type {field.type} cannot. "
                f"Override it: Table({self.definition.name!r}, "
                f"column_types={{{column.name!r}: {other!r}}})."
            )


def _is_retyped(was: Column, now: Column) -> bool:
    """A column that the source has dropped has no `type_sql`, and keeps the type that it had."""
    return bool(now.type_sql) and (was.type_oid, was.typmod) != (now.type_oid, now.typmod)
