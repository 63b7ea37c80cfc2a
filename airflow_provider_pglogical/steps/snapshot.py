"""Give a base to each table that lacks one, and a copy to each partition that does."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.log import bases, resnapshots, snapshot_progress
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.formats import Base, SnapshotPlan
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.plan.job_specs import Failure
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, try_lock
from airflow_provider_pglogical.source import checks, generated_columns
from airflow_provider_pglogical.source.catalog import find_tables
from airflow_provider_pglogical.source.protection.rewriting import Rewriting
from airflow_provider_pglogical.source.snapshot import (
    catch_up,
    lookup,
    ranges,
    resumable,
    single_transaction,
)
from airflow_provider_pglogical.source.snapshot.copier import Copier, Need
from airflow_provider_pglogical.steps import setup
from airflow_provider_pglogical.steps.capture import DISCARDED, capture

logger = logging.getLogger(__name__)
ALL = "*"
_TAKES = 3


@dataclass
class SnapshotReport:
    """What a snapshot step did. This is its XCom value."""

    rows: dict[str, int] = field(default_factory=dict)
    under_way: list[str] = field(default_factory=list)  # in another run
    failures: dict[str, Failure] = field(default_factory=dict)


@dataclass(frozen=True)
class _Wanted:
    """A table of which something is to be read from the source."""

    table_log: TableLog
    need: Need
    asked: bool  # by the user, in this run
    plan: SnapshotPlan | None  # of a snapshot that is under way, or was cut short

    @property
    def leaves(self) -> list[int]:
        return self.need.among(self.table_log.definition)

    @property
    def is_mendable(self) -> bool:
        return not (self.asked or self.plan) and catch_up.can_mend(self.table_log)


def take_missing(bound: BoundPipeline, again: Sequence[str] = ()) -> SnapshotReport:
    """Snapshot the tables that lack a base, and those in `again`, which may be `[ALL]`."""
    report, log = SnapshotReport(), bound.log
    bound.obey_newest_declaration()
    with bound.source.connect() as connection:
        copier = Copier(bound, connection, report.failures)
        selected, _ = find_tables(connection, bound.pipeline.selection)
        if selected.keys() != log.head().tables.keys() or _ahead_of_capture(log):
            capture(bound)
        asked = set(log.head().tables if ALL in again else bound.followed(again))
        with resnapshots.unfinished(log, asked) as left:
            wanted = _take_until_settled(copier, left, report)
        if try_lock(connection, "rewrite", log.identity.id):
            Rewriting(log, bound.pipeline.selection, copier.hash_key).run()
    report.rows = dict(copier.rows)
    for each in wanted:
        unsettled = Failure(f"It was altered during each of {_TAKES} snapshots. Retry.", True)
        report.failures.setdefault(each.need.name, unsettled)
    report.failures |= {name: Failure(why) for name, why in log.head().refused.items()}
    return report


def take(
    bound: BoundPipeline,
    connection: Connection,
    names: Sequence[str],
    failures: dict[str, Failure],
    *,
    temporary: bool = False,
) -> list[tuple[Base, Attempt]]:
    """Copy these tables at one LSN. The caller adds each base to the log, or discards it."""
    copier = Copier(bound, connection, failures)
    copier.prepare()
    taken = list(single_transaction.together(copier, list(map(Need, names)), temporary=temporary))
    for base, _ in taken:
        failures.pop(base.definition.name, None)
    return taken


def _take_until_settled(copier: Copier, asked: set[str], report: SnapshotReport) -> list[_Wanted]:
    """Return the tables that DDL has outdated after each of several snapshots."""
    bound, log = copier.bound, copier.bound.log
    for takes in range(_TAKES + 1):
        # A table or a partition that is newer than the slot step is only unpublished.
        definitions = log.head().definitions.values()
        if any(each.problem or each.misfit for each in definitions) and _publish(copier):
            capture(bound)
        wanted = _claim(bound, copier.connection, asked - copier.rows.keys(), report)
        if takes == _TAKES or not wanted:
            break
        _take(copier, wanted)
        bases.update_index(log)
        # DDL during the copy may have outdated a base already.
        capture(bound)
    return wanted


def _publish(copier: Copier) -> bool:
    def outwait() -> None:
        with copier.exported(()):
            pass

    changed = setup.publish(copier.bound)
    return setup.wake(copier.bound, outwait) or changed


def _ahead_of_capture(log: Log) -> bool:
    """Also after a gap, since the opening manifest has the definitions from before that."""
    return log.head().agreement is None or any(
        (each.newest_base and each.newest_base.position > each.head.end)
        or (each.base and each.settled > each.head.end)
        for each in table_logs(log).values()
    )


def _take(copier: Copier, wanted: list[_Wanted]) -> None:
    """Small tables come first, in rounds that share a view of the source. Then each large one."""
    copier.prepare()
    first = [each.table_log.definition for each in wanted if each.table_log.newest_base is None]
    selection = copier.bound.pipeline.selection
    for warning in generated_columns.left_out(copier.connection, selection, first):
        logger.warning("%s", warning)
    found = ranges.sizes(copier.connection, [leaf for each in wanted for leaf in each.leaves])
    sizes = {leaf: size.bytes for leaf, size in found.items()}
    totals = {each.need: sum(sizes.get(leaf, 0) for leaf in each.leaves) for each in wanted}
    small, others = {}, []
    for each in sorted(wanted, key=lambda each: totals[each.need]):
        if each.plan or each.is_mendable or totals[each.need] > copy.RANGE_BYTES:
            others.append(each)
        else:
            small[each.need] = totals[each.need]
    for needs in copier.rounds(small):
        for base, attempt in single_transaction.together(copier, needs):
            copier.publish(base, attempt)
    for each in others:
        _take_alone(copier, each, {leaf: sizes.get(leaf, 0) for leaf in each.leaves})


def _take_alone(copier: Copier, wanted: _Wanted, sizes: dict[int, int]) -> None:
    table, need, plan = wanted.table_log.definition, wanted.need, wanted.plan
    if plan and plan.resumable and plan.partial == need.partial:
        logger.info("%s: its snapshot goes on from its finished ranges", table.name)
        if resumable.Snapshot(copier, plan).run():
            return
    elif plan:
        resumable.discard(copier, plan)
    if not (copier.sees_all_changes and lookup.is_possible(copier.connection, table)):
        single_transaction.by_leaves(copier, need, table, sizes)
    elif wanted.is_mendable:
        catch_up.mend(copier, wanted.table_log)
    elif plan := resumable.begin(copier, need):
        resumable.Snapshot(copier, plan).run()


def _claim(
    bound: BoundPipeline, connection: Connection, asked: set[str], report: SnapshotReport
) -> list[_Wanted]:
    """The tables whose snapshots are ours to take, for as long as the connection lasts."""
    claimed = []
    for wanted in _lacking(bound.log, asked):
        name, earlier = wanted.need.name, report.failures.get(wanted.need.name)
        if name in report.under_way or (earlier and not earlier.transient):
            continue
        if objection := _objection(bound, connection, wanted):
            report.failures[name] = objection
        elif try_lock(connection, "snapshot", bound.log.identity.id, name):
            claimed.append(name)
        else:
            logger.info("%s: its snapshot is under way in another run", name)
            report.under_way.append(name)
    # The run that held a claim may have just finished.
    return [e for e in _lacking(bound.log, asked) if e.need.name in claimed] if claimed else []


def _lacking(log: Log, asked: set[str]) -> Iterable[_Wanted]:
    plans = {
        e.definition.name: e for e in sorted(snapshot_progress.plans(log), key=lambda e: e.start)
    }
    for name, table_log in table_logs(log).items():
        stored = filter(None, [table_log.newest_base, *table_log.partial_bases])
        plan = plans.get(name)
        if plan and any(base.snapshot_position >= plan.start for base in stored):
            plan = None  # it has become a base, or has been overtaken by one
        whole = name in asked or (plan and not plan.partial)
        if whole or table_log.needs_snapshot or table_log.definition.problem:
            yield _Wanted(table_log, Need(name), name in asked, plan)
        elif leaves := frozenset(table_log.lacking_leaves):
            yield _Wanted(table_log, Need(name, leaves, partial=True), False, plan)


def _objection(bound: BoundPipeline, connection: Connection, wanted: _Wanted) -> Failure | None:
    table_log, table, leaves = wanted.table_log, wanted.table_log.definition, set(wanted.leaves)
    if table.problem:
        return Failure(f"{table.problem} {DISCARDED}")
    read = replace(table, leaves=tuple(leaf for leaf in table.leaves if leaf.oid in leaves))
    if problem := checks.access_problems(connection, [read]).get(table.name):
        return Failure(problem.text)
    begun = wanted.plan and wanted.plan.partial == wanted.need.partial
    only_rest = wanted.need.partial and not any(table_log.lacking_leaves.values())
    if wanted.asked or table_log.newest_base is None or begun or only_rest:
        return None
    need, limit = table_log.why_waiting.rstrip("."), bound.pipeline.auto_resnapshot_max_bytes
    if limit is not None and not wanted.is_mendable:
        sizes = ranges.sizes(connection, leaves).values()
        if len(sizes) < len(leaves):
            return Failure(f"{need}, but it is locked, so its size is unknown. Retry.", True)
        empty = wanted.need.partial and not any(each.blocks for each in sizes)
        if (size := sum(each.bytes for each in sizes)) >= limit and not empty:
            return Failure(
                f"{need}, but that has {size:,} bytes, and auto_resnapshot_max_bytes is {limit:,}. "
                "It stays at its watermark until you raise that, or run `airflow pglogical "
                "resnapshot FILE --table NAME`, or a run with it in `resnapshot`."
            )
    logger.log(logging.INFO if wanted.need.partial else logging.WARNING, "%s: %s", table.name, need)
    return None
