"""Work out each table's entry in a new manifest: its changes, and whether they can be followed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from airflow_provider_pglogical import documents
from airflow_provider_pglogical.log.records import (
    Break,
    Chunk,
    Former,
    Link,
    Manifest,
    TableEntry,
    Truncation,
)
from airflow_provider_pglogical.protocol import columnar, pglogical
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.framer import Piece
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.schema import evolution
from airflow_provider_pglogical.schema.definition import Definition

JOINED = "it joined the pipeline"


@dataclass
class _Table:
    definition: Definition
    former: list[Former] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    truncated: dict[Truncation, set[int]] = field(default_factory=dict)  # with the relations named
    last_break: Break | None = None
    earlier: Link | None = None


class Ledger:
    """`definitions` were read after the window's end was fixed, and before WAL passed `read_at`."""

    def __init__(
        self,
        previous: Manifest,
        definitions: Mapping[str, Definition],
        read_at: LSN,
        dialect: Dialect,
    ) -> None:
        self._start, self._dialect = previous.end, dialect
        self._tables = {
            name: self._continue(previous, definition, read_at)
            for name, definition in definitions.items()
        }
        self._places = {
            place: (table, oid)
            for table in self._tables.values()
            for place, oid in table.definition.places.items()
        }

    def _continue(self, previous: Manifest, definition: Definition, read_at: LSN) -> _Table:
        table, old = _Table(definition), previous.tables.get(definition.name)
        reason: str | None = JOINED
        if old:
            table.last_break = old.last_break
            table.former = [each for each in old.former if each.until > self._start.lsn]
            if old.definition.columns != definition.columns or (
                old.definition.last_attnum != definition.last_attnum
            ):
                table.former.append(Former(old.definition, read_at))
            table.earlier = previous.link(definition.name)
            reason = evolution.obstacle(old.definition, definition)
        if reason:
            self._doubt(table, reason, before=read_at)
        return table

    def admit(self, piece: Piece) -> bool:
        """Look at what framing alone cannot settle, and say whether the log keeps the piece."""
        if piece.described is None or pglogical.is_queue(piece.described.relation):
            for relation, truncation in self._truncations(piece):
                if place := self._places.get(relation):
                    place[0].truncated.setdefault(truncation, set()).add(place[1])
            return True
        place = self._places.get(piece.described.relation.place)
        if place and place[0].definition.filtered:
            self._check_inserts(place[0], piece, piece.described.relation)
        return self.follows(piece.described.relation)

    def follows(self, relation: m.Relation) -> bool:
        place = self._places.get(relation.place)
        return place is not None and not place[0].definition.problem

    def file(self, relation: m.Relation, chunk: Chunk) -> bool:
        """Enter a stored chunk under its table, if it has one."""
        if (place := self._places.get(relation.place)) is None:
            return False
        table, oid = place
        former = [each for each in table.former if each.until > chunk.first_lsn]
        history = [*(each.definition for each in former), table.definition]
        attnums = evolution.locate(relation, oid, history)
        if attnums is None:
            attnums = evolution.locate(relation, oid, [table.definition])
            reason = "its columns changed in a way that the stream leaves in doubt"
            if attnums and former:
                self._doubt(table, reason, before=former[-1].until)
            else:
                self._break(table, reason, at=chunk.last_lsn)
        if attnums and not _identifies(relation, attnums, table.definition, chunk):
            self._break(table, "its replica identity changed for a time", at=chunk.last_lsn)
        table.chunks.append(replace(chunk, attnums=attnums))
        return True

    def break_all(self, reason: str, commit_lsn: int) -> None:
        for table in self._tables.values():
            self._break(table, reason, at=commit_lsn)

    def entries(self) -> dict[str, TableEntry]:
        return {name: self._entry(table) for name, table in self._tables.items()}

    def _entry(self, table: _Table) -> TableEntry:
        leaves, whole = {leaf.oid for leaf in table.definition.leaves}, []
        for truncation, named in table.truncated.items():
            if table.definition.oid in named or named >= leaves:
                whole.append(truncation)
            else:
                self._break(table, "a partition was truncated", at=truncation.commit_lsn)
        assert table.last_break
        return TableEntry(
            table.definition,
            table.last_break,
            tuple(table.former),
            tuple(table.chunks),
            tuple(whole),
            table.earlier,
        )

    def _break(self, table: _Table, reason: str, *, at: int) -> None:
        """Note trouble with a known commit."""
        after = self._start.at(at + 1)
        self._note(table, Break(reason, after, after))

    def _doubt(self, table: _Table, reason: str, *, before: int) -> None:
        """Note trouble at an unknown place, which left the table's present definition."""
        digest = documents.digest(table.definition)
        self._note(table, Break(reason, self._start, self._start.at(before), digest))

    def _note(self, table: _Table, new: Break) -> None:
        old = table.last_break
        if old and old.before > self._start:  # a base must be later than both
            after, before = max(old.after, new.after), max(old.before, new.before)
            new = Break(old.reason, after, before, new.definition_digest or old.definition_digest)
        table.last_break = new

    def _truncations(self, piece: Piece) -> Iterator[tuple[int | str, Truncation]]:
        for change in piece.changes.to_pylist():
            relation = piece.described.relation if piece.described else None
            width = len(relation.attributes) if relation else None
            message = self._dialect.parse(change.pop("message"), width)
            truncation = Truncation(**change | {"commit_lsn": LSN(change["commit_lsn"])})
            if isinstance(message, m.Truncate):
                yield from ((oid, truncation) for oid in message.relation_ids)
            elif relation and isinstance(message, m.Row):
                entry = pglogical.queue_entry(relation, message, self._dialect.encoding)
                if entry and entry.truncated:
                    yield entry.truncated, truncation

    def _check_inserts(self, table: _Table, piece: Piece, relation: m.Relation) -> None:
        """An update that enters a row filter arrives as an insert, still without large values."""
        lsns = piece.changes["commit_lsn"].to_numpy()
        width = len(relation.attributes)
        rows = columnar.decode(piece.changes["message"], width, self._dialect, lsns)
        unsent = np.any([cells.kinds == m.UNCHANGED for cells in rows.new], axis=0)
        if (found := lsns[unsent & (rows.operations == m.INSERT)]).size:
            reason = "a row entered its row filter without its large values"
            self._break(table, reason, at=int(found[-1]))


def across_gap(previous: Manifest, start: Position) -> dict[str, TableEntry]:
    """The entries of the manifest that opens an epoch."""
    gap = Break("the source's history has a gap", start, start)
    return {
        name: TableEntry(entry.definition, gap, earlier=previous.link(name))
        for name, entry in previous.tables.items()
    }


def _identifies(
    relation: m.Relation, attnums: tuple[int, ...], definition: Definition, chunk: Chunk
) -> bool:
    """Whether these updates and deletes name their rows by the table's key."""
    if not definition.key:
        return relation.identity == "f" or not (chunk.updates or chunk.deletes)
    sent = {n for n, a in zip(attnums, relation.attributes, strict=True) if a.is_key}
    return sent >= set(definition.key)
