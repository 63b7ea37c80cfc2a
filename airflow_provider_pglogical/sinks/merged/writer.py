"""A sink's writer, made to take merged tables' members as if they were tables of their own."""

import contextlib
import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar, cast

from airflow_provider_pglogical.kernel.edit import StoredRows, Within
from airflow_provider_pglogical.kernel.moves import Moves
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Place
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    Draft,
    EarlierVersions,
    LostRaceError,
    SinkWriter,
    Version,
    never_written,
)
from airflow_provider_pglogical.sinks.merged import rows
from airflow_provider_pglogical.sinks.merged.commit import MergedCommit
from airflow_provider_pglogical.sinks.merged.roster import Roster
from airflow_provider_pglogical.sinks.merged.table import MergedTable, again_after_lost_race
from airflow_provider_pglogical.threads import side_by_side

logger = logging.getLogger(__name__)
T = TypeVar("T")

_AT_ONCE = 8


class MergingWriter(SinkWriter):
    """Whatever is about any other table goes straight to the sink's own writer.

    A member's commit must be among those of `begin_batch`, and shows only after `end_batch`.
    """

    def __init__(self, writer: SinkWriter, tasks: Tasks, log: Log, sink: str) -> None:
        self._writer, self._tasks, self._log, self._sink = writer, tasks, log, sink
        self._tables: dict[str, MergedTable] = {}
        self._batch: dict[str, MergedCommit | Exception] = {}
        self._moves: dict[str, dict[str, Moves]] = defaultdict(dict)  # by table and schema
        self._erased: dict[str, Roster] = {}  # in this batch
        self._recoverable: dict[Exception, bool] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._glance: tuple[contextlib.ExitStack, dict[tuple[str, str], Any]] | None = None

    @property
    def atomic(self) -> bool:  # type: ignore[override]
        return self._writer.atomic

    # Reading

    @contextlib.contextmanager
    def at_a_glance(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._glance = stack, {}
            stack.callback(setattr, self, "_glance", None)
            yield

    def watermark(self, target: str) -> Watermark | None:
        table, member = Place.parse(target)
        if member is None:
            return self._writer.watermark(target)
        return self._once("roster", table, self._table(table).roster).watermark(member)

    def version(self, target: str) -> Version | None:
        table, member = Place.parse(target)
        version = self._once("version", table, lambda: self._writer.version(table))
        if member is None or version is None:
            return version
        mark = self._table(table).roster_at(version.watermark).watermark(member)
        return Version(version.number, mark) if mark else None

    def reading(self, target: str) -> AbstractContextManager[tuple[Watermark, StoredRows]]:
        table, member = Place.parse(target)
        return self._writer.reading(target) if member is None else self._reading(table, member)

    @contextlib.contextmanager
    def _reading(self, table: str, member: str) -> Iterator[tuple[Watermark, StoredRows]]:
        with contextlib.ExitStack() as own:
            stack, reading = self._glance[0] if self._glance else own, self._table(table).reading()
            roster, stored = self._once("reading", table, lambda: stack.enter_context(reading))
            if not (roster.mark and (mark := roster.watermark(member))):
                raise never_written(str(Place(table, member)))
            place = rows.Membership(roster.pipeline, mark.layout, roster.mark.layout)
            yield mark, place.stored(stored, roster.members[member].rows)

    def former_columns(self, target: str) -> set[str]:
        table = Place.parse(target).table
        return self._once("columns", table, lambda: self._writer.former_columns(table))

    def earlier_versions(self, target: str) -> EarlierVersions:
        table = Place.parse(target).table
        return self._once("versions", table, lambda: self._writer.earlier_versions(table))

    # Commits

    def follow_keys(self, commit: Commit, moves: Moves) -> None:
        table, member = Place.parse(commit.layout.target)
        if member is None:
            self._writer.follow_keys(commit, moves)
        else:
            self._moves[table][member] = moves

    def begin_batch(self, commits: Collection[Commit]) -> None:
        by_table: dict[str, dict[str, Commit]] = defaultdict(dict)
        for commit in commits:
            table, member = Place.parse(commit.layout.target)
            if member is not None:
                by_table[table][member] = commit
        self._recoverable.clear()
        # Making room ends an atomic writer's batch, so all of that comes before any draft.
        planned = self._each(by_table, lambda table: self._plan(table, by_table[table]))
        ready = {table: each for table, each in planned.items() if isinstance(each, MergedCommit)}
        begun = self._each(ready, lambda table: self._begin(ready[table], by_table[table]))
        self._batch = planned | begun

    def begin(self, commit: Commit) -> Draft:
        table, member = Place.parse(commit.layout.target)
        if member is None:
            return self._writer.begin(commit)
        if isinstance(merged := self._batch[table], Exception):
            raise merged
        return merged.draft(member)

    def publish(self, commit: Commit, finished: Any) -> None:
        table, member = Place.parse(commit.layout.target)
        if member is None:
            self._writer.publish(commit, finished)
        else:
            cast(MergedCommit, self._batch[table]).published[member] = commit, finished

    def end_batch(self, failures: Sequence[Exception]) -> dict[str, Exception]:
        batch = {t: each for t, each in self._batch.items() if isinstance(each, MergedCommit)}
        self._batch, self._erased, self._moves = {}, {}, defaultdict(dict)
        outcomes = self._each(batch, lambda table: batch[table].publish())
        lost = {table: error for table, error in outcomes.items() if error}
        errors = self._writer.end_batch([*failures, *lost.values()])
        for table, merged in batch.items():
            if error := lost.get(table) or errors.pop(merged.table.label, None):
                errors |= {commit.watermark.table: error for commit, _ in merged.published.values()}
                continue
            try:
                merged.tidy()
            except Exception as late:  # the table's next commit does it
                logger.warning("%s keeps an empty column for now: %s", table, failure(late).message)
        return errors

    def recovers_from(self, target: str, error: Exception) -> bool:
        """A merged table's error is that of each of its members."""
        if error not in self._recoverable:
            self._recoverable[error] = self._writer.recovers_from(Place.parse(target).table, error)
        return self._recoverable[error]

    @again_after_lost_race
    def _plan(self, name: str, commits: Mapping[str, Commit]) -> MergedCommit:
        table = self._table(name)
        table.properties = {k: v for c in commits.values() for k, v in c.options.properties.items()}
        while obstacle := (merged := MergedCommit(table, table.settled(), commits)).obstacle:
            table.announce(*obstacle)
        return merged

    def _begin(self, merged: MergedCommit, commits: Mapping[str, Commit]) -> MergedCommit:
        table = merged.table

        def begun(commit: MergedCommit) -> MergedCommit:
            commit.begin(self._moves[table.name])
            return commit

        with contextlib.suppress(LostRaceError):
            return begun(merged)
        return again_after_lost_race(lambda: begun(MergedCommit(table, table.roster(), commits)))()

    # Upkeep

    def clean_up_commit(self, watermark: Watermark) -> None:
        table, member = Place.parse(watermark.layout.target)

        def clean_up() -> None:
            if mark := watermark if member is None else self._writer.watermark(table):
                self._writer.clean_up_commit(mark)

        self._once("clean up", table, clean_up)

    def compact(self, target: str, named: int | None = None) -> None:
        table = Place.parse(target).table
        self._once("compact", table, lambda: self._writer.compact(table, named))

    def mend(self, target: str, within: Within) -> None:
        table, member = Place.parse(target)
        own = within if member is None else rows.within(self._log.identity.pipeline, [member])
        with self._lock(table):
            self._writer.mend(table, own)

    def erase(self, watermark: Watermark) -> None:
        table, member = Place.parse(watermark.layout.target)
        if member is None:
            self._writer.erase(watermark)
            return
        with self._lock(table):
            if table not in self._erased or self._erased[table].watermark(member) != watermark:
                self._erased[table] = self._table(table).erase()

    def close(self) -> None:
        self._writer.close()

    def _table(self, name: str) -> MergedTable:
        if name not in self._tables:
            table = MergedTable(self._writer, self._tasks, self._log, self._sink, name)
            self._tables.setdefault(name, table)
        return self._tables[name]

    def _lock(self, table: str) -> threading.Lock:
        return self._locks.setdefault(table, threading.Lock())

    def _once(self, what: str, table: str, work: Callable[[], T]) -> T:
        """Within `at_a_glance`, all members get the result or the error that the first one got."""
        with self._lock(table):
            done = self._glance[1] if self._glance else {}
            if (what, table) not in done:
                done[what, table] = _attempt(work)
        if isinstance(result := done[what, table], Exception):
            raise result
        return cast(T, result)

    def _each(self, tables: Collection[str], work: Callable[[str], T]) -> dict[str, T | Exception]:
        def attempt(table: str) -> tuple[str, T | Exception]:
            return table, _attempt(partial(work, table))

        return dict(side_by_side(attempt, tables, 1 if self.atomic else _AT_ONCE))


def _attempt(work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except Exception as error:
        return error
