"""Keep the rows of an append-only table that the source has archived.

The log has only the rows of the newest base, and the inserts since. So wherever another table
would get the log's rows in place of its own, this one also keeps those of its own that have no
counterpart in the log.
"""

from airflow_provider_pglogical.log import replay
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.plan.plan import TABLE_VERSION, TableState


def applies(definition: Definition, stored: Layout) -> bool:
    """Whether a table of this layout may have rows that the source has archived."""
    return definition.append_only and not stored.source_key


def keeps_rows(state: TableState) -> bool:
    """Whether it keeps its archived rows. Not so while deletes from before the option are due."""
    mark, table_log = state.watermark, state.table_log
    if not (mark and applies(table_log.definition, mark.layout)):
        return False
    start = max(state.start, table_log.floor.end)
    while span := table_log.next_span(start, table_log.head.end):
        if any(each.chunk.updates or each.chunk.deletes for each in span.chunks):
            return False
        start = span.end
    return True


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
        altered = [n for n in whole if then.get(str(n)) != now[str(n)]]
        # Retyping a column gives all later ones a new version too, as on PostgreSQL 15.20.
        before = {(f.attnum, f.type) for f in mark.layout.fields}
        retyped = {f.attnum for f in layout.fields if (f.attnum, f.type) not in before}
        left_out = [retyped.intersection(altered).union(altered[:1]), set(altered)]
    else:  # no DDL has rewritten a table that is new, whatever its types
        named = {(f.name, same_table and f.type) for f in mark.layout.fields}
        left_out = [
            {f.attnum for f in layout.fields if (f.name, same_table and f.type) not in named}
        ]
    fewer = (tuple(n for n in whole if n not in attnums) for attnums in left_out)
    return tuple(dict.fromkeys(filter(None, (whole, *fewer))))


def copied_rows(table_log: TableLog, span: Span) -> str | None:
    """Why the table must be compared with the log's, if a partition's copy calls for that."""
    present = {leaf.oid for leaf in table_log.definition.leaves}
    copied = present.intersection(event.leaf for event in span.leaf_events if event.needs_copy)
    if copied and any(e.base.rows for e in replay.Leaves(table_log, span.end).replays(copied)):
        return "a partition was copied, and it may have some of those rows already"
    return None
