"""One table's entry in a new manifest: its changes, and the breaks that call for a new base."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import (
    Break,
    BreakKind,
    Chunk,
    Former,
    LeafEvent,
    LeafEventKind,
    Manifest,
    TableEntry,
    Truncation,
)
from airflow_provider_pglogical.protocol import columnar
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import (
    INSERT,
    NULL,
    UNCHANGED,
    Relation,
    to_datetime,
)
from airflow_provider_pglogical.protocol.pglogical import PgLogicalDialect
from airflow_provider_pglogical.source import evolution
from airflow_provider_pglogical.source.evolution import LeafChange

_OTHER_IDENTITY = "its replica identity changed for a time"


class CatalogReading(NamedTuple):
    """When a capture read the catalog, and what it can make of the partitions that it saw."""

    read_at: LSN  # WAL had not passed this
    removed_by: LSN  # the leaves that it lacks had left before this
    time: datetime
    knows_leaves: Callable[[str], bool]  # whether a table's base tells its partitions apart


class EntryBuilder:
    """Compares a table with its entry in the previous manifest, and then takes its changes.

    A table that is gone has a `departure`, which says why. Its last changes are read by its last
    definition.
    """

    def __init__(
        self,
        previous: Manifest,
        definition: Definition,
        reading: CatalogReading,
        dialect: Dialect,
        departure: str | None = None,
    ) -> None:
        self.definition, self._reading, self._dialect = definition, reading, dialect
        self._start, self._earlier = previous.end, previous.link(definition.name)
        entry, followed = previous.entry(definition.name), previous.follows(definition.name)
        self._last_break = entry.last_break if entry else None
        self._former = [e for e in entry.former if e.until > self._start.lsn] if entry else []
        old = None if departure else entry
        self._last_loss = old.last_loss if old else None
        self._last_omission = old.last_omission if old else None
        self._leaf_breaks = {event.leaf: event for event in old.leaf_breaks} if old else {}
        self._leaf_events: dict[int, LeafEvent] = {}  # those of `_leaf_breaks` that are new
        self._chunks: list[Chunk] = []
        self._truncations: dict[Truncation, set[int]] = defaultdict(set)  # with the OIDs named
        # As of the last capture, unless another table had its name then.
        self.before = (
            old.definition if old and old.definition.relation == definition.relation else None
        )
        self.departed_at: LSN | None = None  # its relations' later changes are not its own
        if departure:
            if followed:
                self._break_until(departure, reading.read_at, "departure")
            assert self._last_break
            self.departed_at = self._last_break.latest.lsn
        elif old:
            self._compare(old.definition, followed)
        else:
            self._break_until("it joined the pipeline", reading.read_at, "join")

    def _compare(self, old: Definition, followed: bool) -> None:
        new, read_at = self.definition, self._reading.read_at
        changes = list(evolution.leaf_changes(old, new))
        if old.generation == new.generation and (
            _columns_differ(old, new)
            or (old.oid, old.key_objects) != (new.oid, new.key_objects)
            or any(change.kind == "removal" for change in changes)
        ):
            self._former.append(Former(old, read_at))
        for change in changes:
            self._note_leaf_change(change)
        if reason := evolution.obstacle(old, new) if followed else "it was gone for a time":
            # New options write no WAL, so on an idle server the old base may lie at `read_at`.
            self._break_until(reason, max(read_at, self._start.lsn + 1))

    def versions_at(self, lsn: int) -> list[Definition]:
        """The definitions that a row committed here or later may lie between, oldest first."""
        return [*(each.definition for each in self._former if each.until > lsn), self.definition]

    @property
    def leaving(self) -> list[LeafEvent]:
        """The leaves that are gone from the catalog, and may still have changes in this window."""
        events = self._leaf_breaks.values()
        return [each for each in events if each.kind == "removal" and each.latest > self._start]

    def may_have_been_root_of(self, relation: Relation) -> bool:
        """Whether it is partitioned, and has this relation's columns or may have had them."""
        table = self.definition
        return table.partitioned and (
            any(_columns_differ(each.definition, table) for each in self._former)
            or {a.name for a in relation.attributes} == {c.name for c in table.columns}
        )

    def check_values(self, relation: Relation, oid: int, changes: pa.RecordBatch) -> None:
        """Decode rows, in the few cases where only their values can show a break."""
        versions = self.versions_at(changes["commit_lsn"][0].as_py())
        types = evolution.altered_types(versions) if versions[1:] else []
        if not ((keys := evolution.altered_keys(versions)) or types or self.definition.filtered):
            return
        lsns, codecs = changes["commit_lsn"].to_numpy(), ("utf-8", self._dialect.encoding)
        rows = columnar.decode(changes["message"], len(relation.attributes), self._dialect, lsns)
        attnums = evolution.locate(relation, oid, versions) or ()
        new, old = (dict(zip(attnums, each, strict=False)) for each in (rows.new, rows.old))
        reasons = []
        # An update that enters a row filter arrives as an insert, still without unchanged values.
        if any(((e.kinds == UNCHANGED) & (rows.operations == INSERT)).any() for e in rows.new):
            reasons.append("a row entered its row filter without its large values")
        for column in (each for each in keys if each.attnum in new):
            if any((each[column.attnum].kinds == NULL).any() for each in (new, old)):
                reasons.append(f"its key column {column.name!r} held NULL for a time")
        for column in (each for each in types if each.attnum in new):
            sent = set(rows.values(new[column.attnum]).drop_null().unique().to_pylist())
            if sent - {label.encode(codec) for label in column.labels for codec in codecs}:
                reasons.append(f"the type of column {column.name!r} may have been altered twice")
        if reasons:
            self.break_leaf_at(oid, reasons[0], int(lsns[-1]))

    def check_leaf(self, leaf: Relation, commit_lsn: int) -> None:
        """Check a leaf whose rows come as its root's. One with no identity has only inserts."""
        versions = self.versions_at(self._start.lsn)
        sent = {attribute.name for attribute in leaf.attributes if attribute.is_key}
        keys = [{each.by_attnum[n].name for n in each.key} for each in versions]
        if leaf.identity == "f":
            identifies = _key_was_enforced(versions)
        else:
            identifies = any(key <= sent for key in keys if key) if keys[-1] else not sent
        if not (identifies or self.definition.append_only):
            self.break_at(_OTHER_IDENTITY, commit_lsn)

    def add_truncation(self, oid: int, truncation: Truncation) -> None:
        self._truncations[truncation].add(oid)

    def add_chunk(self, relation: Relation, oid: int, chunk: Chunk) -> None:
        table, versions = self.definition, self.versions_at(chunk.first_lsn)
        attnums = evolution.locate(relation, oid, versions)
        by_name = () if attnums else evolution.locate_by_name(relation, versions)
        sent = zip(attnums or by_name, relation.attributes, strict=True)
        key = () if relation.identity == "f" else tuple(n for n, each in sent if each.is_key)
        chunk = replace(
            chunk, attnums_by_name=by_name, key=() if set(key) == set(table.key) else key
        )
        if attnums is None and self.departed_at is None:
            attnums = evolution.locate(relation, oid, [table])
            reason = "its columns changed in a way that the stream leaves in doubt"
            # If they are today's columns, the trouble ended when the catalog last showed DDL.
            until = self._former[-1].until if attnums and versions[1:] else 0
            if self._is_leaf_broken(oid):
                self.break_leaf_at(oid, reason, max(chunk.last_lsn, until - 1))
            elif until:
                self._break_until(reason, until)
            else:
                self.break_at(reason, chunk.last_lsn)
        # Under publish_via_partition_root, the leaves' own identities count. See `check_leaf`.
        if attnums and not (table.via_root or _identifies(relation, attnums, versions, chunk)):
            self.break_leaf_at(oid, _OTHER_IDENTITY, chunk.last_lsn)
        if attnums and table.column_list and (chunk.inserts or chunk.updates):
            # These rows may be older than a column, or only older than its place in the list.
            for column in (each for each in table.mirrored if each.attnum not in attnums):
                reason = f"rows changed before its new column {column.name!r} was published"
                at = self._start.at(chunk.last_lsn + 1)
                if not self._last_omission or self._last_omission.earliest < at:
                    self._last_omission = Break(reason, at, at)
                self.note_loss(reason, chunk.last_lsn)
        self._chunks.append(replace(chunk, attnums=attnums, leaf=oid))

    def build(self) -> TableEntry:
        whole, partial, xids = self._sort_truncations()
        if self.before:
            by_trigger = isinstance(self._dialect, PgLogicalDialect)
            for change in evolution.unexplained_rewrites(
                self.before, self.definition, xids, by_trigger=by_trigger
            ):
                self._note_leaf_change(change)
        events = (*self._leaf_events.values(), *sorted(partial, key=lambda e: e.earliest))
        for event in events:  # a changelog has no row for what they add or remove
            self.note_loss(event.reason, event.earliest.lsn)
        breaks, present = self._leaf_breaks.values(), {leaf.oid for leaf in self.definition.leaves}
        removals = (event for event in breaks if event.kind == "removal")
        kept = {max(removals, key=lambda event: event.latest, default=None), *self.leaving}
        assert self._last_break
        return TableEntry(
            self.definition,
            self._last_break,
            tuple(self._former),
            tuple(self._chunks),
            tuple(whole),
            self._earlier,
            self._last_loss,
            events,
            tuple(event for event in breaks if event.leaf in present or event in kept),
            self._last_omission,
        )

    def _sort_truncations(self) -> tuple[list[Truncation], list[LeafEvent], dict[int, set[int]]]:
        """Those of the whole table, those of some partitions, and the xids that emptied each."""
        leaves = {leaf.oid: leaf.name for leaf in self.definition.leaves}
        leaves |= {event.leaf: event.name for event in self.leaving}
        whole, partial, xids = [], [], defaultdict(set)
        for truncation, named in self._truncations.items():
            emptied = leaves.keys() if self.definition.oid in named else named
            for oid in emptied:
                xids[oid].add(truncation.xid)
            if emptied >= leaves.keys():
                whole.append(truncation)
            elif self._tells_leaves_apart():
                at, after = (self._start.at(truncation.commit_lsn + step) for step in (0, 1))
                time = to_datetime(truncation.commit_time)
                for oid in sorted(named):
                    why = f"partition {leaves[oid]} was truncated"
                    partial.append(
                        LeafEvent("truncation", oid, leaves[oid], at, after, time, why, truncation)
                    )
            else:
                self.break_at("a partition was truncated", truncation.commit_lsn)
        return whole, partial, xids

    def note_loss(self, reason: str, commit_lsn: int) -> None:
        """Record that the log lacks changes up to a commit, which a mirror can do without."""
        at, last = self._start.at(commit_lsn + 1), self._last_loss
        if self.departed_at is None and not (last and last.earliest > at):
            self._last_loss = Break(reason, at, at, kind="loss")

    def break_at(self, reason: str, commit_lsn: int) -> None:
        """Require a base that is later than a commit."""
        at = self._start.at(commit_lsn + 1)
        self._add_break(Break(reason, at, at))

    def _break_until(self, reason: str, latest: int, kind: BreakKind = "alteration") -> None:
        """Require a base for DDL whose LSN is unknown, and which left the present definition."""
        digest = serialization.digest(self.definition)
        self._add_break(Break(reason, self._start, self._start.at(latest), digest, kind))

    def _add_break(self, new: Break) -> None:
        old = self._last_break
        if old and old.latest > self._start:  # a base must be later than both
            new = replace(
                new,
                earliest=max(old.earliest, new.earliest),
                latest=max(old.latest, new.latest),
                definition_digest=new.definition_digest or old.definition_digest,
            )
        self._last_break = new

    def break_leaf_at(self, oid: int, reason: str, commit_lsn: int) -> None:
        """Require a copy of one leaf that is later than a commit, unless that leaf is gone."""
        leaf = next((each for each in self.definition.leaves if each.oid == oid), None)
        if leaf and self._tells_leaves_apart():
            self._add_leaf_break(LeafChange("alteration", leaf, reason), commit_lsn + 1)
        elif leaf or not self._is_leaf_broken(oid):
            self.break_at(reason, commit_lsn)

    def _note_leaf_change(self, change: LeafChange) -> None:
        """Record what only the catalog shows of a leaf."""
        read_at, removed_by = self._reading.read_at, self._reading.removed_by
        if self._tells_leaves_apart():
            self._add_leaf_break(change, removed_by if change.kind == "removal" else read_at)
        else:
            self._break_until(change.reason, read_at)

    def _add_leaf_break(self, change: LeafChange, latest: int) -> None:
        kind: LeafEventKind
        kind, leaf, reason = change
        if last := self._leaf_breaks.get(leaf.oid):
            latest = max(latest, last.latest.lsn)
        if first := self._leaf_events.get(leaf.oid):
            kind, reason = first.kind, first.reason
        bound = self._start.at(max(latest, self._start.lsn + 1))
        self._leaf_events[leaf.oid] = self._leaf_breaks[leaf.oid] = LeafEvent(
            kind, leaf.oid, leaf.name, self._start, bound, self._reading.time, reason
        )

    def _is_leaf_broken(self, oid: int) -> bool:
        """Whether this window's changes to a leaf may be of no use anyway."""
        return oid in self._leaf_breaks and self._leaf_breaks[oid].latest > self._start

    def _tells_leaves_apart(self) -> bool:
        """Whether the log knows which partition each row is in, so that one can be copied alone."""
        return (
            self.definition.partitioned
            and not (self.definition.via_root or self._dialect.local_only or self.departed_at)
            and self._reading.knows_leaves(self.definition.name)
        )


class Route(NamedTuple):
    """The table that a relation's changes belong to, and the OID of that relation."""

    table: EntryBuilder
    oid: int


def _columns_differ(old: Definition, new: Definition) -> bool:
    """In more than their comments."""
    if old.last_attnum != new.last_attnum or old.columns == new.columns:
        return old.last_attnum != new.last_attnum
    before, after = ([replace(c, comment=None) for c in each.columns] for each in (old, new))
    return before != after


def _identifies(
    relation: Relation, attnums: tuple[int, ...], versions: list[Definition], chunk: Chunk
) -> bool:
    """Whether these updates and deletes name their rows by the table's key."""
    if not versions[-1].key:
        return relation.identity == "f" or not (chunk.updates or chunk.deletes)
    if relation.identity == "f":
        return _key_was_enforced(versions)
    sent = {n for n, a in zip(attnums, relation.attributes, strict=True) if a.is_key}
    return sent >= set(versions[-1].key)


def _key_was_enforced(versions: list[Definition]) -> bool:
    """FULL calls every column a key, so only the catalog can tell."""
    known = [each for each in versions if each.key_objects]  # format 1 has none
    return all(evolution.key_was_enforced(old, new) for old, new in pairwise(known))
