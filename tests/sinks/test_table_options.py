"""Hashes, type maps, comments, and the tables and options that one sink has for itself."""

import hmac
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from airflow_provider_pglogical import (
    DeltaSink,
    FreshnessSensor,
    IcebergSink,
    PglogicalError,
    PgOutput,
    Pipeline,
    PostgresSink,
    SparkOptions,
    Table,
)
from airflow_provider_pglogical.steps import check, maintain, status, verify
from tests.support.modes import Reconciled

pytestmark = pytest.mark.no_spark


def digest(text, key="a key"):
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


def declared(**options):
    return Pipeline(**{"name": "p", "conn_id": "c", "log_uri": "/log", "tables": ["t"]} | options)


def test_hashes_are_alike_by_snapshot_and_stream_in_every_sink(make_rig):
    tables = [Table("public.*", hash_columns=["email", "id"])]
    options = {"tables": tables, "hash_conn_id": "key", "plugin": PgOutput(binary=True)}
    rig = make_rig(sinks=["iceberg", "postgres"], **options)
    lake, postgres = rig.pipeline.sinks
    changes = IcebergSink(warehouse=lake.warehouse, name="changes", mode="changelog")
    rig.configure(sinks=[postgres, changes, lake])
    rig.sync(
        "CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, 'é@x'), (2, NULL), (4, '')"
    )
    rig.sync("INSERT INTO t VALUES (3, 'é@x'); DELETE FROM t WHERE id = 4")

    def assert_hashed(key, name="email"):
        wanted = {
            digest(str(id), key): mail and digest(mail, key) for id, mail in rig.query("TABLE t")
        }
        assert {row["id"]: row[name] for row in rig.rows("t").to_pylist()} == wanted
        assert dict(rig.target("TABLE t")) == wanted

    assert_hashed("a key")
    insert, delete = sorted(
        rig.rows("t_changes").to_pylist(), key=lambda row: row["_cdc_commit_lsn"]
    )
    assert dict(insert["_cdc_new"]) == {"id": digest("3"), "email": digest("é@x")}
    assert dict(delete["_cdc_old"]) == {"id": digest("4")}
    assert not any(
        b"a key" in file.read_bytes() for file in rig.folder.rglob("*") if file.is_file()
    )

    with pytest.raises(PglogicalError, match="The hashed column 'email' is now called 'mail'"):
        rig.sync("UPDATE t SET email = 'clear'; ALTER TABLE t RENAME email TO mail")
    rig.configure(tables=[Table("public.*", hash_columns=["mail", "id"])])
    rig.sync()
    assert_hashed("a key", "mail")
    assert "clear" not in str(rig.rows("t_changes").to_pylist())

    rig.hash_key = "another"
    with pytest.raises(
        PglogicalError, match=r"t_changes was hashed with another key.*Put the old key back"
    ):
        rig.sync("DELETE FROM t WHERE id = 1")
    assert_hashed("another", "mail")
    rig.hash_key = "a key"
    rig.sync()
    rig.hash_key = ""
    assert any("'key' has no password" in problem for problem in check.check(rig.bound))


def test_a_hashed_column_that_is_dropped_needs_its_key_for_its_last_values(make_rig):
    options = {"tables": [Table("t", hash_columns=["email"])], "hash_conn_id": "key"}
    sinks = Reconciled(make_rig, "postgres", "history", **options)
    rig = sinks.rig
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, email text)")
    rig.configure(tables=["t"], hash_conn_id=None)
    with pytest.raises(PglogicalError, match="Put hash_conn_id back"):
        rig.sync("INSERT INTO t VALUES (1, 'a'); ALTER TABLE t DROP email")
    rig.configure(hash_conn_id="key")
    rig.sync()
    rig.configure(hash_conn_id=None)
    rig.sync("INSERT INTO t VALUES (2)")
    assert sinks.show("history", "t", "id", "email") == [f"1 {digest('a')}", "2 -"]


def test_a_type_map_rescues_what_it_rounds_unless_asked_not_to(rig, caplog):
    rig.sync("""
        CREATE DOMAIN weight AS numeric;
        CREATE TABLE t (id int PRIMARY KEY, bare numeric, own numeric, exact numeric(5,3), cash money,
                        list numeric[], weight weight, at timestamptz(3));
        INSERT INTO t VALUES (1, 0.125, 0.125, 0.125, -1234.5, '{0.135}', 'NaN', '2020-01-02 00:00Z');
    """)
    assert not check.check(rig.bound)
    assert "public.t: Its columns cash are numbers" in caplog.text
    types = {
        "DECIMAL": "Decimal(9, 2)",
        "money": "numeric(19,2)",
        "timestamp with time zone": "text",
    }
    rig.configure(type_map=types, tables=[Table("t", column_types={"own": "DOUBLE"})])
    rig.sync()
    row = {
        "id": 1,
        "own": 0.125,
        "exact": Decimal("0.125"),
        "cash": Decimal("-1234.50"),
        "weight": None,
        "at": "2020-01-02 00:00:00+00",
    }
    rescued = [("bare", "0.125"), ("list", "{0.135}"), ("weight", "NaN")]
    row |= {"bare": Decimal("0.12"), "list": [Decimal("0.14")]}
    assert rig.rows("t").to_pylist() == [row | {"_cdc_rescued": rescued}]
    rig.configure(round_decimals=True)
    rig.sync()
    assert rig.rows("t").to_pylist() == [row | {"_cdc_rescued": rescued[2:]}]
    caplog.clear()
    rig.configure(type_map={"numerc": "double", "money": "double"})
    (problem,) = check.check(rig.bound)
    assert "type_map has 'numerc', which is not a type of the source" in problem
    assert "are numbers" not in caplog.text


def test_an_override_converts_each_value_that_the_other_type_holds_exactly(rig, caplog):
    rig.sql("""
        CREATE TABLE t (id numeric(10) PRIMARY KEY, plain timestamp(3), zoned timestamptz(3), day date,
                        days timestamp[], noon timestamptz, whole numeric(5,2), part numeric(5,2), flag bool,
                        chosen numeric(4,1));
        INSERT INTO t VALUES (1, '1960-01-02 03:04:05.678', '2020-01-02 03:00+02', '9999-12-31',
                              '{1960-01-02}', '2020-01-02 12:00Z', 50, 50.5, true, 1);
    """)
    types = {"timestamp(3)": "timestamp", "TIMESTAMPTZ (3)": "timestamp_ntz", "date": "timestamp"}
    types |= {"numeric(10)": "bigint", "decimal(5, 2)": "int", "boolean": "int"}
    own = {"days": "array<date>", "noon": "date", "chosen": "string"}
    rig.configure(type_map=types, tables=[Table("t", column_types=own)])
    assert not check.check(rig.bound)
    assert "are numbers" not in caplog.text
    rig.sync()
    rig.sync(
        "INSERT INTO t SELECT 2, plain, zoned, day, days, noon, whole, part, flag, chosen FROM t"
    )
    row = {
        "plain": datetime(1960, 1, 2, 3, 4, 5, 678000, UTC),
        "zoned": datetime.fromisoformat("2020-01-02 01:00"),
        "day": datetime(9999, 12, 31, tzinfo=UTC),
        "days": [date(1960, 1, 2)],
        "noon": date(2020, 1, 2),
        "whole": 50,
        "part": 50,
        "flag": 1,
        "chosen": "1.0",
        "_cdc_rescued": [("noon", "2020-01-02 12:00:00+00"), ("part", "50.50")],
    }
    assert rig.rows("t").sort_by("id").to_pylist() == [{"id": 1} | row, {"id": 2} | row]


def test_a_sink_has_its_own_tables_options_and_namespace(make_rig):
    rig = make_rig(
        sinks=["iceberg", "postgres"], tables=["public.*", Table("t", partition_by=["DAYS( at )"])]
    )
    own = Table("t", rename_to="renamed", partition_by=['"Zone"'], exclude_columns=["secret"])
    picky = IcebergSink(
        warehouse=str(rig.folder / "lake"), name="picky", namespace="raw", tables=[own]
    )
    rig.configure(
        sinks=[
            rig.pipeline.sinks[0],
            PostgresSink(conn_id="target", tables=["u"], namespace="RAW"),
            picky,
        ]
    )
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, at date, "Zone" text, secret text); CREATE TABLE u (id int PRIMARY KEY);
    """)
    rig.sync("INSERT INTO t VALUES (1, '2020-01-02', 'a', 's'); INSERT INTO u VALUES (1)")
    assert [str(field.transform) for field in rig.iceberg("t").spec().fields] == ["day"]
    assert [field.name for field in rig.iceberg("renamed", "raw").spec().fields] == ["Zone"]
    assert rig.rows("renamed", "raw").column_names == ["id", "at", "Zone", "_cdc_rescued"]
    assert [each.name for each in (rig.folder / "lake/raw").iterdir() if each.is_dir()] == [
        "renamed"
    ]
    assert rig.target("SELECT id, to_regclass('raw.t') FROM raw.u") == [(1, None)]
    states = {(each.sink, each.table): each.state for each in status.status(rig.bound).tables}
    assert set(states.values()) == {"current"}
    assert states.keys() == {
        ("iceberg", "public.t"),
        ("iceberg", "public.u"),
        ("postgres", "public.u"),
        ("picky", "public.t"),
    }
    assert list(verify.verify(rig.bound, "picky")["picky"].tables) == ["public.t"]
    rig.configure(retention=timedelta(microseconds=1), compact_every=None)
    assert maintain.maintain(rig.bound).pruned_segments
    with pytest.raises(PglogicalError, match=r"Sink picky does not take public\.u"):
        FreshnessSensor(task_id="fresh", pipeline=rig.pipeline, table="u", sink="picky")


@pytest.mark.parametrize(
    "kind",
    [
        "iceberg",
        "postgres",
        "delta",
        pytest.param("iceberg-sql", marks=pytest.mark.slow),
    ],
)
def test_comments_reach_the_sink(make_rig, kind):
    rig = make_rig(sinks=[kind])

    def comments():
        if kind == "postgres":
            return rig.target(
                "SELECT obj_description('t'::regclass), col_description('t'::regclass, 2)"
            )[0]
        if kind == "delta":
            table = rig.delta("t")
            return table.metadata().description or None, table.schema().fields[1].metadata.get(
                "comment"
            ) or None
        table = rig.iceberg("t")
        return table.properties.get("comment") or None, table.schema().fields[1].doc or None

    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, v int);
        COMMENT ON TABLE t IS 'It''s 100% ${x}'; COMMENT ON COLUMN t.v IS 'a \\ b';
    """)
    assert comments() == ("It's 100% ${x}", "a \\ b")
    report = rig.sync("COMMENT ON TABLE t IS NULL; COMMENT ON COLUMN t.v IS 'new'")
    assert (comments(), report["public.t"].loaded) == ((None, "new"), False)
    rig.sync("COMMENT ON COLUMN t.v IS NULL")
    assert comments() == (None, None)


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("days(ts)", ("day", None, "ts")),
        (" HOUR ( ts ) ", ("hour", None, "ts")),
        ('months("Made At")', ("month", None, "Made At")),
        ("identity(ts)", (None, None, "ts")),
        ("BUCKET(16,id)", ("bucket", 16, "id")),
        ("bucket(id, 16)", ("bucket", 16, "id")),
        ("bucket[16](id)", ("bucket", 16, "id")),
        ("price (net)", (None, None, "price (net)")),
    ],
)
def test_partition_fields_as_people_type_them(text, field):
    assert Table("t", partition_by=[text]).partitioning() == [field]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Table("t", partition_by=["bucket(0, id)"]), "has no buckets"),
        (lambda: Table("t", hash_columns="email"), "must be a list"),
        (lambda: Table("t", hash_columns=["a"], column_types={"a": "int"}), "is hashed"),
        (lambda: Table("t", append_only="false"), "True or False"),
        (lambda: PgOutput(binary="False"), "True or False"),
        (lambda: SparkOptions(default_packages="0"), "True or False"),
        (lambda: declared(tables=[Table("t", hash_columns=["a"])]), "hash_conn_id"),
        (lambda: declared(type_map={"numeric": "decimal(39,2)"}), "p up to 38"),
        (lambda: declared(type_map={"numeric[]": "double"}), "Name the elements"),
        (lambda: declared(sinks=[PostgresSink(conn_id="c", tables=["u"])]), "does not copy"),
        (lambda: PostgresSink(conn_id="c", tables=[]), "Leave it out"),
        (lambda: PostgresSink(conn_id="c", tables=[Table("t", where="id > 1")]), "for all sinks"),
        (lambda: PostgresSink(conn_id="c", namespace="a.b"), "one schema"),
        (lambda: PostgresSink(conn_id="c", mode="history", metadata=True), "are for mirrors"),
        (lambda: PostgresSink(conn_id="c", deletes=True), "must be one of"),
    ],
)
def test_a_wrong_option_fails_when_the_dag_is_parsed(declare, message):
    with pytest.raises(PglogicalError, match=message):
        declare()


def test_delta_need_not_be_partitioned_as_iceberg_is():
    tables = [Table("t", partition_by=["day(at)"])]
    with pytest.raises(PglogicalError, match="give this sink its own"):
        declared(tables=tables, sinks=[DeltaSink(warehouse="/delta")])
    assert declared(tables=tables, sinks=[DeltaSink(warehouse="/delta", tables=[Table("t")])])
