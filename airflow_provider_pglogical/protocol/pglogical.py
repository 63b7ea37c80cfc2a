"""pglogical_output: its native format, its queue table, and its JSON format."""

import json
from decimal import Decimal
from typing import Any, NamedTuple

from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.identifiers import qualified
from airflow_provider_pglogical.protocol.reader import Reader


class PgLogicalDialect(Dialect):
    """The native format of pglogical_output."""

    begin_header = b"B\0"
    relation_offset = 2
    old_tuple_types = b"K"
    tuple_format = b"T"
    text_terminator = b"\0"

    def _control(self, reader: Reader) -> m.Message | None:
        match reader.data[:1]:
            case b"B":
                reader.flags(reserved=0x0F)
                return m.Begin(*reader.unpack(">QqI"))
            case b"C":
                reader.flags(reserved=0x0F)
                return m.Commit(*reader.unpack(">QQq"))
            case b"O":
                reader.flags(reserved=0x0F)
                return m.Origin(reader.number(8), _name(reader))
            case b"R":
                reader.flags(reserved=0x7F)
                relation_id, schema, table = reader.number(4), _name(reader), _name(reader)
                reader.expect(b"A", "block")
                attributes = tuple(_attribute(reader) for _ in range(reader.number(2)))
                return m.Relation(relation_id, schema, table, None, attributes)
            case b"S":
                reader.expect(b"\x01", "startup message version")
                answer = {}
                while reader.left:
                    key = reader.string()
                    answer[key] = reader.string()
                return m.Startup(answer)
        return None


def _name(reader: Reader) -> str:
    return reader.counted_string(reader.number(1))


def _attribute(reader: Reader) -> m.Attribute:
    reader.expect(b"C", "block")
    flags, name = reader.number(1), None
    while reader.peek() not in (b"C", b""):
        kind, size = reader.take(1), reader.number(2)
        if kind == b"N":
            name = reader.counted_string(size)
        else:
            reader.take(size)
    if name is None:
        raise reader.error("a column has no name block")
    return m.Attribute(name, bool(flags & 1))


class QueueEntry(NamedTuple):
    """A row of `pglogical.queue`: a TRUNCATE (T), DDL (Q), a sequence (S) or a table sync (A)."""

    kind: str
    payload: Any

    @property
    def truncated(self) -> str | None:
        match self:
            case ("T", {"schema_name": str(schema), "table_name": str(table)}):
                return qualified(schema, table)
        return None


def is_queue(relation: m.Relation) -> bool:
    return (relation.schema, relation.table) == ("pglogical", "queue")


def queue_entry(relation: m.Relation, row: m.Row, encoding: str) -> QueueEntry | None:
    if row.operation != m.INSERT or row.new is None:
        return None
    fields = {a.name: field for a, field in zip(relation.attributes, row.new, strict=True)}
    try:
        kind, message = fields["message_type"], fields["message"]
        # Binary values come in the client's encoding, which is UTF-8.
        text = (message.value or b"").decode("utf-8" if message.kind == m.BINARY else encoding)
        return QueueEntry((kind.value or b"").decode(), json.loads(text))
    except (KeyError, ValueError) as error:
        raise ProtocolError("a row of pglogical.queue is not a queue entry", b"I", 0) from error


def parse_json(data: bytes, encoding: str) -> dict[str, Any] | None:
    """Decode a message of the JSON format. An origin has no content there."""
    if not data:
        return None
    try:
        message = json.loads(data.decode(encoding), parse_float=Decimal)
    except ValueError as error:
        fault = "the message is not JSON (the plugin does not escape quotes in table names)"
        raise ProtocolError(fault, data[:1], getattr(error, "pos", 0)) from error
    if not isinstance(message, dict):
        raise ProtocolError("the message is not a JSON object", data[:1], 0)
    return message
