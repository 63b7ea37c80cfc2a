"""Where a table's events come from: the log's files, and the rows that a sink has stored."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.kernel import events, matching, records
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Decoder, Part, slices
from airflow_provider_pglogical.kernel.edit import DivergedError
from airflow_provider_pglogical.kernel.matching import Hashes
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.log.replay import Replay
from airflow_provider_pglogical.plan.doubts import Doubt
from airflow_provider_pglogical.plan.plan import Removal

TIMELINE = 0  # the stream of the stored rows, and of the changes to them


class Role(enum.Enum):
    """What a stream is for. Those of rows are each replayed alone, to the rows that remain."""

    CHANGES = enum.auto()  # happen to the stored rows
    ARRIVING = enum.auto()  # rows that enter the table with the last removal
    LEAVING = enum.auto()  # rows that a removal takes, as a sink does not know their partition
    NAMED = enum.auto()  # the changes to be repaired: only their keys leave and arrive
    LOGGED = enum.auto()  # the log's own rows, for a comparison


class Stream(NamedTuple):
    """Files of the log whose events follow one another."""

    role: Role
    parts: Sequence[Part]
    removal: int = -1  # the one that takes its rows, if they are leaving

    @classmethod
    def of(cls, role: Role, replay: Replay, removal: int = -1) -> "Stream":
        base = () if replay.span.truncations else replay.base.parts
        return cls(role, [*base, *slices(replay.span)], removal)


@dataclass(frozen=True)
class Inputs:
    """The events that the log gives for one commit, or for one comparison."""

    decoder: Decoder
    streams: Sequence[Stream]
    identity: Sequence[int]  # the attnums that tell rows apart: the key's, or without one, all
    removals: Sequence[Removal] = ()  # oldest first
    # Sets of attnums by which rows find their counterparts, tried in turn. Each is in the first.
    pairing: Sequence[Sequence[int]] = ()
    incomplete: bool = False  # changes may be missing, so those that cannot be read are left out
    names_later_changes: bool = False  # the changes to be repaired come after the base
    doubts: Sequence[Doubt] = ()
    # For work that fits one task: the parts that it has read, so that both passes share them.
    decoded: dict[tuple[int, Part], list[Columns]] | None = None

    @property
    def keyed(self) -> bool:
        return bool(self.decoder.layout.key)

    @property
    def parts(self) -> list[tuple[int, Part]]:
        """Each with the number of its stream."""
        return [(n, part) for n, stream in enumerate(self.streams) for part in stream.parts]

    @property
    def size(self) -> int:
        return sum(part.extent.size for _, part in self.parts)

    @cached_property
    def origin_filtered(self) -> bool:
        """Whether changes were left out by their origin, so even an insert's key may have a row."""
        return any(isinstance(p, ChunkSlice) and p.dialect.local_only for _, p in self.parts)

    def numbers(self, role: Role) -> list[int]:
        return [number for number, stream in enumerate(self.streams) if stream.role is role]

    def hashes(self, columns: Columns, size: int) -> Hashes:
        """Events that may have to do with one another have the same one."""
        names = records.of(self.pairing[-1] if self.pairing else self.identity)
        return matching.hashes(columns, names, size, as_key=self.keyed)

    def read(
        self, stream: int, part: Part, skip: Callable[[str], None], *, keys_only: bool = False
    ) -> list[Columns]:
        """A part's events. `skip` is told why a part is left out."""
        try:
            if self.decoded is None:
                return list(self._events(stream, part, keys_only))
            if (stream, part) not in self.decoded:
                self.decoded[stream, part] = list(self._events(stream, part, keys_only=False))
            return self.decoded[stream, part]
        except PglogicalError as error:
            has_remedy = isinstance(error, TransientError | DivergedError)
            if stream != TIMELINE or not self.incomplete or has_remedy:
                raise
            skip(str(error))
            return []

    def _events(self, stream: int, part: Part, keys_only: bool) -> Iterator[Columns]:
        decoder = replace(self.decoder, keys_only=keys_only)
        if self.streams[stream].role in (Role.LEAVING, Role.NAMED):
            decoder = replace(decoder, layout=decoder.layout.identifying)
        for columns in decoder.decode(part):
            size = len(columns[events.ORDINAL])
            columns[events.STREAM] = pa.array(np.full(size, stream, np.int32))
            if self.incomplete and isinstance(part, ChunkSlice):
                columns[events.LEAF] = pa.repeat(part.chunk.leaf or 0, size)
            if stream == TIMELINE and self.removals and isinstance(part, ChunkSlice):
                if self.removals[-1].operation == "missing":  # an earlier epoch's may be higher
                    lsns = columns[events.LSN].to_numpy().clip(max=self.removals[-1].lsn)
                    columns[events.LSN] = pa.array(lsns)
                columns[events.REMOVAL] = self._next_removals(columns, part.chunk.leaf)
            yield columns

    def _next_removals(self, columns: Columns, leaf: int | None) -> pa.Array:
        """For each change, the first later removal that takes its leaf's rows."""
        lsns, ordinals = (columns[name].to_numpy() for name in (events.LSN, events.ORDINAL))
        removals = self.removals
        passed = np.searchsorted([r.ordinal for r in removals if r.ordinal is not None], ordinals)
        passed += np.searchsorted([int(r.lsn) for r in removals if r.ordinal is None], lsns)
        own = [n for n, each in enumerate(removals) if each.leaves is None or leaf in each.leaves]
        return pa.array(np.array([*own, -1], np.int32)[np.searchsorted(own, passed)])
