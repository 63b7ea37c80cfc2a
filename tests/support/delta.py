"""Other programs at a Delta table: delta-rs, and Spark with Delta's JAR. Nothing here uses the product."""

import contextlib
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pyarrow as pa
from deltalake import DeltaTable, Field, QueryBuilder, write_deltalake
from pyspark.sql import SparkSession

from dev import services, tools
from dev.spark import local_session

_CHANGE = re.compile(
    r"(?:DELETE FROM|UPDATE|ALTER TABLE) (?P<table>\w+)"
    r"(?: SET (?P<set>.+?)| ADD COLUMN (?P<column>\w+ \w+))?(?: WHERE (?P<where>.+))?"
)
_CONF = {
    "spark.jars.packages": tools.DELTA_SPARK,
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.sql.session.timeZone": "UTC",
    "spark.databricks.delta.retentionDurationCheck.enabled": "false",
    # By default, each look at a table takes 50 tasks, and each VACUUM 10,000.
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": "1",
    "spark.sql.shuffle.partitions": "1",
}


def change(schema, statement):
    """Have delta-rs run an INSERT, UPDATE, DELETE or ADD COLUMN on a table below this folder."""
    if insert := re.fullmatch(r"INSERT INTO (\w+) (\(.+?\)) (VALUES .+)", statement):
        rows = QueryBuilder().execute(f"SELECT * FROM ({insert[3]}) v {insert[2]}").read_all()
        write_deltalake(schema / insert[1], rows, mode="append", schema_mode="merge")
        return
    parts = _CHANGE.fullmatch(statement)
    table = DeltaTable(schema / parts["table"])
    if parts["column"]:
        table.alter.add_columns(Field(*parts["column"].split()))
    elif parts["set"]:
        updates = dict(each.split(" = ") for each in parts["set"].split(", "))
        table.update(updates, predicate=parts["where"])
    else:
        table.delete(parts["where"])


def select(table, query):
    """The rows of a query, in which the table is called `t`."""
    rows = pa.table(QueryBuilder().register("t", table).execute(query).read_all())
    return [tuple(row.values()) for row in rows.to_pylist()]


def entries(folder):
    """The actions of each entry of a table's log, by their kinds."""
    found = []
    for file in sorted(folder.glob("_delta_log/0*.json")):
        found.append({})
        for line in file.read_text().splitlines():
            ((kind, fields),) = json.loads(line).items()
            found[-1].setdefault(kind, []).append(fields)
    return found


def clean_log(folder):
    """As if a month had passed: only the last version is left."""
    (table := DeltaTable(folder)).create_checkpoint()
    for file in folder.glob("_delta_log/0*"):
        if int(file.name[:20]) < table.version():
            file.unlink()


@contextlib.contextmanager
def spark_with_delta(folder):
    """Yields a function that runs SQL. It has a JVM of its own, so that our jobs lack the JAR."""
    start = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        1, start, local_session, (folder, services.conf_for() | _CONF)
    ) as pool:
        yield lambda statement: pool.submit(_run, statement).result(timeout=300)


def _run(statement):
    rows = SparkSession.active().sql(statement)
    return rows.toArrow() if statement.startswith("SELECT") else None
