"""The versions that a lake publishes are the source at one commit, whatever befalls its tables."""

import re
import shutil
from dataclasses import replace

import pytest

from airflow_provider_pglogical import DeltaSink, IcebergSink, PglogicalError, Table
from airflow_provider_pglogical.plan.versions import Reach, next_set
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.sinks.delta.writer import DeltaWriter
from airflow_provider_pglogical.sinks.iceberg.arrow.writer import ArrowWriter
from airflow_provider_pglogical.spark.versions import Versions
from airflow_provider_pglogical.steps import maintain
from tests.support import delta
from tests.support.duck import duckdb_with
from tests.support.tenants import tenant
from tests.test_docs import PAGES, run_samples

SHOP = """
    CREATE TABLE orders (id int PRIMARY KEY, total int);
    CREATE TABLE lines (id serial PRIMARY KEY, order_id int, amount int);
    CREATE TABLE quiet (id int PRIMARY KEY);
    INSERT INTO orders VALUES (1, 5); INSERT INTO lines VALUES (0, 1, 5);
"""
SALE = """
    BEGIN; UPDATE orders SET total = total + 2; INSERT INTO lines VALUES (DEFAULT, 1, 2); COMMIT
"""
NO_HISTORY = {
    "history.expire.max-snapshot-age-ms": "0",
    "delta.deletedFileRetentionDuration": "interval 0 seconds",
    "delta.logRetentionDuration": "interval 0 seconds",
    "delta.checkpointInterval": "1",
}


@pytest.fixture(params=["iceberg", "delta", pytest.param("iceberg-sql", marks=pytest.mark.slow)])
def shop(request, make_rig):
    rig = make_rig(sinks=[request.param])
    rig.sync(SHOP)
    return rig


def published(rig):
    return {row["table_name"]: row for row in rig.rows(f"{rig.name}_versions", "_cdc").to_pylist()}


def in_the_set(rig):
    """The rows of each table at its published version."""
    found = {}
    for name, row in published(rig).items():
        table = name.removeprefix("public.")
        if isinstance(rig.pipeline.sinks[0], DeltaSink):
            (then := rig.delta(table)).load_as_version(row["version"])
            rows = delta.select(then, "SELECT * FROM t")
        else:
            scan = rig.iceberg(table).scan(snapshot_id=row["version"])
            rows = (tuple(each.values()) for each in scan.to_arrow().to_pylist())
        found[table] = sorted(each[:-1] for each in rows)
    return found


def in_the_source(rig):
    tables = rig.query("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    return {table: rig.query(f"SELECT * FROM {table} ORDER BY 1") for (table,) in tables}


def refuse(monkeypatch, target):
    def begin(writer, commit):
        if commit.layout.target.startswith(target):
            raise PglogicalError("Refused.")
        return originals[type(writer)](writer, commit)

    originals = {kind: kind.begin for kind in (ArrowWriter, DeltaWriter)}
    for kind in originals:
        monkeypatch.setattr(kind, "begin", begin)


@pytest.mark.no_spark
def test_the_set_follows_whole_runs_and_outlasts_expiry_while_a_table_is_behind(shop):
    shop.configure(tables=[Table("public.*", properties=NO_HISTORY)], compact_every=1)
    before = shop.lsn()
    shop.sync(SALE)
    assert in_the_set(shop) == (whole := in_the_source(shop))
    ((lsn, time),) = {(row["commit_lsn"], row["commit_time"]) for row in published(shop).values()}
    last = shop.changes()[-1]
    assert (str(LSN(lsn)), time.isoformat()) == (last["commit_lsn"], last["commit_time"])
    assert lsn >= before

    for _ in range(2):
        shop.capture(SALE)
        shop.apply(tables=["public.orders"])
    assert not maintain.maintain(shop.bound).failures
    assert in_the_set(shop) == whole != in_the_source(shop)

    shop.sync("DROP TABLE quiet; CREATE TABLE late AS SELECT 1 AS id; ALTER TABLE late ADD PRIMARY KEY (id)")  # fmt: skip
    assert in_the_set(shop) == in_the_source(shop)
    jobs = shop.launcher.jobs
    assert (shop.sync(), shop.launcher.jobs) == ({}, jobs)


@pytest.mark.no_spark
@pytest.mark.parametrize("shop", ["iceberg", "delta"], indirect=True)
def test_no_failure_kill_or_dropped_sink_table_breaks_a_transaction(shop, monkeypatch, caplog):
    whole = in_the_source(shop)
    with monkeypatch.context() as patch:
        refuse(patch, "public.lines")
        with pytest.raises(PglogicalError, match="Refused"):
            shop.sync(SALE)
        assert in_the_set(shop) == whole
        assert "since public.lines is not as far as the others" in caplog.text

        shutil.rmtree(next(shop.folder.glob("*/public/orders")))
        with pytest.raises(PglogicalError, match="Refused"):
            shop.sync()
        del whole["orders"]  # whose version would be that of other rows now
        assert in_the_set(shop) == whole

    with monkeypatch.context() as patch:
        patch.setattr(Versions, "publish", lambda _: (_ for _ in ()).throw(SystemExit))
        with pytest.raises(SystemExit):
            shop.sync()
    shop.assert_equal()
    assert in_the_set(shop) == whole
    with monkeypatch.context() as patch:
        refuse(patch, "_cdc")
        shop.sync()
    assert "since it could not be written: Refused." in caplog.text
    shop.sync()
    assert in_the_set(shop) == in_the_source(shop)

    whole = in_the_source(shop)
    shop.capture(f"ALTER TABLE lines ALTER amount TYPE bigint; {SALE}")
    shop.apply()  # `lines` waits for a base
    assert in_the_set(shop) == whole
    shop.configure(sinks=[replace(shop.pipeline.sinks[0], tables=["orders"])])
    shop.sync()
    assert in_the_set(shop) == {"orders": in_the_source(shop)["orders"]}


@pytest.mark.no_spark
@pytest.mark.parametrize("kind", ["iceberg", "delta"])
def test_no_table_or_member_leaves_the_set_with_a_lost_receipt(make_rig, kind):
    merged = Table("tenant_*.orders", merge_into="saas.orders")
    rig = make_rig(sinks=[kind], tables=["public.*", merged])
    rig.sync(SHOP + tenant("a") + tenant("b"))
    before = published(rig)
    rig.capture(f"{SALE}; DELETE FROM tenant_a.orders; DELETE FROM tenant_b.orders")
    for some in (["orders"], ["orders", "lines", "quiet", "tenant_a.orders"]):
        rig.log.store.delete_folder("receipts")
        rig.apply(tables=some)
        assert published(rig) == before
    rig.sync()
    after = published(rig)
    moved = {name for name, row in before.items() if after[name]["version"] != row["version"]}
    assert moved == {"public.orders", "public.lines", "saas.orders"}


@pytest.mark.no_spark
@pytest.mark.parametrize("shop", ["iceberg", "delta"], indirect=True)
def test_a_job_that_is_overtaken_does_not_take_the_set_back(shop, monkeypatch):
    write = Versions._write

    def overtaken(*arguments):
        monkeypatch.undo()
        shop.sync(SALE)
        write(*arguments)

    monkeypatch.setattr(Versions, "_write", overtaken)
    shop.sync(SALE)
    assert in_the_set(shop) == in_the_source(shop)


def test_a_table_that_is_ahead_holds_the_set_only_if_it_is_in_it():
    def at(lsn):
        return Position(1, LSN(lsn))

    reaches = {"a": Reach(at(1), at(5)), "b": Reach(at(3), at(9)), "ahead": Reach(at(7), at(9))}
    assert next_set(reaches, {"a", "b"}, at(2)) == (at(3), {"a", "b"})
    assert next_set(reaches, {"b"}, at(2)) == (at(7), {"b", "ahead"})
    assert next_set(reaches, {"a", "ahead"}, at(2)) is None
    assert next_set(reaches, {"a", "b"}, at(6)) is None
    assert next_set(reaches | {"a": None}, {"a", "b"}, at(2)) is None


@pytest.mark.no_spark
def test_sinks_that_share_a_warehouse_have_a_set_each(rig):
    mirror, lake = rig.pipeline.sinks[0], str(rig.folder / "lake")
    rig.configure(sinks=[mirror, IcebergSink(name="log", warehouse=lake, mode="changelog")])
    rig.sync(SHOP)
    rig.sync(SALE)
    assert set(published(rig)) == {"public.orders", "public.lines", "public.quiet"}
    names = rig.rows(f"{rig.name}_log_versions", "_cdc")["table_name"].to_pylist()
    assert names == [f"{name}_changes" for name in sorted(published(rig))]


def test_the_manuals_joins_see_whole_transactions(make_rig):
    rig, page = make_rig(sinks=["iceberg", "delta"], name="shop"), PAGES["reading.md"]
    rig.sync(SHOP)
    rig.sync(SALE)
    rig.capture(SALE)
    rig.apply(tables=["public.orders"])
    (query,) = re.findall(r"```sql\n(SET VARIABLE.*?)```", page.read_text(), re.S)
    query = query.replace("/data", str(rig.folder))
    of_delta = query.replace("iceberg_scan", "delta_scan").replace("snapshot_from_id", "version")
    with duckdb_with(rig.folder, "avro", "iceberg", "delta") as duck:
        assert duck.execute(query).fetchall() == [(1, 7, 7)]
        assert duck.execute(of_delta.replace("/lake/", "/delta/")).fetchall() == [(1, 7, 7)]
    assert run_samples(page)["order_totals"](rig.lake_session()).collect() == [(1, 7, 7)]
