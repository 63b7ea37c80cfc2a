"""pgoutput, versions 1 to 4: "Logical Replication Message Formats" in PostgreSQL's manual.

Inside a stream block, rows and metadata carry an xid; `sequencer` removes it before they get here.
"""

import struct

from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.reader import Reader


class PgOutputDialect(Dialect):
    """The format of pgoutput."""

    begin_header = b"B"
    relation_offset = 1
    old_tuple_types = b"KO"
    tuple_format = b""
    text_terminator = b""

    def _control(self, reader: Reader) -> m.Message | None:
        match kind := reader.data[:1]:
            case b"B":
                return m.Begin(*reader.unpack(">QqI"))
            case b"C":
                return m.Commit(*reader.unpack(">xQQq"))
            case b"O":
                return m.Origin(reader.number(8), reader.string())
            case b"R":
                return _relation(reader)
            case b"Y":
                return m.Type(reader.number(4), reader.string() or "pg_catalog", reader.string())
            case b"T":
                count, options = reader.unpack(">IB")
                ids = tuple(reader.number(4) for _ in range(count))
                return m.Truncate(ids, bool(options & 1), bool(options & 2))
            case b"M":
                flags, lsn = reader.unpack(">BQ")
                prefix = reader.string()
                return m.LogicalMessage(bool(flags & 1), lsn, prefix, reader.take(reader.number(4)))
            case b"S":
                return m.StreamStart(*reader.unpack(">I?"))
            case b"E":
                return m.StreamStop()
            case b"c":
                return m.StreamCommit(*reader.unpack(">IxQQq"))
            case b"A":
                return m.StreamAbort(*reader.unpack(">IIQq" if reader.left > 8 else ">II"))
            case b"b" | b"P" | b"p" | b"K":
                lsn, end_lsn, time, xid = reader.unpack(">QQqI" if kind == b"b" else ">xQQqI")
                return m.TwoPhase(kind, lsn, end_lsn, time, xid, reader.string())
            case b"r":
                prepare_end, end, prepare_time, time, xid = reader.unpack(">xQQqqI")
                return m.RollbackPrepared(
                    prepare_end, end, prepare_time, time, xid, reader.string()
                )
        return None


def _relation(reader: Reader) -> m.Relation:
    relation_id, schema, table = reader.number(4), reader.string(), reader.string()
    identity = chr(reader.expect(b"dnfi", "replica identity"))
    attributes = []
    for _ in range(reader.number(2)):
        flags, name = reader.number(1), reader.string()
        attributes.append(m.Attribute(name, bool(flags & 1), *reader.unpack(">Ii")))
    return m.Relation(relation_id, schema or "pg_catalog", table, identity, tuple(attributes))


def begin(commit_lsn: int, time: int, xid: int) -> bytes:
    return struct.pack(">cQqI", b"B", commit_lsn, time, xid)


def commit(commit_lsn: int, end_lsn: int, time: int) -> bytes:
    return struct.pack(">cxQQq", b"C", commit_lsn, end_lsn, time)
