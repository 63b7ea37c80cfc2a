"""Every kind of value, by snapshot and by stream."""

import logging
from decimal import Decimal

import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput, Table
from airflow_provider_pglogical.kernel.values import lake_types
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.protocol import arrays, oids

pytestmark = pytest.mark.no_spark
# type: (the lake's type, values)
BINARY_TOO = {
    "bool": ("boolean", ["t", "f"]),
    "int2": ("int", ["-32768", "32767"]),
    "int4": ("int", ["-2147483648", "0"]),
    "int8": ("long", ["-9223372036854775808", "9223372036854775807"]),
    "oid": ("long", ["4294967295"]),
    "float4": ("float", ["3.4028235e38", "1e-45", "NaN", "-Infinity", "0.1", "-0"]),
    "float8": ("double", ["0.30000000000000004", "5e-324", "1e23", "Infinity"]),
    "numeric": ("decimal(38, 18)", ["1e60", "-0." + "0" * 40 + "10", "NaN", "10.25"]),
    "numeric(38,9)": ("decimal(38, 9)", ["9" * 29 + "." + "9" * 9, "-0.000000001", "NaN"]),
    "numeric(3,-2)": ("decimal(5, 0)", ["99900"]),
    "numeric(2,5)": ("decimal(5, 5)", ["0.00012"]),
    "numeric(50,2)": ("string", ["1.50"]),
    "text": ("string", ["\ufeffmark", "", 'a,"b"\r\n\\.', "🙂", "\\N"]),
    "varchar(5)": ("string", ["abc  "]),
    "char(5)": ("string", ["ab"]),
    "name": ("string", ["x"]),
    "bytea": ("binary", ["\\x00ff", ""]),
    "date": ("date", ["0001-01-01", "9999-12-31", "10000-01-01", "0001-12-31 BC", "-infinity"]),
    "time": ("string", ["24:00:00", "00:00:00.000010"]),
    "timestamp": ("timestamp", ["1969-12-31 23:59:59.999999", "294276-12-31 23:59:59", "infinity"]),
    "timestamptz": ("timestamptz", ["1883-11-18 12:00:10-05", "0044-03-15 00:00:00.5+00 BC"]),
    "uuid": ("string", ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
    "json": ("string", ['{"a": 1,  "a": 2}', "null"]),
    "jsonb": ("string", ['{"b": 1.50, "a": "é"}']),
    "mood": ("string", ["so so"]),
    "cents": ("decimal(9, 2)", ["1.10"]),
}
TEXT_ONLY = {
    "timetz": ("string", ["01:02:03+05:30"]),
    "interval": ("string", ["-1 year 2 mons -3 days 04:05:06.789"]),
    "money": ("string", ["-1234.56"]),
    '"char"': ("string", ["x"]),
    "bit(3)": ("string", ["101"]),
    "varbit": ("string", ["", "1"]),
    "inet": ("string", ["192.0.2.1", "::1/64"]),
    "cidr": ("string", ["192.0.2.0/24"]),
    "macaddr": ("string", ["08:00:2b:01:02:03"]),
    "macaddr8": ("string", ["08:00:2b:01:02:03:04:05"]),
    "xml": ("string", ["text <a>b</a>"]),
    "jsonpath": ("string", ["$.a[*]"]),
    "tsvector": ("string", ["a:1 b:2"]),
    "tsquery": ("string", ["a & !b"]),
    "pg_lsn": ("string", ["16/B374D848"]),
    "point": ("string", ["(0.1,2)"]),
    "polygon": ("string", ["((0,0),(1,1),(1,0))"]),
    "circle": ("string", ["<(0,0),1>"]),
    "box[]": ("string", ["{(1,1),(0,0);(2,2),(1,1)}"]),
    "int2vector": ("string", ["1 2"]),
    "tstzrange": ("string", ["[2020-01-01 00:00+02,infinity)", "empty"]),
    "int4multirange": ("string", ["{[1,3),[5,7)}"]),
    "pair": ("string", ['(1,"x y")', "(,)"]),
    "hstore": ("string", ['a=>NULL, "b c"=>1']),
    "int8[]": ("list<long>", ["{1,NULL}", "{}", "{{1},{2}}", "[0:0]={1}"]),
    "bool[]": ("list<boolean>", ["{t,f,NULL}"]),
    "float8[]": ("list<double>", ["{NaN,-0,1e-300}"]),
    "text[]": ("list<string>", ['{"",NULL,"NULL","a\\\\\\"b","{x}",é}', '{"{"}']),
    "char(2)[]": ("list<string>", ["{a}"]),
    "bytea[]": ("list<binary>", ['{"\\\\x01",NULL}']),
    "date[]": ("list<date>", ["{2020-01-01}", "{2020-01-01,infinity}"]),
    "timestamptz[]": ("list<timestamptz>", ['{"2020-01-01 00:00:00.25+00"}']),
    "cents[]": ("list<decimal(9, 2)>", ["{1,2.5}", "{NaN}"]),
    "mood[]": ("list<string>", ['{"so so"}']),
    "pair[]": ("list<string>", ['{"(1,a)"}']),
}
USER_TYPES = """
    CREATE TYPE mood AS ENUM ('so so'); CREATE DOMAIN cents AS numeric(9,2);
    CREATE TYPE pair AS (a int, b text); CREATE EXTENSION hstore;
"""


def fill(rig, types):
    with rig.connect() as connection:
        for row in range(7):
            values = [listed[row] if row < len(listed) else None for _, listed in types.values()]
            connection.execute(f"INSERT INTO t VALUES (DEFAULT{', %s' * len(types)})", values)


@pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])
def test_values_are_exact_with_and_without_a_key(make_rig, binary):
    rig = make_rig(sinks=["postgres", "iceberg"], plugin=PgOutput(binary=binary))
    types = BINARY_TOO if binary else BINARY_TOO | TEXT_ONLY
    columns = ", ".join(f"c{index} {kind}" for index, kind in enumerate(types))
    rig.sql(f"{USER_TYPES} CREATE TABLE t (id serial PRIMARY KEY, {columns});")
    rig.target(USER_TYPES if binary else "CREATE EXTENSION hstore")
    fill(rig, types)
    rig.check("""
        CREATE TABLE keyless AS SELECT * FROM t UNION ALL SELECT * FROM t;
        ALTER TABLE keyless REPLICA IDENTITY FULL;
    """)
    fill(rig, types)
    # A streamed old row must equal the one that the snapshot read, in every column.
    rig.check("DELETE FROM keyless WHERE ctid IN (SELECT min(ctid) FROM keyless GROUP BY id)")

    assert rig.log.head().agreement.binary == binary
    lake_types = [str(field.field_type) for field in rig.iceberg("t").schema().fields[1:-1]]
    assert lake_types == [kind for kind, _ in types.values()]
    mood = f"SELECT pg_typeof(c{list(types).index('mood')})::text FROM t LIMIT 1"
    assert rig.target(mood) == [("mood" if binary else "text",)]


def test_a_value_without_room_is_counted_and_in_a_key_names_the_override(rig, caplog):
    rig.sql("""
        CREATE TABLE t (id int PRIMARY KEY, d date, n numeric);
        CREATE TABLE k (d date PRIMARY KEY);
        INSERT INTO t VALUES (1, 'infinity', 1.5), (2, NULL, 1.55), (3, NULL, 1e50), (4, NULL, 2^128::numeric);
        INSERT INTO k VALUES ('infinity');
    """)
    narrow = Table("t", column_types={"n": "decimal(5,1)"})
    rig.configure(tables=[narrow, "k"])
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(PglogicalError, match=r"Table\('public.k', column_types={'d': 'string'}\)"),
    ):
        rig.sync()
    assert "public.t: 3 values of column 'n' do not fit" in caplog.text
    rescued = {row["id"]: dict(row["_cdc_rescued"]) for row in rig.rows("t").to_pylist()}
    assert (rescued[1], rescued[2]) == ({"d": "infinity"}, {"n": "1.55"})

    rig.configure(tables=["t", Table("k", column_types={"d": "string"})])
    rig.check()


@pytest.mark.parametrize(
    "plugin", [PgOutput(), PgLogical(), PgLogical(binary=True)], ids=["pgoutput", "text", "binary"]
)
def test_another_database_encoding(make_rig, plugin):
    rig = make_rig(encoding="WIN1252", plugin=plugin)
    rig.start(
        """CREATE TABLE "größe" ("clé" text PRIMARY KEY, v text); INSERT INTO "größe" VALUES ('€', 'ß')"""
    )
    rig.check("""UPDATE "größe" SET v = 'œ'; INSERT INTO "größe" VALUES ('é', NULL)""")


def test_bytes_that_are_not_text_in_sql_ascii(make_rig):
    rig = make_rig(encoding="SQL_ASCII")
    insert = "INSERT INTO t VALUES ({}, convert_from('\\x61ff', 'SQL_ASCII')), ({}, 'é');"
    rig.start("CREATE TABLE t (id int PRIMARY KEY, v text);" + insert.format(1, 2))
    rig.sync(insert.format(3, 4))
    rows = rig.rows("t").sort_by("id").drop_columns("id").to_pylist()
    assert rows == 2 * [
        {"v": "a\ufffd", "_cdc_rescued": [("v", "\\x61ff")]},
        {"v": "é", "_cdc_rescued": None},
    ]


@pytest.mark.parametrize(
    ("kind", "fitting", "unfit"),
    [
        (
            "decimal(38,38)",
            ["0.5" + "0" * 37, "-0." + "9" * 38, "1e-38"],
            ["1." + "0" * 38, "1e-39"],
        ),
        (
            "decimal(5,1)",
            ["1.5" + "0" * 90, "1e+03", "1.25E1"],
            ["1e4", "1e999999999999999999999", "1_0e0", "NaN", "9" * 80],
        ),
    ],
)
def test_a_decimal_is_rescued_only_if_it_does_not_fit(kind, fitting, unfit):
    column = Column(1, "n", oids.NUMERIC, "numeric", oids.NUMERIC, -1)
    for texts in [[*fitting, *unfit], *([text] for text in fitting + unfit)]:
        values, rescued = lake_types.typed(arrays.pack([t.encode() for t in texts]), kind, column)
        rescued = rescued.to_pylist() if rescued else [None] * len(texts)
        assert rescued == [None if text in fitting else text for text in texts]
        for text, value in zip(texts, values.to_pylist(), strict=True):
            assert text in unfit or value == Decimal(text)


def test_widening_an_override_brings_rescued_values_back(rig):
    rig.configure(tables=[Table("t", column_types={"n": "decimal(3,1)"})])
    rig.sync(
        "CREATE TABLE t (id int PRIMARY KEY, n numeric(9,1)); INSERT INTO t VALUES (1, 1234.5)"
    )
    rig.configure(tables=["t"])
    rig.check()
