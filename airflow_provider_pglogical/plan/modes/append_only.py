"""What an append-only table's rows outlast. The source may have archived any of them.

The log has only the rows of the newest base, and the inserts since. So wherever another table
would get the log's rows in place of its own, this one also keeps those of its own that have no
counterpart in the log.
"""

from dataclasses import replace

from airflow_provider_pglogical.log import replay
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.plan.modes import reshaping
from airflow_provider_pglogical.plan.plan import TABLE_VERSION, Plan, TableState
from airflow_provider_pglogical.protocol.lsn import Position


def applies(definition: Definition, stored: Layout) -> bool:
    """Whether a table of this layout may have rows that the source has archived."""
    return definition.append_only and not stored.source_key


def keeps_rows(state: TableState) -> bool:
    """Not where the option has just been turned on, and deletes are still to be applied."""
    mark, table_log = state.watermark, state.table_log
    if not (mark and applies(table_log.definition, mark.layout)):
        return False
    chunks = (each.chunk for span in _unapplied(state, table_log.head.end) for each in span.chunks)
    return not any(chunk.updates or chunk.deletes for chunk in chunks)


def keeping(load: Plan, state: TableState) -> Plan:
    """The same load, but for the rows that the table is to keep."""
    if not (state.watermark and keeps_rows(state)):
        return load
    unapplied = _unapplied(state, load.watermark.position)
    kept = replace(
        load,
        pairing=pairing(state),
        stored_layout=reshaping.renumbered(state.watermark.layout, state.layout),
        unapplied=tuple(unapplied),
    )
    return _without_truncated(kept, state.of_this_log(state.watermark))


def _without_truncated(load: Plan, mark: Watermark | None) -> Plan:
    """The rows of a partition that was truncated go, if the log still tells which they were."""
    table_log, base = load.table_log, load.table_log.base
    events = (event for span in load.unapplied for event in span.leaf_events)
    truncated = {event.leaf for event in events if event.truncation}
    if not (truncated and mark and base and base.position <= mark.position):
        return load
    unapplied = (
        replace(span, chunks=tuple(e for e in span.chunks if e.chunk.leaf not in truncated))
        for span in load.unapplied
    )
    leaving = replay.Leaves(table_log, mark.position).layers(truncated)
    return replace(load, unapplied=tuple(unapplied), leaving=tuple(leaving))


def pairing(state: TableState) -> tuple[tuple[int, ...], ...]:
    """The sets of columns by which a stored row finds its counterpart, tried in turn.

    All of them; then a key of the source, for a row that was updated. Without a key, then those
    that DDL has left alone, for rows that it may have rewritten. Other rows may be equal in those
    too, so a key has the last word.
    """
    mark, layout, table_log = state.watermark, state.layout, state.table_log
    assert mark
    if not keeps_rows(state):
        return ()
    now, then = state.column_versions(), mark.column_versions
    whole = tuple(f.attnum for f in layout.source_fields if str(f.attnum) in now)
    # A table that took another's name may count its keys anew. A restored one has another OID too.
    same_table = then.get(TABLE_VERSION) in (None, now[TABLE_VERSION])
    key = table_log.definition.unique_columns
    usable = set(key) <= set(whole) and (same_table or table_log.entry.last_break.kind == "gap")
    if key and usable:
        return tuple(dict.fromkeys((whole, key)))
    if then and same_table:
        unaltered = tuple(n for n in whole if then.get(str(n)) == now[str(n)])
    else:  # no DDL has rewritten a table that is new, whatever its types
        before = {(f.name, same_table and f.type) for f in mark.layout.fields}
        alike = {f.attnum for f in layout.fields if (f.name, same_table and f.type) in before}
        unaltered = tuple(n for n in whole if n in alike)
    return tuple(dict.fromkeys(filter(None, (whole, unaltered))))


def copied_rows(table_log: TableLog, span: Span) -> str | None:
    """Why the table must be compared with the log's, if a partition's copy calls for that."""
    present = {leaf.oid for leaf in table_log.definition.leaves}
    copied = present.intersection(event.leaf for event in span.leaf_events if event.needs_copy)
    if copied and any(e.base.rows for e in replay.Leaves(table_log, span.end).layers(copied)):
        return "a partition was copied, and it may have some of those rows already"
    return None


def without_departures(span: Span) -> Span:
    """A partition that is detached or dropped leaves its rows, and an empty copy brings none."""
    return replace(
        span,
        chunks=tuple(each for each in span.chunks if each.chunk.attnums),
        leaf_events=tuple(event for event in span.leaf_events if event.truncation),
    )


def _unapplied(state: TableState, end: Position) -> list[Span]:
    """The changes after the watermark that the log still has, by epoch."""
    table_log, mark = state.table_log, state.of_this_log(state.watermark)
    start = table_log.floor.end
    if mark and mark.table == table_log.name:
        start = max(start, mark.position)
    spans = []
    while span := table_log.next_span(start, end):
        spans.append(span)
        start = span.end
    return spans
