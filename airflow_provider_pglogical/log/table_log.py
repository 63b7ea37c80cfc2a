"""One table's view of the log."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import (
    Base,
    Chunk,
    LeafEvent,
    Manifest,
    TableEntry,
    Truncation,
)
from airflow_provider_pglogical.log.indexing import StoredManifest
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.lsn import Position


class LoggedChunk(NamedTuple):
    """A chunk, with what its segment knows about it."""

    chunk: Chunk
    dialect: Dialect
    definition: Definition


@dataclass(frozen=True)
class Span:
    """A table's changes from `start` to `end`. The outer chunks may reach beyond these."""

    start: Position
    end: Position
    chunks: tuple[LoggedChunk, ...] = ()
    truncations: tuple[Truncation, ...] = ()  # of the whole table
    leaf_events: tuple[LeafEvent, ...] = ()  # oldest first; each counts as lying at its `earliest`

    def __bool__(self) -> bool:
        return bool(self.chunks or self.truncations or self.leaf_events)

    def starting_at(self, start: Position) -> "Span":
        chunks = tuple(each for each in self.chunks if each.chunk.last_lsn >= start.lsn)
        truncations = tuple(each for each in self.truncations if each.commit_lsn >= start.lsn)
        events = tuple(event for event in self.leaf_events if event.earliest >= start)
        return Span(start, self.end, chunks, truncations, events)

    @property
    def replaced_rows(self) -> int:
        """How many updates and deletes its chunks have, of those that begin within it."""
        own = (each.chunk for each in self.chunks if each.chunk.first_lsn >= self.start.lsn)
        return sum(chunk.updates + chunk.deletes for chunk in own)

    @property
    def first(self) -> Position:
        """Where its first change lies, or else its end."""
        lsns = [c.chunk.first_lsn for c in self.chunks] + [t.commit_lsn for t in self.truncations]
        lsns += [event.earliest.lsn for event in self.leaf_events]
        return max(self.start, self.start.at(min(lsns))) if lsns else self.end


class HeldLeaf(NamedTuple):
    """The base that holds a partition, and when the partition was read from the source."""

    base: Base
    snapshot_position: Position


@dataclass(frozen=True)
class TableLog:
    """What the log has of one table as of one head: its bases, its breaks and its changes."""

    log: Log
    head: Manifest
    floor: Manifest
    name: str
    newest_base: Base | None
    partial_bases: tuple[Base, ...] = ()

    @property
    def entry(self) -> TableEntry:
        entry = self.head.entry(self.name)
        assert entry
        return entry

    @property
    def stored_bases(self) -> list[Base]:
        """Its newest base and its partial ones, whether they can be used or not."""
        return [*filter(None, [self.newest_base]), *self.partial_bases]

    @property
    def departed(self) -> bool:
        """Whether it was dropped or renamed. Some modes still have its last changes to apply."""
        return self.name in self.head.departed

    @property
    def definition(self) -> Definition:
        definition = self.entry.definition
        return replace(definition, problem=None, misfit=None) if self.departed else definition

    @property
    def needs_snapshot(self) -> bool:
        """Whether it lacks a base from which the kept changes lead to its present rows."""
        base, omission = self.newest_base, self.entry.last_omission
        return not (
            base
            and self.unbroken_since(base.snapshot_position, base.snapshot_digest)
            and not (omission and omission.latest > base.snapshot_position)
            and self.kept_since(base.position)
        )

    def unbroken_since(self, snapshot_position: Position, digest: str) -> bool:
        """Whether the log names every row that changed since a snapshot saw this definition."""
        last = self.entry.last_break
        return snapshot_position >= last.earliest and (
            snapshot_position >= last.latest or digest == last.definition_digest
        )

    @property
    def why_waiting(self) -> str:
        """For people: what a table that is not whole waits for."""
        last, omission = self.entry.last_break, self.entry.last_omission
        if self.base is None:
            last = omission if omission and omission.earliest > last.latest else last
            return f"It needs a {'new ' if self.newest_base else ''}base, since {last.reason}."
        if not self.lacking_leaves:
            return "It needs another capture, since a partition has just left."
        cause = next(filter(None, self.lacking_leaves.values()), None)
        since = f", since {cause.reason}" if cause else ""
        return f"It needs a copy of {len(self.lacking_leaves)} of its partitions{since}."

    @property
    def base(self) -> Base | None:
        """The base from which the log rebuilds the table, once capture has passed it."""
        base = self.newest_base
        if base is None or self.definition.problem or self.needs_snapshot:
            return None
        return base if base.position <= self.head.end else None

    @cached_property
    def before_gap(self) -> "TableLog | None":
        """If it has had no base since a gap: the table as of that gap, if the log has it whole."""
        before = self._at_end_of(self.newest_base.position.epoch) if self.newest_base else None
        return before if before and before.is_whole else None

    @cached_property
    def continued(self) -> "TableLog | None":
        """If its base `continues` one from before a gap: the table as of that gap, with no base."""
        base = self.base
        return self._at_end_of(base.continues.epoch) if base and base.continues else None

    def _at_end_of(self, epoch: int) -> "TableLog | None":
        """None unless that epoch has ended, and its last segment is kept."""
        if not self.floor.end.epoch <= epoch < self.head.end.epoch:
            return None
        opening = self.log.search(self.head, lambda each: each.end.epoch > epoch, self.floor.number)
        last = self.log.segment(opening.number - 1)
        return replace(self, head=last) if self.name in last.tables else None

    def replaced_rows(self, at: Position) -> int | None:
        """What `Base.replaced_rows` comes to by a position, if the server sent all it counted."""
        if self.base is None or self.base.replaced_rows is None:
            return None
        return self.base.replaced_rows + self.span(self.base.position, at).replaced_rows

    def held_leaves(self, at: Position) -> dict[int, HeldLeaf]:
        """The last copy of each partition that was taken by this position."""
        held: dict[int, HeldLeaf] = {}
        if (whole := self.base) is None or whole.leaves is None:
            return held
        for base in (*(b for b in self.partial_bases if self.kept_since(b.position)), whole):
            for copy in base.leaves or ():
                newest = held.get(copy.leaf) or whole
                if newest.snapshot_position <= copy.snapshot_position <= at:
                    held[copy.leaf] = HeldLeaf(base, copy.snapshot_position)
        return held

    @cached_property
    def lacking_leaves(self) -> dict[int, LeafEvent | None]:
        """The partitions that need a copy beside the base, each with the cause, if there is one."""
        if (base := self.base) is None or base.leaves is None:
            return {}
        held, present = self.held_leaves(self.head.end), self.definition.leaves
        lacking: dict[int, LeafEvent | None] = dict.fromkeys(set(base.lacks) - held.keys())
        for event in (each for each in self.entry.leaf_breaks if each.needs_copy):
            if event.leaf not in held or held[event.leaf].snapshot_position < event.latest:
                lacking[event.leaf] = event
        return {leaf.oid: lacking[leaf.oid] for leaf in present if leaf.oid in lacking}

    @cached_property
    def settled(self) -> Position:
        """The position from which the table is known to consist of its present leaves.

        DDL is not sent, so a mirror that stopped short of this might not equal the source.
        """
        assert self.base
        held = self.held_leaves(self.head.end)
        copies = (held[e.oid].snapshot_position for e in self.definition.leaves if e.oid in held)
        removals = (event.latest for event in self.entry.leaf_breaks if event.kind == "removal")
        return max([self.base.snapshot_position, *copies, *removals])

    @property
    def is_whole(self) -> bool:
        """Whether the log can give all the table's present rows."""
        return self.base is not None and not self.lacking_leaves and self.settled <= self.head.end

    def kept_since(self, start: Position) -> bool:
        """Whether every change from here on is still in the log."""
        pruned = self.floor.link(self.name)
        return pruned is None or pruned.end <= start

    def next_change(self, start: Position) -> Position:
        """The position up to which the table is known to have no change after `start`."""
        if not self.kept_since(start):
            return start
        return max(start, self.next_span(start, self.head.end).first)

    def next_span(self, start: Position, end: Position) -> Span:
        """The first changes in this range, as far as they lie in one epoch."""
        segments = list(self.segments(start, end))
        if not segments:
            return Span(end, end)
        last = next(each for each in segments if each.end.epoch == segments[-1].end.epoch)
        span = self.span(max(start, segments[-1].start), min(end, last.end))
        return span if span or last is segments[0] else self.next_span(last.end, end)

    def span(self, start: Position, end: Position) -> Span:
        """The changes in this range, both of whose ends lie in one epoch."""
        chunks: list[LoggedChunk] = []
        truncations: list[Truncation] = []
        events: list[LeafEvent] = []
        for manifest in reversed(list(self.segments(start, end))):
            assert manifest.agreement
            changes, dialect = manifest.changes[self.name], manifest.agreement.dialect
            definition = self.log.definition(manifest, changes.definition)
            chunks += [
                LoggedChunk(chunk, dialect, definition)
                for chunk in changes.chunks
                if chunk.last_lsn >= start.lsn and chunk.first_lsn < end.lsn
            ]
            truncations += [t for t in changes.truncations if start.lsn <= t.commit_lsn < end.lsn]
            events += [event for event in changes.leaf_events if start <= event.earliest < end]
        return Span(start, end, tuple(chunks), tuple(truncations), tuple(events))

    def segments(self, start: Position, end: Position) -> Iterator[StoredManifest]:
        """The kept segments in this range that change the table, newest first."""
        link, floor = self.head.link(self.name), self.floor.number
        if link and start < end < link.end:
            link = self.log.search(self.head, lambda each: each.end >= end, floor).link(self.name)
        below = self.head.number + 1
        while link and start < min(end, link.end) and link.number > floor:
            manifest = self.log.coarsest(link.number, self.head, below)
            yield manifest
            link, below = manifest.changes[self.name].earlier, manifest.numbers.start


def table_logs(log: Log) -> dict[str, TableLog]:
    # Retention adds bases before it raises the floor, so the floor is read first.
    floor = log.segment(log.floor())
    current, head = bases.current(log), log.head()
    newest = {base.definition.name: base for base in current if not base.partial}
    partial = defaultdict(list)
    for base in (each for each in current if each.partial):
        partial[base.definition.name].append(base)
    return {
        name: TableLog(log, head, floor, name, newest.get(name), tuple(partial[name]))
        for name in head.tables
    }
