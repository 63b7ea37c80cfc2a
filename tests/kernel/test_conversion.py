"""Stored values, printed and cast, with PostgreSQL as the oracle."""

import random
import struct
from datetime import datetime, timedelta

import psycopg
import pytest

from airflow_provider_pglogical.kernel.values import casts, lake_types, printing
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.log.layout import lake_type, numeric_digits
from airflow_provider_pglogical.protocol import arrays

WORDS = ["", " ", "NULL", "null", "a b", "a,b", '"', "\\", "{x}", "\t", "a\n", "é🙂", "\\x41", "x "]
EDGES = {
    "float": ["0", "-0", "NaN", "-Infinity", "0.5", "2.5", "0.0001", "0.00001", "1e6", "1e15"],
    "numeric": ["0", "0.5", "-2.5", "1.005", "-0.004", "100", "0.00000001"],
    "timestamp": ["0001-01-01", "9999-12-30 23:59:59.9999", "1999-12-31 23:59:59.5", "2001-02-03"],
    "int": ["0", "1", "-1"],
}
INPUTS = {
    "to int": [" 7 ", "+3", "x", "99999999999"],
    "to uuid": ["A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11", "a0eebc999c0b4ef8bb6d6bb9bd380a11", "x"],
    "to time": ["2020-01-02T03:04:05Z", "2020-01-02 03:04+02", "2020-01-02", "20200102", "x"],
    "to bool": ["TRUE", " no", "1", "off", "x"],
    "to json": ['{"bb":1e2, "c":[1.50,-0,"é\\n\\u0041"],"é":{}, "c" :null}', " [1E-3, true] ", "x"],
    "to number": ["1.50", "1e3", "-.5", "NaN", "x"],
}


def literals(kind, chance):
    """Some values of a type, as input for the server."""
    base, _, _ = kind.partition("(")

    def number(digits, places):
        whole = chance.randrange(10 ** chance.randint(0, digits))
        return f"{chance.choice('+-')}{whole}.{chance.randrange(10**places):0{places}}"

    def moment():
        microseconds = chance.randrange(10**17) // (unit := 10 ** chance.randint(0, 7)) * unit
        return str(datetime.min + timedelta(microseconds=microseconds))

    def real(code):
        bits = struct.unpack(code, chance.randbytes(struct.calcsize(code)))[0]
        return chance.choice([repr(bits), number(chance.choice([4, 17]), 3)])

    edges, make = {
        "bool": ([], lambda: chance.choice("tf")),
        "int2": (EDGES["int"], lambda: str(chance.randint(-32768, 32767))),
        "int4": (EDGES["int"], lambda: number(9, 1)[:-2]),
        "int8": (EDGES["int"], lambda: number(18, 1)[:-2]),
        "float4": (EDGES["float"], lambda: real("f")),
        "float8": (EDGES["float"], lambda: real("d")),
        "numeric": (EDGES["numeric"], lambda: number(4, chance.randint(1, 9))),
        "money": ([], lambda: number(9, 2)),
        "bytea": (["\\x"], lambda: f"\\x{chance.randbytes(3).hex()}"),
        "text": (WORDS, lambda: "".join(chance.sample(WORDS, 2))),
        "char": (WORDS, lambda: chance.choice(WORDS)),
        **dict.fromkeys(("date", "time", "timestamp", "timestamptz"), (EDGES["timestamp"], moment)),
    }[base]
    values = [*edges, *(make() for _ in range(60))]
    return [value for value in values if base != "time" or ":" in value]


class Oracle:
    def __init__(self, connection):
        self.connection = connection
        connection.execute("""
            SET TimeZone = 'UTC'; SET lc_monetary = 'C';
            CREATE FUNCTION pg_temp.cast(value text, was text, kind text) RETURNS text AS $$
            BEGIN
                EXECUTE format('SELECT format($f$%%s$f$, %L::%s::%s)', value, was, kind) INTO value;
                RETURN value;
            EXCEPTION WHEN data_exception THEN RETURN NULL;
            END $$ LANGUAGE plpgsql
        """)

    def column(self, kind):
        element = kind.removesuffix("[]")
        result = self.connection.execute(f"SELECT NULL::{element}").pgresult
        oid = result.ftype(0)
        return Column(1, "c", oid, kind, oid, result.fmod(0), is_array=kind != element)

    def cast(self, values, was, kind):
        """None where the server refuses."""
        query = "SELECT pg_temp.cast(v, %s, %s) FROM unnest(%s::text[]) v"
        return [text for (text,) in self.connection.execute(query, [was, kind, values])]

    def samples(self, kind, seed):
        """The text of values of a type, and of arrays of them."""
        chance = random.Random(f"{seed} {kind}")
        values = self.cast(literals(kind, chance), kind, kind)
        values = [value for value in values if value is not None]
        lists = (chance.choices([*values, None], k=chance.randrange(4)) for _ in range(20))
        query = f"SELECT %s::text[]::{kind}[]::text"
        return values, [self.connection.execute(query, [each]).fetchone()[0] for each in lists]


@pytest.fixture(scope="module")
def oracle(server):
    with psycopg.connect(server.uri("postgres"), autocommit=True) as connection:
        yield Oracle(connection)


def packed(texts):
    return arrays.pack([*(text.encode() for text in texts), None])


@pytest.mark.parametrize(
    ("kind", "override"),
    [
        *((kind, None) for kind in ("bool", "int2", "int8", "float4", "float8", "text", "bytea")),
        *((kind, None) for kind in ("date", "timestamp", "timestamptz", "char(5)")),
        *((f"numeric({digits})", None) for digits in ("12,8", "38,18", "9,0", "5,-2")),
        ("bool", "int"),
        ("int4", "double"),
        ("int8", "decimal(38,2)"),
        ("float4", "double"),
        ("numeric(9,2)", "double"),
        ("numeric(9,2)", "decimal(38,9)"),
        ("date", "timestamp"),
        ("timestamp", "timestamp"),
        ("timestamptz", "timestamp_ntz"),
        ("text", "binary"),
    ],
)
def test_a_lakes_value_is_printed_as_postgresql_prints_it(oracle, kind, override):
    for texts, suffix in zip(oracle.samples(kind, 1), ("", "[]"), strict=True):
        column = oracle.column(kind + suffix)
        stored = override and (f"array<{override}>" if suffix else override)
        values, rescued = lake_types.typed(packed(texts), stored or lake_type(column), column)
        _, scale = numeric_digits(column) or (0, 0)
        assert rescued is None
        printed = printing.printed(values[1:], column.base_oid, max(scale, 0))
        assert printed.to_pylist() == packed(texts)[1:].to_pylist()


NUMBERS = ["int2", "int4", "int8", "float4", "float8", "numeric", "numeric(8,2)", "numeric(5,-2)"]
TIMES = ["date", "timestamp", "timestamp(0)", "timestamptz", "timestamptz(3)"]
CASTS = {
    **{kind: [*NUMBERS, "text"] for kind in NUMBERS},
    **{kind: [*TIMES, "text"] for kind in TIMES},
    "int4": [*NUMBERS, "bool", "money", "char(12)"],
    "numeric": [*NUMBERS, "money", "varchar"],
    "timestamp": [*TIMES, "time", "time(2)", "text"],
    "time": ["time(0)", "text"],
    "bool": ["int4", "text"],
    "money": ["numeric", "numeric(20,4)", "text"],
    "char(5)": ["text", "varchar(9)", "char(8)"],
    "bytea": ["text"],
}


def assert_cast(oracle, texts, was, kind):
    column, old = oracle.column(kind), oracle.column(was)
    result, rounded, _ = casts.cast(packed(texts), old.base_oid, column, None, ["UTC"])
    wanted = oracle.cast(texts, was, kind)
    rounded = rounded.to_pylist() if rounded else [None] * len(result)
    for text, ours, theirs, kept in zip(texts, result.to_pylist(), wanted, rounded, strict=False):
        if theirs is not None or not column.is_array:
            assert ours.decode() == (text if theirs is None else theirs), (text, was, kind)
        assert kept in (None, text.encode())
    assert result[-1].as_py() is None


@pytest.mark.parametrize("was", CASTS)
def test_a_value_is_cast_as_postgresql_casts_it(oracle, was):
    values, lists = oracle.samples(was, 2)
    for kind in CASTS[was]:
        assert_cast(oracle, values, was, kind)
        assert_cast(oracle, lists, f"{was}[]", f"{kind}[]")


@pytest.mark.parametrize(
    ("inputs", "kinds"),
    [
        ("to int", ["int4", "int8"]),
        ("to uuid", ["uuid", "bytea"]),
        ("to time", ["date", "timestamp", "timestamptz"]),
        ("to bool", ["bool"]),
        ("to json", ["jsonb"]),
        ("to number", ["numeric", "numeric(9,3)", "float8"]),
    ],
)
def test_text_is_read_as_postgresql_reads_it(oracle, inputs, kinds):
    for kind in kinds:
        assert_cast(oracle, INPUTS[inputs], "text", kind)


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/Dublin", "Australia/Lord_Howe"])
def test_a_time_is_cast_as_postgresql_casts_it_in_any_zone(oracle, zone):
    days = ["2024-03-10", "2024-03-31", "2024-04-07", "2024-10-06", "2024-10-27", "2024-11-03"]
    times = [f"{day} 0{hour}:45:00" for day in days for hour in range(8)]
    for was, kind, texts in [
        ("timestamp", "timestamptz", times),
        ("date", "timestamptz", days),
        *(("timestamptz", k, [f"{e}+00" for e in times]) for k in ("timestamp", "date", "time")),
    ]:
        with oracle.connection.transaction():
            oracle.connection.execute(f"SET LOCAL TimeZone = '{zone}'")
            wanted = oracle.cast(texts, was, kind)
        ours = casts.cast(
            packed(texts), oracle.column(was).base_oid, oracle.column(kind), None, [zone]
        )
        assert ours.text == packed(oracle.cast(wanted, kind, kind))


@pytest.mark.parametrize(
    ("was", "kind", "exact", "inexact"),
    [
        ("numeric", "numeric(5,1)", "1.50", "1.55"),
        ("numeric[]", "int4[]", "{1.0,2}", "{1.0,2.5}"),
        ("float8", "float4", "0.1", "0.123456789012"),
        ("timestamp", "date", "2020-01-02 00:00:00", "2020-01-02 00:00:01"),
        ("int4", "bool", "1", "2"),
    ],
)
def test_a_cast_tells_which_values_it_rounded(oracle, was, kind, exact, inexact):
    result = casts.cast(packed([exact, inexact]), oracle.column(was).base_oid, oracle.column(kind))
    assert result.inexact.to_pylist() == [None, inexact.encode(), None]
