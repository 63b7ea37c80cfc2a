"""Merged tables: many tenants and shards in one table, each exact by itself."""

import inspect
import re
from collections import Counter
from datetime import timedelta

import pyarrow.parquet as pq
import pytest

from airflow_provider_pglogical import Pipeline, PostgresSink, Table, table_asset
from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError
from airflow_provider_pglogical.log.layout import Field
from airflow_provider_pglogical.plan import freshness
from airflow_provider_pglogical.plan.common_types import common
from airflow_provider_pglogical.sinks.interface import SinkWriter
from airflow_provider_pglogical.sinks.lake import scan
from airflow_provider_pglogical.sinks.merged.commit import MergedCommit
from airflow_provider_pglogical.sinks.merged.writer import MergingWriter
from airflow_provider_pglogical.steps import check, drop, maintain, status, verify
from tests.support import leaks
from tests.support.modes import kinds
from tests.support.spark import WithoutSpark
from tests.support.tenants import MERGED, Shards, tenant

pytestmark = pytest.mark.no_spark
ABC = tenant("a") + tenant("b") + tenant("c")


def columns(shards, table="orders"):
    return [name for name in shards.rows(table)[0] if not name.startswith("_cdc_")]


def reads(rig):
    """By the source's statistics, how often each tenant's table has been scanned."""
    rig.rows_read()
    query = "SELECT schemaname, seq_scan + coalesce(idx_scan, 0) FROM pg_stat_user_tables"
    return Counter(dict(rig.query(query)))


@kinds("delta", "iceberg")
def test_one_member_is_copied_truncated_repaired_and_verified_alone(make_rig, kind, monkeypatch):
    shards, opened, read = Shards(make_rig, kind), set(), scan._read
    rig = shards.rig
    rig.launcher = WithoutSpark(None)  # so that the spy sees the tasks
    shards.check(ABC.replace("tenant_", "tenant_with_a_long_name_"))
    others = {
        path for path in rig.folder.rglob("saas/orders/**/*.parquet") if b"b2" not in _notes(path)
    }

    def spy(files, file, *arguments):
        opened.add(file.path.rpartition("/")[2])
        return read(files, file, *arguments)

    monkeypatch.setattr(scan, "_read", spy)
    b, before = "tenant_with_a_long_name_b", reads(rig)
    report = rig.sync(f"ALTER TABLE {b}.orders ALTER note TYPE text USING upper(note)")
    assert list(report) == [f"{b}.orders"] and report[f"{b}.orders"].loaded
    assert list(reads(rig) - before) == [b]
    shards.assert_equal()
    before = reads(rig)
    assert list(rig.sync(tenant("d"))) == ["tenant_d.orders"]
    assert list(reads(rig) - before) == ["tenant_d"]
    rig.sync(f"TRUNCATE {b}.orders; INSERT INTO {b}.orders VALUES (1, 'anew')")
    assert list(rig.apply(repair=True, tables=(f"{b}.orders",)).tables) == [f"{b}.orders"]
    before = reads(rig)
    (found,) = verify.verify(rig.bound, tables=[f"{b}.orders"]).values()
    assert [(name, each.rows, each.equal) for name, each in found.tables.items()] == [
        (f"{b}.orders", 1, True)
    ]
    assert list(reads(rig) - before) == [b]
    assert len(others) == 2 and opened.isdisjoint(path.name for path in others)
    (found,) = verify.verify(rig.bound, tables=["saas.orders"]).values()
    assert [each.equal for each in found.tables.values()] == [True] * 4
    assert opened >= {path.name for path in others}, "the others' files have been replaced"


def _notes(path):
    return str(pq.ParquetFile(path).read(["note"])["note"].to_pylist()).encode()


@kinds("postgres", "iceberg", "delta", "iceberg-sql")
def test_columns_meet_by_name_and_a_member_that_has_no_room_stops_alone(make_rig, kind):
    shards = Shards(make_rig, kind)
    rig = shards.rig
    shards.check(
        tenant("a", "id int PRIMARY KEY, note text, total int DEFAULT 7, rate real DEFAULT 1e6")
        + tenant("b", "old text DEFAULT 'x', note varchar(9), id int PRIMARY KEY, total int")
    )
    shards.check(f"""
        ALTER TABLE tenant_b.orders ALTER id TYPE bigint, ALTER total TYPE numeric(6,2);
        ALTER TABLE tenant_b.orders RENAME old TO new; ALTER TABLE tenant_b.orders ADD rate float8;
        INSERT INTO tenant_b.orders (id, total, rate) VALUES (1e12, 0.25, 0.1);
        UPDATE tenant_a.orders SET total = 2e9 WHERE id = 1; {tenant("c")}
    """)
    assert sorted(columns(shards)) == ["id", "new", "note", "rate", "total"]
    assert all(e.equal for r in verify.verify(rig.bound).values() for e in r.tables.values())

    with pytest.raises(PglogicalError) as stopped:
        rig.sync(f"""
            {tenant("d", "id int PRIMARY KEY, note text, total text")}
            {tenant("e", "id int, note text PRIMARY KEY")} DELETE FROM tenant_a.orders WHERE id = 2
        """)
    for message in (str(stopped.value), " ".join(check.check(rig.bound))):
        assert re.search(
            r"tenant_d.orders( in mirror)?: It has column 'total' as \w+, but", message
        )
        keys = "It has the key (note), but saas.orders has the key (id)"
        assert f"{keys}, for the rows of tenant_" in message
    shards.assert_equal(without=["tenant_d", "tenant_e"])
    listed = [(e.table, e.state, e.members) for e in status.status(rig.bound).tables]
    assert listed == [
        ("saas.orders", "current", 5),
        ("tenant_d.orders", "stopped", 0),
        ("tenant_e.orders", "stopped", 0),
    ]
    rig.configure(tables=[*MERGED, Table("tenant_e.orders", rename_to="saas.others")])
    rig.sync("ALTER TABLE tenant_d.orders ALTER total TYPE int USING 5")
    shards.assert_equal(without=["tenant_e"])
    assert len(shards.rows("others")) == 3


@kinds("iceberg", "delta", "postgres")
def test_a_migration_to_another_type_ends_when_it_has_reached_every_member(make_rig, kind):
    shards = Shards(make_rig, kind, ["history"])
    shards.check(tenant("a") + tenant("b"))
    migration = "ALTER TABLE tenant_{}.orders ALTER id TYPE text;"
    with pytest.raises(PglogicalError, match=r"for the rows of tenant_b.orders"):
        shards.rig.sync("UPDATE tenant_a.orders SET note = 'new';" + migration.format("a"))
    shards.check(migration.format("b") + "INSERT INTO tenant_b.orders VALUES ('x', 'y')")
    assert len(shards.rows("orders", "history")) == 10


@kinds("postgres", "iceberg", "delta")
def test_a_dropped_or_renamed_tenant_goes_as_a_detached_partition_does(make_rig, kind):
    shards = Shards(make_rig, kind, ["mirror", "soft", "history", "changelog"])
    shards.check(ABC)
    shards.check("""
        UPDATE tenant_a.orders SET note = 'last' WHERE id = 1; DROP SCHEMA tenant_a CASCADE;
        ALTER SCHEMA tenant_b RENAME TO tenant_z;
    """)

    def of_a(variant, *names):
        rows = (row for row in shards.rows("orders", variant) if row["_cdc_schema"] == "tenant_a")
        return sorted(" ".join(str(row[name]) for name in names) for row in rows)

    assert of_a("soft", "note", "_cdc_operation") == ["a2 purge", "a3 purge", "last purge"]
    ended = ["a1 update", "a2 purge", "a3 purge", "last purge"]
    assert of_a("history", "note", "_cdc_ended_by") == ended
    assert of_a("changelog", "_cdc_operation") == ["gap", "update"]
    assert shards.rig.states() == {"saas.orders": "current"}
    shards.rig.configure(retention=timedelta(microseconds=1))
    assert maintain.maintain(shards.rig.bound).pruned_segments
    assert "retention" in status.status(shards.rig.bound).log.held_by
    shards.check(tenant("a"))


@kinds("iceberg", "delta", "postgres", "iceberg-sql")
def test_a_commit_follows_those_that_another_pipeline_makes_meanwhile(make_rig, kind, monkeypatch):
    shards, publish, tries = Shards(make_rig, kind, count=2), MergedCommit.publish, []
    slow, busy = shards.rigs
    busy.sync(ABC)
    shards.check(ABC)

    def after_another(commit):
        if commit.table.log.identity.pipeline == slow.name:
            tries.append(commit)
            busy.sync("UPDATE tenant_a.orders SET note = note || '+'")
        publish(commit)

    monkeypatch.setattr(MergedCommit, "publish", after_another)
    shards.check("""
        TRUNCATE tenant_a.orders; DELETE FROM tenant_b.orders WHERE id = 1;
        ALTER TABLE tenant_c.orders ADD more int DEFAULT 1;
    """)
    assert len(tries) == 1


def test_merging_copied_tables_reads_the_log_and_has_one_asset_and_one_version(make_rig):
    shards = Shards(make_rig, "delta", ["mirror", "changelog"], tables=["tenant_*.orders"])
    rig = shards.rig
    rig.sync(ABC)
    rig.sync("DELETE FROM tenant_a.orders WHERE id = 1")
    rig.configure(tables=[Table("tenant_*.orders", merge_into="saas.orders")])
    before = rig.rows_read()
    rig.sync()
    assert rig.rows_read() == before
    shards.assert_equal()
    assert [row["_cdc_schema"] for row in shards.rows("orders", "changelog")] == ["tenant_a"]
    assets = {
        table_asset(rig.pipeline, t, "mirror").uri for t in ("saas.orders", "tenant_a.orders")
    }
    assert assets == {f"pglogical://{rig.name}/mirror/saas.orders"}

    rig.capture("DELETE FROM tenant_b.orders")
    arguments = rig.log, rig.pipeline.sinks[0], "saas.orders", rig.log.head().end
    assert not freshness.measure(*arguments).reached
    rig.sync("DROP SCHEMA tenant_c CASCADE")
    assert freshness.measure(*arguments).reached
    versions = rig.rows(f"{rig.name}_versions", "_cdc").to_pylist()
    assert [(row["table_name"], row["version"]) for row in versions] == [
        ("saas.orders", rig.delta("orders", "saas").version())
    ]


@kinds("delta", "iceberg")
def test_options_apply_to_members_and_a_later_hash_leaves_no_clear_value(make_rig, kind):
    filtered = Table("tenant_b.orders", where="id > 1", exclude_columns=["secret"])
    shards = Shards(make_rig, kind, count=2, tables=[*MERGED, filtered], hash_conn_id="key")
    ours, theirs = shards.rigs
    own = "id int PRIMARY KEY, note text, secret text DEFAULT 'hush-hush'"
    theirs.configure(tables=MERGED)
    theirs.sync(tenant("a"))
    ours.sync(tenant("a", own.replace("hush-hush", "plain-text")) + tenant("b", own))
    found = Counter((e["_cdc_schema"], e["secret"]) for e in shards.rows("orders"))
    assert found == {("tenant_a", None): 3, ("tenant_a", "plain-text"): 3, ("tenant_b", None): 2}
    hashed = Table("tenant_*.orders", hash_columns=["secret", "id"], partition_by=["note"])
    ours.configure(tables=[*MERGED, filtered, hashed])
    ours.sync()
    theirs.sync("UPDATE tenant_a.orders SET note = 'on' WHERE id = 2")
    rows = shards.rows("orders")
    assert Counter(len(row["id"]) for row in rows) == {64: 5, 1: 3}
    assert {row["note"] for row in rows if row["id"] == "2"} == {"on"}
    assert not leaks.files_with(ours.folder / {"iceberg": "lake"}.get(kind, kind), "plain-text")


def test_every_pipeline_recovers_from_a_restore_and_one_from_losing_its_log(make_rig):
    shards = Shards(make_rig, "delta", ["mirror", "history", "changelog"], count=2)
    for rig in shards.rigs:
        rig.sync(tenant("a") + tenant("b"))
    tables = [shards.rig.delta(f"orders{end}", "saas") for end in ("", "_history", "_changes")]
    versions = [table.version() for table in tables]
    for rig in shards.rigs:
        rig.sync("UPDATE tenant_a.orders SET note = 'new' WHERE id = 1")
    for table, version in zip(tables, versions, strict=True):
        table.update_incremental()
        table.restore(version)
    for rig in shards.rigs:
        rig.sync()
    shards.assert_equal()
    changes = Counter(row["_cdc_operation"] for row in shards.rows("orders", "changelog"))
    assert changes["update"] == 2

    drop.drop(shards.rig.bound)
    shards.check("DELETE FROM tenant_a.orders WHERE id = 2")
    assert len(shards.rows("orders", "history")) == 14


def test_a_table_is_merged_by_all_its_pipelines_or_by_none(make_rig):
    shards = Shards(make_rig, "postgres", count=2)
    first, second = shards.rigs
    second.configure(tables=[Table("tenant_a.*", rename_to="saas.*")])
    first.sync(tenant("a"))
    with pytest.raises(PglogicalError, match=r"saas.orders in the sink is a merged table"):
        second.sync(tenant("a") + "CREATE TABLE tenant_a.items (id int PRIMARY KEY)")
    with pytest.raises(PglogicalError, match=r"mirrors tenant_a.items alone"):
        first.sync("CREATE TABLE tenant_a.items (id int PRIMARY KEY)")
    first.target("DROP TABLE saas.items; ALTER TABLE saas.orders ADD own int")
    first.target("UPDATE saas.orders SET own = id")
    first.sync("UPDATE tenant_a.orders SET id = 9 WHERE id = 1")
    assert first.target("SELECT id, own FROM saas.orders ORDER BY 1") == [(2, 2), (3, 3), (9, 1)]


@pytest.mark.parametrize(
    ("typed", "one", "other", "both"),
    [
        (True, "int", "bigint", "bigint"),
        (True, "array<int>", "array<decimal(5,2)>", "array<decimal(12,2)>"),
        (True, "decimal(10,2)", "decimal(9,4)", "decimal(12,4)"),
        (True, "float", "int", "double"),
        (True, "bigint", "double", None),
        (True, "decimal(38,0)", "decimal(5,1)", None),
        (True, "date", "timestamp", None),
        (True, "string", "int", None),
        (False, "smallint", "integer", "integer"),
        (False, "numeric(8,2)", "numeric(10,2)", "numeric(10,2)"),
        (False, "numeric(8,2)", "integer", "numeric"),
        (False, "character varying(5)[]", "character varying(20)[]", "character varying(20)[]"),
        (False, "character varying(5)", "text", "text"),
        (False, "time(3) with time zone", "time with time zone", "time with time zone"),
        (False, "timestamp with time zone", "timestamp without time zone", None),
        (False, "uuid", "text", None),
    ],
)
def test_two_columns_meet_in_the_narrowest_type_that_holds_both(typed, one, other, both):
    fields = [Field(1, "c", kind, natural=True) for kind in (one, other)]
    for pair in (fields, fields[::-1]):
        assert getattr(common(*pair, typed=typed), "type", None) == both


def test_a_merge_names_one_table_for_each_of_a_schemas_tables():
    for name, merged in [("t_*.*", "s.all"), ("t_*.a", "s_*.a"), ("t.a_*", "s.a"), ("t.a", "s.*")]:
        with pytest.raises(ConfigurationError, match="takes one table of each schema"):
            Table(name, merge_into=merged)
    with pytest.raises(ConfigurationError, match="both rename_to and merge_into"):
        Table("t.a", merge_into="s.a", rename_to="s.b")
    tables = [Table("t_*.log_*", merge_into='"All".*_log'), Table("t_1.log_a", append_only=True)]
    sinks = [PostgresSink(conn_id="c")]
    pipeline = Pipeline(name="p", conn_id="c", tables=tables, log_uri="/log", sinks=sinks)
    assert pipeline.members(["t_1.log_a", "t_2.log_a", "t_2.a"]) == {
        '"All".a_log': ["t_1.log_a", "t_2.log_a"]
    }


def test_no_method_of_a_writer_passes_merged_tables_by():
    methods = {name for name, _ in inspect.getmembers(SinkWriter, inspect.isfunction)}
    assert {name for name in methods if name[0] != "_"} <= vars(MergingWriter).keys()
