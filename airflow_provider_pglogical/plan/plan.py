"""One step of one table in one sink: what is asked for, and what the planner decides."""

import enum
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.formats import FORMAT, UNKNOWN, Base, Break, Watermark
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.replay import Replay
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.plan.doubts import Doubt
from airflow_provider_pglogical.protocol.lsn import Position

TABLE_VERSION = "0"  # among `Watermark.column_versions`
_INSTANT = timedelta(microseconds=1)


@dataclass(frozen=True)
class Goal:
    """What a job wants of a table."""

    end: Position  # how far to go; a table always starts from its own watermark
    repair: tuple[Position, Position] | None = None  # the range whose keys are to be set right
    reload: str | None = None  # why the whole table is to be written again, if it is
    unfit: frozenset[int] = frozenset()  # the attnums whose new type has refused an old value


class Action(enum.Enum):
    """What a commit does to a sink's table."""

    LOAD = "load"  # replace its rows by those that the log has
    MERGE = "merge"  # apply the changes after the watermark, and give it a new layout
    REPAIR = "repair"  # set the keys that a past range touched to their state at the watermark
    APPEND = "append"  # add a row per change to a changelog
    REDACT = "redact"  # hash or remove the values of protected columns in a changelog's rows
    ERASE = "erase"  # remove the rows of the erasures that it has not had
    DROP_VERSIONS = "drop versions"  # delete its earlier versions, which have such values or rows
    CONVERT = "convert"  # put the nearest values where formats 1 and 2 left NULL for rescued ones


class Removal(NamedTuple):
    """Something that takes away all rows of a table, or of some of its leaves."""

    operation: str  # truncate, purge or missing
    lsn: int
    time: datetime = datetime.fromtimestamp(0, UTC)  # a plain mirror does not show it
    ordinal: int | None = None  # among a transaction's changes; or else it follows all up to `lsn`
    leaves: frozenset[int] | None = None  # whose changes it takes; None for the whole table
    members: tuple[Replay, ...] = ()  # the rows that those leaves had at the watermark


@dataclass(frozen=True)
class Plan:
    """One commit, which takes a table from the watermark `previous` to `watermark`.

    The stored rows get the changes of `span`, with `removals` among them, and then `arriving` rows
    enter. So to load or to reconcile is to remove all rows as `missing`, and let the log's arrive.
    """

    action: Action
    table_log: TableLog
    previous: Watermark | None
    watermark: Watermark
    span: Span  # for a repair, the changes that name the keys
    reason: str | None = None  # why a load or a reconciliation is needed
    gap: Break | None = None  # what a changelog is to get a gap row for
    removals: tuple[Removal, ...] = ()  # oldest first
    arriving: tuple[Replay, ...] = ()
    # The changes are from before a break: some may be missing or unreadable, or of other types.
    incomplete: bool = False
    doubts: tuple[Doubt, ...] = ()
    stored_layout: Layout | None = None  # if all rows are written again: how they are stored now
    pairing: tuple[tuple[int, ...], ...] = ()  # to keep archived rows: `modes.append_only.pairing`

    @property
    def spans(self) -> list[Span]:
        """The changes that it applies. Those of a load are the ones since the base."""
        return [self.span, *(each.span for each in self.arriving if self.action is Action.LOAD)]

    @property
    def converted(self) -> list[Field]:
        """The fields whose stored values, or whose changes, may be of another type."""
        layout, old = self.watermark.layout, self.stored_layout
        attnums = {field.attnum for field in layout.converted_from(old)} if old else set()
        attnums = attnums.union(*(doubt.altered for doubt in self.doubts))
        return [field for field in layout.source_fields if field.attnum in attnums]

    @property
    def size(self) -> int:
        """How much of the log it reads, in bytes, uncompressed."""
        replays = [*self.arriving, *(each for r in self.removals for each in r.members)]
        return sum(e.size for e in replays) + sum(e.chunk.extent.size for e in self.span.chunks)


@dataclass(frozen=True)
class TableState:
    """Where a table stands in a sink, and how it is to look there."""

    table_log: TableLog
    layout: Layout
    watermark: Watermark | None  # as the sink has it
    receipt: Watermark | None = None  # as a job last saw it
    # Those that it has had in clear, where its watermark is too old to list them.
    former_columns: frozenset[str] = frozenset()

    @property
    def base(self) -> Base:
        assert self.table_log.base, "the table is not ready"
        return self.table_log.base

    @property
    def start(self) -> Position:
        """Where the changes begin that the table lacks."""
        mark = self.of_this_log(self.watermark)
        return mark.position if mark else self.table_log.floor.end

    def of_this_log(self, mark: Watermark | None) -> Watermark | None:
        """Positions of a pipeline that was dropped and made again mean nothing in this log."""
        return mark if mark and mark.log_id == self.table_log.log.identity.id else None

    def plan(self, action: Action, span: Span, unbroken_since: Position | None = None) -> Plan:
        """A commit up to the span's end. By default, it keeps the watermark's `unbroken_since`."""
        log, base, mark = self.table_log.log, self.table_log.base, self.watermark
        since = unbroken_since or (mark.unbroken_since if mark else UNKNOWN)
        watermark = Watermark(
            log.identity.id, owner(log), self.table_log.name, span.end, since, 1, self.layout
        )
        if mark:
            watermark = replace(
                watermark,
                commit=mark.commit + 1,
                latest=mark.latest,
                column_versions=mark.column_versions,
                gaps=mark.gaps,
            )
        if base and base.snapshot_position == since:
            watermark = replace(watermark, column_versions=self.column_versions())
        if cdc_columns.SYNCED_AT in self.layout.attnums:  # later than any that a reader has seen
            seen = (each.latest + _INSTANT for each in (mark, self.receipt) if each and each.latest)
            watermark = replace(watermark, latest=max([datetime.now(UTC), *seen]))
        return Plan(action, self.table_log, mark, watermark, span)

    def column_versions(self) -> dict[str, str]:
        """Of an append-only table: a digest per attnum, which DDL on that column changes."""
        definition = self.table_log.definition
        if not definition.append_only or self.layout.changelog:
            return {}
        columns = {column.attnum: column for column in definition.mirrored}
        return {TABLE_VERSION: str(definition.relation)} | {
            str(f.attnum): serialization.digest(
                [c.version, c.type_versions, f.type, f.hashed, f.rounded, f.currency]
            )[:8]
            for f in self.layout.source_fields
            if (c := columns.get(f.attnum))
        }


def in_place(action: Action, table_log: TableLog, mark: Watermark, **changes: Any) -> Plan:
    """A commit that leaves the table at its position, with these changes to its watermark."""
    watermark = replace(mark, commit=mark.commit + 1, format=FORMAT, **changes)
    return Plan(action, table_log, mark, watermark, Span(mark.position, mark.position))


def owner(log: Log) -> str:
    """What a pipeline keeps when it is dropped and made again, so that it knows its own tables."""
    return serialization.digest([log.identity.pipeline, log.store.uri])
