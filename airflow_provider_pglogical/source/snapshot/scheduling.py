"""Which tables get a snapshot now, in which order, and in which way."""

import logging
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.log import snapshot_progress
from airflow_provider_pglogical.log.definition import DISCARDED
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.snapshot_progress import SnapshotPlan
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import try_lock
from airflow_provider_pglogical.source import checks, generated_columns
from airflow_provider_pglogical.source.snapshot import (
    last_pass,
    lookup,
    one_view,
    ranges,
    resumable,
)
from airflow_provider_pglogical.source.snapshot.snapshotter import Need, Snapshotter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Wanted:
    """A table of which something is to be read from the source."""

    table_log: TableLog
    need: Need
    asked: bool  # by the user, in this run
    plan: SnapshotPlan | None  # of a snapshot that is under way, or was cut short

    @property
    def leaves(self) -> list[int]:
        return self.need.among(self.table_log.definition)

    @property
    def is_first_since_gap(self) -> bool:
        """Whether its base is from before a gap, and no copy has been begun since."""
        base, epoch = self.table_log.newest_base, self.table_log.head.end.epoch
        is_begun = self.plan and self.plan.start.epoch == epoch
        return bool(base and base.position.epoch < epoch and not is_begun)

    @property
    def is_mendable(self) -> bool:
        return not (self.asked or self.plan) and last_pass.can_mend(self.table_log)


def claim(snapshotter: Snapshotter, asked: Container[str], elsewhere: list[str]) -> list[Wanted]:
    """The tables whose snapshots are ours to take, for as long as the connection lasts.

    Those that another run has claimed are added to `elsewhere`.
    """
    log, claimed = snapshotter.log, set()
    for wanted in _lacking(log, asked):
        name, earlier = wanted.need.name, snapshotter.failures.get(wanted.need.name)
        if name in elsewhere or (earlier and not isinstance(earlier, TransientError)):
            continue
        if objection := _objection(snapshotter, wanted):
            snapshotter.failures[name] = objection
        elif try_lock(snapshotter.connection, "snapshot", log.identity.id, name):
            claimed.add(name)
        else:
            logger.info("%s: its snapshot is under way in another run", name)
            elsewhere.append(name)
    # The run that held a claim may have just finished.
    return [each for each in _lacking(log, asked) if each.need.name in claimed] if claimed else []


def _lacking(log: Log, asked: Container[str]) -> Iterator[Wanted]:
    oldest_first = sorted(snapshot_progress.plans(log), key=lambda plan: plan.start)
    plans = {plan.definition.name: plan for plan in oldest_first}
    for name, table_log in table_logs(log).items():
        plan = plans.get(name)
        if plan and any(base.snapshot_position >= plan.start for base in table_log.stored_bases):
            plan = None  # it has become a base, or has been overtaken by one
        whole = name in asked or (plan and not plan.partial)
        if whole or table_log.needs_snapshot or table_log.definition.problem:
            yield Wanted(table_log, Need(name), name in asked, plan)
        elif leaves := frozenset(table_log.lacking_leaves):
            yield Wanted(table_log, Need(name, leaves, partial=True), False, plan)


def _objection(snapshotter: Snapshotter, wanted: Wanted) -> PglogicalError | None:
    """Why a table cannot be read, or is too large to be read again unasked."""
    table_log, table, leaves = wanted.table_log, wanted.table_log.definition, set(wanted.leaves)
    if table.problem:
        return PglogicalError(f"{table.problem} {DISCARDED}")
    read = replace(table, leaves=tuple(leaf for leaf in table.leaves if leaf.oid in leaves))
    if problem := checks.access_problems(snapshotter.connection, [read]).get(table.name):
        return PglogicalError(problem.text)
    begun = wanted.plan and wanted.plan.partial == wanted.need.partial
    only_rest = wanted.need.partial and not any(table_log.lacking_leaves.values())
    if wanted.asked or table_log.newest_base is None or begun or only_rest:
        return None
    why = table_log.why_waiting.rstrip(".")
    limit = snapshotter.host.pipeline.auto_resnapshot_max_bytes
    if limit is not None and not wanted.is_mendable:
        sizes = ranges.sizes(snapshotter.connection, leaves).values()
        if len(sizes) < len(leaves):
            return TransientError(f"{why}, but it is locked, so its size is unknown. Retry.")
        empty = wanted.need.partial and not any(each.blocks for each in sizes)
        if (size := sum(each.bytes for each in sizes)) >= limit and not empty:
            return PglogicalError(
                f"{why}, but that has {size:,} bytes, and auto_resnapshot_max_bytes is {limit:,}. "
                "It stays at its watermark until you raise that, or run `airflow pglogical "
                "resnapshot FILE --table NAME`, or a run with it in `resnapshot`."
            )
    logger.log(logging.INFO if wanted.need.partial else logging.WARNING, "%s: %s", table.name, why)
    return None


def take(snapshotter: Snapshotter, wanted: list[Wanted]) -> None:
    """Small tables come first, in rounds that share a view of the source. Then each large one."""
    snapshotter.prepare()
    connection, selection = snapshotter.connection, snapshotter.host.pipeline.selection
    first = [each.table_log.definition for each in wanted if each.table_log.newest_base is None]
    for warning in generated_columns.left_out(connection, selection, first):
        logger.warning("%s", warning)
    found = ranges.sizes(connection, [leaf for each in wanted for leaf in each.leaves])
    sizes = {leaf: size.bytes for leaf, size in found.items()}
    totals = {each.need: sum(sizes.get(leaf, 0) for leaf in each.leaves) for each in wanted}
    small, others = {}, []
    for each in sorted(wanted, key=lambda each: totals[each.need]):
        if each.plan or each.is_mendable or totals[each.need] > copy.RANGE_BYTES:
            others.append(each)
        else:
            small[each.need] = totals[each.need]
    for needs in snapshotter.rounds(small):
        for base in one_view.together(snapshotter, needs):
            snapshotter.publish(base)
    for each in others:
        _take_alone(snapshotter, each, {leaf: sizes.get(leaf, 0) for leaf in each.leaves})


def _take_alone(snapshotter: Snapshotter, wanted: Wanted, sizes: dict[int, int]) -> None:
    table, need, plan = wanted.table_log.definition, wanted.need, wanted.plan
    if plan and plan.resumable and plan.partial == need.partial:
        logger.info("%s: its snapshot goes on from its finished ranges", table.name)
        if resumable.resume(snapshotter, plan):
            return
    elif plan:
        snapshot_progress.discard(snapshotter.log, plan)
    if not (snapshotter.sees_all_changes and lookup.is_possible(snapshotter.connection, table)):
        one_view.large(snapshotter, need, table, sizes)
    elif wanted.is_mendable:
        last_pass.mend(snapshotter, wanted.table_log)
    else:
        resumable.begin(snapshotter, need)
