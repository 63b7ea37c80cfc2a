"""Move each table from its own watermark to the job's end, a batch at a time."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from airflow_provider_pglogical.kernel.edit import DivergedError, UnfitError
from airflow_provider_pglogical.kernel.from_plan import decoder_of, work_of
from airflow_provider_pglogical.kernel.moves import moves_of
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.kernel.work import Work
from airflow_provider_pglogical.log import erasures, receipts
from airflow_provider_pglogical.log.erasures import Erasures
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.leases import Leases
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan import erasure, planner, redaction
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import ApplyJob, ApplyReport, Failure, TableReport
from airflow_provider_pglogical.plan.options import options_of
from airflow_provider_pglogical.plan.plan import Action, Goal, Plan, TableState
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.sinks.interface import Commit, LostRaceError, SinkWriter
from airflow_provider_pglogical.spark import writing
from airflow_provider_pglogical.spark.audit import Audit
from airflow_provider_pglogical.spark.each_table import each_table
from airflow_provider_pglogical.spark.taking_turns import Turns
from airflow_provider_pglogical.spark.versions import Versions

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
        tasks: Tasks,
        log: Log,
        job: ApplyJob,
        writer: SinkWriter,
        hash_key: str | None = None,
    ) -> None:
        self._tasks, self._log, self._job, self._writer = tasks, log, job, writer
        self._end, self._hash_key = job.end, hash_key
        self._report, self._audit = ApplyReport(), Audit(log, job)
        self._repaired: set[str] = set()  # past their repair, which comes before any merge
        self._diverged: dict[str, str] = {}  # how each differs from what its watermark says
        self._unfit: dict[str, frozenset[int]] = defaultdict(frozenset)  # as in `Goal`
        self._setbacks: Counter[str] = Counter()
        self._at_rest: dict[str, object] = {}  # all that was known of each when it needed nothing
        self._erasures = Erasures()  # as of the plans
        self._versions = Versions(log, job.sink, writer, compacts=job.compacts)
        self._turns = Turns(Leases(log, job.sink.name), atomic=writer.atomic)
        self._level = logging.INFO  # of the line about an ordinary commit

    def run(self) -> ApplyReport:
        if self._job.reload:
            self._mend()
        while theirs := self._write_all():
            self._turns.wait_for(theirs)
        return self._report

    def run_batch(self, end: Position, report: ApplyReport) -> bool:
        """As one of a continuous job's many. It waits for no other job, and says if it is done.

        It adds to `report`, and leaves alone the tables that have failed there.
        """
        self._end, self._report, self._level = end, report, logging.DEBUG
        self._audit = Audit(self._log, self._job)
        self._setbacks.clear()
        return not self._write_all()

    def _write_all(self) -> set[str]:
        """Write until all that is left is under other jobs' leases, and return those."""
        left: set[str] = set()
        while not left and (plans := self._plan()):
            with self._turns.taken(plans) as (ours, theirs):
                if ours:
                    self._commit(ours)
                else:
                    left = theirs
        self._versions.publish()
        errors = {name: each.message for name, each in self._report.failures.items()}
        checked_at = None if left else self._audit.checked_at
        receipts.record(
            self._log,
            self._job.sink,
            errors=errors,
            checked_at=checked_at,
            versioned=self._versions.settled,
        )
        return left

    def _mend(self) -> None:
        """A reconciliation goes by the files' statistics, and keeps the files of equal rows."""
        states = self._expected(receipts.read(self._log, self._job.sink).watermarks)
        kept = {
            name: state.layout.target
            for name, state in states.items()
            if state.layout.mode != "mirror" or state.table_log.definition.append_only
        }
        outcomes = each_table(kept, lambda name: self._writer.mend(kept[name], {}))
        for name, error in outcomes.items():
            if error:  # which must not keep its rows from being repaired
                logger.warning("%s keeps its files as they are: %s", name, failure(error).message)
        self._versions.publish(compacted=kept)

    def _plan(self) -> list[Plan]:
        """The next batch. Receipts say which tables to open, and the sink says where they stand."""
        self._erasures = erasures.index(self._log)
        receipt = receipts.read(self._log, self._job.sink)
        expected = self._expected(receipt.watermarks)
        if self._writer.atomic:  # all tables go as far as any has to
            bases = (
                each.table_log.base.position for each in expected.values() if each.table_log.base
            )
            marks = (each.receipt.position for each in expected.values() if each.receipt)
            self._end = max([self._end, *bases, *marks])
        doubted = self._audit.doubted(receipt, expected)
        due = [name for name, state in expected.items() if name in doubted or self._is_due(state)]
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

    def _is_due(self, state: TableState) -> bool:
        """Whether it has a next step. One that had none is planned again only after a change."""
        table_log, name = state.table_log, state.table_log.name
        link = table_log.head.link(name)
        facts = (
            self._erasures.latest.get(name),
            *(state.layout, state.receipt, self._diverged.get(name), table_log.floor.number),
            *(
                table_log.entry,
                table_log.departed,
                table_log.stored_bases,
                table_log.head.end.epoch,
            ),
        )
        if self._at_rest.get(name) == facts and not (link and link.end > self._end):
            return False
        is_due = self._step(state, self._end) is not None
        self._at_rest[name] = facts if self._end >= table_log.head.end and not is_due else None
        return is_due

    def _open(
        self, names: list[str], expected: dict[str, TableState], receipt: Mapping[str, Watermark]
    ) -> list[TableState]:
        """Where these tables really stand."""

        former: dict[str, frozenset[str]] = defaultdict(frozenset)

        def read_watermark(name: str) -> Watermark | None:
            state = expected[name]
            if mark := self._writer.watermark(state.layout.target):
                planner.require_ours(mark, state.table_log, state.layout)
                if redaction.lacks_former_columns(mark):
                    former[name] = frozenset(self._writer.former_columns(state.layout.target))
            return mark

        with self._writer.at_a_glance():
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
        with self._writer.at_a_glance():
            each_table(marks, lambda name: self._writer.clean_up_commit(marks[name]))
        receipts.record(self._log, self._job.sink, marks)

    def _step(self, state: TableState, end: Position) -> Plan | None:
        name = state.table_log.name
        goal = Goal(end) if name in self._repaired else planner.goal_of(self._job)
        reload = self._diverged.get(name, goal.reload)
        goal = replace(goal, end=end, reload=reload, unfit=self._unfit[name])
        return erasure.next_step(self._job, state, goal, self._erasures)

    def _commit(self, plans: list[Plan]) -> None:
        by_name = {plan.table_log.name: plan for plan in plans}
        named = self._versions.named() if self._job.compacts else None
        begun = each_table(by_name, lambda name: self._begin(by_name[name], named))
        ready = {name: each for name, each in begun.items() if not isinstance(each, Exception)}
        outcomes = begun | writing.write(self._tasks, self._writer, ready, self._erased_since)
        errors = [each for each in outcomes.values() if isinstance(each, Exception)]
        outcomes |= self._writer.end_batch(errors)
        committed, counts = {}, {}
        for name, outcome in outcomes.items():
            if isinstance(outcome, writing.Written):
                counts[name] = self._note_commit(by_name[name], outcome).totals
                committed[name] = outcome.watermark
            elif isinstance(outcome, Exception) and not self._can_retry(by_name[name], outcome):
                self._report.failures[name] = failure(outcome)
        receipts.record(self._log, self._job.sink, committed, counts=counts)

    def _erased_since(self) -> set[str]:
        """The tables whose plans are older than an erasure, which changes the log under them."""
        latest, known = erasures.index(self._log).latest, self._erasures.latest
        return {name for name in latest if latest[name] != known.get(name)}

    def _begin(self, plan: Plan, named: Mapping[str, int] | None) -> tuple[Commit, Work]:
        """Without the versions that are `named`, the commit brings no upkeep."""
        name, mark = plan.table_log.name, plan.watermark
        reason = f", because {plan.reason}" if plan.reason else ""
        level = logging.INFO if reason else self._level
        logger.log(level, "%s: %s up to %s%s", name, plan.action.value, mark.position.lsn, reason)
        erasure.require_whole_log(plan, self._erasures)
        options = options_of(self._job.sink, self._job.selection, plan.table_log.definition)
        work = work_of(plan, options, self._hash_key)
        commit = Commit(
            plan.previous,
            mark,
            options,
            work.replace,
            plan.converted,
            compacts=named is not None,
            named=named.get(mark.layout.target) if named else None,
        )
        commit = replace(commit, erases=plan.action is Action.ERASE)
        if plan.action is Action.DROP_VERSIONS and plan.previous:
            self._writer.erase(plan.previous)  # the commit then records that
        if moves := moves_of(plan, decoder_of(plan, self._hash_key)):
            self._writer.follow_keys(commit, moves)
        return commit, work

    def _can_retry(self, plan: Plan, error: Exception) -> bool:
        """Whether planning the table again may get it further."""
        name, target = plan.table_log.name, plan.watermark.layout.target
        self._setbacks[name] += 1
        if self._setbacks[name] > _MAX_SETBACKS:
            return False
        if isinstance(error, LostRaceError) or self._writer.recovers_from(target, error):
            return True
        if isinstance(error, UnfitError):
            self._unfit[name] |= error.attnums
            return True
        if not isinstance(error, DivergedError):
            now = planner.tables_of(self._log, self._job.sink).get(name)
            return not now or (now.base, now.floor) != (plan.table_log.base, plan.table_log.floor)
        if self._writer.watermark(target) != plan.previous:  # it read another job's rows
            return True
        self._diverged[name] = f"it cannot be changed in place: {str(error).rstrip('.')}"
        if plan.action in (Action.LOAD, Action.APPEND) or plan.stored_layout:
            return False
        logger.warning("%s: %s Writing the whole table again.", name, error)
        return True

    def _note_commit(self, plan: Plan, written: writing.Written) -> TableReport:
        """Add what a commit did to the job's report, and return that."""
        name, counts, layout = plan.table_log.name, written.counts, plan.watermark.layout
        known = plan.previous.gaps if plan.previous else ()
        gaps = [gap.summary for gap in written.watermark.gaps if gap not in known]
        for reason in gaps or counts.skipped:
            logger.warning("%s lacks some changes: %s", layout.target, reason)
        unfit = self._unfit.pop(name, ()) if plan.stored_layout or plan.reason else ()
        for field in (
            each for each in layout.fields if each.attnum in unfit and each.type == "text"
        ):
            logger.warning(
                "Column %r of %s is text now, since its new type refuses one of its old values.",
                *(field.name, layout.target),
            )
        if plan.action is Action.DROP_VERSIONS and layout.typed:
            logger.warning(
                "The earlier versions of %s had values that are now hashed, excluded or erased, so "
                "time travel to before now is gone.",
                plan.watermark.layout.target,
            )
        same_layout = plan.previous and plan.previous.layout == plan.watermark.layout
        prepares = plan.action in (Action.MERGE, Action.CONVERT) and not (
            same_layout or plan.reason
        )
        if not (prepares or plan.action in (Action.ERASE, Action.DROP_VERSIONS)):
            self._repaired.add(name)
        if name in self._repaired or plan.stored_layout:
            self._diverged.pop(name, None)
        report = TableReport(
            plan.watermark.position,
            loaded=plan.action is Action.LOAD,
            reason=plan.reason,
            gaps=gaps,
        )
        if plan.action is Action.REPAIR:
            report.repaired, report.rewritten = (
                counts.inserts + counts.updates + counts.deletes,
                counts.written,
            )
        else:
            report.rewritten = counts.written if plan.reason else 0
            report.inserts, report.updates = counts.inserts, counts.updates
            report.deletes = counts.deletes
            report.truncates = len({each for span in plan.spans for each in span.truncations})
            rescued = {f.name: counts.rescued[f.attnum] for f in plan.watermark.layout.fields}
            report.rescued = {column: count for column, count in rescued.items() if count}
        self._report.add(name, report)
        return report
