"""A subject's rows in the log's data files: bases, changes and prepared transactions."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.erasure.sieve import Sieve, TraceKind, Traces
from airflow_provider_pglogical.log import bases, masks
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.erasures import Moment, Sought, Subject
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.log.segment_writer import described
from airflow_provider_pglogical.log.table_log import LoggedChunk
from airflow_provider_pglogical.protocol import arrays, columnar
from airflow_provider_pglogical.protocol.binary import PRINTERS
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.messages import DELETE, Relation

Reading = Callable[[Sieve, pa.RecordBatch], Traces]  # of one stream of a data file


def may_have(sieve: Sieve, table: Definition, part: BasePart) -> bool:
    if part.low is None or part.high is None or sieve.firsts is None:
        return True
    if _attnum(sieve.subject, sieve.subject.key[0], table) != bases.integer_key(table):
        return True
    firsts = sieve.first_integers
    return bisect.bisect_left(firsts, part.low) < bisect.bisect_right(firsts, part.high)


def in_part(
    table: Definition, at: Moment | None, kind: TraceKind, sieve: Sieve, rows: pa.RecordBatch
) -> Traces:
    hashed = masks.key_ids_of(rows)

    def texts(sought: Sought) -> pa.Array | None:
        if (name := str(_attnum(sieve.subject, sought, table))) not in rows.schema.names:
            return None
        return sieve.in_form(rows[name], sought, is_hashed=name in hashed)

    return sieve.rows(texts, len(rows), lambda _: (at, kind))


def in_chunk(logged: LoggedChunk, epoch: int, sieve: Sieve, changes: pa.RecordBatch) -> Traces:
    sent, chunk = described(changes, logged.dialect), logged.chunk
    assert sent

    def moment(row: int) -> Moment:
        return epoch, changes["commit_lsn"][row].as_py(), changes["position"][row].as_py()

    attnums = chunk.attnums_by_name or chunk.attnums or ()
    fields = {attnum: index for index, attnum in enumerate(attnums) if attnum}
    field_of = partial(_field, sieve.subject, logged.definition, fields, sent.relation)
    return _in_messages(sieve, changes["message"], sent.relation, logged.dialect, field_of, moment)


def in_prepared(
    dialect: Dialect,
    tables: Sequence[Definition],
    relations: dict[int, Relation],
    sieve: Sieve,
    batch: pa.RecordBatch,
) -> Traces:
    """`relations` gathers those that the transaction's streams describe, from one to the next."""
    messages, by_relation = batch["message"], defaultdict(list)
    for row, message in enumerate(messages.to_pylist()):
        if message[:1] == b"R" and isinstance(relation := dialect.parse(message), Relation):
            relations[relation.id] = relation
        elif message[:1] in b"IUD" and (own := relations.get(int.from_bytes(message[1:5]))):
            by_relation[own].append(row)
    for relation, rows in by_relation.items():
        for table in (each for each in tables if relation.place in each.places):
            field_of = partial(_field, sieve.subject, table, {}, relation)
            own_messages = messages.take(rows)
            traces = _in_messages(sieve, own_messages, relation, dialect, field_of, lambda _: None)
            yield from ((rows[index], trace) for index, trace in traces)
            break


def without_erased(
    read: Reading, sieve: Sieve, dialect: Dialect | None, batch: pa.RecordBatch
) -> pa.RecordBatch:
    """A stream without the rows to erase. It is `batch` itself if it has none."""
    traces = list(read(sieve, batch))
    if not (gone := {row for row, trace in traces if sieve.erases(trace)}):
        return batch
    # Without a key, a row that others had too may have become one of these. It still has to end.
    staying = {row for row, trace in traces if trace.kind == "end" and not sieve.erases(trace)}
    if dialect and (halved := gone & staying):
        batch, gone = _as_deletes(batch, halved, dialect), gone - halved
    return batch.filter(~np.isin(np.arange(len(batch)), list(gone)))


def described_again(part: BasePart, table: Definition, rows: pa.RecordBatch) -> BasePart:
    """A part that has these rows left. Its bounds are values too."""
    part = replace(part, extent=replace(part.extent, rows=len(rows)))
    if part.low is None:
        return part
    numbers = rows[str(table.key[0])].cast(pa.large_string()).cast(pa.int64())
    return replace(part, low=pc.min(numbers).as_py(), high=pc.max(numbers).as_py())


def _in_messages(
    sieve: Sieve,
    messages: pa.LargeBinaryArray,
    relation: Relation,
    dialect: Dialect,
    field_of: Callable[[Sought], int | None],
    moment: Callable[[int], Moment | None],
) -> Traces:
    rows = _decoded(messages, relation, dialect)

    def texts(sought: Sought, *, new: bool) -> pa.Array | None:
        if (index := field_of(sought)) is None:
            return None
        cells = rows.new[index].completed_by(rows.old[index]) if new else rows.old[index]
        column, oid = sought.column, relation.attributes[index].type_oid
        column = replace(column, base_oid=oid) if oid and oid in PRINTERS else column
        key, hashed = sieve.hash_key, sought.hashed
        return masks.text_of(rows, cells, column, dialect.encoding, key, hashed=hashed)

    old, new = partial(texts, new=False), partial(texts, new=True)
    return sieve.changes(rows.operations, old, new, moment)


def _as_deletes(changes: pa.RecordBatch, updates: set[int], dialect: Dialect) -> pa.RecordBatch:
    sent, messages = described(changes, dialect), changes["message"]
    assert sent
    starts = arrays.buffers(messages)[1]
    stops, texts = _decoded(messages, sent.relation, dialect).old[-1].stops, messages.to_pylist()
    for row in updates:
        texts[row] = bytes([DELETE]) + texts[row][1 : stops[row] - starts[row]]
    columns = [arrays.pack(texts) if n == "message" else changes[n] for n in changes.schema.names]
    return pa.record_batch(columns, schema=changes.schema)


def _decoded(messages: pa.LargeBinaryArray, relation: Relation, dialect: Dialect) -> columnar.Rows:
    lsns = np.zeros(len(messages), np.int64)
    return columnar.decode(messages, len(relation.attributes), dialect, lsns)


def _field(
    subject: Subject,
    table: Definition,
    by_attnum: Mapping[int, int],
    relation: Relation,
    sought: Sought,
) -> int | None:
    """A column's place in a relation's messages. Where DDL hides that, its names must tell."""
    if (index := by_attnum.get(_attnum(subject, sought, table))) is not None:
        return index
    unknown = {e.name: n for n, e in enumerate(relation.attributes) if n not in by_attnum.values()}
    return next((unknown[name] for name in sought.names if name in unknown), None)


def _attnum(subject: Subject, sought: Sought, table: Definition) -> int:
    """A column's number in this definition, which may be of an earlier table of that name."""
    if table.relation == subject.relation and sought.column.attnum:
        return sought.column.attnum
    by_name = {column.name: column.attnum for column in table.columns}
    return next((by_name[name] for name in sought.names if name in by_name), 0)
