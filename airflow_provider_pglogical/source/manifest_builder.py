"""Work out each table's entry in a new manifest: its changes, and whether they can be followed."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import (
    Break,
    BreakKind,
    Chunk,
    Former,
    Link,
    Manifest,
    TableEntry,
    Truncation,
)
from airflow_provider_pglogical.protocol import arrays, pglogical
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.framer import Framer, Piece
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.protocol.pglogical import PgLogicalDialect
from airflow_provider_pglogical.source import evolution, value_checks
from airflow_provider_pglogical.source.evolution import LeafChange
from airflow_provider_pglogical.source.leaf_tracker import CatalogReading, LeafTracker

_OTHER_IDENTITY = "its replica identity changed for a time"


@dataclass
class _Table:
    """A table's entry in the making."""

    definition: Definition
    old: Definition | None
    leaves: LeafTracker
    former: list[Former] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    truncated: dict[Truncation, set[int]] = field(default_factory=dict)  # with the relations named
    last_break: Break | None = None
    earlier: Link | None = None
    last_loss: Break | None = None
    last_omission: Break | None = None
    departed_at: LSN | None = None  # what is sent of its relations from here on is not its own

    @property
    def has_new_columns(self) -> bool:
        return any(_columns_differ(each.definition, self.definition) for each in self.former)

    def former_at(self, lsn: int) -> list[Former]:
        return [each for each in self.former if each.until > lsn]

    def versions_at(self, lsn: int) -> list[Definition]:
        """The definitions that a row committed here or later may lie between."""
        return [*(each.definition for each in self.former_at(lsn)), self.definition]


class Origin(NamedTuple):
    """The table that some changes belong to, as far as it is known how it looked then."""

    leaf: int
    versions: list[Definition]  # oldest first
    departed: bool
    all_ddl_seen: bool  # the versions are those before and after the changes


class ManifestBuilder:
    """The tables' entries for one new manifest, built up while its window is read.

    `definitions` were read after the window's end was fixed, as `reading` says. `ignored` are those
    of the departed tables whose changes are not wanted any more.
    """

    def __init__(
        self,
        previous: Manifest,
        definitions: Mapping[str, Definition],
        reading: CatalogReading,
        dialect: Dialect,
        departed: Iterable[str] = (),
        ignored: Container[str] = (),
    ) -> None:
        self._start, self._dialect = previous.end, dialect
        self._reading, self._read_at = reading, reading.read_at
        self._with_changes: set[int | str] = set()
        self._truncated: set[int | str] = set()
        self._strangers: dict[int, tuple[m.Relation, int]] = {}  # each with its last commit
        self._tables = {
            name: self._continue(previous, definition) for name, definition in definitions.items()
        }
        self._departed = {name: self._depart(previous, name, name in ignored) for name in departed}
        # A renamed table's or a detached leaf's OID belongs to its new name, if that is followed.
        self._places: dict[int | str, tuple[_Table, int]] = {
            place: (table, event.leaf)
            for table in self._tables.values()
            for event in table.leaves.leaving
            for place in (event.leaf, event.name)
        }
        self._places |= {
            place: (table, oid)
            for table in (*self._departed.values(), *self._tables.values())
            for place, oid in table.definition.places.items()
            if table.departed_at is None or self._start.lsn < table.departed_at
            if table.definition.name not in ignored
        }
        if previous.agreement and previous.agreement.dialect.local_only and not dialect.local_only:
            self.break_all("changes that have an origin were left out", self._start.lsn - 1)

    def _depart(self, previous: Manifest, name: str, taken_out: bool) -> _Table:
        """A table that is gone, under its last definition, by which its last changes are read."""
        old = previous.entry(name)
        assert old
        table = _Table(old.definition, None, LeafTracker(self._start, self._reading, {}))
        table.last_break, table.earlier = old.last_break, previous.link(name)
        table.former = [each for each in old.former if each.until > self._start.lsn]
        if previous.follows(name):
            reason = "it was taken out" if taken_out else "it was dropped or renamed"
            self._doubt(table, reason, before=self._read_at, kind="departure")
        assert table.last_break
        table.departed_at = table.last_break.latest.lsn
        return table

    def _continue(self, previous: Manifest, definition: Definition) -> _Table:
        old = previous.entry(definition.name)
        breaks = {event.leaf: event for event in old.leaf_breaks} if old else {}
        leaves = LeafTracker(self._start, self._reading, breaks)
        table = _Table(definition, old.definition if old else None, leaves)
        if old is None:
            self._doubt(table, "it joined the pipeline", before=self._read_at, kind="join")
            return table
        table.last_break, table.last_loss = old.last_break, old.last_loss
        table.last_omission, table.earlier = old.last_omission, previous.link(definition.name)
        table.former = [each for each in old.former if each.until > self._start.lsn]
        changes = list(evolution.leaf_changes(old.definition, definition))
        if old.definition.generation == definition.generation and (
            _columns_differ(old.definition, definition)
            or old.definition.oid != definition.oid
            or old.definition.key_objects != definition.key_objects
            or any(change.kind == "removal" for change in changes)
        ):
            table.former.append(Former(old.definition, self._read_at))
        for change in changes:
            self._doubt_leaf(table, change)
        reason = evolution.obstacle(old.definition, definition)
        if reason := reason if previous.follows(definition.name) else "it was gone for a time":
            # New options write no WAL, so on an idle server the old base may lie at `read_at`.
            self._doubt(table, reason, before=max(self._read_at, self._start.lsn + 1))
        return table

    def without_edits(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Leave out append-only tables' updates and deletes, which a DBA's publication may send."""
        for piece in pieces:
            place = self._places.get(piece.described.relation.place) if piece.described else None
            if not (place and place[0].definition.append_only):
                yield piece
                continue
            inserts = arrays.first_bytes(piece.changes["message"]) == m.INSERT
            if inserts.any():
                yield (
                    piece
                    if inserts.all()
                    else piece._replace(changes=piece.changes.filter(inserts))
                )

    def admit(self, piece: Piece) -> bool:
        """Look at what framing alone cannot settle, and say whether the log keeps the piece."""
        if piece.described is None or pglogical.is_queue(piece.described.relation):
            for named, truncation in self._truncations(piece):
                self._truncated.add(named)
                if place := self._places.get(named):
                    place[0].truncated.setdefault(truncation, set()).add(place[1])
            return True
        relation, last_commit = piece.described.relation, piece.changes["commit_lsn"][-1].as_py()
        place = self._places.get(relation.place)
        self._with_changes.add(relation.place)
        if place and (reason := self._fault(*place, relation, piece.changes)):
            self._break_leaf(*place, reason, at=last_commit)
        # pglogical's ids need not be OIDs, but where one is, it shows a name that has misled us.
        if (owner := self._places.get(relation.id)) and owner != place:
            for table, _ in filter(None, (owner, place)):
                self._break(table, "it or its schema had another name for a time", at=last_commit)
        elif place is None and isinstance(relation.place, int):
            self._strangers[relation.id] = relation, last_commit
        return self.follows(relation)

    def follows(self, relation: m.Relation) -> bool:
        place = self._places.get(relation.place)
        return place is not None and not place[0].definition.problem

    def origin(self, relation: m.Relation, commit_lsn: int) -> Origin | None:
        """None unless the log keeps this relation's changes."""
        if not self.follows(relation):
            return None
        table, oid = self._places[relation.place]
        versions, now = table.versions_at(commit_lsn), table.definition
        # pglogical's changes go by name, and so may be those of a table that had this name before.
        for other in (each for each in versions if each.relation != now.relation):
            if relation.id in other.places and relation.id not in now.places:
                return Origin(relation.id, [other], departed=True, all_ddl_seen=False)
        versions = [each for each in versions if each.relation == now.relation]
        known = table.old is not None and table.old.relation == now.relation
        return Origin(oid, versions, table.departed_at is not None, known and oid in now.places)

    def note_unusable(self, relation: m.Relation, reason: str, commit_lsn: int) -> None:
        """Some of this relation's changes, up to that commit, are of no use to a mirror."""
        if place := self._places.get(relation.place):
            self._break_leaf(*place, reason, at=commit_lsn)

    def file(self, relation: m.Relation, chunk: Chunk) -> bool:
        """Enter a stored chunk under its table, if it has one."""
        if (place := self._places.get(relation.place)) is None:
            return False
        table, oid = place
        former, versions = table.former_at(chunk.first_lsn), table.versions_at(chunk.first_lsn)
        attnums = evolution.locate(relation, oid, versions)
        if attnums is None and table.departed_at is None:
            attnums = evolution.locate(relation, oid, [table.definition])
            reason = "its columns changed in a way that the stream leaves in doubt"
            if table.leaves.in_doubt(oid):
                last = max(chunk.last_lsn, former[-1].until - 1 if attnums and former else 0)
                self._break_leaf(table, oid, reason, at=last)
            elif attnums and former:
                self._doubt(table, reason, before=former[-1].until)
            else:
                self._break(table, reason, at=chunk.last_lsn)
        # Under publish_via_partition_root, the leaves' own identities count. See `note_leaves`.
        if attnums and not (
            versions[-1].via_root or _identifies(relation, attnums, versions, chunk)
        ):
            self._break_leaf(table, oid, _OTHER_IDENTITY, at=chunk.last_lsn)
        if attnums and table.definition.column_list and (chunk.inserts or chunk.updates):
            self._note_omission(table, attnums, chunk)
        table.chunks.append(replace(chunk, attnums=attnums, leaf=oid))
        return True

    def _note_omission(self, table: _Table, attnums: tuple[int, ...], chunk: Chunk) -> None:
        """These rows may be older than the column, or only older than its place in the list."""
        for column in (each for each in table.definition.mirrored if each.attnum not in attnums):
            reason = f"rows changed before its new column {column.name!r} was published"
            at = self._start.at(chunk.last_lsn + 1)
            if not table.last_omission or table.last_omission.earliest < at:
                table.last_omission = Break(reason, at, at)
            self.note_loss(table.definition.name, reason, chunk.last_lsn)

    def note_leaves(self, framer: Framer, commit_lsn: int) -> None:
        """Where rows are sent as their root's, the server still describes each leaf."""
        for relation, _ in framer.descriptions:
            table, oid = self._places.get(relation.place, (None, 0))
            if not (table and table.definition.via_root) or oid == table.definition.oid:
                continue
            versions = table.versions_at(self._start.lsn)
            if not (table.definition.append_only or _leaf_identifies(relation, versions)):
                self._break(table, _OTHER_IDENTITY, at=commit_lsn)

    def break_all(self, reason: str, commit_lsn: int) -> None:
        for table in self._tables.values():
            self._break(table, reason, at=commit_lsn)

    def hidden_partitions(self, framer: Framer) -> dict[int, int | None]:
        """Unknown relations that were described but had no changes: theirs came as their root's.

        Each has that root, if it is one of ours. A table is also described for its TRUNCATE, but
        then not together with such a root.
        """
        roots = {t.definition.oid for t in self._tables.values() if t.definition.via_root}
        hidden: dict[int, int | None] = {}
        for relation, previous in framer.descriptions if roots else ():
            if previous in roots:
                hidden[relation.id] = previous
            elif relation.id not in self._truncated:
                hidden.setdefault(relation.id, None)
        known = self._places.keys() | self._with_changes
        return {oid: root for oid, root in hidden.items() if oid not in known}

    def break_via_root(self, commit_lsn: int) -> None:
        for table in self._tables.values():
            if table.definition.via_root:
                self._break(table, "a partition came and went", at=commit_lsn)

    def note_loss(self, name: str, reason: str, commit_lsn: int) -> None:
        """Changes of a table are not in the log, but a mirror needs no new base for that."""
        table, after = self._tables.get(name), self._start.at(commit_lsn + 1)
        if table and not (table.last_loss and table.last_loss.earliest > after):
            table.last_loss = Break(reason, after, after, kind="loss")

    def possible_partitions(self) -> set[int]:
        """Relations that had changes and belong to no table, but look like one's partitions."""
        return {oid for oid, (relation, _) in self._strangers.items() if self._alike(relation)}

    def note_lost_partitions(self, oids: Iterable[int]) -> None:
        for relation, last_commit in sorted(
            map(self._strangers.__getitem__, oids), key=itemgetter(1)
        ):
            name = TableName(relation.schema, relation.table)
            for table in self._alike(relation):
                self.note_loss(table, f"{name} may have been its partition for a time", last_commit)

    def _alike(self, relation: m.Relation) -> list[str]:
        """The partitioned tables that have a relation's columns, or may have had them."""
        names = {attribute.name for attribute in relation.attributes}
        return [
            name
            for name, table in self._tables.items()
            if table.definition.partitioned
            and (table.has_new_columns or names == {c.name for c in table.definition.columns})
        ]

    def entries(self) -> dict[str, TableEntry]:
        return {name: self._entry(table) for name, table in self._tables.items()}

    def departed_entries(self) -> dict[str, TableEntry]:
        return {name: self._entry(table) for name, table in self._departed.items()}

    def _entry(self, table: _Table) -> TableEntry:
        whole, xids = self._sort_truncations(table)
        if table.old and table.old.relation == table.definition.relation:
            by_trigger = isinstance(self._dialect, PgLogicalDialect)
            for change in evolution.unexplained_rewrites(
                table.old, table.definition, xids, by_trigger=by_trigger
            ):
                self._doubt_leaf(table, change)
        for event in table.leaves.events:  # a changelog has no row for what they add or remove
            self.note_loss(table.definition.name, event.reason, event.earliest.lsn)
        assert table.last_break
        return TableEntry(
            table.definition,
            table.last_break,
            tuple(table.former),
            tuple(table.chunks),
            tuple(whole),
            table.earlier,
            table.last_loss,
            table.leaves.events,
            table.leaves.breaks(table.definition),
            table.last_omission,
        )

    def _sort_truncations(self, table: _Table) -> tuple[list[Truncation], dict[int, set[int]]]:
        """Note those of some partitions. Return those of the whole table, and each leaf's xids."""
        leaves = {leaf.oid: leaf.name for leaf in table.definition.leaves}
        leaves |= {event.leaf: event.name for event in table.leaves.leaving}
        whole, xids = [], defaultdict(set)
        for truncation, named in table.truncated.items():
            emptied = leaves.keys() if table.definition.oid in named else named
            for oid in emptied:
                xids[oid].add(truncation.xid)
            if emptied >= leaves.keys():
                whole.append(truncation)
            elif self._tracks_leaves(table):
                for oid in sorted(named):
                    table.leaves.note_truncation(oid, leaves[oid], truncation)
            else:
                self._break(table, "a partition was truncated", at=truncation.commit_lsn)
        return whole, xids

    def _tracks_leaves(self, table: _Table) -> bool:
        """Whether the log can tell the rows of each of a table's partitions."""
        return (
            table.definition.partitioned
            and not (table.definition.via_root or self._dialect.local_only or table.departed_at)
            and self._reading.knows_leaves(table.definition.name)
        )

    def _doubt_leaf(self, table: _Table, change: LeafChange) -> None:
        if self._tracks_leaves(table):
            table.leaves.note(change)
        else:
            self._doubt(table, change.reason, before=self._read_at)

    def _break_leaf(self, table: _Table, oid: int, reason: str, *, at: int) -> None:
        """Note trouble with a known commit to one leaf. No mirror minds, if that leaf is gone."""
        leaf = next((each for each in table.definition.leaves if each.oid == oid), None)
        if leaf and self._tracks_leaves(table):
            table.leaves.note(LeafChange("alteration", leaf, reason), before=at + 1)
        elif leaf or not table.leaves.in_doubt(oid):
            self._break(table, reason, at=at)

    def _break(self, table: _Table, reason: str, *, at: int) -> None:
        """Note trouble with a known commit."""
        after = self._start.at(at + 1)
        self._note(table, Break(reason, after, after))

    def _doubt(
        self, table: _Table, reason: str, *, before: int, kind: BreakKind = "alteration"
    ) -> None:
        """Note trouble at an unknown place, which left the table's present definition."""
        digest = serialization.digest(table.definition)
        self._note(table, Break(reason, self._start, self._start.at(before), digest, kind))

    def _note(self, table: _Table, new: Break) -> None:
        old = table.last_break
        if old and old.latest > self._start:  # a base must be later than both
            after, before = max(old.earliest, new.earliest), max(old.latest, new.latest)
            digest = new.definition_digest or old.definition_digest
            new = replace(new, earliest=after, latest=before, definition_digest=digest)
        table.last_break = new

    def _truncations(self, piece: Piece) -> Iterator[tuple[int | str, Truncation]]:
        for change in piece.changes.to_pylist():
            relation = piece.described.relation if piece.described else None
            width = len(relation.attributes) if relation else None
            message = self._dialect.parse(change.pop("message"), width)
            change |= {"commit_lsn": LSN(change["commit_lsn"]), "index": change.pop("position")}
            truncation = Truncation(**change)
            if isinstance(message, m.Truncate):
                yield from ((oid, truncation) for oid in message.relation_ids)
            elif relation and isinstance(message, m.Row):
                entry = pglogical.queue_entry(relation, message, self._dialect.encoding)
                if entry and entry.truncated:
                    yield entry.truncated, truncation

    def _fault(
        self, table: _Table, oid: int, relation: m.Relation, changes: pa.RecordBatch
    ) -> str | None:
        versions = table.versions_at(changes["commit_lsn"][0].as_py())
        return value_checks.fault(changes, relation, oid, versions, self._dialect)


def across_gap(previous: Manifest, start: Position, names: Iterable[str]) -> dict[str, TableEntry]:
    """These tables' entries in the manifest that opens an epoch."""
    gap = Break("the source's history has a gap", start, start, kind="gap")
    entries = previous.entries
    return {
        name: TableEntry(entries[name].definition, gap, earlier=previous.link(name))
        for name in names
    }


def _columns_differ(old: Definition, new: Definition) -> bool:
    """In more than their comments."""
    if old.last_attnum != new.last_attnum or old.columns == new.columns:
        return old.last_attnum != new.last_attnum
    before, after = ([replace(c, comment=None) for c in each.columns] for each in (old, new))
    return before != after


def _identifies(
    relation: m.Relation, attnums: tuple[int, ...], versions: list[Definition], chunk: Chunk
) -> bool:
    """Whether these updates and deletes name their rows by the table's key."""
    if not versions[-1].key:
        return relation.identity == "f" or not (chunk.updates or chunk.deletes)
    if relation.identity == "f":
        return _key_was_enforced(versions)
    sent = {n for n, a in zip(attnums, relation.attributes, strict=True) if a.is_key}
    return sent >= set(versions[-1].key)


def _leaf_identifies(relation: m.Relation, versions: list[Definition]) -> bool:
    """Likewise for a leaf whose rows come as its root's. One with no identity has only inserts."""
    if relation.identity == "f":
        return _key_was_enforced(versions)
    sent = {attribute.name for attribute in relation.attributes if attribute.is_key}
    keys = [{each.by_attnum[n].name for n in each.key} for each in versions]
    return any(key <= sent for key in keys if key) if keys[-1] else not sent


def _key_was_enforced(versions: list[Definition]) -> bool:
    """FULL calls every column a key, so only the catalog can tell."""
    known = [each for each in versions if each.key_objects]  # format 1 has none
    return all(evolution.key_was_enforced(old, new) for old, new in pairwise(known))
