"""Between a manifest, which has every table, and its stored form, which has those that changed.

The rest lies in files that successive manifests share: an index, and files of definitions. A
manifest names only files that it wrote itself, or that its predecessor names. So each is named by
an unbroken run of segments, which begins with the one whose number it bears.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, NamedTuple

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import (
    Break,
    Chunk,
    Former,
    LeafEvent,
    Link,
    Manifest,
    Segment,
    TableEntry,
    Truncation,
)
from airflow_provider_pglogical.protocol.lsn import LSN

BLOCK = 256  # segments that are merged at one time; see `merging`
FOLDERS = ("indexes", "definitions")
SHARED_NAME = r"\d{12}-[0-9a-f]{20}\.json"
# About what an index takes: in any case, and compressed for each table.
_INDEX_BYTES, _INDEX_BYTES_PER_TABLE = 1000, 40


@dataclass(frozen=True, slots=True)
class Changes:
    """One table's changes in one segment."""

    definition: str  # its digest
    chunks: tuple[Chunk, ...] = ()
    truncations: tuple[Truncation, ...] = ()
    earlier: Link | None = None
    leaf_events: tuple[LeafEvent, ...] = ()


@dataclass(frozen=True)
class StoredFormer:
    """A `Former`, with the digest of its definition."""

    definition: str
    until: LSN


@dataclass(frozen=True)
class IndexEntry:
    """A `TableEntry` without its changes, and with digests in place of its definitions."""

    definition: str  # its digest
    last_break: Break
    former: tuple[StoredFormer, ...] = ()
    last_loss: Break | None = None
    departed: bool = False
    leaf_breaks: tuple[LeafEvent, ...] = ()
    last_omission: Break | None = None


@dataclass(frozen=True)
class Index:
    """Each table's state and last changes. As amendments, those that differ from an index."""

    states: dict[str, IndexEntry | None] = field(default_factory=dict)  # None if it has left
    links: dict[str, Link | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Definitions:
    """A file of definitions, which manifests share."""

    by_digest: dict[str, Definition]


@dataclass(frozen=True)
class StoredManifest(Segment):
    """A manifest as its file has it, which lists only the tables that changed."""

    changes: dict[str, Changes] = field(default_factory=dict)
    index: str | None = None  # a path
    amendments: Index = field(default_factory=Index)
    amended_bytes: int = 0  # of all amendments to that index, up to these
    definition_files: tuple[str, ...] = ()
    # Its commits are later than this, if it follows windows that were too quiet to be stored.
    began: datetime | None = None
    merged: int = 0  # how many of the segments before it it stands for as well

    @property
    def numbers(self) -> range:
        return range(self.number - self.merged, self.number + 1)


@dataclass(frozen=True)
class MergedBlock:
    """The segments that stand for a block's. It has none if the block was left as it is."""

    segments: tuple[StoredManifest, ...] = ()


def block_of(number: int) -> int:
    """A block is known by its last segment's number."""
    return -(-number // BLOCK) * BLOCK


_NO_AMENDMENTS = len(serialization.dumps(Index()))


class Resolved(NamedTuple):
    """A stored manifest, with the contents of the files that it names."""

    stored: StoredManifest
    indexed: Index
    files: dict[str, dict[str, Definition]]  # oldest first

    @property
    def states(self) -> dict[str, IndexEntry]:
        states = self.indexed.states | self.stored.amendments.states
        return {name: state for name in sorted(states) if (state := states[name])}

    @property
    def definitions(self) -> dict[str, Definition]:
        return {digest: each for file in self.files.values() for digest, each in file.items()}


def expand(resolved: Resolved) -> Manifest:
    stored, definitions = resolved.stored, resolved.definitions
    links = resolved.indexed.links | stored.amendments.links
    manifest = Manifest(**header(stored))
    for name, state in resolved.states.items():
        changes = stored.changes.get(name) or Changes(state.definition, earlier=links.get(name))
        (manifest.departed if state.departed else manifest.tables)[name] = TableEntry(
            definitions[state.definition],
            state.last_break,
            tuple(Former(definitions[each.definition], each.until) for each in state.former),
            changes.chunks,
            changes.truncations,
            changes.earlier,
            state.last_loss,
            changes.leaf_events,
            state.leaf_breaks,
            state.last_omission,
        )
    return manifest


def condense(
    manifest: Manifest, previous: Resolved | None
) -> tuple[StoredManifest, dict[str, Index | Definitions]]:
    """A manifest's stored form, and the new files that must be written before it."""
    previous = previous or Resolved(StoredManifest(**header(manifest)), Index(), {})
    states, used = _states(manifest, previous)
    new_files: dict[str, Index | Definitions] = {}

    def share(folder: str, document: Index | Definitions) -> str:
        path = f"{folder}/{manifest.number:012}-{serialization.digest(document)}.json"
        new_files[path] = document
        return path

    definition_files, unfiled = _file_definitions(used, previous.files)
    if unfiled:
        definition_files.append(share("definitions", Definitions(unfiled)))
    changes = changes_of(manifest, {name: state.definition for name, state in states.items()})
    whole = Index(dict(states), {name: manifest.link(name) for name in states})
    index, amendments = previous.stored.index, _amendments(previous.indexed, whole, changes)
    # Amendments are repeated until they have cost as much as a new index does.
    spent = previous.stored.amended_bytes + len(serialization.dumps(amendments)) - _NO_AMENDMENTS
    if spent > _INDEX_BYTES + _INDEX_BYTES_PER_TABLE * len(states):
        index, amendments, spent = share("indexes", whole), Index(), 0
    stored = StoredManifest(
        **header(manifest),
        changes=changes,
        index=index,
        amendments=amendments,
        amended_bytes=spent,
        definition_files=tuple(definition_files),
    )
    return stored, new_files


def written_by(path: str) -> int:
    """The number of the segment that a shared file was written for."""
    return int(path.partition("/")[2][:12])


def header(segment: Segment) -> dict[str, Any]:
    """The fields that a manifest and its stored form share."""
    return {each.name: getattr(segment, each.name) for each in fields(Segment)}


def changes_of(manifest: Manifest, digests: Mapping[str, str]) -> dict[str, Changes]:
    return {
        name: Changes(
            digests[name], entry.chunks, entry.truncations, entry.earlier, entry.leaf_events
        )
        for name, entry in manifest.entries.items()
        if entry.chunks or entry.truncations or entry.leaf_events
    }


def _states(
    manifest: Manifest, previous: Resolved
) -> tuple[dict[str, IndexEntry], dict[str, Definition]]:
    """Each table's state, and the definitions that these name."""
    before, stored, used = previous.states, previous.definitions, {}

    def digest_of(definition: Definition) -> str:
        old = before.get(definition.name)
        unchanged = old and stored[old.definition] == definition  # far cheaper than a digest
        digest = old.definition if old and unchanged else serialization.digest(definition)
        used[digest] = definition
        return digest

    states = {
        name: IndexEntry(
            digest_of(entry.definition),
            entry.last_break,
            tuple(StoredFormer(digest_of(each.definition), each.until) for each in entry.former),
            entry.last_loss,
            name in manifest.departed,
            entry.leaf_breaks,
            entry.last_omission,
        )
        for name, entry in manifest.entries.items()
    }
    return states, used


def _file_definitions(
    used: Mapping[str, Definition], files: Mapping[str, Mapping[str, Definition]]
) -> tuple[list[str], dict[str, Definition]]:
    """The files that stay, and the definitions for a new one.

    A new file takes over from those that are no larger, so DDL on one table after another leaves a
    reader only a logarithm's worth of files.
    """
    in_use = {path: file.keys() & used.keys() for path, file in files.items()}
    kept = [path for path, digests in in_use.items() if digests]
    unfiled = set(used).difference(*in_use.values())
    while kept and len(in_use[kept[-1]]) <= len(unfiled):
        unfiled |= in_use[kept.pop()]
    return kept, {digest: used[digest] for digest in sorted(unfiled)}


def _amendments(index: Index, whole: Index, changes: Mapping[str, Changes]) -> Index:
    names = sorted(index.states.keys() | whole.states.keys())
    return Index(
        {n: whole.states.get(n) for n in names if whole.states.get(n) != index.states.get(n)},
        {n: to for n, to in whole.links.items() if n not in changes and to != index.links.get(n)},
    )
