"""Move each table from its own watermark to the job's end, a batch at a time."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from pyspark.sql import SparkSession

from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.leases import Leases
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan import erasure, planner
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import (
    ApplyJob,
    ApplyReport,
    Failure,
    TableReport,
)
from airflow_provider_pglogical.plan.options import options_of
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, TableState
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    DivergedError,
    LostRaceError,
    SinkWriter,
)
from airflow_provider_pglogical.spark import (
    archived_rows,
    converting,
    erasing,
    offers,
    session,
    small_tables,
    tracking,
)
from airflow_provider_pglogical.spark.audit import Audit
from airflow_provider_pglogical.spark.decoders import decoder_of
from airflow_provider_pglogical.spark.each_table import each_table
from airflow_provider_pglogical.spark.edits import build_edit
from airflow_provider_pglogical.spark.shuffle_fold import NO_EARLIER_ROW
from airflow_provider_pglogical.spark.taking_turns import Turns

logger = logging.getLogger(__name__)

_MAX_SETBACKS = 20


class Apply:
    """One apply job on one sink.

    It works in rounds: plan each table's next step, write them all, and record a receipt. A table
    that loses a race, or turns out to have diverged, is planned again in the next round. Any other
    error stops that table alone, and goes into the report.
    """

    def __init__(
        self,
        spark: SparkSession,
        log: Log,
        job: ApplyJob,
        writer: SinkWriter,
        hash_key: str | None = None,
    ) -> None:
        self._spark, self._log, self._job, self._writer = spark, log, job, writer
        self._end, self._hash_key = job.end, hash_key
        self._report, self._audit = ApplyReport(), Audit(log, job)
        self._repaired: set[str] = set()  # past their repair, which comes before any merge
        self._diverged: dict[str, str] = {}  # how each differs from what its watermark says
        self._setbacks: Counter[str] = Counter()

    def run(self) -> ApplyReport:
        turns = Turns(Leases(self._log, self._job.sink.name), atomic=self._writer.atomic)
        while plans := self._plan():
            with turns.taken(plans) as ours:
                if ours:
                    self._commit(ours)
        errors = {name: each.message for name, each in self._report.failures.items()}
        receipts.record(self._log, self._job.sink, errors=errors, checked_at=self._audit.checked_at)
        return self._report

    def _plan(self) -> list[Plan]:
        """The next batch. Receipts say which tables to open, and the sink says where they stand."""
        receipt = receipts.read(self._log, self._job.sink)
        expected = self._expected(receipt.watermarks)
        if self._writer.atomic:  # all tables go as far as any has to
            bases = (
                each.table_log.base.position for each in expected.values() if each.table_log.base
            )
            marks = (each.receipt.position for each in expected.values() if each.receipt)
            self._end = max([self._end, *bases, *marks])
        doubted = self._audit.doubted(receipt, expected)
        due = [
            name
            for name, state in expected.items()
            if name in doubted or self._step(state, self._end)
        ]
        opened = self._open(due, expected, receipt.watermarks)
        if self._audit.finds_rollback(opened):
            return self._plan()

        def plans(end: Position) -> list[Plan]:
            return [plan for state in opened if (plan := self._step(state, end))]

        whole = plans(self._end)
        end = planner.batch_end(whole, self._end)
        if self._writer.atomic:
            end = max([end, *(plan.watermark.position for plan in plans(end))])
        busy = {plan.table_log.name for plan in whole}
        self._catch_up([state for state in opened if state.table_log.name not in busy])
        return whole if end == self._end else plans(end)

    def _expected(self, receipt: Mapping[str, Watermark]) -> dict[str, TableState]:
        """Where the job's tables stand if the receipt is right, as of the log's present head."""
        tables = planner.tables_of(self._log, self._job.sink)
        layouts, problems = planner.ready(self._job, tables, self._hash_key)
        self._report.failures.update({name: Failure(text) for name, text in problems.items()})
        return {
            name: TableState(tables[name], layout, receipt.get(name), receipt.get(name))
            for name, layout in layouts.items()
            if name not in self._report.failures
        }

    def _open(
        self, names: list[str], expected: dict[str, TableState], receipt: Mapping[str, Watermark]
    ) -> list[TableState]:
        """Where these tables really stand."""

        former: dict[str, frozenset[str]] = defaultdict(frozenset)

        def read_watermark(name: str) -> Watermark | None:
            state = expected[name]
            if mark := self._writer.watermark(state.layout.target):
                planner.require_ours(mark, state.table_log, state.layout)
                if erasure.lacks_former_columns(mark):
                    former[name] = frozenset(self._writer.former_columns(state.layout.target))
            return mark

        marks, opened = each_table(names, read_watermark), []
        # Another job may have applied a newer log than the one that was read before.
        latest = self._expected(receipt)
        for name, mark in marks.items():
            if isinstance(mark, Exception):
                self._report.failures[name] = failure(mark)
            elif name in latest:
                opened.append(replace(latest[name], watermark=mark, former_columns=former[name]))
        return opened

    def _catch_up(self, idle: list[TableState]) -> None:
        """These tables may be ahead of their receipts, as when a job has died after its commit."""
        marks = {each.table_log.name: each.watermark for each in idle if each.watermark}
        # An error here is harmless: a later commit cleans up too.
        each_table(marks, lambda name: self._writer.clean_up_commit(marks[name]))
        receipts.record(self._log, self._job.sink, marks)

    def _step(self, state: TableState, end: Position) -> Plan | None:
        name = state.table_log.name
        goal = Goal(end) if name in self._repaired else planner.goal_of(self._job)
        goal = replace(goal, end=end, reload=self._diverged.get(name, goal.reload))
        return erasure.next_step(self._job, state, goal)

    def _commit(self, plans: list[Plan]) -> None:
        by_name = {plan.table_log.name: plan for plan in plans}
        commits = {name: self._announced(plan) for name, plan in by_name.items()}
        outcomes = offers.offer(self._spark, self._writer, by_name, commits, self._hash_key)
        ready = {name: plan for name, plan in by_name.items() if name not in outcomes}
        outcomes |= small_tables.write(self._spark, self._writer, ready, commits, self._hash_key)
        if others := [name for name in by_name if name not in outcomes]:
            session.size_shuffles(self._spark, max(by_name[name].size for name in others))
            outcomes |= each_table(others, lambda name: self._write(by_name, commits[name]))
        outcomes.update(self._writer.commit())
        committed, counts = {}, {}
        for name, outcome in outcomes.items():
            if isinstance(outcome, ChangeStatistics):
                counts[name] = self._note_commit(by_name[name], outcome).totals
                committed[name] = by_name[name].watermark
            elif not self._worth_another_round(by_name[name], outcome):
                self._report.failures[name] = failure(outcome)
        receipts.record(self._log, self._job.sink, committed, counts=counts)

    def _announced(self, plan: Plan) -> Commit:
        name, mark = plan.table_log.name, plan.watermark
        reason = f", because {plan.reason}" if plan.reason else ""
        logger.info("%s: %s up to %s%s", name, plan.action.value, mark.position.lsn, reason)
        options = options_of(self._job.sink, self._job.selection, plan.table_log.definition)
        return Commit(plan.previous, mark, options)

    def _write(self, plans: dict[str, Plan], commit: Commit) -> ChangeStatistics:
        """Tracking may move the watermark's `latest`, and then replaces the plan."""
        plan = plans[name := commit.watermark.table]
        if plan.action is Action.ERASE:
            erasing.erase(self._writer, commit)
            return ChangeStatistics()
        if plan.action is Action.REDACT:
            erasing.redact(self._writer, plan, commit, self._hash_key)
            return ChangeStatistics()
        decoder = decoder_of(plan, self._hash_key)
        if plan.action is Action.TRACK:
            plans[name], counted = tracking.track(self._spark, self._writer, plan, commit, decoder)
            return counted
        if plan.action is Action.RESHAPE:
            tracking.reshape(self._writer, plan, commit, decoder)
            return ChangeStatistics()
        if plan.action is Action.CONVERT:
            converting.convert(self._writer, plan, commit, decoder.definition)
            return ChangeStatistics()
        edit = build_edit(self._spark, plan, commit.options, decoder)
        if plan.pairing:
            archived_rows.load(self._spark, self._writer, plan, commit, decoder, edit)
        else:
            self._writer.write(commit.of(edit))
        return edit.statistics

    def _worth_another_round(self, plan: Plan, error: Exception) -> bool:
        name = plan.table_log.name
        self._setbacks[name] += 1
        if self._setbacks[name] > _MAX_SETBACKS:
            return False
        if isinstance(error, DivergedError) or NO_EARLIER_ROW in str(error):
            how = str(error) if isinstance(error, DivergedError) else "The sink lacks a row."
            self._diverged[name] = f"it cannot be changed in place: {how.rstrip('.')}"
            if plan.action in (Action.LOAD, Action.APPEND) or plan.stored_layout:
                return False
            logger.warning("%s: %s Writing the whole table again.", name, how)
            return True
        now = planner.tables_of(self._log, self._job.sink).get(name)
        pruned = not now or (now.base, now.floor) != (plan.table_log.base, plan.table_log.floor)
        return pruned or isinstance(error, LostRaceError)

    def _note_commit(self, plan: Plan, statistics: ChangeStatistics) -> TableReport:
        """Add what a commit did to the job's report, and return that."""
        name = plan.table_log.name
        same_layout = plan.previous and plan.previous.layout == plan.watermark.layout
        prepares = plan.action in (Action.MERGE, Action.RESHAPE, Action.CONVERT) and not same_layout
        if not (prepares or plan.action is Action.ERASE):
            self._repaired.add(name)
        if name in self._repaired or plan.stored_layout:
            self._diverged.pop(name, None)
        report = TableReport(
            plan.watermark.position, loaded=plan.action is Action.LOAD, reason=plan.reason
        )
        if plan.action is Action.REPAIR:
            report.repaired, report.rewritten = statistics.changes, statistics.rewritten
        else:
            report.rewritten = statistics.rewritten if plan.reason else 0
            report.inserts, report.updates = statistics.inserts, statistics.updates
            report.deletes, report.truncates = statistics.deletes, len(plan.span.truncations)
            rescued = {f.name: statistics.rescued[f.attnum] for f in plan.watermark.layout.fields}
            report.rescued = {column: count for column, count in rescued.items() if count}
        self._report.tables.setdefault(name, TableReport(report.watermark)).add(report)
        return report
