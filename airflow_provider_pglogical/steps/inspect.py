"""Changes one by one, from the log or from the slot, for people to read."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.edges import Edge
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import PgLogical
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log import data_files, hashing
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.segment_writer import described
from airflow_provider_pglogical.log.times import PrunedError
from airflow_provider_pglogical.plan import ranges
from airflow_provider_pglogical.protocol import arrays, binary, oids, pglogical
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.framer import FramedChunk
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.source import backlog, slot, table_reader, transports
from airflow_provider_pglogical.source.entry_builder import CatalogReading
from airflow_provider_pglogical.source.manifest_builder import ManifestBuilder
from airflow_provider_pglogical.source.protection import masking
from airflow_provider_pglogical.source.protection.windows import WindowMasking

Change = dict[str, Any]
UNCHANGED = {"unchanged": True}
_QUEUED = {"T": "truncate", "Q": "ddl", "S": "sequence"}


def in_log(bound: BoundPipeline, start: Edge, end: Edge) -> Iterator[Change]:
    log, head = bound.log, bound.log.head()
    floor = log.segment(log.floor())
    first, stop = ranges.position(log, start) if start else floor.end, ranges.position(log, end)
    if floor.number and first < floor.end:
        raise PrunedError(start, floor)
    oldest = log.search(head, lambda each: each.end > first).number
    for segment in map(log.whole, log.between(oldest, head.number)):
        if segment.start >= stop:
            return
        if segment.agreement and segment.number > floor.number:
            definitions = {name: entry.definition for name, entry in segment.entries.items()}
            chunks = _chunks(log, segment, segment.agreement.dialect)
            for change in _Reader(segment.agreement.dialect, definitions).changes(chunks):
                if first <= segment.end.at(LSN.parse(change["commit_lsn"])) < stop:
                    yield change


def in_slot(bound: BoundPipeline) -> Iterator[Change]:
    """With protected columns as the log would store them."""
    waiting, tables, head = _backlog(bound), _published(bound), bound.log.head()
    dialect, end = waiting.agreement.dialect, waiting.slot.wal_end
    reading = CatalogReading(end, end, head.captured_at, lambda _: False)
    followed = tables.definitions
    gone = [
        name
        for name, table in head.definitions.items()
        if not (
            name in followed or tables.selection.excludes(TableName.parse(name), table.ancestors)
        )
    ]
    masks = WindowMasking(tables.selection, dialect, bound.hash_key())
    builder = ManifestBuilder(head, followed | tables.still_followed, reading, masks, gone)
    return _Reader(dialect, followed).changes(_whole_runs(map(builder.masked, waiting.chunks())))


def _published(bound: BoundPipeline) -> table_reader.Tables:
    with bound.source.connect() as connection:
        return table_reader.published(connection, bound.pipeline, bound.log)


def in_plugin_json(bound: BoundPipeline) -> Iterator[Change]:
    """What waits in the slot, in pglogical's own JSON format, which loses information."""
    if not isinstance(bound.pipeline.plugin, PgLogical):
        raise ConfigurationError("Only pglogical has a JSON format of its own. Use --json instead.")
    waiting, tables = _backlog(bound), _published(bound)
    known = {p: table for table in tables.definitions.values() for p in table.places}
    asked = waiting.agreement.parameters | {"proto_format": "json"}
    del asked["expected_encoding"]
    agreement = replace(waiting.agreement, parameters=asked)
    with bound.source.connect() as connection:
        copy = slot.copy_slot(connection, waiting.slot.name)
        for batch in transports.peek(connection, copy, agreement, waiting.slot.wal_end, None):
            for data in batch.messages.to_pylist():
                if message := pglogical.parse_json(data, agreement.text_encoding):
                    yield _only_clear(message, known, tables.selection.protects)


def _only_clear(message: Change, tables: Mapping[int | str, Definition], protects: bool) -> Change:
    """If the pipeline `protects` anything, an unknown relation may be an excluded table."""
    if message.get("relation") in (None, ["pglogical", "queue"]):
        return message
    table = tables.get(str(TableName(*message["relation"])))
    if not ((table.problem or masking.marked(table)) if table else protects):
        return message
    clear = {c.name for c in table.mirrored if not c.hashed} if table and not table.problem else ()
    rows = {key: row for key, row in message.items() if isinstance(row, dict)}
    return message | {key: {n: row[n] for n in row if n in clear} for key, row in rows.items()}


def _backlog(bound: BoundPipeline) -> backlog.Backlog:
    pipeline = bound.pipeline
    return backlog.find(bound.source, pipeline.name, pipeline.slot, pipeline.plugin, messages=True)


def _chunks(log: Log, segment: Manifest, dialect: Dialect) -> Iterator[list[FramedChunk]]:
    """A data file's worth at a time: files follow each other, and their chunks interleave."""
    by_file = defaultdict(list)
    for chunk in (
        *segment.messages,
        *(c for entry in segment.entries.values() for c in entry.chunks),
    ):
        by_file[chunk.extent.file].append(chunk.extent)

    def first_ordinal(file: str) -> int:
        """An erasure may have emptied any of its chunks."""
        ordinals = (data_files.read(log.store, each, columns=[4])[0] for each in by_file[file])
        return next((int(each[0].as_py()) for each in ordinals if len(each)), 0)

    for file in sorted(by_file, key=first_ordinal):
        chunks = []
        for batch in (data_files.read(log.store, extent) for extent in by_file[file]):
            chunks.append(FramedChunk(described(batch, dialect), batch))
        yield chunks


def _whole_runs(chunks: Iterable[FramedChunk]) -> Iterator[list[FramedChunk]]:
    """Group chunks until no ordinal among them is missing."""
    group, count, last = [], 0, -1
    for chunk in chunks:
        group.append(chunk)
        count, last = count + len(chunk.changes), max(last, chunk.changes["ordinal"][-1].as_py())
        if count > last:
            yield group
            group = []


@dataclass
class _Reader:
    """Turns framed messages into `Change`s, in the order that the server sent them."""

    dialect: Dialect
    definitions: Mapping[str, Definition]

    def __post_init__(self) -> None:
        self._roots: dict[int | str, Definition] = {
            place: table for table in self.definitions.values() for place in table.places
        }

    def changes(self, groups: Iterable[list[FramedChunk]]) -> Iterator[Change]:
        for group in groups:
            rows = [(row, chunk.described) for chunk in group for row in chunk.changes.to_pylist()]
            for row, sent in sorted(rows, key=lambda pair: pair[0]["ordinal"]):
                context = {
                    "commit_lsn": str(LSN(row["commit_lsn"])),
                    "position": row["position"],
                    "xid": row["xid"],
                    "commit_time": m.to_datetime(row["commit_time"]).isoformat()
                    if row["xid"]
                    else None,
                    "origin": row["origin"],
                }
                relation = sent.relation if sent else None
                yield from (context | change for change in self._read(row["message"], relation))

    def _read(self, data: bytes, relation: m.Relation | None) -> Iterator[Change]:
        message = self.dialect.parse(data, len(relation.attributes) if relation else None)
        if isinstance(message, m.Truncate):
            for name in dict.fromkeys(map(self._name, message.relation_ids)):
                yield {"operation": "truncate", "table": name}
        elif isinstance(message, m.LogicalMessage):
            content = message.content.decode(errors="backslashreplace")
            yield {"operation": "message", "prefix": message.prefix, "content": content}
        elif relation and isinstance(message, m.Row):
            yield from self._row(relation, message)

    def _row(self, relation: m.Relation, row: m.Row) -> Iterator[Change]:
        if not pglogical.is_queue(relation):
            place = relation.place
            name = (
                self._name(place)
                if place in self._roots
                else str(TableName(relation.schema, relation.table))
            )
            tuples = {"old": row.old, "new": row.new}
            values = {k: self._values(relation, v) for k, v in tuples.items() if v is not None}
            yield {"operation": m.OPERATIONS[row.operation], "table": name, **values}
        elif entry := pglogical.queue_entry(relation, row, self.dialect.encoding):
            change = {"operation": _QUEUED.get(entry.kind, "queued")}
            table = entry.truncated
            yield change | ({"table": self._name(table)} if table else {"content": entry.payload})

    def _name(self, place: int | str) -> str:
        return self._roots[place].name if place in self._roots else str(place)

    def _values(self, relation: m.Relation, fields: tuple[m.Value, ...]) -> Change:
        table = self._roots.get(relation.place)
        columns = {column.name: column for column in table.columns} if table else {}
        values: Change = {}
        for attribute, (kind, data) in zip(relation.attributes, fields, strict=True):
            column = columns.get(attribute.name)
            if kind == m.WITHHELD or (column and not column.mirrored):
                continue
            if data is None:
                values[attribute.name] = UNCHANGED if kind == m.UNCHANGED else None
            elif kind == m.HASHED:
                values[attribute.name] = data[hashing.KEY_ID_BYTES :].decode()
            elif kind == m.TEXT:
                values[attribute.name] = data.decode(self.dialect.encoding, "backslashreplace")
            else:
                known = column and attribute.type_oid in (None, column.type_oid)
                text = binary.to_text(
                    arrays.pack([data]), column.base_oid if column and known else oids.BYTEA
                )
                values[attribute.name] = text[0].as_py().decode(errors="backslashreplace")
        return values
