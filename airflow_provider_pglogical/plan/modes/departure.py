"""A merged table's member that the source has dropped or renamed goes as a detached partition does.

Its rows are purged, unless it is append-only. A changelog has a gap row for any table that departs.
"""

from dataclasses import replace

from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.log.times import time_at
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, Removal, TableState
from airflow_provider_pglogical.protocol.lsn import LSN, Position

PURGED = Position(0, LSN(2))  # for `Watermark.unbroken_since`


def is_due(table_log: TableLog, mark: Watermark | None) -> bool:
    """Whether a departed member may still have rows that are to go.

    One without a watermark is purged too, since a receipt may lack what a job has committed.
    """
    stays = table_log.definition.append_only or table_log.name in table_log.head.taken_out
    return not (stays or (mark and (mark.unbroken_since == PURGED or not mark.layout.member)))


def purge(state: TableState, goal: Goal) -> Plan | None:
    """The last commit of a departed member, once the goal has passed its departure."""
    table_log, mark = state.table_log, state.watermark
    if mark and mark.layout.target != state.layout.target:  # a receipt of another table
        mark = None
    position = max(table_log.entry.last_break.latest, state.start)
    if not (state.layout.member and is_due(table_log, mark)) or position > goal.end:
        return None
    stored = replace(state, watermark=mark, layout=mark.layout if mark else state.layout)
    plan = stored.plan(Action.MERGE, Span(position, position), PURGED)
    removal = Removal("purge", position.lsn - 1, time_at(table_log, position))
    return replace(plan, removals=(removal,))
