"""A partitioned table's rows at one position, from its bases and the changes since.

Partitions may have been copied at different times, and a key may have moved between them meanwhile.
So each copy is folded with the changes to its own leaves only, and the table is the union.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from airflow_provider_pglogical.log.formats import Base, BasePart, LeafEvent, Truncation
from airflow_provider_pglogical.log.table_log import LoggedChunk, Span, TableLog
from airflow_provider_pglogical.protocol.lsn import Position


class Replay(NamedTuple):
    """Some leaves' rows: these parts, after the changes of a span that starts at them."""

    base: Base
    span: Span

    @property
    def size(self) -> int:
        return self.base.size + sum(logged.chunk.extent.size for logged in self.span.chunks)


class Leaves:
    """What the log knows of each of a table's partitions at one position."""

    def __init__(self, table_log: TableLog, at: Position) -> None:
        base = table_log.base
        assert base and base.leaves is not None
        self._base, self.held = base, table_log.held_leaves(at)
        copies = {id(each.base): each.base for each in self.held.values()}.values()
        self._span = table_log.span(min(each.position for each in (base, *copies)), at)
        self._parts: dict[int | None, list[BasePart]] = defaultdict(list)
        for copy in copies:
            for part in copy.parts:
                if part.leaf in self.held and self.held[part.leaf].base is copy:
                    self._parts[part.leaf].append(part)
        self._chunks: dict[int | None, list[LoggedChunk]] = defaultdict(list)
        for chunk in self._span.chunks:
            self._chunks[chunk.chunk.leaf].append(chunk)
        self._truncated: dict[int, Truncation] = {}
        self._copy_needed_from: dict[int, Position] = {}
        earlier = (event for event in table_log.entry.leaf_breaks if event.earliest < at)
        for event in sorted([*earlier, *self._span.leaf_events], key=lambda event: event.earliest):
            if event.truncation:
                self._truncated[event.leaf] = event.truncation
            elif event.needs_copy:
                self._copy_needed_from[event.leaf] = event.latest

    def is_known(self, leaf: int) -> bool:
        """False while a leaf waits for its copy."""
        held = self.held.get(leaf)
        if needed := self._copy_needed_from.get(leaf):
            return held is not None and held.snapshot_position >= needed
        return held is not None or leaf not in self._base.lacks

    def replays(self, leaves: Collection[int]) -> list[Replay]:
        """The rows of these leaves, in as few replays as can be folded each by itself."""
        groups: dict[tuple[Position, Truncation | None], list[int]] = defaultdict(list)
        for leaf in sorted(leaves):
            start = (self.held[leaf].base if leaf in self.held else self._base).position
            truncation = self._truncated.get(leaf)
            if truncation and truncation.commit_lsn < start.lsn:
                truncation = None
            groups[start, truncation].append(leaf)
        replays = [self._replay(*key, members) for key, members in groups.items()]
        changed = [each for each in replays if each.span.chunks]
        still = tuple(part for each in replays if not each.span.chunks for part in each.base.parts)
        at = self._span.end
        return changed + ([Replay(replace(self._base, parts=still), Span(at, at))] if still else [])

    def _replay(self, start: Position, truncation: Truncation | None, leaves: list[int]) -> Replay:
        chunks = tuple(chunk for leaf in leaves for chunk in self._chunks[leaf])
        truncations = (*self._span.truncations, *filter(None, [truncation]))
        span = Span(start, self._span.end, chunks, truncations).starting_at(start)
        parts = () if span.truncations else (p for leaf in leaves for p in self._parts[leaf])
        return Replay(replace(self._base, position=start, parts=tuple(parts)), span)


def attached_before(table_log: TableLog, events: Sequence[LeafEvent]) -> set[int]:
    """The table's leaves before its latest events. Any that was created since has no rows yet."""
    leaves = {leaf.oid for leaf in table_log.definition.leaves}
    for event in reversed(events):
        (leaves.discard if event.kind == "arrival" else leaves.add)(event.leaf)
    return leaves


def whole_table(table_log: TableLog, at: Position) -> list[Replay]:
    """The table's rows at a position where it is `settled`. The largest replay comes first."""
    base = table_log.base
    assert base
    if base.leaves is None:
        return [Replay(base, table_log.span(base.position, at))]
    replays = Leaves(table_log, at).replays([leaf.oid for leaf in table_log.definition.leaves])
    replays.sort(key=lambda each: -each.size)
    return replays or [Replay(replace(base, parts=()), Span(at, at))]
