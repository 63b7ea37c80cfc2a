"""A changelog's rows: one per change, truncation and gap.

Values are text under the names that they had, so no DDL can get in the way.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import BATCH_BYTES
from airflow_provider_pglogical.kernel.values import lake_types, money, nested, printing
from airflow_provider_pglogical.log import data_files, hashing, masks
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Break
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.segment_writer import described
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.log.table_log import LoggedChunk, Span
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.protocol import arrays, columnar, oids
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.binary import PRINTERS
from airflow_provider_pglogical.protocol.lsn import LSN, Position

_CONTEXT = ["commit_lsn", "position", "commit_time", "xid", "origin"]
_OPERATIONS = pa.array(list(m.OPERATIONS.values()))
_VALUES = lake_types.arrow_type("map<string,string>")


@dataclass(frozen=True)
class Changelog:
    """Makes the rows that one plan adds to a changelog. It can be pickled."""

    store: Store
    layout: Layout
    span: Span  # without its chunks
    gap: Break | None  # something that changed the table without a message
    # A damaged chunk holds a changelog up until someone has gone on from a newer base.
    passable_before: Position | None
    options: Table
    latest: Definition
    hash_key: str | None = field(repr=False)

    @classmethod
    def of(cls, plan: Plan, options: Table, hash_key: str | None) -> Self:
        table_log, base = plan.table_log, plan.table_log.newest_base
        passable_before = base.snapshot_position if base else None
        return cls(
            table_log.log.store,
            plan.watermark.layout,
            replace(plan.span, chunks=()),
            plan.gap,
            table_log.head.end if table_log.departed else passable_before,
            options,
            table_log.definition,
            hash_key,
        )

    def markers(self) -> Iterator[pa.RecordBatch]:
        """The rows that no chunk has: those of truncations, and of the plan's gap."""
        if truncations := self.span.truncations:
            context = [(t.commit_lsn, t.index, t.commit_time, t.xid, t.origin) for t in truncations]
            columns = dict(zip(_CONTEXT, map(pa.array, zip(*context, strict=True)), strict=True))
            operations = pa.repeat("truncate", len(truncations))
            yield self._table_rows(self.span.end.epoch, columns | {"operation": operations})
        if self.gap:
            yield self._gap_row(self.gap.reason, self.gap.earliest)

    def rows(self, logged: LoggedChunk) -> Iterator[pa.RecordBatch]:
        """The rows of a chunk's changes; or a gap row, if it is damaged and may be passed over."""
        span, chunk = self.span, logged.chunk
        try:
            batch = data_files.read(self.store, chunk.extent)
        except DamagedError:
            if not self.passable_before or self.passable_before <= span.end.at(chunk.last_lsn):
                raise
            lsns = f"from {chunk.first_lsn} to {chunk.last_lsn}"
            at = max(span.start, span.end.at(chunk.first_lsn))
            yield self._gap_row(f"its changes {lsns} were in a damaged file", at)
            return
        first, stop = batch["commit_lsn"].to_numpy().searchsorted([span.start.lsn, span.end.lsn])
        if first == stop or not (sent := described(batch, logged.dialect)):
            return
        # Each row repeats the columns' names, which may be far longer than its message.
        names = sum(len(attribute.name) + 8 for attribute in sent.relation.attributes)
        step = max(1, int(BATCH_BYTES / (2 * names + batch.nbytes / len(batch))))
        for at_row in range(first, stop, step):
            changes = batch[at_row : min(at_row + step, stop)]
            yield self._table_rows(span.end.epoch, self._decoded(changes, logged, sent.relation))

    def _gap_row(self, reason: str, at: Position) -> pa.RecordBatch:
        row: dict[str, Any] = {"operation": "gap", "commit_lsn": at.lsn, "position": -1}
        columns = {name: pa.array([value]) for name, value in row.items()}
        return self._table_rows(
            at.epoch, columns | {"new": pa.array([{"reason": reason}], _VALUES)}
        )

    def _table_rows(self, epoch: int, columns: Mapping[str, pa.Array]) -> pa.RecordBatch:
        """`columns` have the names of the table's without `_cdc_`, and the types of the log's."""
        size = len(columns["operation"])
        columns = {**columns, "epoch": pa.repeat(epoch, size)}
        if "commit_time" in columns:
            times = pc.add(columns["commit_time"], m.UNIX_OFFSET)
            columns["commit_time"] = times.cast(pa.timestamp("us", "UTC"))
        if not self.layout.typed:
            columns = {name: _as_text(name, values) for name, values in columns.items()}
        attnums = {each.name.removeprefix("_cdc_"): each.attnum for each in self.layout.fields}
        values = {records.value(attnums[name]): column for name, column in columns.items()}
        return records.to_rows(values, self.layout, size)

    def _decoded(
        self, changes: pa.RecordBatch, logged: LoggedChunk, relation: m.Relation
    ) -> dict[str, pa.Array]:
        attributes, lsns = relation.attributes, changes["commit_lsn"].to_numpy()
        rows = columnar.decode(changes["message"], len(attributes), logged.dialect, lsns)
        columns = {
            index: column
            for index, attribute in enumerate(attributes)
            if (column := self._column(logged, index, attribute))
        }
        names = pa.array([attributes[index].name for index in columns], pa.string())

        def texts(tuples: list[columnar.Cells]) -> list[pa.Array]:
            def text(index: int, column: Column) -> pa.Array:
                cells, encoding = tuples[index], logged.dialect.encoding
                hashed = self._is_among(self.options.hash_columns, logged, index, attributes[index])
                raw = masks.text_of(rows, cells, column, encoding, self.hash_key, hashed=hashed)
                return lake_types.readable(money.printed(raw, column.currency))

            return [text(index, column) for index, column in columns.items()]

        def usable(tuples: list[columnar.Cells]) -> arrays.Mask:
            key_id = hashing.key_id(self.hash_key)
            return ~np.stack([masks.unusable(rows, tuples[i], key_id) for i in columns], 1)

        # A row whose key did not change has no old tuple, and its new one has that key.
        before = [
            old.or_else(rows.has_old, new) for old, new in zip(rows.old, rows.new, strict=True)
        ]
        full = relation.identity == "f"
        in_old = np.stack(
            [before[i].sent | (full & (before[i].kinds == m.NULL)) for i in columns], 1
        )
        in_old &= rows.has_old[:, None] | [attributes[i].is_key for i in columns]
        in_old &= (rows.operations != m.INSERT)[:, None] & usable(before)
        kinds = np.stack([rows.new[index].kinds for index in columns], 1)
        unchanged = kinds == m.UNCHANGED
        in_new = (kinds != 0) & ~unchanged & usable(rows.new)
        operations = (rows.operations == m.UPDATE) + 2 * (rows.operations == m.DELETE)
        return {
            "operation": _OPERATIONS.take(operations),
            **{name: changes[name] for name in _CONTEXT},
            "old": nested.maps(names, texts(before), in_old, rows.operations == m.INSERT),
            "new": nested.maps(names, texts(rows.new), in_new, rows.operations == m.DELETE),
            "unchanged": nested.lists(names, unchanged),
        }

    def _definitions(self, logged: LoggedChunk) -> list[Definition]:
        """A chunk's table as it was captured, and as it is, unless another has taken its name."""
        then = logged.definition
        return [then, self.latest] if then.relation == self.latest.relation else [then]

    def _is_among(
        self, names: Sequence[str], logged: LoggedChunk, index: int, attribute: m.Attribute
    ) -> bool:
        """Whether a column was sent under one of these names, or has had one since."""
        attnums = logged.chunk.attnums
        same_table = self._definitions(logged)
        later = (each.by_attnum.get(attnums[index]) for each in same_table) if attnums else ()
        return any(column and column.name in names for column in (attribute, *later))

    def _column(self, logged: LoggedChunk, index: int, attribute: m.Attribute) -> Column | None:
        """Only binary values need the type. Those of a type that is not known stay bytes."""
        by_name = {column.name: column for column in logged.definition.columns}
        attnums = logged.chunk.attnums
        known = (
            logged.definition.by_attnum.get(attnums[index])
            if attnums
            else by_name.get(attribute.name)
        )
        same_table = self._definitions(logged)
        hidden = {attnum for each in same_table for attnum in each.excluded.values()}
        if (
            self._is_among(self.options.exclude_columns, logged, index, attribute)
            or (known and not known.mirrored)
            or (attnums and attnums[index] in hidden)
        ):
            return None
        listed = {*self.options.hash_columns, *self.options.exclude_columns}
        if not (attnums or known) and (hidden or listed & by_name.keys()):
            return None  # it may be one of those columns, under another name
        if known and attribute.type_oid in (None, known.type_oid):
            return known
        oid = attribute.type_oid if attribute.type_oid in PRINTERS else oids.BYTEA
        return Column(0, attribute.name, oid, "", oid, -1)


def _as_text(name: str, values: pa.Array) -> pa.Array:
    """A column as the text of its type in PostgreSQL."""
    if name == "commit_lsn":
        return printing.each(values, lambda lsn: str(LSN(lsn)))
    if name == "commit_time":
        return printing.printed(values, oids.TIMESTAMPTZ)
    if name == "unchanged":
        return printing.enclosed("[", printing.joined(values, _json(values.flatten())), "]")
    if name in ("old", "new"):
        lists = values.cast(pa.list_(pa.struct([("key", pa.string()), ("value", pa.string())])))
        keys, items = map(_json, lists.flatten().flatten())
        entries = pc.binary_join_element_wise(keys, items, pa.scalar(":", keys.type))
        return printing.enclosed("{", printing.joined(lists, entries), "}")
    return values


def _json(strings: pa.StringArray) -> pa.LargeBinaryArray:
    special = pc.if_else(pc.match_substring_regex(strings, r'["\\\x00-\x1f]'), strings, None)
    escaped = printing.each(special, lambda text: json.dumps(text, ensure_ascii=False))
    plain = printing.enclosed('"', strings.cast(pa.large_binary()), '"')
    return pc.coalesce(escaped, plain).fill_null(b"null")
