"""A filtered read finds the rows that a full read finds, whichever engine makes it."""

import math
import operator
from dataclasses import replace
from decimal import Decimal

import duckdb
import pytest
from pyiceberg import expressions

from airflow_provider_pglogical import Table
from tests.support import delta
from tests.support.duck import duckdb_with_iceberg

pytestmark = pytest.mark.no_spark
COLUMNS = (
    "id int PRIMARY KEY, wide numeric(38,0), cents numeric(18,2), f float8, s text, ts timestamptz"
)
ROWS = [
    """(1, 70000, -1.28, 'NaN', repeat('z', 50) || 'b', '2020-01-01 00:00:00.000999Z'),
       (2, 300, -9999999999999999.99, 2.5, repeat('é', 50), '1960-01-01 00:00:00.000001Z')""",
    f"""(3, -{"9" * 38}, 1.28, '-Infinity', repeat('😀', 40), NULL),
        (4, {"9" * 37}1, -327.68, 7, '', NULL)""",
    "(5, 1, 0, '0', repeat(U&'\\D7FF', 40), NULL), (6, NULL, NULL, NULL, repeat('m', 5000), NULL)",
]
OPERATORS = {
    "=": (operator.eq, expressions.EqualTo),
    ">=": (operator.ge, expressions.GreaterThanOrEqual),
    "<=": (operator.le, expressions.LessThanOrEqual),
}


def literal(value):
    if isinstance(value, Decimal):
        return f"CAST('{value:f}' AS DECIMAL(38, {-value.as_tuple().exponent}))"
    return f"CAST('{value}' AS DOUBLE)" if isinstance(value, float) else f"'{value}'"


def ordered(value):
    """In SQL, NaN is the greatest number."""
    return (True, 0) if isinstance(value, float) and math.isnan(value) else (False, value)


def lookups(rig, names, signs=OPERATORS):
    """Each column, operator and value, with the number of the source's rows that match."""
    for name in names:
        values = [value for (value,) in rig.query(f"SELECT {name} FROM t WHERE {name} IS NOT NULL")]
        for value in dict.fromkeys(values):
            for sign in signs:
                matches = (OPERATORS[sign][0](ordered(each), ordered(value)) for each in values)
                yield name, sign, value, sum(matches)


def misses(engine, count, wanted):
    return [
        f"{engine}: {name} {sign} {value!r:.50} finds {found}, not {expected}"
        for name, sign, value, expected in wanted
        if (found := count(f"{name} {sign} {literal(value)}")) != expected
    ]


def iceberg_misses(rig, names):
    table, wanted = rig.iceberg("t"), list(lookups(rig, names))
    found = [
        f"PyIceberg: {name} {sign} {value!r:.50}"
        for name, sign, value, expected in wanted
        if not isinstance(value, float) or (sign == "=" and math.isfinite(value))
        if len(table.scan(OPERATORS[sign][1](name, value)).to_arrow()) != expected
    ]
    with duckdb_with_iceberg(rig.folder) as duck:
        query = f"SELECT count(*) FROM iceberg_scan('{rig.folder}/lake/public/t') WHERE "
        return found + misses("DuckDB", lambda where: duck.sql(query + where).fetchone()[0], wanted)


def spark_misses(rig, wanted):
    counts = (
        f"SELECT {n}, count(id) FROM t WHERE {name} {sign} {literal(value)}"
        for n, (name, sign, value, _) in enumerate(wanted)
    )
    found = dict(rig.lake_sql(" UNION ALL ".join(counts)))
    return [f"Spark: {each!r:.80}" for n, each in enumerate(wanted) if found[n] != each[-1]]


def fill(rig):
    rig.sql(f"CREATE TABLE t ({COLUMNS})")
    for rows in ROWS:
        rig.check(f"INSERT INTO t VALUES {rows}")


@pytest.mark.parametrize("sink", ["iceberg", pytest.param("iceberg-sql", marks=pytest.mark.slow)])
def test_iceberg_bounds_hide_no_row(make_rig, sink):
    properties = {"write.parquet.row-group-size-bytes": "3000"} if sink == "iceberg" else {}
    rig = make_rig(sinks=[sink], tables=[Table("t", properties=properties)])
    fill(rig)
    names = ["wide", "cents", "f", "s", "ts"]
    found = iceberg_misses(rig, names)
    rig.configure(compact_every=1)
    rig.check("INSERT INTO t (id, s) VALUES (7, 'a')")
    wanted = [*lookups(rig, ["s"], "="), *lookups(rig, ["f"], [">="])]
    assert found + iceberg_misses(rig, names) + spark_misses(rig, wanted) == []
    # The properties of a column go with it, or Java would refuse to set any other.
    rig.configure(sinks=[replace(rig.pipeline.sinks[0], writer="arrow")])
    rig.check("ALTER TABLE t DROP f")
    assert not any(key.endswith(".f") for key in rig.iceberg("t").properties)


def test_negative_decimals_are_in_javas_buckets(rig):
    rig.configure(tables=[Table("t", partition_by=["bucket(64, cents)"])])
    rig.sync(
        "CREATE TABLE t (id serial PRIMARY KEY, cents numeric(18,2));"
        "INSERT INTO t (cents) VALUES (-1.28), (-1.29), (-327.68), (-0.01), (0), (1.27), (1.28)"
    )
    wrong = "SELECT count(*) FROM t WHERE _partition.cents_bucket <> lake.system.bucket(64, cents)"
    assert rig.lake_sql(wrong)[0][0] == 0


def delta_misses(rig, names):
    table = rig.delta("t")

    def count(where):
        return len(delta.select(table, f"SELECT * FROM t WHERE {where}"))

    wanted = list(lookups(rig, names))
    found = misses("delta-rs", count, wanted)
    with duckdb.connect() as duck:
        duck.register("t", rig.delta("t").to_pyarrow_dataset())
        query = "SELECT count(*) FROM t WHERE "
        finite = [w for w in wanted if w[0] == "f" and w[1] == "=" and math.isfinite(w[2])]
        found += misses("DuckDB", lambda where: duck.sql(query + where).fetchone()[0], finite)
    return found
