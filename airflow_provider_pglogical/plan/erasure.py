"""Remove the rows of each erasure from a sink's table, before it takes any other step.

Each watermark says which erasure the table has had last. So a table that was out of reach, or that
has been restored from a backup, catches up by itself. It takes two commits:

1. `ERASE` removes the rows, and writes again the files that held them.
2. `DROP_VERSIONS` deletes all that the sink keeps of the table's earlier states. Until it has, the
   watermark says `is_erasing`, so the next job finishes what a killed one began.
"""

from dataclasses import replace

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import erasures
from airflow_provider_pglogical.log.erasures import Erasures
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.plan import redaction
from airflow_provider_pglogical.plan.job_specs import ApplyJob
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, TableState, in_place


def next_step(job: ApplyJob, state: TableState, goal: Goal, index: Erasures) -> Plan | None:
    """A table that is to be written again may be in no state to lose single rows before that."""
    table_log, mark = state.table_log, state.watermark
    if mark and (mark.is_erasing or not goal.reload) and (plan := removal(table_log, mark, index)):
        return plan
    if (plan := redaction.next_step(job, state, goal)) is None:
        return None
    last = mark.last_erasure if mark else _latest(table_log, table_log.name, index)
    return replace(plan, watermark=replace(plan.watermark, last_erasure=last))


def removal(table_log: TableLog, mark: Watermark, index: Erasures) -> Plan | None:
    """The next commit of a table that still has something which must go. It reads no changes."""
    if mark.is_erasing:
        return in_place(Action.DROP_VERSIONS, table_log, mark, is_erasing=False)
    if erasures.last_in(mark, table_log.log) >= index.latest.get(mark.table, 0):
        return None
    last = _latest(table_log, mark.table, index)
    return in_place(Action.ERASE, table_log, mark, last_erasure=last, is_erasing=True)


def require_whole_log(plan: Plan, index: Erasures) -> None:
    """Half of a row's changes would leave it in the table for good."""
    if not (index.rewriting and index.is_rewriting(plan.table_log.name)):
        return
    reads_bases = plan.arriving or any(each.members for each in plan.removals)
    if reads_bases or (plan.span and plan.span.first < index.rewriting):
        raise TransientError(
            "Rows are being erased from the log. Retry. If that was cut short, the next run's "
            "snapshot task finishes it."
        )


def _latest(table_log: TableLog, name: str, index: Erasures) -> tuple[str, int]:
    return (table_log.log.identity.id, index.latest[name]) if name in index.latest else ("", 0)
