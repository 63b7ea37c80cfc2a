"""What the two output plugins' formats share, and the message-by-message decoder of rows."""

import abc
from dataclasses import dataclass
from typing import ClassVar

from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.protocol.messages import (
    DELETE,
    INSERT,
    NULL,
    TEXT,
    UNCHANGED,
    WITHHELD,
    Message,
    Row,
    Value,
)
from airflow_provider_pglogical.protocol.reader import Reader


@dataclass(frozen=True)
class Dialect(abc.ABC):
    """One plugin's format, as negotiated."""

    encoding: str = "utf-8"  # Python's name for the encoding of names and text values
    binary: bool = False
    local_only: bool = False  # transactions that have an origin are left out

    begin_header: ClassVar[bytes]  # what a Begin message has before its fields, without flags
    relation_offset: ClassVar[int]  # where a row message names its relation
    old_tuple_types: ClassVar[bytes]
    tuple_format: ClassVar[bytes]  # between a tuple's type and its count
    text_terminator: ClassVar[bytes]

    @property
    def field_kinds(self) -> bytes:
        return b"nutbhx" if self.binary else b"nuthx"

    def parse(self, data: bytes, width: int | None = None) -> Message:
        """Decode one message. A row's tuples must have `width` fields, if that is given."""
        if not data:
            raise ProtocolError("the message is empty", b"", 0)
        reader = Reader(data, self.encoding)
        message = self._row(reader, width) if data[0] in b"IUD" else self._control(reader)
        if message is None:
            raise reader.error("this kind of message is unknown", 1)
        reader.finish()
        return message

    @abc.abstractmethod
    def _control(self, reader: Reader) -> Message | None:
        """Decode any message but a row."""

    def _row(self, reader: Reader, width: int | None) -> Row:
        operation = reader.data[0]
        reader.take(self.relation_offset - 1)
        relation_id = reader.number(4)
        old = new = None
        if operation == DELETE or (operation != INSERT and reader.peek() != b"N"):
            old = self._tuple(reader, self.old_tuple_types, width)
        if operation != DELETE:
            new = self._tuple(reader, b"N", width)
        return Row(operation, relation_id, old, new)

    def _tuple(self, reader: Reader, types: bytes, width: int | None) -> tuple[Value, ...]:
        reader.expect(types, "tuple type")
        if self.tuple_format:
            reader.expect(self.tuple_format, "tuple format")
        count = reader.number(2)
        if width not in (None, count):
            raise reader.error(f"found {count} fields, but the relation has {width}", 2)
        return tuple(self._field(reader) for _ in range(count))

    def _field(self, reader: Reader) -> Value:
        if reader.peek() == b"i":
            raise reader.error("found a value in internal binary format, which was not requested")
        kind = reader.expect(self.field_kinds, "field kind")
        if kind in (NULL, UNCHANGED, WITHHELD):
            return Value(kind)
        value = reader.take(reader.number(4))
        if kind == TEXT and not value.endswith(self.text_terminator):
            raise reader.error("a text value lacks its closing NUL", 1)
        return Value(kind, value.removesuffix(self.text_terminator) if kind == TEXT else value)
