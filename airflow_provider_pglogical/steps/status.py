"""The state of the slot, the log and each table, from the slot and the log alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import receipts, retention, snapshot_failures, snapshot_progress
from airflow_provider_pglogical.log.formats import UNKNOWN
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.receipts import Receipt
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.log.times import time_of
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.planner import oldest_needed
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.source import health
from airflow_provider_pglogical.source.health import Health
from airflow_provider_pglogical.threads import side_by_side
from airflow_provider_pglogical.wording import counted, duration

_READS_AT_ONCE = 8


@dataclass(frozen=True)
class TableStatus:
    """The state of one table in one sink."""

    sink: str
    table: str
    state: str  # current, behind, waiting, stopped or dropped
    watermark: Position | None = None
    detail: str | None = None
    complete_at: datetime | None = None  # it has every commit before this time
    age_seconds: int | None = None  # since then
    loading: bool = False  # it is yet to be written whole
    gaps: tuple[str, ...] = ()  # the changes that its past rows lack, and why; oldest first
    members: int = 0  # of a merged table. It is as far as those of them that are not listed


_Found = tuple[TableStatus, TableLog]


@dataclass(frozen=True)
class LogStatus:
    """How far the log reaches, and what keeps its oldest changes."""

    head: Position
    captured_at: datetime
    segments: int
    oldest: Position
    oldest_at: datetime
    held_by: str


@dataclass(frozen=True)
class Status:
    """What `status --json` prints, and the status page shows."""

    pipeline: str
    at: datetime
    slot: Health
    log: LogStatus | None = None
    tables: list[TableStatus] = field(default_factory=list)
    max_age_seconds: float | None = None  # the pipeline's
    snapshots: list[snapshot_progress.Progress] = field(default_factory=list)  # of large tables
    failed_sinks: dict[str, str] = field(default_factory=dict)  # why the last apply to each failed

    @property
    def complete_at(self) -> datetime | None:
        """The earliest `complete_at` of any table. Without tables, the time of the last capture."""
        if not self.tables:
            return self.log.captured_at if self.log else None
        return min(filter(None, (table.complete_at for table in self.tables)), default=None)


@dataclass(frozen=True)
class Window:
    """One of the log's segments, in brief."""

    captured_at: datetime
    start: Position
    end: Position
    changes: int


def status(bound: BoundPipeline) -> Status:
    pipeline, log = bound.pipeline, bound.log
    max_age = pipeline.max_age.total_seconds() if pipeline.max_age else None
    try:
        slot = health.read(bound.source, pipeline.slot)
    except PglogicalError as error:  # the log can be shown, and applied, without the source
        slot = Health(pipeline.slot, "unreachable", str(error))
    head, now = log.find_head(), datetime.now(UTC)
    if head is None:
        return Status(pipeline.name, now, slot, max_age_seconds=max_age)
    captured_at = log.progress(head).captured_at
    followed, floor = table_logs(log), log.segment(log.floor())
    held_by = f"the retention of {duration(pipeline.retention)}"
    needed, before = oldest_needed(log, followed, pipeline.sinks), now - pipeline.retention
    if needed and retention.horizon(log, head, before, needed.position) != retention.horizon(
        log, head, before, None
    ):
        held_by = f"sink {needed.sink}, which has yet to apply {needed.table}"
        held_by += f" from {needed.position.lsn}"
    snapshots = sorted(snapshot_progress.progress(log).values(), key=lambda each: each.table)
    held_by += "".join(f", and the snapshot of {each.table}" for each in snapshots)
    tables: list[TableStatus] = []
    failed: dict[str, str] = {}
    uncopied = snapshot_failures.read(log)
    for sink in pipeline.sinks:
        receipt = receipts.read(log, sink)
        if cause := receipt.errors.get(receipts.WHOLE_SINK):
            failed[sink.name] = cause
        taken = (e for name, e in followed.items() if sink.takes(name, e.definition.ancestors))
        state = [(_table(sink, each, receipt, uncopied.get(each.name)), each) for each in taken]
        merged_into = partial(sink.merged_into, pipeline.selection)
        shown = _merged(state, merged_into)
        tables += side_by_side(lambda pair: _dated(*pair, now), shown, _READS_AT_ONCE)
        for name in (name for name in head.dropped if sink.takes(name) and not merged_into(name)):
            mark = receipt.watermarks.get(name)
            tables.append(TableStatus(sink.name, name, "dropped", mark.position if mark else None))
        tables += [
            TableStatus(sink.name, n, "stopped", None, why)
            for n, why in head.refused.items()
            if sink.takes(n)
        ]
    kept = LogStatus(
        head.end, captured_at, head.number - floor.number, floor.end, floor.reached, held_by
    )
    return Status(pipeline.name, now, slot, kept, tables, max_age, snapshots, failed)


def windows(log: Log, count: int) -> list[Window]:
    """The newest windows, oldest first, whichever task or command captured them."""
    if (head := log.find_head()) is None:
        return []
    numbers = range(max(log.floor(), head.number - count) + 1, head.number + 1)
    found = []
    for segment in side_by_side(log.stored, numbers, _READS_AT_ONCE):
        tables = segment.changes.values()
        changes = sum(len(t.truncations) + sum(c.extent.rows for c in t.chunks) for t in tables)
        found.append(Window(segment.captured_at, segment.start, segment.end, changes))
    return found


def _table(sink: Sink, table_log: TableLog, receipt: Receipt, uncopied: str | None) -> TableStatus:
    """`uncopied` is why the table's last snapshot failed."""
    name, mark = table_log.name, receipt.watermarks.get(table_log.name)
    watermark = (
        mode_of(sink).complete_until(table_log, mark)
        if mark and name not in receipt.went_back
        else None
    )
    is_ready = mode_of(sink).is_ready(table_log)
    if (
        problem := table_log.definition.problem
        or table_log.definition.misfit
        or table_log.definition.sink_misfits.get(sink.name)
        or receipt.errors.get(name)
        or (None if is_ready else uncopied)
    ):
        return TableStatus(sink.name, name, "stopped", watermark, problem)
    if not is_ready:
        reason, loading = table_log.why_waiting, table_log.base is None or mark is None
        return TableStatus(sink.name, name, "waiting", watermark, reason, loading=loading)
    if name in receipt.went_back:
        lost = "The sink lacks what was written to it, as after a rollback or a restore."
        return TableStatus(sink.name, name, "behind", None, lost, loading=True)
    state = "current" if watermark == table_log.head.end else "behind"
    base = table_log.base if mode_of(sink).needs_base else None
    outdated = bool(base and mark and base.snapshot_position != mark.unbroken_since)
    gaps = tuple(gap.summary for gap in mark.gaps) if mark else ()
    detail = f"Its past rows lack some changes. {gaps[-1]}" if gaps else None
    loading = outdated or watermark is None
    return TableStatus(sink.name, name, state, watermark, detail, loading=loading, gaps=gaps)


def _merged(tables: Iterable[_Found], merged_into: Callable[[str], str | None]) -> Iterator[_Found]:
    """One state for each merged table, with the log of its last member, and those in trouble."""
    members = defaultdict(list)
    for each in tables:
        if merged := merged_into(each[0].table):
            members[merged].append(each)
        else:
            yield each
    for name, own in members.items():
        troubled = [each for each in own if _is_in_trouble(each[0])]
        well = [each for each in own if not _is_in_trouble(each[0])] or own
        loaded = [each for each in well if each[0].watermark] or well
        last, table_log = min(loaded, key=lambda each: each[0].watermark or UNKNOWN)
        states = {each.state for each, _ in well}
        detail = counted(len(own), "member") + f", {len(troubled):,} in trouble" * bool(troubled)
        state = states.pop() if len(states) == 1 else "behind"
        loading = any(each.loading for each, _ in well)
        whole = TableStatus(last.sink, name, state, last.watermark, f"It has {detail}.")
        yield replace(whole, loading=loading, members=len(own)), table_log
        yield from troubled


def _is_in_trouble(member: TableStatus) -> bool:
    """Not so one that is yet to be copied for the first time."""
    is_new = member.state == "waiting" and member.watermark is None
    return bool(member.detail) and not is_new


def _dated(table: TableStatus, table_log: TableLog, now: datetime) -> TableStatus:
    if table.watermark is None:
        return table
    time = time_of(table_log.log, table_log.head, table_log.floor, table.watermark, table_log.name)
    age = max(0, int((now - time).total_seconds())) if time else None
    return replace(table, complete_at=time, age_seconds=age)
