"""Tables whose rows a gap has left as they were, or some of them, as `source.snapshot.proof` found.

Such a table keeps its files. It first gets the changes that it lacks from before the gap. Then its
columns are numbered as the source numbers them now. If it is equal, it goes on from the new base;
if only some partitions are, it is reconciled with that. Where anything else is due as well, it is
treated as after any new base.
"""

from dataclasses import replace
from typing import NamedTuple

from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base, Break, Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.plan.modes import commits, reshaping
from airflow_provider_pglogical.plan.plan import Goal, Plan, TableState

PARTLY = "some of its rows have changed in a gap"
_UNDONE = "changes that undid one another may have been lost in a gap of the source's history"


class Crossing(NamedTuple):
    """One table's way across a gap."""

    before: TableLog  # as of the gap
    pending: Span  # the changes that it lacks up to there
    renumbered: Watermark  # the one that it has, with today's attnums

    def catch_up(self, state: TableState, goal: Goal) -> Plan:
        """Merge pending changes, under the numbers that they have."""
        assert state.watermark
        span = self.before.span(self.pending.start, min(goal.end, self.pending.end))
        then = replace(state, table_log=self.before, layout=state.watermark.layout)
        return commits.follow(then, span or self.pending)

    def at(self, base: Base) -> Watermark:
        """The watermark that the rows of an equal table have, once none is pending."""
        position = base.snapshot_position
        gaps = [] if base.verdict == "untouched" else [Break(_UNDONE, self.pending.end, position)]
        return replace(self.renumbered, position=position, unbroken_since=position).lacking(gaps)


def crossing(state: TableState, goal: Goal, layout: Layout) -> Crossing | None:
    """None if the table does not cross a gap so. `layout` is the one that it is to have."""
    table_log, base = state.table_log, state.table_log.base
    mark, receipt = state.of_this_log(state.watermark), state.of_this_log(state.receipt)
    if not (base and mark and mark.unbroken_since == base.continues):
        return None
    if (before := table_log.continued) is None:
        return None
    stored = replace(reshaping.by_names(mark.layout, layout), relation=layout.relation)
    pending = before.span(mark.position, before.head.end)
    if (
        goal.reload
        or goal.repair
        or mark.table != table_log.name
        or mark.position.epoch != before.head.end.epoch
        or (receipt and receipt.position > mark.position)
        or not table_log.kept_since(mark.position)
        or pending.leaf_events  # which need the former base
        or (base.verdict == "partly equal" and table_log.definition.append_only)
        or not _is_alike(stored, layout)
        or _sources(mark.layout, before.definition) != _sources(layout, table_log.definition)
    ):
        return None
    return Crossing(before, pending, replace(mark, layout=stored))


def _is_alike(stored: Layout, wanted: Layout) -> bool:
    """Apart from their comments, and the order of their columns."""
    rest = replace(stored, fields=wanted.fields, comments=wanted.comments)
    return set(stored.fields) == set(wanted.fields) and rest == wanted


def _sources(layout: Layout, definition: Definition) -> dict[str, str]:
    """The name in the source of each of a layout's columns."""
    columns = definition.by_attnum
    return {f.name: columns[f.attnum].name for f in layout.fields if f.attnum in columns}
