"""Which versions of a lake's tables are the source at one commit, and where they are published."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.sinks.lake import LakeSink
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import declarations
from airflow_provider_pglogical.log.formats import UNRECONCILED, Watermark
from airflow_provider_pglogical.log.layout import Place
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.receipts import Receipt
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.plan.modes import departure, mode_of
from airflow_provider_pglogical.plan.options import layout_of
from airflow_provider_pglogical.protocol.lsn import Position


class Reach(NamedTuple):
    """The positions at which one version of a table equals the source, both ends included."""

    first: Position
    last: Position


def target_of(log: Log, sink: Sink) -> str:
    """Of several sinks in one warehouse or catalog, the first has the name without its own."""
    declared = next(declarations.newest_first(log), None)
    neighbours = (
        other.name
        for other in (declared.sinks if declared else ())
        if other.address == sink.address or other.shares_warehouse_with(sink)
    )
    suffix = "" if next(neighbours, sink.name) == sink.name else f"_{sink.name}"
    return str(sink.table_name(TableName("_cdc", f"{log.identity.pipeline}{suffix}_versions")))


def candidates(receipt: Receipt, tables: Mapping[str, TableLog]) -> dict[str, Watermark]:
    """The watermarks of the tables that a sink has written, and that the source still has.

    A merged table's departed members are among them, since their rows have yet to go.
    """
    marks = {name: mark for name, mark in receipt.watermarks.items() if name in tables}
    return counted_together(
        {name: m for name, m in marks.items() if m.layout.member or not tables[name].departed}
    )


def targets(log: Log, sink: Sink, tables: Collection[TableLog]) -> dict[str, Place]:
    """Where the newest declaration puts these tables, also those that are stopped."""
    found = {}
    if tables and (declared := next(declarations.newest_first(log), None)):
        for table in tables:
            with contextlib.suppress(PglogicalError):
                layout = layout_of(sink, declared.selection, table.definition)
                found[table.name] = Place.parse(layout.target)
    return found


def counted_together(marks: Mapping[str, Watermark]) -> dict[str, Watermark]:
    """A merged table's members share a version, so each gets the sum of their commit numbers."""
    totals = Counter[str]()
    for mark in marks.values():
        totals[mark.layout.table] += mark.commit
    return {
        name: replace(mark, commit=totals[mark.layout.table]) if mark.layout.member else mark
        for name, mark in marks.items()
    }


def with_all_members(marks: Mapping[str, Watermark], some: Iterable[Watermark]) -> set[str]:
    """The source tables whose rows are in the same tables as some of these."""
    tables = {mark.layout.table for mark in some}
    return {name for name, mark in marks.items() if mark.layout.table in tables}


def digest(marks: Mapping[str, Watermark]) -> str:
    """It changes whenever another set may have to be published. It is empty for no tables."""
    states = sorted(f"{m.layout.target} {m.position} {m.commit}" for m in marks.values())
    return serialization.digest(states) if states else ""


def are_due(sink: Sink, receipt: Receipt, tables: Mapping[str, TableLog]) -> bool:
    """Whether a job must look at them, as after a kill, a dropped table or an upgrade."""
    return isinstance(sink, LakeSink) and receipt.versioned != digest(candidates(receipt, tables))


def reach(table_log: TableLog, mark: Watermark) -> Reach | None:
    """None for rows that are not the source's at any position, or are about to be deleted."""
    if mark.unbroken_since == departure.PURGED and table_log.departed:
        return Reach(mark.position, table_log.head.end)
    is_ours = (mark.log_id, mark.table) == (table_log.log.identity.id, table_log.name)
    if not is_ours or mark.is_unknown or mark.is_erasing or mark.unbroken_since == UNRECONCILED:
        return None
    if table_log.departed:
        last, left = table_log.next_change(mark.position), table_log.entry.last_break.latest
        return Reach(mark.position, min(last, left) if departure.is_due(table_log, mark) else last)
    return Reach(mark.position, mode_of(mark.layout).complete_until(table_log, mark))


def next_set(
    reaches: Mapping[str, Reach | None], members: Collection[str], after: Position | None
) -> tuple[Position, set[str]] | None:
    """A position that is not before `after`, and the tables that are at it.

    Queries count on the `members` of the present set, so there is none until all of those meet.
    Any other table joins as soon as it is at their position.
    """
    known = {name: each for name, each in reaches.items() if each}
    if not known.keys() >= set(members):
        return None
    limit = min((known[name].last for name in members), default=None)
    starts = [each.first for each in known.values() if not limit or each.first <= limit]
    if not (position := max(filter(None, [after, *starts]), default=None)):
        return None
    tables = {name for name, each in known.items() if each.first <= position <= each.last}
    return (position, tables) if tables >= set(members) else None
