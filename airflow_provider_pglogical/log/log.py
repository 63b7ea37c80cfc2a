"""Where the log keeps its documents, and how they are found without listing the segments."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar, cast

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.log import indexing, migrations
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.documents import DamagedError, Documents, damaged
from airflow_provider_pglogical.log.formats import Identity, Manifest, Segment
from airflow_provider_pglogical.log.indexing import Definitions, Index, MergedBlock, StoredManifest
from airflow_provider_pglogical.log.recent import Recent
from airflow_provider_pglogical.log.store import SCRATCH, Store
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.threads import side_by_side

T = TypeVar("T")
IDENTITY, HEAD, AGREEMENT = "log.json", "head.json", "agreement.json"
BASE_INDEX, RELISTED = "indexes/pglogical-bases.json", "indexes/pglogical-relisted.json"
BASES_CHANGED = "indexes/pglogical-bases-changed"
IDENTITY_COPY = "indexes/pglogical-log.json"
# The names that the log gives its files, by folder. Any other file there is someone else's.
_NAMES = {
    "announced": r"[a-z0-9_]+\.json",
    "attempts": r"[0-9a-f]{32}\.json",
    "bases": r"[0-9a-f]{20}/\d{6}(-[0-9A-F]{16}){2}\.json",
    "connect": r"[0-9a-f]{20}\.json",
    "data": r"[0-9a-f]{32}/[0-9a-f]{16}\.arrows",
    "declarations": r"\d{12}\.json",
    "definitions": indexing.SHARED_NAME,
    "erasures": r"index\.json|\d{6,}\.(json|txt)",
    "indexes": indexing.SHARED_NAME,
    "jobs": r"[0-9a-f]{32}/((job|result|instructions)\.json|ready|login-request|logins"
    r"|[0-9a-f]{32}\.rows)",
    "merged": r"\d{12}\.json",
    "members": r"[0-9a-f]{20}/[0-9a-f]{32}\.json",
    "protections": r"(relations|masked)\.json",
    "receipts": r"[a-z0-9_]+\.json",
    "runs": r"[0-9a-f]{20}\.json",
    "segments": r"\d{12}\.json",
    "snapshots": r"[0-9a-f]{32}/(plan|\d+-\d+-\d+)\.json",
    "floor": r"\d{12}",
    SCRATCH: r"pglogical-[0-9a-f]{32}",
}
READS_AT_ONCE = 16
_REMEMBERED = 32  # segments, for which a document that nothing uses stays in memory
_UNMERGED_SECONDS = 60  # for which a block is taken to be still unmerged
_NAMED_BY_SINK = ("announced", "receipts")  # such a name alone does not show that a file is ours


@dataclass(frozen=True)
class Progress:
    """How far capture has come, with a `Segment`'s words."""

    end: Position
    reached: datetime
    captured_at: datetime


@dataclass(frozen=True)
class _Hint:
    number: int
    quiet: Progress | None = None  # a continuous capture has got here since, and found no change


class Log(Documents):
    """A pipeline's durable record of captured windows and bases, as documents in a store.

    It remembers recent documents that never change. The head and the floor are always read afresh.
    """

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._hint = _Hint(0)  # as it was last seen
        self._stored = Recent[int, StoredManifest]()
        self._manifests = Recent[int, Manifest]()
        self._shared = Recent[str, Any]()
        self._merged = Recent[int, MergedBlock]()
        self._unmerged = Recent[int, float]()  # when each block was found to be
        self._aged_at = 0  # a head's number
        self._format_1: set[int] = set()  # segments, whose definitions lie in no shared file
        self._format_1_definitions: dict[str, Definition] = {}

    def list(self, folder: str) -> dict[str, datetime]:
        """The log's own files in one of its folders, with the times they were written."""
        ours = re.compile(f"{folder}/(?:{_NAMES[folder]})")
        return {path: at for path, at in self.store.list(folder).items() if ours.fullmatch(path)}

    def foreign_files(self, sinks: Iterable[str]) -> Sequence[str]:
        """Other people's files that a new log with these sinks would overwrite."""
        by_sink = (f"{folder}/{sink}.json" for sink in sinks for folder in _NAMED_BY_SINK)
        return [path for path in (HEAD, AGREEMENT, *by_sink) if self._is_foreign(path)]

    def delete(self) -> None:
        """Delete the log's own files. Its identity goes last, as the proof that they are ours."""
        self.store.delete([HEAD, AGREEMENT, BASE_INDEX, BASES_CHANGED, RELISTED])
        for folder in _NAMES:
            paths = self.list(folder).keys()
            self.store.delete(
                path for path in paths if not (folder in _NAMED_BY_SINK and self._is_foreign(path))
            )
            for parent in {path.rpartition("/")[0] for path in paths} - {folder}:
                self.store.delete_if_empty(parent)
            self.store.delete_if_empty(folder)
        self.store.delete([IDENTITY, IDENTITY_COPY])

    def _is_foreign(self, path: str) -> bool:
        data = self.store.get(path)
        return data is not None and not re.match(rb'{"format":\d+,"crc32":', data)

    def find_identity(self) -> Identity | None:
        try:
            if identity := self.read(Identity, IDENTITY):
                return identity
            if self.store.get(IDENTITY_COPY) is None:
                return None
            # Another task may have made both since the first look.
            return self.read(Identity, IDENTITY) or self._missing(IDENTITY, self.floor())
        except DamagedError as error:
            if self.identity_copy() is None:
                raise
            raise DamagedError(f"{error} A copy of it is at {IDENTITY_COPY} in the log.") from None

    def identity_copy(self) -> Identity | None:
        return self.read_replaceable(Identity, IDENTITY_COPY)

    def copy_identity(self) -> None:
        """With the copy, `drop` knows what the pipeline created even if `log.json` is lost."""
        if self.identity_copy() != self.identity:
            self.put(IDENTITY_COPY, self.identity)

    @cached_property
    def identity(self) -> Identity:
        return self.find_identity() or self._not_started()

    def find_head(self) -> Manifest | None:
        """The newest segment. The hint may lag, so look beyond it."""
        hint = self._read_hint()
        floor = self.floor()
        head = self.stored(max(hint.number, floor)) if hint else self._find_or_merged(floor)
        find = self._find if hint else self._find_or_merged
        while head and (following := find(head.number + 1)):
            head = following
        return self.segment(head.number) if head else None

    def head(self) -> Manifest:
        return self.find_head() or self._not_started()

    def head_number(self) -> int:
        """In one request. It may lag for a few seconds after a capture has been killed."""
        return hint.number if (hint := self._read_hint()) else self.head().number

    def progress(self, head: Segment) -> Progress:
        """How far the log was known to be complete when `head` was read. It makes no request."""
        quiet = self._hint.quiet if self._hint.number == head.number else None
        if quiet and not clock.in_the_future(quiet.reached):
            return quiet
        return Progress(head.end, head.reached, head.captured_at)

    def note_quiet(self, head: Segment, unstored: Segment) -> None:
        """Say that the window after the head has no changes."""
        reached = max(unstored.reached, self.progress(head).reached)
        quiet = Progress(unstored.end, reached, unstored.captured_at)
        self._put_hint(_Hint(head.number, quiet))

    def _read_hint(self) -> _Hint | None:
        hint = self.read_replaceable(_Hint, HEAD)
        self._see(hint or _Hint(0))
        return hint

    def _put_hint(self, hint: _Hint) -> None:
        self.put(HEAD, hint)
        self._see(hint)

    def _see(self, hint: _Hint) -> None:
        self._hint = hint
        if hint.number >= self._aged_at + _REMEMBERED:
            self._aged_at = hint.number
            for each in (self._stored, self._manifests, self._shared, self._merged, self._unmerged):
                each.age()

    def append(self, manifest: Manifest) -> bool:
        """Make a segment part of the log, unless another capture was first."""
        previous = self._resolve(self.stored(manifest.number - 1)) if manifest.number else None
        stored, shared = indexing.condense(manifest, previous)
        if self._hint.number == manifest.number - 1 and self._hint.quiet:
            stored = replace(stored, began=min(self._hint.quiet.reached, manifest.reached))
        for path, document in shared.items():
            self.put(path, document)
        if not self.create(segment_path(manifest.number), stored):
            return False
        self._stored.put(manifest.number, stored)
        self._put_hint(_Hint(manifest.number))
        return True

    def segment(self, number: int) -> Manifest:
        """A segment with all its tables. To go through many segments, `stored` is far lighter."""
        return self._manifests.get(number) or self._manifests.put(
            number, self.whole(self.stored(number))
        )

    def whole(self, stored: StoredManifest) -> Manifest:
        if stored.number in self._format_1:
            path = segment_path(stored.number)
            return migrations.manifest((self.open(path) or self._missing(path, stored.number)).body)
        return indexing.expand(self._resolve(stored))

    def stored(self, number: int) -> StoredManifest:
        """A segment with only the tables that it changes; or the one that it was merged into."""
        return self._find_or_merged(number) or self._missing(segment_path(number), number)

    def coarsest(self, number: int, head: Segment, below: int) -> StoredManifest:
        """`stored`, but the merged segment wherever there is one with a number `below` this."""
        block = indexing.block_of(number)
        if block + indexing.BLOCK <= head.number:  # no later one is merged
            asked_at = self._unmerged.get(block)
            if asked_at is None or time.monotonic() - asked_at > _UNMERGED_SECONDS:
                merged = self._merged_into(number)
                if merged and merged.number < below:
                    return merged
        if (stored := self.stored(number)).number >= below:
            raise TransientError(f"Segment {number} was merged while it was being read. Retry.")
        return stored

    def before(self, segment: Segment, floor: int) -> StoredManifest:
        """The last segment that ends before this one starts, or else the floor's."""
        stored = self.stored(segment.number - 1)
        while stored.end > segment.start and stored.number > floor:
            if (number := stored.numbers.start - 1) <= floor:
                return self.stored(floor)
            stored = self.stored(number)
        return stored

    def between(self, first: int, last: int, *, twice: bool = False) -> Iterator[StoredManifest]:
        """The segments that have the changes of these numbers, oldest first and not remembered.

        With `twice`, a merged segment comes after those that it stands for, if they still exist.
        """
        for block in range(indexing.block_of(first), last + indexing.BLOCK, indexing.BLOCK):
            numbers = range(max(first, block - indexing.BLOCK + 1), min(last, block) + 1)
            merged = self.read(MergedBlock, merged_path(block)) if 0 < block < last else None
            if not (merged and merged.segments):
                found = {each.number: each for each in self.originals(numbers)}
                yield from (found.get(number) or self.stored(number) for number in numbers)
                continue
            for segment in (each for each in merged.segments if each.number >= first):
                own = range(max(first, segment.numbers.start), segment.number + 1)
                if twice and segment.merged and (first in own or self.has_originals(segment)):
                    yield from self.originals(own)
                yield segment

    def all_stored(self) -> Iterator[StoredManifest]:
        """Every segment whose data files may exist, from the floor's on."""
        return self.between(self.floor(), self.head().number, twice=True)

    def originals(self, numbers: range) -> Sequence[StoredManifest]:
        """Those of these segments that exist as they were captured."""
        found = side_by_side(lambda n: self._stored.get(n) or self._read(n), numbers, READS_AT_ONCE)
        return [each for each in found if each]

    def has_originals(self, segment: StoredManifest) -> bool:
        """Whether any is left of those that a merged segment stands for. The last goes last."""
        return bool(self.store.get(segment_path(segment.number), length=1))

    def merged_blocks(self) -> dict[int, datetime]:
        """In order, each with the time at which it was merged."""
        return {int(path[-17:-5]): at for path, at in sorted(self.list("merged").items())}

    def definition(self, stored: StoredManifest, digest: str) -> Definition:
        """A definition that this manifest names."""
        if stored.number in self._format_1:
            return self._format_1_definitions[digest]
        files = (self._read_shared(Definitions, path, stored) for path in stored.definition_files)
        return next(file.by_digest[digest] for file in files if digest in file.by_digest)

    def rewrite_definitions(self, change: Callable[[Definition], Definition]) -> None:
        """Replace stored definitions. They keep the digests by which manifests name them."""
        for path in self.list("definitions"):
            if file := self.read(Definitions, path):
                new = Definitions({digest: change(e) for digest, e in file.by_digest.items()})
                if new != file:
                    self.put(path, new)
        for number in range(self.floor(), self.head().number + 1):
            if self.stored(number).masked:  # as are all later ones, which format 1 never was
                break
            if number in self._format_1:
                whole = migrations.redefined(self.segment(number), change)
                if whole != self.segment(number):
                    self.put(segment_path(number), whole)
        for remembered in (self._stored, self._manifests, self._shared):
            remembered.clear()

    def floor(self) -> int:
        """The number of the last pruned segment. Its manifest is kept, and so is the very first."""
        return max((int(path[-12:]) for path in self.list("floor")), default=0)

    def raise_floor(self, number: int) -> None:
        self.store.put(f"floor/{number:012}", b"")
        self.store.delete(p for p in self.list("floor") if int(p[-12:]) < number)

    def search(
        self, head: Segment, reached: Callable[[Segment], bool], floor: int | None = None
    ) -> Manifest:
        """The first segment of which `reached` holds, or else the head.

        What is sought is mostly recent, so the search steps back from the head in growing steps.
        A caller that knows a recent `floor` spares it a listing.
        """
        low, high, step = self.floor() if floor is None else floor, head.number, 1
        while low < high:
            probe = max(high - step, (low + high) // 2)
            if self._find_or_merged(probe) is None and probe < (raised := self.floor()):
                low = raised
            elif reached(self.stored(probe)):
                high, step = probe, step * 2
            else:
                low = probe + 1
        return self.segment(high)

    def _find(self, number: int) -> StoredManifest | None:
        stored = self._stored.get(number) or self._read(number)
        return stored and self._stored.put(number, stored)

    def _read(self, number: int) -> StoredManifest | None:
        if (opened := self.open(segment_path(number))) is None:
            return None
        if not migrations.is_format_1(opened.body):
            return serialization.restore(StoredManifest, opened.body)
        stored, definitions = migrations.changes_only(migrations.manifest(opened.body))
        self._format_1_definitions |= definitions
        self._format_1.add(number)
        return stored

    def _find_or_merged(self, number: int) -> StoredManifest | None:
        return self._find(number) or self._merged_into(number)

    def _merged_into(self, number: int) -> StoredManifest | None:
        block = indexing.block_of(number)
        if not (merged := self._merged.get(block) or self.read(MergedBlock, merged_path(block))):
            self._unmerged.put(block, time.monotonic())
            return None
        self._merged.put(block, merged)
        return next((each for each in merged.segments if number <= each.number), None)

    def _resolve(self, stored: StoredManifest) -> indexing.Resolved:
        index = self._read_shared(Index, stored.index, stored) if stored.index else Index()
        files = {
            path: self._read_shared(Definitions, path, stored).by_digest
            for path in stored.definition_files
        }
        return indexing.Resolved(stored, index, files)

    def _read_shared(self, kind: type[T], path: str, named_by: Segment) -> T:
        known = self._shared.get(path) or self.read(kind, path)
        return cast(T, self._shared.put(path, known or self._missing(path, named_by.number)))

    def _missing(self, path: str, number: int) -> Any:
        if number < self.floor():
            raise TransientError(f"Segment {number} was pruned while it was being read. Retry.")
        raise damaged(self.store, path, "missing")

    def _not_started(self) -> Any:
        raise PglogicalError(
            f"There is no log at {self.store.uri} yet. Run CreateSlotOperator or "
            "`airflow pglogical sync FILE` first, or correct log_uri."
        )


def segment_path(number: int) -> str:
    return f"segments/{number:012}.json"


def merged_path(block: int) -> str:
    return f"merged/{block:012}.json"
