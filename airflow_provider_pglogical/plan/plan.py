"""One step of one table in one sink: what is asked for, and what the planner decides."""

import enum
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log.formats import Base, Break, Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.replay import Replay
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.protocol.lsn import Position

TABLE_VERSION = "0"  # among `Watermark.column_versions`


@dataclass(frozen=True)
class Goal:
    """What a job wants of a table."""

    end: Position  # how far to go; a table always starts from its own watermark
    repair: tuple[Position, Position] | None = None  # the range whose keys are to be set right
    reload: str | None = None  # why the whole table is to be written again, if it is


@dataclass(frozen=True)
class TableState:
    """Where a table stands in a sink, and how it is to look there."""

    table_log: TableLog
    layout: Layout
    watermark: Watermark | None  # as the sink has it
    receipt: Watermark | None = None  # as a job last saw it
    # Those that it has had in clear, where its watermark is too old to list them.
    former_columns: frozenset[str] = frozenset()

    def of_this_log(self, mark: Watermark | None) -> Watermark | None:
        """Positions of a pipeline that was dropped and made again mean nothing in this log."""
        return mark if mark and mark.log_id == self.table_log.log.identity.id else None

    def next_watermark(self, position: Position, unbroken_since: Position) -> Watermark:
        log, commit = self.table_log.log, self.watermark.commit + 1 if self.watermark else 1
        base, versions = (
            self.table_log.base,
            self.watermark.column_versions if self.watermark else {},
        )
        if base and base.snapshot_position == unbroken_since:
            versions = self.column_versions()
        return Watermark(
            log.identity.id,
            owner(log),
            self.table_log.name,
            position,
            unbroken_since,
            commit,
            self.layout,
            column_versions=versions,
        )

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


class Action(enum.Enum):
    """What a commit does to a sink's table."""

    LOAD = "load"  # replace all rows, by the base and the changes since
    MERGE = "merge"  # apply the changes after the watermark
    REPAIR = "repair"  # set the keys that a past range touched to their state at the watermark
    APPEND = "append"  # add a row per change to a changelog
    TRACK = "track"  # apply the changes after the watermark, beside the stored rows that they end
    RESHAPE = "reshape"  # give the stored rows a new layout
    REDACT = "redact"  # hash or remove the values of protected columns in a changelog's rows
    ERASE = "erase"  # delete the earlier versions of a lake table, which have such values
    CONVERT = "convert"  # put the nearest values where formats 1 and 2 left NULL for rescued ones


class Removal(NamedTuple):
    """Something that takes away all rows of a table, or of some of its leaves."""

    operation: str  # truncate, purge or missing
    lsn: int
    time: datetime
    ordinal: int | None = None  # among a transaction's changes; or else it follows all up to `lsn`
    leaves: frozenset[int] | None = None
    members: tuple[Replay, ...] = ()  # the rows that those leaves had at the watermark


@dataclass(frozen=True)
class Plan:
    """One commit, which takes a table from the watermark `previous` to `watermark`."""

    action: Action
    table_log: TableLog
    previous: Watermark | None
    watermark: Watermark
    span: Span  # the changes to apply; for a repair, those that name the keys
    reason: str | None = None  # why a load or a reconciliation is needed
    gap: Break | None = None  # what a changelog is to get a gap row for
    # Of a load: the rows that `span` starts from.
    stored: Base | None = None
    # Partitions that `span` leaves out: the rows that some had before, and that some have after.
    leaving: tuple[Replay, ...] = ()
    arriving: tuple[Replay, ...] = ()
    # The rest is for tables with stamps. To reconcile is to end rows as `missing`, and to put
    # `arriving` in their place at the same moment, so that only the differences are written.
    removals: tuple[Removal, ...] = ()  # oldest first
    time: datetime | None = None  # of the rows of a load
    incomplete: bool = (
        False  # some changes may be missing, so those that cannot be read are left out
    )
    stored_layout: Layout | None = None  # if all rows are written again: how they are stored now
    # Of an append-only table that keeps its archived rows: `modes.append_only.pairing`. A load then
    # also has `stored_layout`, and the changes that the stored rows lack.
    pairing: tuple[tuple[int, ...], ...] = ()
    unapplied: tuple[Span, ...] = ()

    @property
    def size(self) -> int:
        """How much of the log it reads, in bytes, uncompressed."""
        stored = self.stored.size if self.stored else 0
        stored += sum(replay_.size for replay_ in (*self.leaving, *self.arriving))
        return stored + sum(logged.chunk.extent.size for logged in self.span.chunks)


def owner(log: Log) -> str:
    """What a pipeline keeps when it is dropped and made again, so that it knows its own tables."""
    return serialization.digest([log.identity.pipeline, log.store.uri])
