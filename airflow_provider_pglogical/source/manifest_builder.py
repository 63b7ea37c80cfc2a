"""Route one window's changes to their tables' entries, and notice those that belong to none."""

from collections.abc import Container, Iterable, Iterator, Mapping

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Break, Chunk, Manifest, TableEntry, Truncation
from airflow_provider_pglogical.postgres.connection import Connection, scalar
from airflow_provider_pglogical.protocol import arrays, pglogical
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.framer import FramedChunk
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.source.entry_builder import CatalogReading, EntryBuilder, Route
from airflow_provider_pglogical.source.protection.windows import WindowMasking
from airflow_provider_pglogical.source.window_reader import WindowReader

# While its detachment is pending, a partition counts as the root of its own tree.
_IS_ATTACHED = """
    relispartition
    AND NOT (SELECT relispartition FROM pg_class WHERE oid = pg_partition_root(c.oid))
"""
_STILL_ATTACHED = f"""
    SELECT count(*) FROM unnest(%s::oid[], %s::oid[]) AS unknown (oid, root)
    JOIN pg_class c USING (oid)
    WHERE {_IS_ATTACHED} AND (root IS NULL OR root = pg_partition_root(c.oid))
"""
# Relations that cannot have left a table within the slot's backlog, as detaching updates pg_class.
_NEVER_DETACHED = f"""
    SELECT c.oid FROM pg_class c, pg_replication_slots s
    WHERE c.oid = ANY(%s::oid[]) AND slot_name = %s
      AND ({_IS_ATTACHED} OR age(c.xmin) > age(catalog_xmin))
"""


class ManifestBuilder:
    """The tables' entries for one new manifest, built up while its window is read.

    `definitions` were read after the window's end was fixed, as `reading` says. `ignored` are those
    of the `departed` tables whose changes are not wanted any more.
    """

    def __init__(
        self,
        previous: Manifest,
        definitions: Mapping[str, Definition],
        reading: CatalogReading,
        masking: WindowMasking,
        departed: Iterable[str],
        ignored: Container[str] = (),
    ) -> None:
        self._masking, self._dialect, start = masking, masking.dialect, previous.end.lsn
        self._truncated: set[int | str] = set()
        self._unrouted: dict[int, tuple[m.Relation, int]] = {}  # each with its last commit
        self.tables = {
            name: EntryBuilder(previous, definition, reading, self._dialect)
            for name, definition in definitions.items()
        }
        self.departed: dict[str, EntryBuilder] = {}
        for name in departed:
            entry = previous.entry(name)
            assert entry
            why = "it was taken out" if name in ignored else "it was dropped or renamed"
            table = EntryBuilder(previous, entry.definition, reading, self._dialect, why)
            self.departed[name] = table
        # A renamed table's or a detached leaf's OID belongs to its new name, if that is followed.
        self._routes: dict[int | str, Route] = {
            place: Route(table, event.leaf)
            for table in self.tables.values()
            for event in table.leaving
            for place in (event.leaf, event.name)
        }
        for name, table in (*self.departed.items(), *self.tables.items()):
            if name not in ignored and (table.departed_at is None or start < table.departed_at):
                places = table.definition.places.items()
                self._routes |= {place: Route(table, oid) for place, oid in places}
        was_local = previous.agreement and previous.agreement.dialect.local_only
        if was_local and not self._dialect.local_only:
            self.break_all("changes that have an origin were left out", start - 1)

    def route(self, relation: m.Relation) -> Route | None:
        return self._routes.get(relation.place)

    def admit(self, chunk: FramedChunk) -> FramedChunk | None:
        """Check a chunk, and return what the log is to keep of it, with protected values masked."""
        if chunk.described is None or pglogical.is_queue(chunk.described.relation):
            for place, truncation in self._truncations(chunk):
                self._truncated.add(place)
                if route := self._routes.get(place):
                    route.table.add_truncation(route.oid, truncation)
            return chunk
        relation = chunk.described.relation
        if route := self.route(relation):
            if not len((chunk := wanted_by(route.table.definition, chunk)).changes):
                return None
            route.table.check_values(relation, route.oid, chunk.changes)
        last_commit = chunk.changes["commit_lsn"][-1].as_py()
        # pglogical's ids need not be OIDs, but where one is, it shows a name that has misled us.
        if (by_id := self._routes.get(relation.id)) and by_id != route:
            for table, _ in filter(None, (by_id, route)):
                table.break_at("it or its schema had another name for a time", last_commit)
        elif route is None and isinstance(relation.place, int):
            self._unrouted[relation.id] = relation, last_commit
        return self.masked(chunk) if route and not route.table.definition.problem else None

    def masked(self, chunk: FramedChunk) -> FramedChunk:
        if chunk.described is None or pglogical.is_queue(chunk.described.relation):
            return chunk
        return self._masking.chunk(chunk, self.route(chunk.described.relation))

    def add_chunk(self, relation: m.Relation, chunk: Chunk) -> bool:
        """Enter a stored chunk under its table, if it has one."""
        if route := self.route(relation):
            route.table.add_chunk(relation, route.oid, chunk)
        return route is not None

    def break_all(self, reason: str, commit_lsn: int) -> None:
        for table in self.tables.values():
            table.break_at(reason, commit_lsn)

    def finish(self, reader: WindowReader, connection: Connection, slot: str) -> None:
        """Note what only the whole window shows."""
        for relation, commit_lsn in reader.oversized:
            if route := self.route(relation):
                reason = "one of its changes was too large to keep"
                route.table.break_leaf_at(route.oid, reason, commit_lsn)
        self._check_via_root(reader, connection)
        self._note_lost_partitions(connection, slot)

    def _check_via_root(self, reader: WindowReader, connection: Connection) -> None:
        """Where rows are sent as their root's, the server still describes each leaf before them.

        An unknown relation that was described and had no changes is such a leaf. A table is also
        described for its TRUNCATE, but then not together with a root.
        """
        roots = {t.definition.oid: t for t in self.tables.values() if t.definition.via_root}
        unknown: dict[int, int | None] = {}  # each with its root, if that is one of ours
        last_lsn = reader.window.end - 1
        for relation, previous in reader.framer.descriptions:
            if route := self.route(relation):
                if route.table.definition.via_root and route.oid != route.table.definition.oid:
                    route.table.check_leaf(relation, last_lsn)
            elif roots and relation.id not in self._unrouted:
                if previous in roots:
                    unknown[relation.id] = previous
                elif relation.id not in self._truncated:
                    unknown.setdefault(relation.id, None)
        oids, their_roots = [*unknown], [*unknown.values()]
        if oids and scalar(connection, _STILL_ATTACHED, oids, their_roots) < len(oids):
            for table in roots.values():
                table.break_at("a partition came and went", last_lsn)

    def _note_lost_partitions(self, connection: Connection, slot: str) -> None:
        """A relation that had changes and belongs to no table may have been a partition then."""
        roots = {
            oid: alike
            for oid, (relation, _) in self._unrouted.items()
            if (alike := [t for t in self.tables.values() if t.may_have_been_root_of(relation)])
        }
        for row in connection.execute(_NEVER_DETACHED, [[*roots], slot]) if roots else ():
            del roots[row.oid]
        for oid, tables in roots.items():
            relation, last_commit = self._unrouted[oid]
            name = TableName(relation.schema, relation.table)
            for table in tables:
                table.note_loss(f"{name} may have been its partition for a time", last_commit)

    def _truncations(self, chunk: FramedChunk) -> Iterator[tuple[int | str, Truncation]]:
        relation = chunk.described.relation if chunk.described else None
        width = len(relation.attributes) if relation else None
        for change in chunk.changes.to_pylist():
            message = self._dialect.parse(change.pop("message"), width)
            change |= {"commit_lsn": LSN(change["commit_lsn"]), "index": change.pop("position")}
            truncation = Truncation(**change)
            if isinstance(message, m.Truncate):
                yield from ((oid, truncation) for oid in message.relation_ids)
            elif relation and isinstance(message, m.Row):
                entry = pglogical.queue_entry(relation, message, self._dialect.encoding)
                if entry and entry.truncated:
                    yield entry.truncated, truncation


def wanted_by(table: Definition, chunk: FramedChunk) -> FramedChunk:
    """Leave out an append-only table's updates and deletes, which a DBA's publication may send."""
    if not table.append_only:
        return chunk
    inserts = arrays.first_bytes(chunk.changes["message"]) == m.INSERT
    return chunk if inserts.all() else chunk._replace(changes=chunk.changes.filter(inserts))


def across_gap(previous: Manifest, start: Position, names: Iterable[str]) -> dict[str, TableEntry]:
    """These tables' entries in the manifest that opens an epoch."""
    gap = Break("the source's history has a gap", start, start, kind="gap")
    entries = previous.entries
    return {
        name: TableEntry(entries[name].definition, gap, earlier=previous.link(name))
        for name in names
    }
