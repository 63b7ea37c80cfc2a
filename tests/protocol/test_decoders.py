import contextlib
import random
import struct

import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput
from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.pgoutput import PgOutputDialect
from tests.support.decoding import by_column, frame, one_by_one


def mutated(data, chance):
    at = chance.randrange(min(len(data), chance.choice([12, 40, len(data)])))
    byte = bytes([chance.choice(b"\x00\x01\x7f\xffnutbiKONTIUDSEcAbPKrM")])
    return chance.choice(
        [data[:at], data + byte, data[:at] + byte + data[at + 1 :], data[:at] + data[at + 1 :]]
    )


def test_both_decoders_give_one_answer_for_real_and_mutated_rows(sample):
    chance, dialect = random.Random(1), sample.agreement.dialect
    rows = [data for data in sample.messages if data[0] in b"IUD"][:6]
    decoded = by_column(rows, sample.width, dialect)
    assert decoded == one_by_one(rows, sample.width, dialect)
    assert [chr(operation) for operation, _, _ in decoded] == list("IIUUUD")
    assert [field.kind for field in decoded[4][2]].count(m.UNCHANGED) == 1
    refused = 0
    for _ in range(400):
        messages = chance.sample(rows, chance.randint(1, 6))
        index = chance.randrange(len(messages))
        messages[index] = mutated(messages[index], chance)
        answer = one_by_one(messages, sample.width, dialect)
        assert by_column(messages, sample.width, dialect) == answer
        refused += answer == index
    assert 200 < refused < 400


def test_framing_does_not_depend_on_batches_and_only_raises_our_errors(sample):
    chance, whole = random.Random(2), frame(sample.agreement, sample.messages)
    assert [change["position"] for change in whole] == list(range(7))
    for size in (1, 2, 3):
        assert frame(sample.agreement, sample.messages, size) == whole
    for _ in range(250):
        messages = list(sample.messages)
        index = chance.randrange(len(messages))
        messages[index : index + 1] = chance.choice([[], [mutated(messages[index], chance)]])
        with contextlib.suppress(PglogicalError):
            assert len(frame(sample.agreement, messages)) <= len(whole) + 1


def test_an_error_names_the_lsn_the_kind_and_the_offset(take_sample):
    sample = take_sample(PgOutput())
    begin = sample.first(b"B")
    lsn = r"[0-9A-F]+/[0-9A-F]+"
    with pytest.raises(
        ProtocolError, match=f"LSN {lsn}, message 'Z', offset 0: this kind .* unknown"
    ):
        frame(sample.agreement, [begin, b"Z"])
    with pytest.raises(ProtocolError, match="a commit time lies outside"):
        frame(sample.agreement, [begin[:9] + b"\xf0" + begin[10:]])
    huge = b"I\0\0\0\1N\0\1t\xff\xff\xff\xf0abc"
    with pytest.raises(ProtocolError, match="offset 13: 4294967280 bytes are needed"):
        sample.agreement.dialect.parse(huge)


def test_pglogical_rules_are_enforced(take_sample):
    sample = take_sample(PgLogical())
    start, begin, relation, row, commit = (sample.first(k) for k in (b"S", b"B", b"R", b"I", b"C"))
    origin = b"O\0" + bytes(8) + b"\2a\0"
    broken = {
        "startup message must come first": [begin],
        "reserved": [start, b"B\x01" + begin[2:]],
        "are reserved": [start, b"R\x40" + relation[2:]],
        "outside a transaction": [start, relation, row],
        "before its relation's metadata": [start, begin, row, relation, commit],
        "origin must follow a begin": [start, begin, relation, origin],
        "end inside a transaction": [start, begin],
        "asked for protocol version 1, was answered 2": [
            start.replace(b"min_proto_version\x001", b"min_proto_version\x002")
        ],
        "binary.internal_basetypes=f, was answered t": [
            start.replace(b"internal_basetypes\0f", b"internal_basetypes\0t")
        ],
        "database_encoding=UTF8, was answered LATIN1": [start.replace(b"UTF8", b"LATIN1")],
    }
    for found, messages in broken.items():
        with pytest.raises(PglogicalError, match=found):
            frame(sample.agreement, messages)
    parse = sample.agreement.dialect.parse
    for found, at, byte in [
        ("tuple type", 6, b"X"),
        ("tuple format", 7, b"X"),
        ("field kind", 10, b"b"),
        ("internal binary format", 10, b"i"),
    ]:
        with pytest.raises(ProtocolError, match=found):
            parse(row[:at] + byte + row[at + 1 :])
    assert parse(relation.replace(b"C\1N", b"C\1X\0\2CNN")) == parse(relation)
    assert (
        frame(sample.agreement, [start, begin, origin, relation, row, commit])[0]["origin"] == "a"
    )


def test_each_of_several_origins_holds_for_the_rows_after_it(take_sample):
    sample = take_sample(PgOutput())
    begin, relation, row, commit = (sample.first(kind) for kind in (b"B", b"R", b"I", b"C"))
    one, two = (b"O" + bytes(8) + name for name in (b"one\0", b"two\0"))
    changes = frame(sample.agreement, [begin, relation, row, one, row, two, row, commit])
    assert [change["origin"] for change in changes] == [None, "one", "two"]


def test_type_messages_and_the_abort_fields_of_version_4():
    parse = PgOutputDialect().parse
    assert parse(b"Y\0\0\0\x09\0int4\0") == m.Type(9, "pg_catalog", "int4")
    assert parse(struct.pack(">cII", b"A", 7, 8)) == m.StreamAbort(7, 8, None, None)
    assert parse(struct.pack(">cIIQq", b"A", 7, 8, 99, 5)) == m.StreamAbort(7, 8, 99, 5)
