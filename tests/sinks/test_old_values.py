"""Past versions and deleted rows, when a column gets another type or is hashed later."""

import hmac
from datetime import UTC, datetime, timedelta

import pyarrow.compute as pc
import pytest

from airflow_provider_pglogical import PgLogical, PgOutput, Table
from airflow_provider_pglogical.steps import verify
from tests.support.modes import Reconciled, kinds

pytestmark = pytest.mark.no_spark

# A column's type, its value, and its next type.
MIGRATIONS = [
    ("timestamp", "2024-02-01 10:00:00.12", "timestamptz"),
    ("timestamptz", "2024-02-01 05:00Z", "timestamp"),
    ("date", "2024-02-01", "timestamptz"),
    ("date", "infinity", "timestamp"),
    ("date[]", "{2024-02-01,NULL}", "timestamptz[]"),
    ("int", "7", "numeric(12,2)"),
    ("int", "1", "bool"),
    ("int[]", "{1}", "bigint[]"),
    ("bool", "t", "text"),
    ("numeric(9,2)", "7.00", "int"),
    ("numeric(9,2)", "7.50", "text"),
    ("numeric", "7.50", "text"),
    ("real", "0.1", "float8"),
    ("float8", "1e-7", "numeric(12,8)"),
    ("money", "12.34", "numeric(9,2)"),
    ("text", "192.0.2.1", "inet"),
    ("text", "abc", "bytea"),
    ("text", " 42", "bigint"),
    ("json", '{"bb":1.0,  "c":[]}', "jsonb"),
    ("text", "A0EEBC999C0B4EF8BB6D6BB9BD380A11", "uuid"),
    ("char(5)", "a", "text"),
]
TYPES = "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = %s::regclass AND attname ~ '^c[0-9]' ORDER BY 1"


def create(columns):
    """A table with two equal rows."""
    declared = ", ".join(f"c{n} {kind} DEFAULT '{v}'" for n, (kind, v, *_) in enumerate(columns))
    return f"""CREATE TABLE t (id int PRIMARY KEY, {declared}); INSERT INTO t VALUES (1), (2);"""


def source_columns(sinks, variant):
    rows = sorted(sinks.rows(variant, "t"), key=lambda row: row["id"])
    return [{name: row[name] for name in row if name[0] == "c"} for row in rows]


@pytest.mark.parametrize(
    ("kind", "variant", "plugin"),
    [
        ("iceberg", "history", PgOutput()),
        ("postgres", "soft", PgOutput()),
        pytest.param("postgres", "history", PgLogical(), marks=pytest.mark.slow),
        pytest.param("delta", "soft", PgOutput(), marks=pytest.mark.slow),
    ],
)
def test_old_values_get_a_columns_new_type(make_rig, kind, variant, plugin):
    sinks = Reconciled(make_rig, kind, variant, plugin=plugin)
    # pglogical does not tell which type a pending change had, and some casts depend on that.
    unsure = () if plugin == PgOutput() else ("bool", "real", "money", "timestamptz", "char(5)")
    columns = [each for each in MIGRATIONS if each[0] not in unsure]
    rig = sinks.rig
    rig.sync(create(columns))
    rig.sync("DELETE FROM t WHERE id = 1")
    retyping = (
        f"ALTER c{n} DROP DEFAULT, ALTER c{n} TYPE {new} USING c{n}::{new}"
        for n, (_, _, new) in enumerate(columns)
    )
    rig.sync(f"""
        INSERT INTO t VALUES (3); DELETE FROM t WHERE id = 3;
        SET TimeZone = 'America/New_York'; ALTER TABLE t {", ".join(retyping)}
    """)
    assert not verify.findings(verify.verify(rig.bound))
    ended, present, pending = source_columns(sinks, variant)
    assert ended == present == pending
    if kind == "postgres":
        target = "soft.t" if variant == "soft" else "t_history"
        assert rig.target(TYPES, target) == rig.query(TYPES, "t")


@kinds("postgres", "iceberg")
def test_no_old_value_is_lost_to_a_type_that_refuses_it(make_rig, kind, caplog):
    sinks = Reconciled(make_rig, kind, "history")
    rig = sinks.rig
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, c0 text, c1 text, c2 text, c3 numeric(5,2));
        INSERT INTO t VALUES (1, 'x', '1', '1', 1.25), (2, '2', '2', '2', 2);
    """)
    rig.sync("DELETE FROM t WHERE id = 1")
    rig.sync("""
        INSERT INTO t VALUES (3, '3', 'y', '3', 3); DELETE FROM t WHERE id = 3;
        ALTER TABLE t ALTER c0 TYPE int USING c0::int, ALTER c1 TYPE int USING c1::int,
            ALTER c2 TYPE int USING c2::int, ALTER c3 TYPE numeric(5,1)
    """)
    assert rig.sync("UPDATE t SET c0 = 4")["public.t"].reason is None
    rounded = "1.3" if kind == "postgres" else "1.25"  # which a lake has rescued
    assert sinks.show("history", "t", "id", "c0", "c1", "c2", "c3") == [
        f"1 x 1 1 {rounded}",
        "2 2 2 2 2.0",
        "2 4 2 2 2.0",
        "3 3 y 3 3.0",
    ]
    if kind == "postgres":
        types = [kind for _, kind in rig.target(TYPES, "t_history")]
        assert types == ["text", "text", "integer", "numeric(5,1)"]
        assert "Column 'c1' of public.t_history is text now" in caplog.text


@kinds("postgres", "iceberg")
def test_an_old_value_that_the_rows_do_not_explain_keeps_its_text(make_rig, kind):
    sinks = Reconciled(make_rig, kind, "history")
    rig = sinks.rig
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, at timestamp, span text);
        INSERT INTO t VALUES (1, '2024-01-05 10:00', '60 min'), (2, '2024-07-05 10:00', '1 h');
        CREATE TABLE gone (at timestamp PRIMARY KEY, n int); INSERT INTO gone VALUES ('2024-01-05', 1), ('2024-01-06', 2);
    """)
    rig.sync("DELETE FROM t WHERE id = 2; DELETE FROM gone WHERE n = 2")
    rig.sync("""
        SET TimeZone = 'Europe/London';
        ALTER TABLE t ALTER at TYPE timestamptz, ALTER span TYPE interval USING span::interval;
        SET TimeZone = 'Asia/Tokyo'; ALTER TABLE gone ALTER at TYPE timestamptz;
    """)
    assert not verify.findings(verify.verify(rig.bound))
    # The row that is left fits UTC as well as London, and those differ in July.
    (summer,) = (row for row in sinks.rows("history", "t") if row["id"] == "2")
    assert summer["at"] == "2024-07-05 10:00:00"
    if kind == "iceberg":
        (row,) = rig.rows("t_history").filter(pc.field("id") == 2).to_pylist()
        assert row["at"] is None
        assert dict(row["_cdc_rescued"]) == {"at": summer["at"], "span": "1 h"}
    else:
        assert rig.target("SELECT span FROM t_history WHERE id = 2") == [(timedelta(hours=1),)]
    times = sorted(datetime.fromisoformat(row["at"]) for row in sinks.rows("history", "gone"))
    assert times == [datetime(2024, 1, day, 15, tzinfo=UTC) for day in (4, 5)]


@kinds("postgres", "iceberg")
def test_a_column_that_was_retyped_there_and_back_keeps_its_values(make_rig, kind):
    sinks = Reconciled(make_rig, kind, "history")
    sinks.rig.sync(
        "CREATE TABLE t (id int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (1, 1, 1)"
    )
    sinks.rig.sync("""
        ALTER TABLE t ALTER a TYPE text, ALTER b TYPE text;
        UPDATE t SET a = 'x', b = '2'; UPDATE t SET a = '3';
        ALTER TABLE t ALTER a TYPE int USING a::int, ALTER b TYPE int USING b::int;
    """)
    sinks.rig.sync("UPDATE t SET a = 4")
    assert sinks.show("history", "t", "id", "a", "b") == ["1 1 1", "1 x 2", "1 3 2", "1 4 2"]


HASHED = [
    *((kind, value) for kind, value, _ in MIGRATIONS),
    ("float8", "5000"),
    ("numeric", "NaN"),
    ("numeric[]", "{1.500,2.000}"),
    ("numeric(12,8)", "0.00000001"),
    ("bytea", "\\x00ff"),
    ("text[]", '{a,"b c",NULL,"NULL"}'),
    ("int[]", "{{1},{2}}"),
]


@pytest.mark.parametrize("kind", ["iceberg", "postgres"])
def test_a_column_that_is_hashed_later_gives_equal_values_equal_hashes(make_rig, kind):
    sinks = Reconciled(make_rig, kind, "history", hash_conn_id="key")
    rig, names = sinks.rig, [f"c{n}" for n in range(len(HASHED))]
    rig.sync(f"""{create(HASHED)} CREATE TABLE mixed (id int PRIMARY KEY, n numeric);
        INSERT INTO mixed VALUES (1, 1.50), (2, 1.50), (3, 2.5), (4, 100), (5, 7.000)""")
    rig.sync("DELETE FROM t WHERE id = 1; DELETE FROM mixed WHERE id IN (1, 5)")
    rig.configure(tables=[Table("t", hash_columns=names), Table("mixed", hash_columns=["id", "n"])])
    rig.sync()

    def digest(text):
        return hmac.new(rig.hash_key.encode(), text.encode(), "sha256").hexdigest()

    with rig.bound.source.connect() as connection:
        texts = ", ".join(f"format('%s', {name}) {name}" for name in names)
        row = connection.execute(f"SELECT {texts} FROM public.t").fetchone()
    assert source_columns(sinks, "history") == [dict(zip(names, map(digest, row), strict=True))] * 2
    numbers = enumerate(["1.50", "1.50", "2.5", "100", "7.000"], 1)
    wanted = sorted(f"{digest(str(id))} {digest(n)}" for id, n in numbers)
    assert sinks.show("history", "mixed", "id", "n") == wanted
    assert not verify.findings(verify.verify(rig.bound))
