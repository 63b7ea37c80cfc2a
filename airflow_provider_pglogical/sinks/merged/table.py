"""A merged table as one pipeline keeps it: its roster, and the commits that no member asks for."""

import contextlib
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tenacity

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import Edit, Lookup, Reader, StoredRows
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.member_pages import Pages
from airflow_provider_pglogical.log.shares import Merged, Share
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    Draft,
    LostRaceError,
    SinkWriter,
    lost_race,
)
from airflow_provider_pglogical.sinks.merged import recovery, rows
from airflow_provider_pglogical.sinks.merged.roster import Roster, merged_of, recorded

logger = logging.getLogger(__name__)

_KNOWN = Position(1, LSN(0))  # for the table's own `unbroken_since`, which says no more than that
again_after_lost_race = tenacity.retry(
    retry=tenacity.retry_if_exception_type(LostRaceError),
    stop=tenacity.stop_after_attempt(10),
    wait=tenacity.wait_random(0, 0.1),
    reraise=True,
)


class MergedTable:
    """Other pipelines may commit to it at any time, and each of them keeps it like this too."""

    def __init__(self, writer: SinkWriter, tasks: Tasks, log: Log, sink: str, name: str) -> None:
        self.writer, self.tasks, self.log, self.name = writer, tasks, log, name
        self.label = f"the members of {name}"  # where other watermarks name a source table
        self.pages = Pages(log, sink, name)
        self.properties: Mapping[str, str] = {}  # as its members' options have them
        self._last: tuple[Share | None, Roster] | None = None
        self._lock = threading.RLock()

    def roster(self) -> Roster:
        return self.roster_at(self.writer.watermark(self.name))

    def roster_at(self, mark: Watermark | None) -> Roster:
        with self._lock:
            blank = Roster(self.log.identity.pipeline, mark)
            if self._last and blank.share and self._last[0] == blank.share:
                return replace(self._last[1], mark=mark)
            roster = recorded(self.log, self.pages, mark) or self._inferred(blank)
            self._last = blank.share, roster
            return roster

    @contextlib.contextmanager
    def reading(self) -> Iterator[tuple[Roster, StoredRows]]:
        with self.writer.reading(self.name) as (mark, stored):
            yield self.roster_at(mark), stored

    def commit_of(self, previous: Watermark | None, layout: Layout, merged: Merged) -> Commit:
        """The table's own watermark belongs to no pipeline, and its position is only for people."""
        position = max((each.position for each in merged.shares.values()), default=_KNOWN)
        number = previous.commit + 1 if previous else 1
        mark = Watermark("", "", self.label, position, _KNOWN, number, layout, merged=merged)
        options = Table(self.name, partition_by=layout.partition_by, properties=self.properties)
        return Commit(previous, replace(mark, clear_columns=(), has_old_files=False), options)

    def announce(self, mark: Watermark, layout: Layout) -> None:
        """Record a layout that the table is to get before any other commit.

        That may take all its rows to be written again. So that no busy pipeline can keep getting in
        the way of that, each one that finds it pending does it.
        """
        self._commit_alone(mark, pending=layout)

    @again_after_lost_race
    def settled(self) -> Roster:
        """The roster, once no layout is pending. No other commit of this job may be under way."""
        roster = self.roster()
        if not (roster.mark and (layout := roster.merged.pending)):
            return roster
        old = roster.mark.layout
        commit = self.commit_of(roster.mark, layout, replace(roster.merged, pending=None))
        is_changed = layout.converted_from(old) or layout.partition_by != old.partition_by
        commit = replace(commit, replace=bool(layout.typed and is_changed))
        draft, staged = self.writer.begin(commit), []
        if commit.replace:
            logger.info("%s is written again, for a wider type or a new partitioning", self.name)
            names = records.column_types(old).keys() & records.column_types(layout).keys()
            readers = draft.stored_rows().scan(Lookup(sorted(names)))
            staged = self.tasks.each(readers, partial(_converted, draft, layout))
        self._publish(commit, draft, staged)
        return self.roster()

    @again_after_lost_race
    def erase(self) -> Roster:
        """Delete its earlier versions. That takes the files of drafts too, so it ends those."""
        roster = self.roster()
        assert roster.mark
        self._commit_alone(roster.mark, erasures=roster.merged.erasures + 1)
        roster = self.roster()
        assert roster.mark
        self.writer.erase(roster.mark)
        return roster

    def _inferred(self, roster: Roster) -> Roster:
        assert roster.share
        known = self.pages.members(roster.share.pages) or {}
        with self.writer.reading(self.name) as (mark, stored):
            if Roster(roster.pipeline, mark).share != roster.share:
                raise lost_race(self.name)
            now = replace(roster, mark=mark)
            found = recovery.inferred(now, known, stored, self.tasks, self.log.identity.id)
        return replace(found, mark=roster.mark)

    def _commit_alone(self, mark: Watermark, **changes: Any) -> None:
        """Change no more than what its watermark says."""

        def onto(stored: Watermark) -> Watermark | None:
            merged = replace(merged_of(stored), **changes)
            is_free = is_same_shape(stored, mark)
            return self.commit_of(stored, mark.layout, merged).watermark if is_free else None

        commit = self.commit_of(mark, mark.layout, replace(merged_of(mark), **changes))
        self._publish(replace(commit, rebase=onto), self.writer.begin(commit), [])

    def _publish(self, commit: Commit, draft: Draft, staged: Sequence[Any]) -> None:
        self.writer.publish(commit, draft.finish(staged, commit.watermark, self.tasks))
        for error in self.writer.end_batch([]).values():
            raise error


def is_same_shape(one: Watermark, other: Watermark) -> bool:
    """Whether files that were written for one watermark suit the other."""
    first, second = ((e.layout, merged_of(e).pending, merged_of(e).erasures) for e in (one, other))
    return first == second


def _converted(draft: Draft, layout: Layout, reader: Reader) -> Any:
    batches = (
        rows.in_types(records.columns_of(batch), len(batch), layout.fields, layout)
        for batch in reader()
    )
    return draft.stage(Edit(batch.select(list(records.column_types(layout)))) for batch in batches)
