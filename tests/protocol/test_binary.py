"""Binary values come out as the very text that the server prints."""

import random
import struct

import pytest

from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.protocol import arrays, binary, oids


def floats(chance, layout):
    size = struct.calcsize(layout)
    raw = [repr(struct.unpack(layout, chance.randbytes(size))[0]) for _ in range(1500)]
    digits = [f"{chance.randrange(-999, 999)}e{chance.randrange(-9, 35)}" for _ in range(1500)]
    return raw + digits + [repr(2.0**n) for n in range(-40, 120)] + ["0.0001", "1e6", "1e15", "-0"]


def decimals(chance):
    digits = (chance.randrange(-(10 ** chance.randrange(30)), 10**9) for _ in range(2000))
    return [f"{n}e{chance.randrange(-40, 20)}" for n in digits] + ["0", "0.00", "NaN", "-Infinity"]


def moments(chance):
    return [
        f"{chance.randrange(1, top):04}-{chance.randrange(1, 13)}-{chance.randrange(1, 29)}"
        f" 10:20:{chance.randrange(60)}.{chance.choice([0, 5, 120, 999999])}{era}"
        for top, era in [(4700, " BC"), (9999, ""), (290000, "")] * 300
    ] + ["infinity", "-infinity", "0001-02-29 BC", "2000-01-01"]


VALUES = {
    "float4": lambda chance: floats(chance, ">f"),
    "float8": lambda chance: floats(chance, ">d"),
    "numeric": decimals,
    "date": moments,
    "timestamp": moments,
    "timestamptz": moments,
}


@pytest.mark.parametrize("kind", VALUES)
def test_random_values_print_as_on_the_server(server, kind):
    send = f"{kind}send" if kind.startswith("float") else f"{kind}_send"
    rows = server.query(
        f"SELECT {send}(v), format('%%s', v) FROM unnest(%s::text[]::{kind}[]) v",
        VALUES[kind](random.Random(1)),
    )
    values = arrays.pack([None, *(data for data, _ in rows)])
    printed = binary.to_text(values, getattr(oids, kind.upper())).to_pylist()
    assert printed == [None, *(text.encode() for _, text in rows)]


def test_a_value_of_the_wrong_length_or_range_is_refused():
    with pytest.raises(ProtocolError, match="not of type 23"):
        binary.to_text(arrays.pack([b"12", b"123456"]), oids.INT4)
    with pytest.raises(ProtocolError, match="not of type 1083"):
        binary.to_text(arrays.pack([b"\xff" * 8]), oids.TIME)
