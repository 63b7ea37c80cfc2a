"""Go through the log's data files, to search them for some rows or to write them without those."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_pglogical.kernel.erasure import logged
from airflow_provider_pglogical.kernel.erasure.sieve import Sieve, Trace, TraceKind
from airflow_provider_pglogical.log import bases, data_files, erasures, retention
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.erasures import Epochs, Subject
from airflow_provider_pglogical.log.formats import Base, BasePart, Extent
from airflow_provider_pglogical.log.indexing import StoredManifest
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.store import SCRATCH
from airflow_provider_pglogical.log.table_log import LoggedChunk
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.threads import side_by_side

_AT_ONCE = 4
_ByTable = dict[str, list[StoredManifest]]


class _Stream(NamedTuple):
    """One stream of a data file, and how it is read."""

    extent: Extent
    read: logged.Reading
    dialect: Dialect | None = None
    segment: int = 0


class LogFiles:
    """What the log has stored as of its present head."""

    def __init__(self, log: Log) -> None:
        self._log, self.head, self.floor = log, log.head(), log.stored(log.floor())
        # A merged segment's changes are stored twice, for as long as its originals are kept.
        self._copies = list(log.between(self.floor.number, self.head.number, twice=True))
        merged = {number for each in self._copies if each.merged for number in each.numbers}
        self._segments = [e for e in self._copies if e.merged or e.number not in merged]
        self._bases = bases.current(log)
        self.damaged: set[str] = set()  # files that could not be searched

    @cached_property
    def changing(self) -> _ByTable:
        """The segments that have changes to each table, oldest first."""
        return self._by_table(self._segments)

    @property
    def epochs(self) -> Epochs:
        later = [each for each in self._segments if each.end.epoch > self.floor.end.epoch]
        openings = {each.end.epoch: each.captured_at for each in reversed(later)}
        return Epochs(self.floor.end, self.floor.reached, tuple(sorted(openings.values())))

    def definitions(self, name: str) -> list[tuple[Definition, Position]]:
        """Those that a table has had, oldest first, each with the end of its last changes."""
        segments = self.changing.get(name, [])
        last = {each.changes[name].definition: each for each in segments}
        found = [(self._log.definition(each, digest), each.end) for digest, each in last.items()]
        found += [(e.definition, e.position) for e in self._bases if e.definition.name == name]
        found.sort(key=lambda each: each[1])
        entry = self.head.entry(name)
        return found + ([(entry.definition, self.head.end)] if entry else [])

    def traces(self, sieve: Sieve) -> list[Trace]:
        parts = (
            _Stream(part.extent, _reading(base, sieve.subject))
            for base in self._bases
            for part in base.parts
            if _may_have(base, part, sieve)
        )
        streams = [*parts, *self._chunks(sieve, self.changing)]
        found = side_by_side(partial(self._traces, sieve), streams, _AT_ONCE)
        prepared = (self._traces(sieve, each) for each in self._prepared(sieve, self._copies))
        return [trace for each in (*found, *prepared) for trace in each]

    def undecided(self, sieve: Sieve) -> bool:
        """Whether a prepared transaction that may yet commit has one of these rows."""
        streams = self._prepared(sieve, [self._log.stored(self.head.number)])
        return any(self._traces(sieve, each) for each in streams)

    def rewrite(self, sieves: Sequence[Sieve]) -> None:
        """Every step can be cut short and repeated."""
        for base in self._bases:
            self._rewrite_base(base, sieves)
        bases.update_index(self._log)
        copies = self._by_table(self._copies)
        for sieve in sieves:
            earlier = [each for each in self._copies if each.end <= sieve.subject.end]
            by_file = defaultdict(list)
            for stream in self._chunks(sieve, copies):
                by_file[stream.extent.file].append(stream)
            list(side_by_side(partial(self._rewrite, sieve), by_file.values(), _AT_ONCE))
            for stream in self._prepared(sieve, earlier):
                self._rewrite(sieve, [stream])

    def _by_table(self, segments: Sequence[StoredManifest]) -> _ByTable:
        by_table = defaultdict(list)
        for segment in (each for each in segments if each.number > self.floor.number):
            for name in segment.changes:
                by_table[name].append(segment)
        return dict(by_table)

    def _traces(self, sieve: Sieve, stream: _Stream) -> list[Trace]:
        try:
            batch = data_files.read(self._log.store, stream.extent)
        except DamagedError:
            if self._log.store.get(stream.extent.file, length=1):  # or else it was pruned
                self.damaged.add(stream.extent.file)
            return []
        return [trace for _, trace in stream.read(sieve, batch)]

    def _chunks(self, sieve: Sieve, segments: _ByTable) -> Iterator[_Stream]:
        for name in sieve.subject.tables:
            for segment in segments.get(name, ()):
                assert segment.agreement
                changes, dialect = segment.changes[name], segment.agreement.dialect
                table = self._log.definition(segment, changes.definition)
                for chunk in changes.chunks:
                    own = LoggedChunk(chunk, dialect, table)
                    read = partial(logged.in_chunk, own, segment.end.epoch)
                    yield _Stream(chunk.extent, read, dialect, segment.number)

    def _prepared(self, sieve: Sieve, segments: Sequence[StoredManifest]) -> Iterator[_Stream]:
        """They must be read in this order."""
        carried = {each.extents: segment for segment in segments for each in segment.prepared}
        tables = [table for name in sieve.subject.tables for table, _ in self.definitions(name)]
        for extents, segment in carried.items():
            assert segment.agreement
            read = partial(logged.in_prepared, segment.agreement.dialect, tables[::-1], {})
            yield from (_Stream(extent, read, segment=segment.number) for extent in extents)

    def _rewrite(self, sieve: Sieve, streams: Sequence[_Stream]) -> None:
        changes: dict[Extent, data_files.Change] = {
            each.extent: partial(logged.without_erased, each.read, sieve, each.dialect)
            for each in streams
        }
        last = max(each.segment for each in streams)
        if data_files.rewrite(self._log.store, changes) and last < self._log.floor():
            self._log.store.delete([streams[0].extent.file])  # it was pruned meanwhile

    def _rewrite_base(self, base: Base, sieves: Sequence[Sieve]) -> None:
        def rewritten(part: BasePart) -> BasePart:
            def change(sieve: Sieve, rows: pa.RecordBatch) -> pa.RecordBatch:
                nonlocal part
                rows = logged.without_erased(_reading(base, sieve.subject), sieve, None, rows)
                part = logged.described_again(part, base.definition, rows)
                return rows

            for sieve in sieves:
                if _may_have(base, part, sieve):
                    data_files.rewrite(self._log.store, {part.extent: partial(change, sieve)})
            return part

        parts = tuple(side_by_side(rewritten, base.parts, _AT_ONCE))
        if parts != base.parts:
            bases.amend(self._log, replace(base, parts=parts))


def delete_leftovers(log: Log, tables: Collection[str], end: Position, before: datetime) -> None:
    """Delete what dead or outdated tasks have written, which may have any of these tables' rows."""

    def is_outdated(attempt: Attempt) -> bool:
        is_fresh = attempt.is_snapshot and attempt.position and attempt.position >= end
        return attempt.merges or (attempt.table in tables and not is_fresh)

    retention.sweep(log, is_outdated)
    of_jobs = {p: at for p, at in log.list("jobs").items() if p.endswith((".rows", "result.json"))}
    log.store.delete(path for path, at in (of_jobs | log.list(SCRATCH)).items() if at < before)


def _may_have(base: Base, part: BasePart, sieve: Sieve) -> bool:
    is_named = base.definition.name in sieve.subject.tables
    return is_named and logged.may_have(sieve, base.definition, part)


def _reading(base: Base, subject: Subject) -> logged.Reading:
    """A base that was read from the source after the subject's end has none of its rows."""
    kind: TraceKind = "state" if base.snapshot_position < subject.end else "version"
    return partial(logged.in_part, base.definition, erasures.before(base.position), kind)
