"""Each engine runs the manual's queries, on tables that have had updates, DDL, compaction and expiry."""

import contextlib
import re
from dataclasses import dataclass
from functools import partial

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from psycopg.rows import dict_row
from pyiceberg.table import StaticTable

from airflow_provider_pglogical import DeltaSink, IcebergSink, Table
from dev import trino
from tests.sinks.delta.test_writer import VECTORS
from tests.sinks.test_contract import forget_receipts
from tests.support import delta, readers
from tests.support.duck import duckdb_with
from tests.support.rig import Rig
from tests.support.spark import WithoutSpark
from tests.test_docs import PAGES

pytestmark = pytest.mark.slow
# By reader and format: the query, and the one for time travel if there is one.
MANUAL = {
    (reader, kind): [query for _, query in re.findall(r"(`+)(.+?) ?\1", queries)]
    for reader, kind, queries in re.findall(
        r"^\| (\w+)[ \d.]* \| (Iceberg|Delta) \|(.+)", PAGES["reading.md"].read_text(), re.M
    )
}
CREATE = """
    CREATE TABLE orders (
        id int PRIMARY KEY, region text, n int, price numeric(9,2), wide numeric(38,0), f float8,
        remark text, paid bool, due date, placed timestamptz, seen timestamp, tags int[], a int, b int
    )
"""
INSERT = """
    INSERT INTO orders SELECT
        g, (ARRAY['north', 'a/b é', NULL])[g % 3 + 1], g, (g - 50) * 1.28, (g - 50) * 1e30, g / 4.0,
        repeat('é', 40) || g, g % 2 = 0, date '2020-01-01' + g,
        timestamptz '2020-01-01 00:00:00.000999Z' + g * interval '24 hours',
        timestamp '1960-01-01 00:00:00.000001' + g * interval '1 hour', ARRAY[g, NULL]
    FROM generate_series({}, {}) g;
"""
BEFORE_EXPIRY = [
    INSERT.format(1, 60),
    "ALTER TABLE orders ALTER n TYPE bigint",
    "UPDATE orders SET n = -n WHERE id % 2 = 0; DELETE FROM orders WHERE id % 11 = 0",
    "ALTER TABLE orders DROP a;" + INSERT.format(61, 90),
]
EARLIER = "UPDATE orders SET region = 'south', price = 0 WHERE id % 13 = 0"
# Iceberg's older files stay through these, with other names and types than the table has.
LATER = [
    "ALTER TABLE orders RENAME remark TO note; ALTER TABLE orders DROP b;"
    "ALTER TABLE orders ALTER price TYPE numeric(18,2), ADD extra text",
    INSERT.format(91, 120) + "UPDATE orders SET extra = 'x', n = 5000000000 WHERE id IN (7, 95)",
    "DELETE FROM orders WHERE id IN (8, 62, 96); UPDATE orders SET id = 200 WHERE id = 9;"
    "UPDATE orders SET price = NULL, due = NULL, note = NULL, paid = NULL WHERE id = 10",
]
FILTERS = [
    "id = 7",
    "id BETWEEN 8 AND 10",
    "region = 'a/b é'",
    "region IS NULL",
    "n < 0",
    "n > 4000000000",
    "price < -1.27",
    "price IS NULL",
    "wide > 0",
    "f >= 29.5",
    f"note = '{'é' * 40}61'",
    "paid",
    "due = DATE '2020-02-01'",
    "placed > TIMESTAMP '2020-04-30 00:00:00'",
    "seen < TIMESTAMP '1960-01-01 05:00:00'",
    "extra = 'x'",
    "extra IS NULL",
]
# Polars compares no time with a zone to one without, and ClickHouse's TIMESTAMP is whole seconds.
DIALECTS = {
    "Polars": (r"(?<=placed > )TIMESTAMP '(.+)'", r"CAST('\1Z' AS TIMESTAMPTZ)"),
    "ClickHouse": ("TIMESTAMP ", ""),
}
ICEBERG = Table(
    "orders",
    partition_by=["region", "month(placed)", "bucket(2, id)"],
    properties={"history.expire.max-snapshot-age-ms": "1"},
)


def jdbc_sink(rig):
    uri = f"jdbc:postgresql://127.0.0.1:{rig.server.port}/{rig.name}_target"
    catalog = {"type": "jdbc", "uri": uri, "jdbc.user": "postgres"}
    return IcebergSink(
        name="lake",
        warehouse=str(rig.folder / "jdbc"),
        catalog=catalog,
        writer="arrow",
        tables=[ICEBERG],
    )


def jdbc_table(rig):
    query = "SELECT metadata_location FROM iceberg_tables WHERE table_namespace = 'public'"
    ((location,),) = rig.target(query)
    return StaticTable.from_metadata(location)


def sinks(rig, delta_days):
    retention = {
        "delta.deletedFileRetentionDuration": f"interval {delta_days} days",
        "delta.logRetentionDuration": f"interval {delta_days} days",
        "delta.checkpointInterval": "2",
    }

    def delta_sink(name, partition_by, properties):
        table = Table("orders", partition_by=partition_by, properties=retention | properties)
        return DeltaSink(name=name, warehouse=str(rig.folder / name), tables=[table])

    return [
        IcebergSink(warehouse=str(rig.folder / "lake"), tables=[ICEBERG]),
        jdbc_sink(rig),
        delta_sink("delta", ["region"], {}),
        delta_sink("vectors", ["region"], VECTORS),
        delta_sink("unpartitioned", [], VECTORS),
    ]


def source_rows(rig, where="true"):
    with rig.connect() as source:
        source.execute("SET TimeZone = 'UTC'")
        cursor = source.cursor(row_factory=dict_row)
        return cursor.execute(f"SELECT * FROM orders WHERE {where}").fetchall()


@dataclass
class Lakes:
    rig: Rig
    versions: dict  # of each warehouse, when the source had `earlier`
    earlier: list

    def check(self, reader, warehouse, read):
        """`read` takes pairs of a query and a condition, and gives the rows of each."""
        kind = "Iceberg" if warehouse in ("lake", "jdbc") else "Delta"
        now, *travel = (
            re.sub(r"/data/\w+", str(self.rig.folder / warehouse), query)
            for query in MANUAL[reader, kind]
        )
        wanted = {(now, ""): source_rows(self.rig)}
        for where in FILTERS:
            spelt = re.sub(*DIALECTS[reader], where) if reader in DIALECTS else where
            wanted[now, spelt] = source_rows(self.rig, where)
        for query in travel:
            wanted[re.sub(r"\b42\b", str(self.versions[warehouse]), query), ""] = self.earlier
        for (question, expected), rows in zip(wanted.items(), read(list(wanted)), strict=True):
            assert expected, question
            assert not any(row.pop("_cdc_rescued") for row in rows), question
            if (reader, kind) == ("Trino", "Delta"):
                expected = [row | {"placed": to_milliseconds(row["placed"])} for row in expected]
            assert comparable(rows) == comparable(expected), question


def to_milliseconds(time):
    return time.replace(microsecond=round(time.microsecond, -3))


def comparable(rows):
    """ClickHouse has no time without a zone, and takes one for UTC."""
    rows = (row | {"seen": row["seen"].replace(tzinfo=None)} for row in rows)
    return sorted(rows, key=lambda row: row["id"])


@pytest.fixture(scope="module")
def lakes(server, spark, tmp_path_factory):
    # The database of a PostgreSQL sink holds the JDBC catalog.
    rig = Rig(server, tmp_path_factory.mktemp("readers"), lambda: spark, sinks=["postgres"])
    rig.launcher = WithoutSpark(rig.spark)
    with contextlib.closing(rig):
        rig.configure(sinks=sinks(rig, delta_days=0), compact_every=None)
        rig.sql(CREATE)
        for script in BEFORE_EXPIRY:
            rig.sync(script)
        first_files = set(rig.folder.glob("*/public/orders/**/*.parquet"))
        rig.configure(compact_every=1)
        rig.sync("DELETE FROM orders WHERE id = 1")
        gone = {file.relative_to(rig.folder).parts[0] for file in first_files if not file.exists()}
        assert gone == {"lake", "jdbc", "delta", "vectors", "unpartitioned"}

        rig.configure(sinks=sinks(rig, delta_days=7), compact_every=None)
        rig.sync(EARLIER)
        versions = {
            "lake": rig.iceberg("orders").current_snapshot().snapshot_id,
            "jdbc": jdbc_table(rig).current_snapshot().snapshot_id,
        }
        for name in ("delta", "vectors"):
            versions[name] = DeltaTable(rig.folder / name / "public/orders").version()
        earlier = source_rows(rig)
        for script in LATER:
            rig.sync(script)
        tasks = list(rig.iceberg("orders").scan().plan_files())
        assert any(task.delete_files for task in tasks)
        assert any("remark" in pq.read_schema(task.file.file_path).names for task in tasks)
        last = delta.entries(rig.folder / "vectors/public/orders")[-1]
        assert any(file.get("deletionVector") for file in last["add"])
        yield Lakes(rig, versions, earlier)


def one_by_one(run):
    return lambda questions: [run(readers.filtered(*each)) for each in questions]


@pytest.mark.parametrize("warehouse", ["lake", "delta", "vectors"])
@pytest.mark.parametrize("reader", ["Polars", "ClickHouse"])
def test_polars_and_clickhouse(lakes, reader, warehouse):
    lakes.check(reader, warehouse, partial(readers.read, reader.lower(), lakes.rig.folder))


@pytest.mark.parametrize("warehouse", ["lake", "delta", "vectors"])
def test_duckdb(lakes, warehouse, tmp_path):
    with duckdb_with(tmp_path, "avro", "iceberg", "delta") as duck:
        duck.sql("SET TimeZone = 'UTC'")
        read = one_by_one(lambda query: duck.sql(query).to_arrow_table().to_pylist())
        lakes.check("DuckDB", warehouse, read)


def test_spark_with_icebergs_jar(lakes, spark):
    session = spark.newSession()
    session.conf.set("spark.sql.session.timeZone", "UTC")
    session.conf.set("spark.sql.catalog.lake", "org.apache.iceberg.spark.SparkCatalog")
    for key, value in jdbc_sink(lakes.rig).properties.items():
        session.conf.set(f"spark.sql.catalog.lake.{key}", value)
    lakes.check("Spark", "jdbc", one_by_one(lambda sql: session.sql(sql).toArrow().to_pylist()))


def test_spark_with_deltas_jar(lakes, tmp_path):
    with delta.spark_with_delta(tmp_path) as run:
        for warehouse in ("delta", "vectors"):
            lakes.check("Spark", warehouse, one_by_one(lambda query: run(query).to_pylist()))


@pytest.fixture(scope="module")
def trino_port(lakes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trino")
    catalogs = {
        "lake": {
            "connector.name": "iceberg",
            "iceberg.catalog.type": "jdbc",
            "iceberg.jdbc-catalog.catalog-name": "lake",
            "iceberg.jdbc-catalog.driver-class": "org.postgresql.Driver",
            "iceberg.jdbc-catalog.connection-url": jdbc_sink(lakes.rig).catalog["uri"],
            "iceberg.jdbc-catalog.connection-user": "postgres",
            "iceberg.jdbc-catalog.default-warehouse-dir": str(lakes.rig.folder / "jdbc"),
        },
        "delta": {
            "connector.name": "delta_lake",
            "hive.metastore": "file",
            "hive.metastore.catalog.dir": (folder / "metastore").as_uri(),
            "delta.register-table-procedure.enabled": "true",
        },
    }
    with trino.server(folder, catalogs) as port:
        yield port


@pytest.mark.parametrize("warehouse", ["jdbc", "delta", "unpartitioned"])
def test_trino(lakes, trino_port, warehouse):
    """This version misreads deletion vectors in a partitioned table, whoever wrote them."""

    def read(questions):
        return readers.read("trino", lakes.rig.folder, questions, trino_port)

    if warehouse != "jdbc":
        location = lakes.rig.folder / warehouse / "public/orders"
        register = f"CALL delta.system.register_table('public', 'orders', '{location}')"
        statements = ["DROP SCHEMA IF EXISTS delta.public CASCADE", "CREATE SCHEMA delta.public"]
        read([(statement, "") for statement in [*statements, register]])
    lakes.check("Trino", warehouse, read)


def test_we_carry_on_from_javas_commits_and_maintenance(make_rig):
    rig = make_rig(sinks=["postgres"], compact_every=None)
    rig.launcher = WithoutSpark(rig.spark)
    rig.configure(sinks=[jdbc_sink(rig)])
    rig.sync(CREATE + ";" + INSERT.format(1, 28))
    call = "CALL lake.system.{}('public.orders'{})".format
    everything = ", options => map('rewrite-all', 'true')"
    rounds = [
        ["UPDATE orders SET n = n WHERE id % 7 = 0"],
        [call("rewrite_position_delete_files", everything), call("rewrite_manifests", "")],
        [
            call("rewrite_data_files", everything),
            call("expire_snapshots", ", TIMESTAMP '9999-01-01'"),
        ],
    ]
    for number, statements in enumerate(rounds):
        before = jdbc_table(rig).current_snapshot().snapshot_id
        rig.lake_sql(*statements)
        assert jdbc_table(rig).current_snapshot().snapshot_id != before
        forget_receipts(rig)
        report = rig.sync(f"UPDATE orders SET n = n + 100 WHERE id % 5 = {number}")
        assert not report["public.orders"].loaded
        found = rig.lake_sql("SELECT id, n FROM orders ORDER BY id")
        assert list(map(tuple, found)) == rig.query("SELECT id, n FROM orders ORDER BY id")
