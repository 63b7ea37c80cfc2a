"""A lake's table of versions: one for each table, at which all are the source at one commit."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import tenacity

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.config.sinks.lake import LakeSink
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import Edit, Lookup
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.log import last_commit, receipts
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.plan import planner, versions
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.plan import owner
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.sinks.interface import Commit, LostRaceError, SinkWriter, Version
from airflow_provider_pglogical.spark.each_table import each_table

logger = logging.getLogger(__name__)

_FIELDS = (
    Field(1, "table_name", "string"),
    Field(2, "version", "bigint"),
    Field(3, "commit_lsn", "bigint"),
    Field(4, "commit_time", "timestamp"),
    Field(5, "_cdc_commit", "bigint"),  # that of the version's watermark
)


class _Row(NamedTuple):
    version: int
    commit: int


class _Set(NamedTuple):
    """The rows of the table of versions, by the name of the table that each speaks of."""

    watermark: Watermark | None
    rows: dict[str, _Row]
    position: Position | None = None  # None unless it is a set of this log

    def has(self, mark: Watermark) -> bool:
        """Whether its row for a table was made for this watermark."""
        row = self.rows.get(mark.layout.table)
        return bool(row and row.commit == mark.commit and not self.is_undone(mark))

    def is_undone(self, mark: Watermark) -> bool:
        """Whether the table was dropped or rolled back since. Delta then reuses its versions."""
        row = self.rows[mark.layout.table]
        is_later = not self.position or mark.position > self.position
        return mark.commit < row.commit or (mark.commit == row.commit and is_later)


class Versions:
    """One job's view of a sink's table of versions. For a sink that is no lake, it does nothing."""

    def __init__(self, log: Log, sink: Sink, writer: SinkWriter, *, compacts: bool = False) -> None:
        self._log, self._sink, self._writer, self._compacts = log, sink, writer, compacts
        self.target = versions.target_of(log, sink) if isinstance(sink, LakeSink) else None
        self._set = _Set(None, {})
        self.settled = ""  # the digest of the watermarks that it has last dealt with
        self._said = ""

    def named(self) -> dict[str, int] | None:
        """The newest set, which expiry must keep. None if it cannot be read just now."""
        try:
            self._read()
        except Exception as error:  # a login that may not read it has not written it either
            if failure(error).transient:
                return None
        return {target: row.version for target, row in self._set.rows.items()}

    def publish(self, compacted: Collection[str] = ()) -> None:
        """Publish the tables' present versions, if they are of one commit.

        The last set is as right as ever, so an error fails no table. The next batch tries again.
        """
        try:
            if self.target:
                self._publish(compacted)
        except Exception as error:
            self._warn(f"it could not be written: {failure(error).message}")

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(LostRaceError),
        stop=tenacity.stop_after_attempt(10),
        reraise=True,
    )
    def _publish(self, compacted: Collection[str]) -> None:
        receipt = receipts.read(self._log, self._sink)
        tables = planner.tables_of(self._log, self._sink)
        marks = versions.candidates(receipt, tables)
        is_suspect = not clock.within_a_day(receipt.checked_at)
        if (digest := versions.digest(marks)) == self.settled and not (is_suspect or compacted):
            return
        old = self._read()
        if forgotten := self._forgotten(
            old, [tables[n] for n in tables.keys() - receipt.watermarks]
        ):
            whole = replace(receipt, watermarks=receipt.watermarks | forgotten)
            marks = versions.candidates(whole, tables)
        changed = (m for n, m in marks.items() if is_suspect or n in compacted or not old.has(m))
        doubted = versions.with_all_members(marks, changed)
        found = {
            name: Version(old.rows[mark.layout.table].version, mark)
            for name, mark in marks.items()
            if name not in doubted
        }
        with self._writer.at_a_glance():
            read = each_table(doubted, lambda name: self._writer.version(marks[name].layout.target))
        there = {name: each for name, each in read.items() if isinstance(each, Version)}
        counted = versions.counted_together({name: each.watermark for name, each in there.items()})
        found |= {name: each._replace(watermark=counted[name]) for name, each in there.items()}
        reaches = {name: versions.reach(tables[name], found[name].watermark) for name in found}
        members = {name for name in marks if marks[name].layout.table in old.rows}
        if chosen := versions.next_set(reaches, members, old.position):
            absent = (mark for name, mark in marks.items() if name not in chosen[1])
            rows = {
                marks[name].layout.table: _Row(found[name].number, found[name].watermark.commit)
                for name in chosen[1] - versions.with_all_members(marks, absent)
            }
            if rows != old.rows:
                self._write(old, rows, chosen[0], tables)
            self._said = ""
        elif old.position:
            furthest = max((each.first for each in reaches.values() if each), default=old.position)
            late = (n for n in members if not (own := reaches.get(n)) or own.last < furthest)
            self._warn(f"{min(late, default='a table')} is not as far as the others")
            lost = {name for name in members if read.get(name, True) is None}
            lost |= {n for n in members & found.keys() if old.is_undone(found[n].watermark)}
            if gone := {marks[name].layout.table for name in lost}:
                rows = {target: row for target, row in old.rows.items() if target not in gone}
                self._write(old, rows, old.position, tables)
        if errors := [each for each in read.values() if isinstance(each, Exception)]:
            raise errors[0]
        self.settled = digest

    def _forgotten(self, old: _Set, unlisted: Collection[TableLog]) -> dict[str, Watermark]:
        """The watermarks of the set's tables that the receipt lacks, as after it was deleted."""
        places = versions.targets(self._log, self._sink, unlisted if old.rows else ())
        with self._writer.at_a_glance():
            marks = {
                n: self._writer.watermark(str(e)) for n, e in places.items() if e.table in old.rows
            }
        return {name: mark for name, mark in marks.items() if mark and mark.table == name}

    def _read(self) -> _Set:
        if not self.target or (mark := self._writer.watermark(self.target)) is None:
            self._set = _Set(None, {})
        elif mark != self._set.watermark:
            with self._writer.reading(self.target) as (mark, stored):
                lookup = Lookup(["table_name", "version", "_cdc_commit"])
                batches = (batch for reader in stored.scan(lookup) for batch in reader())
                rows = {
                    row["table_name"]: _Row(row["version"], row["_cdc_commit"])
                    for batch in batches
                    for row in batch.to_pylist()
                }
            is_ours = mark.log_id == self._log.identity.id and mark.table == self._sink.name
            is_set = is_ours and not mark.is_unknown
            self._set = _Set(mark, rows, mark.position) if is_set else _Set(mark, {})
        return self._set

    def _write(
        self, old: _Set, rows: dict[str, _Row], position: Position, tables: Mapping[str, TableLog]
    ) -> None:
        assert self.target
        log, layout = self._log, Layout(self.target, _FIELDS, (), typed=True, nearest=True)
        mark = Watermark(
            log.identity.id, owner(log), self._sink.name, position, position, 1, layout
        )
        if previous := old.watermark:
            if previous.log_id != mark.log_id and previous.owner != mark.owner:
                raise PglogicalError("Another pipeline of this name writes it. Drop that table.")
            mark = replace(mark, commit=previous.commit + 1)
        lsn, time = last_commit.before(log, position, tables.values())
        values = [(name, row.version, lsn, time, row.commit) for name, row in sorted(rows.items())]
        columns = {
            records.value(number): pa.array(column)
            for number, column in enumerate(zip(*values, strict=True), 1)
        }
        commit = Commit(previous, mark, Table(self.target), replace=True, compacts=self._compacts)
        draft = self._writer.begin(commit)
        staged = draft.stage([Edit(add=records.to_rows(columns, layout, len(rows)))])
        self._writer.publish(commit, draft.finish([staged], mark, InProcess()))
        self._set = _Set(mark, rows, position)

    def _warn(self, reason: str) -> None:
        if reason != self._said:
            logger.warning("%s stays as it is for now, since %s", self.target, reason)
        self._said = reason
