"""Make the commits of a batch: the kernel's work, then each writer's draft, then its publishing.

A Spark job costs far more than a small table's rows do. So small tables share tasks, each of which
does all but the publishing. A table that turns out to be larger is spread over tasks of its own.
"""

import logging
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.kernel import work as kernel
from airflow_provider_pglogical.kernel.counts import Counts
from airflow_provider_pglogical.kernel.tasks import InProcess, Tasks, packed
from airflow_provider_pglogical.kernel.work import Work
from airflow_provider_pglogical.log.formats import Break, Watermark
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.sinks.interface import Commit, Draft, SinkWriter, lost_race
from airflow_provider_pglogical.spark.each_table import each_table

logger = logging.getLogger(__name__)

_SHARED_TASKS = 8  # unless they would be too small, or too large
_TABLE_BYTES = 256 << 10  # about as much input as takes the time of a table's fixed costs
_LEAST_TASK_BYTES = 4 << 20


class Written(NamedTuple):
    """A commit that is ready, or has been published."""

    watermark: Watermark
    counts: Counts
    finished: Any  # the result of `Draft.finish`


@dataclass(frozen=True)
class _Table:
    name: str
    work: Work
    draft: Draft
    previous: Watermark | None
    watermark: Watermark

    @property
    def size(self) -> int:
        return _TABLE_BYTES + self.work.size

    @property
    def merged_into(self) -> str:
        """Members are best in one task, which then lists their table's files once."""
        layout = self.watermark.layout
        return "" if layout.member is None else layout.table

    def write(self, tasks: Tasks, *, spread: bool) -> Written | None:
        """None if it is too large for one task."""
        stored = self.draft.stored_rows() if self.work.reads_stored else None
        if stored and not (spread or self.work.fits_one_task(stored)):
            return None
        try:
            staged, counts, latest = self.work.run(stored, self.draft.stage, tasks, spread=spread)
            mark = replace(self.watermark, latest=latest or self.watermark.latest)
            start = self.previous.position if self.previous else mark.position
            gaps = (
                Break(f"changes could not be read: {why}", start, mark.position)
                for why in counts.skipped[:1]
            )
            mark = mark.lacking(gaps)
            return Written(mark, counts, self.draft.finish(staged, mark, tasks))
        except Exception:
            self.draft.discard()
            raise


def write(
    tasks: Tasks,
    writer: SinkWriter,
    commits: Mapping[str, tuple[Commit, Work]],
    outdated: Callable[[], Container[str]] = frozenset,
) -> dict[str, Written | Exception]:
    """Each table's commit, or the error that stopped it.

    Once their work is done, `outdated` is asked for the tables that must be planned again.
    """
    writer.begin_batch([commit for commit, _ in commits.values()])
    drafts = each_table(commits, lambda name: writer.begin(commits[name][0]))
    tables = {
        name: _Table(
            name, commits[name][1], draft, commits[name][0].previous, commits[name][0].watermark
        )
        for name, draft in drafts.items()
        if isinstance(draft, Draft)
    }
    ready = _in_shared_tasks(tasks, [each for each in tables.values() if _is_small(each)])
    outdated_first = outdated()

    def publish(name: str) -> Written:
        written = ready.get(name) or tables[name].write(tasks, spread=True)
        if name in (outdated_first if ready.get(name) else outdated()):
            tables[name].draft.discard()
            raise lost_race(tables[name].watermark.layout.target)
        if isinstance(written, Exception):
            raise written
        assert written
        writer.publish(replace(commits[name][0], watermark=written.watermark), written.finished)
        return written

    errors = {name: each for name, each in drafts.items() if isinstance(each, Exception)}
    return errors | each_table(tables, publish)


def _is_small(table: _Table) -> bool:
    needs_driver = table.draft.needs_driver and table.work.reads_stored
    return table.work.size <= kernel.ONE_TASK_BYTES and not needs_driver


def _in_shared_tasks(tasks: Tasks, tables: list[_Table]) -> dict[str, Written | Exception | None]:
    tables.sort(key=lambda table: (table.merged_into, -table.size))
    share = sum(table.size for table in tables) // _SHARED_TASKS
    limit = min(max(share, _LEAST_TASK_BYTES), kernel.ONE_TASK_BYTES)
    groups = packed(tables, lambda table: table.size, limit)
    try:
        results = tasks.each(groups, lambda group: [(each.name, _attempt(each)) for each in group])
    except Exception as error:  # as when one table's rows kill a worker
        logger.warning("Writing the tables one by one, after: %s", failure(error).message)
        return {}
    return dict(pair for group in results for pair in group)


def _attempt(table: _Table) -> Written | Exception | None:
    try:
        return table.write(InProcess(), spread=False)
    except PglogicalError as error:
        return error
    except Exception as error:  # which may not survive pickling
        judged = failure(error)
        return (TransientError if judged.transient else PglogicalError)(judged.message)
