"""Make the changes from before a break fit a table's layout.

A mirror never reads those, since it is loaded from the new base. A table that keeps its past gets
as much of them as can be read right, and its watermark records the rest as gaps.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from airflow_provider_pglogical.config.sinks.lake import lake_name
from airflow_provider_pglogical.log.formats import Break, Chunk
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.table_log import LoggedChunk, Span, TableLog
from airflow_provider_pglogical.plan.doubts import Doubt
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.protocol.startup import PGLOGICAL

UNKNOWN_COLUMN = 0  # in place of an attnum. The columns that such a chunk does not have are NULL.
_UNWANTED = -1  # likewise, for a column that the layout lacks
_OTHER_KEY = "changes that were sent under another key are left out"
_UNKNOWN_KEY = "changes whose columns DDL has left unknown are left out"
_UNKNOWN_VALUES = "values whose column or type DDL has left unknown are NULL"


def fitted(
    table_log: TableLog,
    span: Span,
    layout: Layout,
    stored: Layout,
    leaves: Container[int | None] | None = None,
) -> tuple[Span, list[Break], list[Doubt]]:
    """The span with chunks that can be read in this layout, and the gaps and doubts this leaves.

    `stored` is the layout at the span's start, under the same attnums. With `leaves`, only those
    partitions had a break.
    """
    chunks, lacking = [], defaultdict(list)
    types = {field.attnum: field.base_oid for field in stored.source_fields}
    for logged in span.chunks:
        if leaves is not None and logged.chunk.leaf not in leaves:
            chunks.append(logged)
            continue
        own = _renumbered(logged, layout)
        # pglogical does not say which type a value has, and DDL may have changed that.
        is_early = span.end.at(own.chunk.first_lsn) < table_log.entry.last_break.latest
        if is_early and table_log.log.identity.plugin == PGLOGICAL:
            columns = own.definition.columns
            types = {c.attnum: c.base_oid for c in columns if types.get(c.attnum) == c.base_oid}
            own = _with_certain_types(own, types)
        attnums = own.chunk.attnums or ()
        if not has_key(own, layout):
            lacking[_OTHER_KEY].append(own.chunk)
        elif not (attnums and set(layout.source_key).issubset(attnums)):
            lacking[_UNKNOWN_KEY].append(own.chunk)
        else:
            chunks.append(own)
            if UNKNOWN_COLUMN in attnums:
                lacking[_UNKNOWN_VALUES].append(own.chunk)
    gaps = [_gap(reason, span, those) for reason, those in lacking.items()]
    doubts = [_doubt(gap, layout, lacking[gap.reason]) for gap in gaps]
    return replace(span, chunks=tuple(chunks)), gaps, doubts


def has_key(logged: LoggedChunk, layout: Layout) -> bool:
    """Whether a chunk's changes name their rows by the layout's key."""
    keys = (logged.definition.key, logged.chunk.key or logged.definition.key)
    return set(layout.source_key) in map(set, keys)


def _renumbered(logged: LoggedChunk, layout: Layout) -> LoggedChunk:
    """Under the layout's attnums. The columns of a table that was replaced go by their names."""
    chunk, table = logged.chunk, logged.definition
    chunk = replace(chunk, attnums=chunk.attnums_by_name or chunk.attnums)
    if table.relation == layout.relation:
        return logged._replace(chunk=chunk)
    by_name = {field.name: field.attnum for field in layout.source_fields}
    stored_name = lake_name if layout.typed else str
    new = {c.attnum: by_name.get(stored_name(c.name), _UNWANTED) for c in table.columns}

    def renumber(attnums: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(attnum and new.get(attnum, _UNWANTED) for attnum in attnums)

    columns = tuple(replace(column, attnum=new[column.attnum]) for column in table.columns)
    return logged._replace(
        chunk=replace(chunk, attnums=renumber(chunk.attnums or ()), key=renumber(chunk.key)),
        definition=replace(table, columns=columns, key=renumber(table.key)),
    )


def _with_certain_types(logged: LoggedChunk, certain: Container[int]) -> LoggedChunk:
    """Other columns' values are read as any text is. In binary, they cannot be read."""
    chunk, table = logged.chunk, logged.definition
    if logged.dialect.binary:
        attnums = (
            n if n in certain or n == _UNWANTED else UNKNOWN_COLUMN for n in chunk.attnums or ()
        )
        return logged._replace(chunk=replace(chunk, attnums=tuple(attnums)))
    columns = (
        each if each.attnum in certain else replace(each, type_oid=0, base_oid=oids.TEXT)
        for each in table.columns
    )
    return logged._replace(definition=replace(table, columns=tuple(columns)))


def _gap(reason: str, span: Span, chunks: list[Chunk]) -> Break:
    first, last = min(c.first_lsn for c in chunks), max(c.last_lsn for c in chunks)
    earliest, latest = max(span.start, span.end.at(first)), min(span.end, span.end.at(last + 1))
    return Break(reason, earliest, latest)


def _doubt(gap: Break, layout: Layout, chunks: list[Chunk]) -> Doubt:
    """Chunks that are read in part hide nothing that happened to their known columns."""
    doubt = Doubt(gap.earliest.lsn, gap.latest.lsn)
    if gap.reason != _UNKNOWN_VALUES:
        return doubt
    known = set.intersection(*(set(chunk.attnums or ()) for chunk in chunks))
    return doubt._replace(attnums=frozenset(layout.attnums) - known)
