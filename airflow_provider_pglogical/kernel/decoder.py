"""From one chunk or base part to records. This runs on executors, and needs only Arrow."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.errors import PglogicalError, ProtocolError
from airflow_provider_pglogical.kernel import lake_types, records
from airflow_provider_pglogical.kernel.stamping import Stamping
from airflow_provider_pglogical.log import data_files, hashing, masks
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import BasePart, Extent
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.log.masks import MaskedError
from airflow_provider_pglogical.log.segment_writer import described
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.log.table_log import Span
from airflow_provider_pglogical.protocol import arrays, columnar
from airflow_provider_pglogical.protocol.arrays import Ints
from airflow_provider_pglogical.protocol.binary import PRINTERS
from airflow_provider_pglogical.protocol.columnar import Cells, Rows
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import (
    DELETE,
    INSERT,
    NULL,
    UNCHANGED,
    UNIX_OFFSET,
    UPDATE,
)

Columns = dict[str, pa.Array]
_OPERATIONS = pa.array(["update", "insert", "delete"])


class ChunkSlice(NamedTuple):
    """The changes of a chunk that fall into a range."""

    extent: Extent
    attnums: tuple[int, ...]
    dialect: Dialect
    start: LSN
    end: LSN
    after_ordinal: int = -1
    only: bytes | None = None  # a bit for each of those changes


Input = ChunkSlice | BasePart


class _Sent(NamedTuple):
    """A slice's messages, and how their values are written."""

    rows: Rows
    lsns: Ints
    encoding: str
    binary_types: dict[int, int]  # by attnum, where they may not be the definition's


def slices(span: Span) -> list[ChunkSlice]:
    """What follows the span's last truncation."""
    last = max(span.truncations, key=lambda each: each.ordinal, default=None)
    start = last.commit_lsn if last else span.start.lsn
    parts = []
    for chunk, dialect, _ in span.chunks:
        if chunk.last_lsn >= start:
            assert chunk.attnums, "a chunk in doubt is older than any usable base"
            after = last.ordinal if last else -1
            parts.append(
                ChunkSlice(chunk.extent, chunk.attnums, dialect, start, span.end.lsn, after)
            )
    return parts


@dataclass(frozen=True)
class Decoder:
    """Reads one table's files of the log, as the records of one layout. It can be pickled."""

    store: Store
    definition: Definition
    layout: Layout
    skipped: frozenset[int] = frozenset()  # columns whose values are not wanted
    stamping: Stamping | None = None  # for a layout with stamps
    hash_key: str | None = dataclasses.field(default=None, repr=False)

    def decode(self, part: Input) -> Iterator[Columns]:
        return self._base(part) if isinstance(part, BasePart) else self._changes(part)

    def _base(self, part: BasePart) -> Iterator[Columns]:
        batch = data_files.read(self.store, part.extent)
        columns = {records.ORDINAL: pa.repeat(-1, len(batch))}
        columns[records.NEW_KEY] = pa.repeat(True, len(batch))
        key_ids = masks.key_ids_of(batch)
        for field in (f for f in self.layout.source_fields if f.attnum not in self.skipped):
            if (name := str(field.attnum)) not in batch.schema.names:
                columns |= self.missing(field, len(batch))
            elif name not in key_ids:
                columns |= self.converted(field, batch[name])
            elif key_ids[name] == self._key_id(field):
                columns |= self._typed(field, batch[name])
            else:
                raise MaskedError(field.name)
        yield columns | (self.stamping.of_rows(self.layout, len(batch)) if self.stamping else {})

    def _changes(self, part: ChunkSlice) -> Iterator[Columns]:
        batch = data_files.read(self.store, part.extent)
        first, stop = batch["commit_lsn"].to_numpy().searchsorted([part.start, part.end])
        first = max(first, batch["ordinal"].to_numpy().searchsorted(part.after_ordinal + 1))
        batch = batch[first : max(first, stop)]
        if part.only:
            chosen = np.unpackbits(np.frombuffer(part.only, np.uint8), count=len(batch))
            batch = batch if chosen.all() else batch.filter(chosen.view(np.bool_))
        if not len(batch):
            return
        lsns, ordinals = batch["commit_lsn"].to_numpy(), batch["ordinal"].to_numpy()
        rows = columnar.decode(batch["message"], len(part.attnums), part.dialect, lsns)
        old = dict(zip(part.attnums, rows.old, strict=True))
        new = {n: c.completed_by(old[n]) for n, c in zip(part.attnums, rows.new, strict=True)}
        was_null, is_null = self._null_key(rows, old), self._null_key(rows, new)
        key_changed = self._key_changed(rows, old, new) & ~(was_null | is_null)
        ends = (rows.operations == DELETE) | key_changed | is_null if self.layout.key else True
        gone = rows.has_old & ends & ~was_null
        written = np.flatnonzero((rows.operations != DELETE) & ~is_null)
        fields = self.layout.source_fields
        sent = _Sent(rows, lsns, part.dialect.encoding, self._binary_types(batch, part))
        if len(written):
            new_key = ((rows.operations == INSERT) | key_changed | was_null)[written]
            yield self._values(sent, new, written, fields) | {
                records.ORDINAL: pa.array(ordinals[written]),
                records.NEW_KEY: pa.array(new_key),
                records.KEY_CHANGED: pa.array(key_changed[written]),
                **self._stamps(batch, written, new_key.astype(np.int64)),
            }
        if len(removed := np.flatnonzero(gone)):
            yield self._values(sent, old, removed, self.layout.key_fields or fields) | {
                records.ORDINAL: pa.array(ordinals[removed]),
                records.TOMBSTONE: pa.repeat(True, len(removed)),
                records.KEY_CHANGED: pa.array(key_changed[removed]),
                **self._stamps(batch, removed, np.full(len(removed), 2)),
            }

    def _stamps(self, batch: pa.RecordBatch, chosen: Ints, operations: Ints) -> Columns:
        """A change of key counts as a delete of the old key, and an insert of the new."""
        if self.stamping is None:
            return {}
        lsns = batch["commit_lsn"].to_numpy()[chosen]
        times = batch["commit_time"].to_numpy()[chosen] + UNIX_OFFSET
        commits = {records.COMMIT_LSN: pa.array(lsns), records.COMMIT_TIME: pa.array(times)}
        named = _OPERATIONS.take(operations)
        return commits | self.stamping.of_changes(self.layout, named, lsns, times)

    def _binary_types(self, batch: pa.RecordBatch, part: ChunkSlice) -> dict[int, int]:
        """Tables with stamps also get the changes from before a column's type was altered."""
        relation = self.stamping and part.dialect.binary and described(batch, part.dialect)
        attributes = (
            zip(part.attnums, relation.relation.attributes, strict=True) if relation else ()
        )
        return {n: a.type_oid for n, a in attributes if a.type_oid and a.type_oid in PRINTERS}

    def _null_key(self, rows: Rows, tuples: dict[int, Cells]) -> arrays.Mask:
        """To a table with stamps, a row is absent while its key is NULL. A mirror never reads such
        changes, since they cost it a new base."""
        nulls = np.zeros(len(rows.operations), np.bool_)
        for attnum in self.layout.key if self.stamping else ():
            nulls |= tuples[attnum].kinds == NULL
        return nulls

    def _key_changed(self, rows: Rows, old: dict[int, Cells], new: dict[int, Cells]) -> arrays.Mask:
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
                columns |= self.missing(field, len(chosen))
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
            if field.attnum in self.skipped:
                continue
            column = self.definition.by_attnum[field.attnum]
            if field.attnum in sent.binary_types:
                column = replace(column, base_oid=sent.binary_types[field.attnum])
            text = masks.text_of(
                rows, cells, column, sent.encoding, self.hash_key, hashed=field.hashed
            )
            columns |= self._typed(field, text)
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

    def _typed(self, field: Field, text: pa.LargeBinaryArray) -> Columns:
        column = self.definition.by_attnum[field.attnum]
        values, rescued = (
            lake_types.typed(text, field.type, column, rounded=field.rounded)
            if self.layout.typed
            else lake_types.untyped(text)
        )
        if rescued is None:
            return {records.value(field.attnum): values}
        if field.attnum in self.layout.key:
            other = "binary" if field.type == "string" else "string"
            raise PglogicalError(
                f"Its key column {column.name!r} holds a value that the type {field.type} cannot. "
                f"Override it: Table({self.definition.name!r}, "
                f"column_types={{{column.name!r}: {other!r}}})."
            )
        return {records.value(field.attnum): values, records.rescued(field.attnum): rescued}
