"""Between a merged table's rows and one member's, which have that member's columns and types."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import moves, records
from airflow_provider_pglogical.kernel.edit import ADDRESS, Edit, Lookup, Reader, StoredRows, Within
from airflow_provider_pglogical.kernel.values import printing
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.protocol import arrays, oids
from airflow_provider_pglogical.protocol.arrays import Mask

PIPELINE, SCHEMA = WHOSE = tuple(cdc_columns.MEMBER.values())
Batches = Iterator[pa.RecordBatch]


@dataclass(frozen=True)
class Membership:
    """One member's place in a merged table. It can be pickled."""

    pipeline: str
    own: Layout
    merged: Layout

    @property
    def schema(self) -> str:
        assert self.own.member is not None
        return self.own.member

    def widened(self, edit: Edit) -> Edit:
        """An edit of the member as one of the merged table."""
        add, remove = edit
        if remove is not None and ADDRESS not in remove.schema.names:
            remove = self._widened(remove, self.merged.identifying.fields)
        return Edit(None if add is None else self._widened(add, self.merged.fields), remove)

    def stored(self, table: StoredRows, count: int) -> StoredRows:
        """The member's part of the table's rows, given about how many those are."""
        size = table.size * count // max(table.count, count, 1)
        return replace(table, scan=partial(self._scan, table.scan), count=count, size=size)

    def moves(self, read: moves.Moves) -> Batches:
        """The member's changes of key, as `kernel.moves` would give them for the merged table."""
        own = {field.name: field.attnum for field in self.own.fields}
        for batch in read():
            given, columns = records.columns_of(batch), {}
            for name_of in (moves.first_key, records.value):
                values = {name: given.get(name_of(attnum)) for name, attnum in own.items()}
                values |= self._whose(len(batch))
                for field in self.merged.identifying.fields:
                    found, nulls = values.get(field.name), pa.nulls(len(batch), pa.string())
                    columns[name_of(field.attnum)] = nulls if found is None else found
            yield pa.record_batch(columns | {moves.DELETED: batch[moves.DELETED]})

    def _whose(self, size: int) -> records.Columns:
        return {PIPELINE: pa.repeat(self.pipeline, size), SCHEMA: pa.repeat(self.schema, size)}

    def _widened(self, rows: pa.RecordBatch, fields: Iterable[Field]) -> pa.RecordBatch:
        columns = records.columns_of(rows) | self._whose(len(rows))
        return in_types(columns, len(rows), fields, self.merged)

    def _scan(self, scan: Callable[[Lookup], Sequence[Reader]], lookup: Lookup) -> list[Reader]:
        ours, theirs, keys = self.own.first_key, self.merged.first_key, lookup.keys
        is_alike = ours and theirs and (ours.name, ours.type) == (theirs.name, theirs.type)
        if keys is not None:
            types = {f.name: records.type_of(f, self.merged) for f in self.merged.key_fields}
            keys = keys.cast(pa.schema([(name, types[name]) for name in keys.column_names]))
        wanted = replace(
            lookup,
            columns=[*WHOSE, *lookup.columns],
            matches=lookup.matches and partial(self._matches, lookup.matches),
            tested=[*WHOSE, *lookup.tested] if lookup.tested else (),
            keys=keys,
            bounds=lookup.bounds if is_alike else None,
            within=within(self.pipeline, [self.schema]),
        )
        return [partial(self._read, reader) for reader in scan(wanted)]

    def _read(self, reader: Reader) -> Batches:
        for rows in reader():
            yield self._narrowed(rows.filter(are_of(rows, self.pipeline, [self.schema])))

    def _matches(self, matches: Callable[[pa.RecordBatch], Mask], rows: pa.RecordBatch) -> Mask:
        found = np.array(are_of(rows, self.pipeline, [self.schema]))
        if found.any():  # other members' values may not fit this one's types
            found[found.copy()] = matches(self._narrowed(rows.filter(found)))
        return found

    def _narrowed(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        columns = records.columns_of(rows.drop_columns(list(WHOSE)))
        for field in (each for each in self.own.fields if each.name in columns):
            values = columns[field.name]
            if field.type == "real":  # which a double precision prints otherwise
                values = printing.printed(values.cast(pa.float32()), oids.FLOAT4)
            columns[field.name] = values.cast(records.type_of(field, self.own))
        return pa.record_batch(columns)


def in_types(
    columns: records.Columns, size: int, fields: Iterable[Field], layout: Layout
) -> pa.RecordBatch:
    """These fields first, in their types. Those that the columns lack are NULL."""
    typed = {}
    for field in fields:
        kind, values = records.type_of(field, layout), columns.get(field.name)
        typed[field.name] = pa.nulls(size, kind) if values is None else values.cast(kind)
    return pa.record_batch(typed | {n: values for n, values in columns.items() if n not in typed})


def within(pipeline: str, schemas: Collection[str]) -> Within:
    return {PIPELINE: [pipeline], SCHEMA: sorted(schemas)}


def are_of(rows: pa.RecordBatch, pipeline: str, schemas: Collection[str]) -> Mask:
    among = pc.is_in(rows[SCHEMA], pa.array(list(schemas), rows[SCHEMA].type))
    return arrays.mask(pc.and_(pc.equal(rows[PIPELINE], pipeline), among))


def removals(
    table: StoredRows, layout: Layout, pipeline: str, schemas: Collection[str]
) -> list[Callable[[], Iterator[Edit]]]:
    """The edits that remove all rows of some members, for each of several tasks."""
    names = list(WHOSE) if table.addressed else [field.name for field in layout.identifying.fields]
    if layout.typed and not (table.addressed or layout.key):
        names = list(records.column_types(layout))
    readers = table.scan(Lookup(names, within=within(pipeline, schemas)))
    kept = [ADDRESS] if table.addressed else names
    return [partial(_removals, reader, kept, pipeline, schemas) for reader in readers]


def _removals(
    reader: Reader, names: list[str], pipeline: str, schemas: Collection[str]
) -> Iterator[Edit]:
    for rows in reader():
        yield Edit(remove=rows.filter(are_of(rows, pipeline, schemas)).select(names))
