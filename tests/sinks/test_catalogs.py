"""The Arrow writer on REST, Glue, JDBC and Hive catalogs, and on S3."""

import contextlib
import logging
import uuid
from dataclasses import replace

import pytest
from obstore.store import S3Store

from airflow_provider_pglogical import PglogicalError, Table
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.sinks.iceberg.arrow import cleanup
from airflow_provider_pglogical.steps import check
from dev.process import free_port
from tests.sinks import test_contract
from tests.sinks.test_contract import SWAP, TOASTED
from tests.support.catalogs import CatalogRig, Servers

pytestmark = pytest.mark.slow
KINDS = ["strict", "glue", "jdbc", "hive"]
# The contract, with this file's `any_sink`.
globals().update(
    (name, test)
    for name, test in vars(test_contract).items()
    if name.startswith("test_") and "any_sink" in test.__code__.co_varnames
)


@pytest.fixture(scope="module")
def servers(server, tmp_path_factory):
    with Servers(server, tmp_path_factory.mktemp("catalogs")) as started:
        yield started


@pytest.fixture
def on(servers, spark, tmp_path):
    # Java's client of Glue takes its keys from nowhere else.
    for key in ("aws.accessKeyId", "aws.secretAccessKey"):
        spark._jvm.System.setProperty(key, "tests")
    with contextlib.ExitStack() as stack:
        yield lambda kind, **sink: stack.enter_context(
            contextlib.closing(CatalogRig(servers, kind, tmp_path, lambda: spark, **sink))
        )


@pytest.fixture(params=KINDS)
def any_sink(request, on):
    return on(request.param)


def use(rig, **changes):
    rig.configure(sinks=[replace(rig.sink, **changes)])


def test_columns_and_partitions_change_and_java_reads_every_snapshot(any_sink, request):
    rig = any_sink
    rig.configure(tables=[Table("t", partition_by=["bucket(3, id)"])])
    rig.check(TOASTED)
    rig.check("ALTER TABLE t ADD at timestamptz, ADD tags text[]; UPDATE t SET at = now()")
    rig.check("ALTER TABLE t DROP at, DROP tags; DELETE FROM t WHERE id = 9")  # the first schema
    request.getfixturevalue("as_if_large")
    rig.check(SWAP + "ALTER TABLE t RENAME n TO m")
    rig.configure(tables=[Table("t", partition_by=["m"])])
    rig.check("UPDATE t SET m = id % 2")
    ids = [each.snapshot_id for each in rig.iceberg("t").snapshots()]
    counts = [rig.lake_sql(f"SELECT count(id) FROM t VERSION AS OF {each}")[0][0] for each in ids]
    assert (counts[0], counts[-1], set(counts)) == (9, 8, {8, 9})


@pytest.mark.parametrize("kind", ["rest", "glue", "jdbc", "hive"])
def test_each_writer_carries_on_from_the_other(on, kind):
    rig = on(kind)
    use(rig, writer="spark")
    rig.check(TOASTED)
    for name in ("arrow", "spark", "arrow"):
        use(rig, writer=name)
        assert not rig.check(SWAP + "UPDATE t SET n = n + 1")["public.t"].loaded


def test_a_commit_that_is_overtaken_is_planned_again_and_never_rebased(on, servers):
    rig = on("strict")
    rig.check(TOASTED)
    rewrite = (
        "CALL iceberg.system.rewrite_data_files('public.t', options => map('rewrite-all', 'true'))"
    )
    servers.gateways["strict"].before_commit = lambda: rig.lake_sql(rewrite)
    assert not rig.check("UPDATE t SET n = 1 WHERE id < 5")["public.t"].loaded
    operations = [each.summary.operation.value for each in rig.iceberg("t").snapshots()]
    assert sorted(operations) == ["append", "overwrite", "replace"]


@pytest.mark.parametrize("status", [409, 504])
def test_a_commit_whose_answer_is_lost_counts_once(on, servers, status):
    rig = on("strict")
    rig.check(TOASTED)
    servers.gateways["strict"].after_commit = status
    assert rig.check("UPDATE t SET n = 1 WHERE id < 5")["public.t"].updates == 4
    assert len(rig.iceberg("t").snapshots()) == 2


def files(rig):
    table = rig.iceberg("t")
    bucket, _, prefix = table.location().removeprefix("s3://").partition("/")
    store = S3Store(bucket, prefix=prefix, client_options={"allow_http": True}, **rig.servers.s3)
    return store, {entry["path"] for entry in store.list().collect()}


@pytest.mark.parametrize("name", ["arrow", "spark"])
@pytest.mark.parametrize("collects", [True, False])
def test_maintenance_where_only_the_catalog_knows_the_storage(on, name, collects):
    rig = on("rest", writer=name)
    properties = {"gc.enabled": str(collects).lower(), "history.expire.max-snapshot-age-ms": "1"}
    rig.configure(tables=[Table("t", properties=properties)], compact_every=2)
    rig.check(TOASTED)
    first = {path for path in files(rig)[1] if path.endswith(".parquet")}
    rig.check(SWAP + "UPDATE t SET n = 1 WHERE id < 6")
    table = rig.iceberg("t")
    assert table.current_snapshot().summary.operation.value == "replace"
    assert (len(table.snapshots()) == 1) == collects
    assert (first <= files(rig)[1]) != collects


def test_orphans_go_from_s3_unless_the_folder_has_another_table(on, monkeypatch):
    monkeypatch.setattr(cleanup, "ORPHAN_SECONDS", -60)
    rig = on("jdbc", warehouse="s3://lake/orphans")
    rig.configure(compact_every=1)
    rig.check(TOASTED)
    store, _ = files(rig)
    store.put(orphan := f"data/{uuid.uuid4()}.parquet", b"")
    store.put("data/theirs.parquet", b"")
    rig.check(SWAP)
    assert files(rig)[1] & {orphan, "data/theirs.parquet"} == {"data/theirs.parquet"}
    rig.lake_sql(f"CREATE TABLE guest LOCATION '{rig.iceberg('t').location()}' AS SELECT 1 AS a")
    rig.check(SWAP)
    assert rig.lake_sql("SELECT a FROM guest")[0].a == 1


@pytest.mark.parametrize(
    ("kind", "name"), [("rest", "arrow"), ("rest", "spark"), ("glue", "arrow")]
)
def test_an_exclusion_deletes_the_earlier_files_from_s3(on, kind, name):
    rig = on(kind, writer=name)
    rig.check(TOASTED)
    table = rig.iceberg("t")
    (task,) = table.scan().plan_files()
    paths = (task.file.file_path, table.current_snapshot().manifest_list)
    earlier = {path.removeprefix(f"{table.location()}/") for path in paths}
    assert earlier <= files(rig)[1]
    use(rig, tables=[Table("t", exclude_columns=["big"])])
    rig.sync()
    assert earlier.isdisjoint(files(rig)[1])
    rig.assert_equal(names=["id", "n"])


def test_glue_gets_names_that_it_takes(on):
    rig = on("glue")
    rig.configure(tables=['"Sales-EU".*'])
    rig.check("""CREATE SCHEMA "Sales-EU"; CREATE TABLE "Sales-EU"."Bücher" AS SELECT 1 AS id;
        ALTER TABLE "Sales-EU"."Bücher" ADD PRIMARY KEY (id)""")
    assert rig.catalog.list_tables("sales_x2deu") == [("sales_x2deu", "b_xfccher")]


def test_glue_gets_comments_that_it_takes(on):
    rig = on("glue")
    rig.check(f"""CREATE TABLE t (id int PRIMARY KEY); COMMENT ON TABLE t IS '{"x" * 3000}';
        COMMENT ON COLUMN t.id IS E'One,\\r\\ntwo. {"é" * 200}'""")
    stored = rig.catalog.glue.get_table(DatabaseName="public", Name="t")["Table"]
    assert stored["StorageDescriptor"]["Columns"][0]["Comment"] == "One, two. " + "é" * 122
    assert rig.iceberg("t").properties["comment"] == "x" * 2048
    assert rig.sync() == {}


@pytest.mark.parametrize(
    ("vended", "catalog", "reason"),
    [
        ({}, {"s3.checksum-enabled": "false"}, "its catalog has the property s3.checksum-enabled"),
        ({"s3.sse.type": "s3"}, {}, "its catalog asks for s3.sse.type=s3"),
    ],
)
def test_what_pyiceberg_would_not_obey_is_left_to_the_sql_writer(
    on, servers, monkeypatch, caplog, vended, catalog, reason
):
    rig = on("rest")
    rig.check(TOASTED)
    gateway = servers.gateways["rest"]
    use(rig, writer="auto", catalog=rig.sink.catalog | catalog)
    with monkeypatch.context() as patch, caplog.at_level(logging.INFO):
        patch.setattr(gateway, "vended", gateway.vended | vended)
        with contextlib.suppress(PglogicalError):  # this MinIO cannot encrypt
            rig.sync(SWAP)
    assert f"SQL writer, since {reason}" in caplog.text
    rig.check()


def test_check_opens_the_catalog_and_changes_nothing(any_sink):
    rig = any_sink
    rig.sql(TOASTED)
    assert check.check(rig.bound) == []
    address = next(key for key in ("glue.endpoint", "uri") if key in rig.sink.catalog)
    host, _, rest = rig.sink.catalog[address].rpartition(":")
    closed = f"{host}:{free_port()}{rest.lstrip('0123456789')}"
    use(rig, catalog=rig.sink.catalog | {address: closed})
    (problem,) = check.check(rig.bound)
    assert "Check its properties and that it is up" in problem


def test_a_wrong_token_is_named_and_not_retried(on):
    rig = on("rest")
    good, rig.secrets = rig.secrets, {"token": "wr0ng"}
    with pytest.raises(PglogicalError, match="what that login may do") as raised:
        rig.sync(TOASTED)
    assert not isinstance(raised.value, TransientError)
    assert "wr0ng" not in str(raised.value)
    rig.secrets = good
    rig.check()
