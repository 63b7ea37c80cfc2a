"""Values that a lake's type has no room for: the column has the nearest, and the text is kept."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from pyiceberg.expressions import GreaterThan, LessThan

from airflow_provider_pglogical import PglogicalError, Table
from airflow_provider_pglogical.kernel.values import lake_types
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.protocol import arrays, oids
from airflow_provider_pglogical.steps import check, verify
from tests.support import delta

pytestmark = pytest.mark.no_spark
GREATEST = Decimal("9" * 20 + "." + "9" * 18)
LAST, FIRST = datetime.max.replace(tzinfo=UTC), datetime.min.replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("source", "kind", "near"),
    [
        (
            oids.NUMERIC,
            "decimal(38,18)",
            {
                "0.66666666666666666667": Decimal("0.666666666666666667"),
                "-0.0000000000000000000001": 0,
                "9" * 20 + "." + "9" * 19: GREATEST,
                "1" + "0" * 20: GREATEST,
                "-" + "7" * 1000: GREATEST.copy_negate(),
                "Infinity": GREATEST,
                "-Infinity": GREATEST.copy_negate(),
                "NaN": None,
            },
        ),
        (oids.NUMERIC, "decimal(38,9)", {"3.3333333333333333": Decimal("3.333333333")}),
        (oids.FLOAT8, "decimal(3,3)", {"1e-05": 0, "1": Decimal("0.999")}),
        (oids.NUMERIC, "int", {"2.5": 2, "-3.5": -4, "1" * 11: 2**31 - 1}),
        (oids.NUMERIC, "bigint", {"-" + "1" * 30: -(2**63), "NaN": None}),
        (oids.TEXT, "int", {"many": None, "": None}),
        (
            oids.DATE,
            "date",
            {"infinity": date.max, "10000-01-01": date.max, "0300-05-06 BC": date.min},
        ),
        (oids.DATE, "timestamp", {"infinity": LAST, "-infinity": FIRST}),
        (oids.TIMESTAMP, "timestamp_ntz", {"294276-12-31 23:59:59": datetime.max}),
        (oids.TIMESTAMPTZ, "timestamp", {"0044-03-15 00:00:00.5+00 BC": FIRST}),
        (
            oids.TIMESTAMPTZ,
            "date",
            {"1960-01-02 23:00:00+00": date(1960, 1, 2), "infinity": date.max},
        ),
        (oids.DATE, "array<date>", {"{2020-01-02,infinity}": [date(2020, 1, 2), date.max]}),
        (
            oids.NUMERIC,
            "array<decimal(3,1)>",
            {"{0.26,NaN,NULL,100}": [Decimal("0.3"), None, None, Decimal("99.9")]},
        ),
        (oids.INT4, "array<int>", {"{{1,2},{3,NULL}}": [1, 2, 3, None], "[-1:0]={4,5}": [4, 5]}),
        (oids.TEXT, "array<string>", {'{{"a,{b}"},{""},{c}}': ["a,{b}", "", "c"], "x": None}),
    ],
)
def test_the_nearest_value_stands_in(source, kind, near):
    column = Column(1, "c", source, "", source, -1)
    for texts in [[*near, None, *near], *([text] for text in near)]:
        packed = arrays.pack([None if text is None else text.encode() for text in texts])
        values, rescued = lake_types.typed(packed, kind, column)
        assert values.type == lake_types.arrow_type(kind)
        assert values.to_pylist() == [near.get(text) for text in texts]
        assert rescued.to_pylist() == texts


def test_a_numeric_without_a_precision_is_a_number_except_in_a_key(rig, caplog):
    insert = """INSERT INTO t SELECT {} + row_number() OVER (), n, n, ARRAY[n], n
                FROM unnest(ARRAY[9.5, 10.25, 1 / 3.0, -1e30]) n;"""
    rig.sync(f"""
        CREATE DOMAIN amount AS numeric;
        CREATE TABLE t (id numeric PRIMARY KEY, n numeric, a amount, list numeric[], wide numeric(50,2));
        {insert.format(0)}
    """)
    rig.check(insert.format(10))
    decimal = "decimal(38, 18)"
    kinds = [str(field.field_type) for field in rig.iceberg("t").schema().fields[:-1]]
    assert kinds == ["string", decimal, decimal, f"list<{decimal}>", "string"]
    amounts = sorted(set(rig.rows("t")["n"].to_pylist()))
    assert amounts == [GREATEST.copy_negate(), Decimal("0." + "3" * 18), 9.5, 10.25]
    assert "public.t: 2 values of column 'n' do not fit its type" in caplog.text

    found = verify.verify(rig.bound)["iceberg"].tables["public.t"]
    assert (found.equal, found.rescued) == (True, {"n": 4, "a": 4, "list": 4})
    assert found.out_of_range == {"n": 2, "a": 2}
    assert "'n' is inexact in 4 rows: see _cdc_rescued. In 2 of them" in caplog.text

    assert not check.check(rig.bound)
    assert "Its columns wide are numbers that a lake has as strings" in caplog.text
    assert "Table('public.t', column_types={'wide': 'decimal(38,2)'})" in caplog.text
    rig.configure(tables=[Table("public.t", column_types={"wide": "decimal(38,2)"})])
    rig.check()
    assert max(rig.rows("t")["wide"].to_pylist()) == 10.25


@pytest.mark.slow
def test_a_numeric_keeps_its_lake_type_until_the_user_or_the_source_asks(rig):
    def kinds():
        return [str(field.field_type) for field in rig.iceberg("t").schema().fields[:-1]]

    decimal = "decimal(38, 18)"
    rig.check("""
        CREATE TABLE t (a numeric PRIMARY KEY, b numeric NOT NULL, c text);
        INSERT INTO t VALUES (1.5, 2.5, '3.5');
    """)
    rig.check("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (b)")
    assert kinds() == ["string", decimal, "string"]
    rig.configure(tables=[Table("t", column_types={"a": "decimal(38,18)", "b": "string"})])
    rig.check("ALTER TABLE t ALTER c TYPE numeric USING c::numeric")
    assert kinds() == [decimal, "string", decimal]


@pytest.mark.parametrize(
    "kind",
    ["iceberg", "delta", pytest.param("iceberg-sql", marks=pytest.mark.slow)],
)
def test_a_filter_finds_infinity_in_a_partition_column(make_rig, kind):
    by = ["d", "tz", "ts"] if kind == "delta" else ["month(d)", "hour(tz)", "day(ts)", "d2"]
    rig = make_rig(sinks=[kind], tables=[Table("t", partition_by=by)])
    insert = """INSERT INTO t SELECT {} + n, v::date, v::date, v::timestamp, v::timestamptz
                FROM unnest('{{infinity,-infinity,2020-01-02}}'::text[]) WITH ORDINALITY x (v, n);"""
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, d date, d2 date, ts timestamp, tz timestamptz)")
    rig.sync(insert.format(0))
    rig.check(insert.format(10) + "UPDATE t SET id = 21 WHERE id = 1; DELETE FROM t WHERE id = 2")

    def found(column, later):
        moment = "2010-01-01" if not later else "2030-01-01"
        if kind == "delta":
            query = f"SELECT id FROM t WHERE {column} {'<>'[later]} '{moment}'"
            return sorted(key for (key,) in delta.select(rig.delta("t"), query))
        moment += {"ts": "T00:00:00", "tz": "T00:00:00+00:00"}.get(column, "")
        scan = rig.iceberg("t").scan((GreaterThan if later else LessThan)(column, moment))
        return sorted(scan.to_arrow()["id"].to_pylist())

    for column in ("d", "d2", "ts", "tz"):
        assert (found(column, later=True), found(column, later=False)) == ([11, 21], [12])
    if kind != "iceberg":
        assert not verify.findings(verify.verify(rig.bound))


MERGING = [
    ("numeric", "double"),
    ("bigint", "double"),
    ("int", "float"),
    ("float8", "float"),
    ("float8", "decimal(20,4)"),
    ("numeric(9,4)", "decimal(9,2)"),
    ("numeric(9,4)", "bigint"),
    ("numeric(16,2)", "double"),
    ("timestamptz", "date"),
    ("int", "boolean"),
    ("text", "bigint"),
    ("text", "timestamp"),
    ("text[]", "array<int>"),
]
APART = [
    ("int", "bigint"),
    ("bigint", "int"),
    ("int", "double"),
    ("bigint", "decimal(38,0)"),
    ("numeric", "decimal(9,2)"),
    ("numeric(9,2)", "decimal(38,9)"),
    ("float8", "double"),
    ("float4", "double"),
    ("date", "timestamp"),
    ("timestamptz", "string"),
    ("uuid", "binary"),
    ("bool", "int"),
    ("int[]", "array<bigint>"),
]


def test_an_override_that_can_make_two_keys_one_is_refused(rig):
    tables = {f"t{n:02}": pair for n, pair in enumerate(MERGING + APART)}
    rig.sql(
        "".join(
            f"CREATE TABLE {t} (n int, k {k}, PRIMARY KEY (n, k));" for t, (k, _) in tables.items()
        )
    )
    rig.configure(tables=[Table(t, column_types={"k": kind}) for t, (_, kind) in tables.items()])
    problems = "\n".join(check.check(rig.bound))
    refused = [
        pair for t, pair in tables.items() if f"{t}: Its key column 'k' is to be" in problems
    ]
    assert refused == MERGING


def test_a_type_map_is_refused_for_a_key_and_harmless_without_one(rig):
    rig.configure(type_map={"numeric": "double"})
    with pytest.raises(PglogicalError, match=r"public\.t.*key.*column_types={'id': 'string'}"):
        rig.sync("""
            CREATE TABLE t (id numeric PRIMARY KEY, v text);
            INSERT INTO t VALUES (20240101000000001, 'a'), (20240101000000002, 'b');
            CREATE TABLE keyless AS SELECT id FROM t; ALTER TABLE keyless REPLICA IDENTITY FULL;
        """)
    rig.configure(tables=["keyless", Table("t", column_types={"id": "string"})])
    rig.sync()
    rig.check("UPDATE t SET v = 'c' WHERE v = 'a'; DELETE FROM keyless WHERE id % 2 = 1")
