"""Give a base to each table that lacks one, and a copy to each partition that does."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from airflow_provider_pglogical.log import bases, resnapshots, under_way
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.formats import Base, SnapshotPlan
from airflow_provider_pglogical.log.history import History, histories
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.planning.job_specs import Failure
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, try_lock
from airflow_provider_pglogical.source import checks, generated_columns, lookup, ranges
from airflow_provider_pglogical.source.catalog import find_tables
from airflow_provider_pglogical.source.protection.rewriting import Rewriting
from airflow_provider_pglogical.steps import at_once, in_ranges, last_pass, setup
from airflow_provider_pglogical.steps.capture import DISCARDED, capture
from airflow_provider_pglogical.steps.copier import Copier, Need
from airflow_provider_pglogical.steps.runtime import Runtime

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

    history: History
    need: Need
    asked: bool  # by the user, in this run
    plan: SnapshotPlan | None  # of a snapshot that is under way, or was cut short

    @property
    def leaves(self) -> list[int]:
        return self.need.among(self.history.definition)

    @property
    def is_mendable(self) -> bool:
        return not (self.asked or self.plan) and last_pass.can_mend(self.history)


def take_missing(runtime: Runtime, again: Sequence[str] = ()) -> SnapshotReport:
    """Snapshot the tables that lack a base, and those in `again`, which may be `[ALL]`."""
    report, log = SnapshotReport(), runtime.log
    runtime.obey_newest_declaration()
    with runtime.source.connect() as connection:
        copier = Copier(runtime, connection, report.failures)
        selected, _ = find_tables(connection, runtime.pipeline.selection)
        if selected.keys() != log.head().tables.keys() or _ahead_of_capture(log):
            capture(runtime)
        asked = set(log.head().tables if ALL in again else runtime.followed(again))
        with resnapshots.unfinished(log, asked) as left:
            wanted = _take_until_settled(copier, left, report)
        if try_lock(connection, "rewrite", log.identity.id):
            Rewriting(log, runtime.pipeline.selection, copier.hash_key).run()
    report.rows = dict(copier.rows)
    for each in wanted:
        unsettled = Failure(f"It was altered during each of {_TAKES} snapshots. Retry.", True)
        report.failures.setdefault(each.need.name, unsettled)
    report.failures |= {name: Failure(why) for name, why in log.head().refused.items()}
    return report


def take(
    runtime: Runtime,
    connection: Connection,
    names: Sequence[str],
    failures: dict[str, Failure],
    *,
    temporary: bool = False,
) -> list[tuple[Base, Attempt]]:
    """Copy these tables at one LSN. The caller adds each base to the log, or discards it."""
    copier = Copier(runtime, connection, failures)
    copier.prepare()
    taken = list(at_once.together(copier, list(map(Need, names)), temporary=temporary))
    for base, _ in taken:
        failures.pop(base.definition.name, None)
    return taken


def _take_until_settled(copier: Copier, asked: set[str], report: SnapshotReport) -> list[_Wanted]:
    """Return the tables that DDL has outdated after each of several snapshots."""
    runtime, log = copier.runtime, copier.runtime.log
    for takes in range(_TAKES + 1):
        # A table or a partition that is newer than the slot step is only unpublished.
        definitions = log.head().definitions.values()
        if any(each.problem or each.misfit for each in definitions) and _publish(copier):
            capture(runtime)
        wanted = _claim(runtime, copier.connection, asked - copier.rows.keys(), report)
        if takes == _TAKES or not wanted:
            break
        _take(copier, wanted)
        bases.update_index(log)
        # DDL during the copy may have outdated a base already.
        capture(runtime)
    return wanted


def _publish(copier: Copier) -> bool:
    def outwait() -> None:
        with copier.exported(()):
            pass

    changed = setup.publish(copier.runtime)
    return setup.wake(copier.runtime, outwait) or changed


def _ahead_of_capture(log: Log) -> bool:
    """Also after a gap, since the opening manifest has the definitions from before that."""
    return log.head().agreement is None or any(
        (each.newest_base and each.newest_base.position > each.head.end)
        or (each.base and each.settled > each.head.end)
        for each in histories(log).values()
    )


def _take(copier: Copier, wanted: list[_Wanted]) -> None:
    """Small tables come first, in rounds that share a view of the source. Then each large one."""
    copier.prepare()
    first = [each.history.definition for each in wanted if each.history.newest_base is None]
    selection = copier.runtime.pipeline.selection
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
        for base, attempt in at_once.together(copier, needs):
            copier.publish(base, attempt)
    for each in others:
        _take_alone(copier, each, {leaf: sizes.get(leaf, 0) for leaf in each.leaves})


def _take_alone(copier: Copier, wanted: _Wanted, sizes: dict[int, int]) -> None:
    table, need, plan = wanted.history.definition, wanted.need, wanted.plan
    if plan and plan.resumable and plan.partial == need.partial:
        logger.info("%s: its snapshot goes on from its finished ranges", table.name)
        if in_ranges.Snapshot(copier, plan).run():
            return
    elif plan:
        in_ranges.discard(copier, plan)
    if not (copier.sees_all_changes and lookup.is_possible(copier.connection, table)):
        at_once.by_leaves(copier, need, table, sizes)
    elif wanted.is_mendable:
        last_pass.mend(copier, wanted.history)
    elif plan := in_ranges.begin(copier, need):
        in_ranges.Snapshot(copier, plan).run()


def _claim(
    runtime: Runtime, connection: Connection, asked: set[str], report: SnapshotReport
) -> list[_Wanted]:
    """The tables whose snapshots are ours to take, for as long as the connection lasts."""
    claimed = []
    for wanted in _lacking(runtime.log, asked):
        name, earlier = wanted.need.name, report.failures.get(wanted.need.name)
        if name in report.under_way or (earlier and not earlier.transient):
            continue
        if objection := _objection(runtime, connection, wanted):
            report.failures[name] = objection
        elif try_lock(connection, "snapshot", runtime.log.identity.id, name):
            claimed.append(name)
        else:
            logger.info("%s: its snapshot is under way in another run", name)
            report.under_way.append(name)
    # The run that held a claim may have just finished.
    return [e for e in _lacking(runtime.log, asked) if e.need.name in claimed] if claimed else []


def _lacking(log: Log, asked: set[str]) -> Iterable[_Wanted]:
    plans = {e.definition.name: e for e in sorted(under_way.plans(log), key=lambda e: e.start)}
    for name, history in histories(log).items():
        stored = filter(None, [history.newest_base, *history.partial_bases])
        plan = plans.get(name)
        if plan and any(base.snapshot_position >= plan.start for base in stored):
            plan = None  # it has become a base, or has been overtaken by one
        whole = name in asked or (plan and not plan.partial)
        if whole or history.needs_snapshot or history.definition.problem:
            yield _Wanted(history, Need(name), name in asked, plan)
        elif leaves := frozenset(history.lacking_leaves):
            yield _Wanted(history, Need(name, leaves, partial=True), False, plan)


def _objection(runtime: Runtime, connection: Connection, wanted: _Wanted) -> Failure | None:
    history, table, leaves = wanted.history, wanted.history.definition, set(wanted.leaves)
    if table.problem:
        return Failure(f"{table.problem} {DISCARDED}")
    read = replace(table, leaves=tuple(leaf for leaf in table.leaves if leaf.oid in leaves))
    if problem := checks.access_problems(connection, [read]).get(table.name):
        return Failure(problem.text)
    begun = wanted.plan and wanted.plan.partial == wanted.need.partial
    only_rest = wanted.need.partial and not any(history.lacking_leaves.values())
    if wanted.asked or history.newest_base is None or begun or only_rest:
        return None
    need, limit = history.why_waiting.rstrip("."), runtime.pipeline.auto_resnapshot_max_bytes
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
