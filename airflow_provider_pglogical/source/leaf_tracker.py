"""What happens to one table's partitions in one window."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import LeafEvent, LeafEventKind, Truncation
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.protocol.messages import to_datetime
from airflow_provider_pglogical.source.evolution import LeafChange


class CatalogReading(NamedTuple):
    """When a capture read the catalog, and what it can make of the partitions that it saw."""

    read_at: LSN  # WAL had not passed this
    removed_by: LSN  # the leaves that it lacks had left before this
    time: datetime
    knows_leaves: Callable[[str], bool]  # whether a table's base tells its partitions apart


@dataclass
class LeafTracker:
    """A table's leaf events in the making, and those of earlier segments that still matter."""

    start: Position
    reading: CatalogReading
    last: dict[int, LeafEvent]  # of each leaf, apart from truncations
    _noticed: dict[int, LeafEvent] = field(default_factory=dict)
    _truncations: list[LeafEvent] = field(default_factory=list)

    def note(self, change: LeafChange, before: int | None = None) -> None:
        """By default, it happened before the catalog was read."""
        kind: LeafEventKind
        kind, leaf, reason = change
        if before is None:
            before = self.reading.removed_by if kind == "removal" else self.reading.read_at
        if last := self.last.get(leaf.oid):
            before = max(before, last.latest.lsn)
        if first := self._noticed.get(leaf.oid):
            kind, reason = first.kind, first.reason
        bound = self.start.at(max(before, self.start.lsn + 1))
        self._noticed[leaf.oid] = self.last[leaf.oid] = LeafEvent(
            kind, leaf.oid, leaf.name, self.start, bound, self.reading.time, reason
        )

    def note_truncation(self, oid: int, name: str, truncation: Truncation) -> None:
        after, before = (self.start.at(truncation.commit_lsn + step) for step in (0, 1))
        time, reason = to_datetime(truncation.commit_time), f"partition {name} was truncated"
        self._truncations.append(
            LeafEvent("truncation", oid, name, after, before, time, reason, truncation)
        )

    def in_doubt(self, oid: int) -> LeafEvent | None:
        """The event, if any, by which this window's changes to a leaf may be of no use."""
        last = self.last.get(oid)
        return last if last and last.latest > self.start else None

    @property
    def leaving(self) -> list[LeafEvent]:
        """The leaves that are gone from the catalog, and may still have changes in this window."""
        return [e for e in self.last.values() if e.kind == "removal" and e.latest > self.start]

    @property
    def events(self) -> tuple[LeafEvent, ...]:
        return (
            *self._noticed.values(),
            *sorted(self._truncations, key=lambda event: event.earliest),
        )

    def breaks(self, definition: Definition) -> tuple[LeafEvent, ...]:
        """For `TableEntry.leaf_breaks`."""
        last, present = self.last, {leaf.oid for leaf in definition.leaves}
        removals = (event for event in last.values() if event.kind == "removal")
        latest = max(removals, key=lambda event: event.latest, default=None)
        kept = [latest, *self.leaving]
        return tuple(event for event in last.values() if event.leaf in present or event in kept)
