"""A database, a pipeline on it, and the means to look at both ends."""

import contextlib
import itertools
import re
import shutil
from dataclasses import replace

import psycopg
from deltalake import DeltaTable
from psycopg.conninfo import conninfo_to_dict

from airflow_provider_pglogical import DeltaSink, IcebergSink, PgLogical, Pipeline, PostgresSink
from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.plan.failures import raise_failures
from airflow_provider_pglogical.plan.ranges import Request
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.source.capture import Bounds
from airflow_provider_pglogical.steps import apply, capture, inspect, setup, snapshot, status, sync
from dev.lake import iceberg_table
from dev.process import wait_for
from tests.support import delta, oracle
from tests.support.spark import InProcess

_numbers = itertools.count(1)
UNFRIENDLY = {
    "DateStyle": "SQL,DMY",
    "TimeZone": "Asia/Kolkata",
    "IntervalStyle": "sql_standard",
    "extra_float_digits": "0",
    "bytea_output": "escape",
}


class Rig:
    def __init__(self, server, folder, spark, sinks=("iceberg",), encoding="UTF8", **options):
        self.server, self.folder, self.name = server, folder, f"test_{next(_numbers)}"
        self.spark, self.launcher = spark, InProcess(spark)
        self.uris = {"source": server.uri(self.name), "target": server.uri(f"{self.name}_target")}
        self.storage_options, self.hash_key = {}, "a key"
        with server.connect() as admin:
            how = f"TEMPLATE template0 ENCODING {encoding}"
            if admin.info.server_version >= 150000:
                how += " STRATEGY FILE_COPY"  # twice as quick, since it writes no WAL
            for database in [self.name] + [f"{self.name}_target"] * ("postgres" in sinks):
                admin.execute(f"CREATE DATABASE {database} {how}")
                for key, value in UNFRIENDLY.items():
                    admin.execute(f"ALTER DATABASE {database} SET {key} = '{value}'")
        if isinstance(options.get("plugin"), PgLogical):
            self.query("CREATE EXTENSION pglogical")
        known = {
            "iceberg": IcebergSink(warehouse=str(folder / "lake")),
            "iceberg-sql": IcebergSink(warehouse=str(folder / "lake"), writer="spark"),
            "postgres": PostgresSink(conn_id="target"),
            "delta": DeltaSink(warehouse=str(folder / "delta")),
        }
        defaults = {"name": self.name, "tables": ["public.*"], "log_uri": str(folder / "log")}
        sinks = [known[sink] if isinstance(sink, str) else sink for sink in sinks]
        self.pipeline = Pipeline(conn_id="source", sinks=sinks, **defaults | options)

    def close(self):
        """Slots are scarce. The database stays, as dropping one can hang under pglogical."""
        with contextlib.suppress(psycopg.OperationalError):
            for (gid,) in self.query(
                "SELECT gid FROM pg_prepared_xacts WHERE database = %s", self.name
            ):
                self.query(f"ROLLBACK PREPARED '{gid}'")
            self.query(
                "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots"
                " WHERE database = current_database() AND NOT active"
            )

    # The source and the target

    def sql(self, script):
        if script:
            self.server.script(script, self.name)

    def query(self, text, *values):
        return self.server.query(text, *values, database=self.name)

    def value(self, text, *values):
        return self.query(text, *values)[0][0]

    def connect(self, **options):
        return self.server.connect(self.name, **options)

    def target(self, text, *values):
        return self.server.query(text, *values, database=f"{self.name}_target")

    def rows_read(self):
        """Of the source's tables, by anyone, so far. A backend reports its reads as it ends."""
        others = "SELECT FROM pg_stat_activity WHERE datname = %s AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
        wait_for(lambda: not self.query(others, self.name), "the other connections to end")
        reads = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_user_tables WHERE schemaname <> 'pglogical'"
        return int(self.value(reads))

    def lsn(self):
        return LSN.parse(self.value("SELECT pg_current_wal_flush_lsn()::text"))

    def confirmed(self):
        query = "SELECT confirmed_flush_lsn::text FROM pg_replication_slots WHERE slot_name = %s"
        return LSN.parse(self.value(query, self.pipeline.slot))

    # The pipeline

    def postgres(self, conn_id):
        return conninfo_to_dict(self.uris[conn_id])

    def password(self, conn_id):
        return self.hash_key

    def storage(self, conn_id):
        return self.storage_options

    def properties(self, conn_id):
        return {"jdbc.user": "postgres"}

    @property
    def bound(self):
        return BoundPipeline(self.pipeline, self, self.launcher)

    @property
    def log(self):
        return self.bound.log

    def configure(self, **options):
        self.pipeline = replace(self.pipeline, **options)

    def start(self, script=""):
        """Everything up to the bases, which needs no Spark."""
        self.sql(script)
        setup.create(self.bound)
        raise_failures(self.snapshot().failures)

    def capture(self, script="", **bounds):
        self.sql(script)
        return capture.capture(self.bound, Bounds(**bounds))

    def snapshot(self, *again):
        return snapshot.take_missing(self.bound, again)

    def apply(self, **request):
        for sink in self.pipeline.sinks:
            report = apply.apply(self.bound, sink, Request(**request))
            raise_failures(report.failures)
        return report

    def sync(self, script=""):
        """Return the last sink's report of each table."""
        self.sql(script)
        reports = list(sync.sync(self.bound).values())
        return reports[-1].tables if reports else None

    def check(self, script=""):
        report = self.sync(script)
        self.assert_equal()
        return report

    def changes(self):
        return list(inspect.in_log(self.bound, None, None))

    def states(self):
        return {each.table: each.state for each in status.status(self.bound).tables}

    def files(self):
        return set(self.log.store.list())

    # The sinks

    def iceberg(self, table, schema="public"):
        return iceberg_table(self._folder("lake", schema, table))

    def delta(self, table, schema="public"):
        return DeltaTable(self._folder("delta", schema, table))

    def _folder(self, warehouse, *names):
        escaped = (re.sub(r"[^\w-]", lambda c: f"_x{ord(c[0]):02X}", name) for name in names)
        return self.folder.joinpath(warehouse, *escaped)

    def rows(self, table, schema="public", sink=None):
        if isinstance(sink or self.pipeline.sinks[-1], DeltaSink):
            return self.delta(table, schema).to_pyarrow_table(engine="datafusion")
        return self.iceberg(table, schema).scan().to_arrow()

    def lake_session(self):
        session = self.spark().newSession()
        session.conf.set("spark.sql.catalog.lake", "org.apache.iceberg.spark.SparkCatalog")
        lake = next(sink for sink in self.pipeline.sinks if isinstance(sink, IcebergSink))
        for key, value in lake.properties.items():
            session.conf.set(f"spark.sql.catalog.lake.{key}", value)
        session.sql("USE lake.public")
        return session

    def lake_sql(self, *statements):
        session = self.lake_session()
        return [session.sql(statement).collect() for statement in statements][-1]

    def tamper(self, *statements):
        """Change the sinks behind the pipeline's back."""
        for sink in self.pipeline.sinks:
            if isinstance(sink, PostgresSink):
                self.target(";".join(statements))
            elif isinstance(sink, IcebergSink):
                self.lake_sql(*statements)
            elif statements[0].startswith("DROP TABLE"):
                for statement in statements:
                    shutil.rmtree(self._folder("delta", "public", statement.split()[-1]))
            else:
                for statement in statements:
                    delta.change(self._folder("delta", "public"), statement)

    def assert_equal(self, *only, there=None, **how):
        assert self.pipeline.sinks, "there is no sink to compare with the source"
        with self.connect() as source:
            tables = [t for t in source.execute(oracle.TABLES) if not only or t[1] in only]
            assert tables
            for sink, table in itertools.product(self.pipeline.sinks, tables):
                if isinstance(sink, PostgresSink):
                    with self.server.connect(f"{self.name}_target") as target:
                        oracle.assert_postgres_equal(source, target, table, there, **how)
                else:
                    schema, name = there or table
                    oracle.assert_lake_equal(source, self.rows(name, schema, sink), table, **how)
