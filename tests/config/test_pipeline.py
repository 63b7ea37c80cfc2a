"""What users declare, and how it is refused."""

import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType

import pytest

from airflow_provider_pglogical import DeltaSink, IcebergSink, PglogicalError, Pipeline, Table
from airflow_provider_pglogical.config.edges import parse_edge
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.spark.local import without_archives
from dev.standalone import DAGS

GOOD = {"name": "shop", "conn_id": "db", "tables": ["orders"], "log_uri": "/log"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "Shop-1"}, "lower-case letters"),
        ({"slot_name": "x'; --"}, "slot_name is"),
        ({"log_uri": "/log/{{ ds }}"}, "not templated"),
        ({"log_uri": "log"}, "absolute path"),
        ({"log_uri": "s3://key:secret@bucket/log"}, "holds a password"),
        ({"tables": "orders"}, "must be a list"),
        ({"tables": []}, "tables is empty"),
        ({"tables": ["a.b.c"]}, "not a table name"),
        ({"tables": ["*"]}, "not a table name"),
        ({"tables": ["orders", "Public.ORDERS"]}, "twice"),
        ({"sinks": [IcebergSink(warehouse="/a"), IcebergSink(warehouse="/b")]}, "its own name"),
        ({"transport": "fast"}, "must be one of"),
        ({"retention": 7}, "a timedelta"),
        ({"retention": timedelta(0)}, "longer than zero"),
        ({"compact_every": 0}, "1 or more"),
        ({"snapshot_connections": None}, "is None, but must be a whole number"),
        ({"failover": 1}, "failover is 1, but must be True or False"),
        ({"tables": ["a", 2]}, r"tables\[1\] is 2, but must be a string or Table"),
        ({"plugin": "pgoutput"}, r"must be PgOutput\(...\) or PgLogical"),
        ({"spark": {}}, "must be SparkOptions"),
        ({"sinks": [{"kind": "delta"}]}, "must be a sink"),
        ({"storage_conn_id": 1}, "must be a string"),
        ({"type_map": [("a", "b")]}, "must be a dict"),
        ({"auto_resnapshot_max_bytes": "10GB"}, "a whole number"),
        ({"log_uri": "hdfs://node/log"}, "on HDFS"),
        (
            {"tables": [Table("t", partition_by=["day(a)"])], "sinks": [DeltaSink(warehouse="/a")]},
            "plain columns only",
        ),
    ],
)
def test_a_bad_pipeline_is_refused_when_declared(change, message):
    with pytest.raises(PglogicalError, match=message):
        Pipeline(**GOOD | change)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (IcebergSink, "needs a warehouse"),
        (lambda: IcebergSink(warehouse="s3://lake"), "safe on local paths only"),
        (lambda: IcebergSink(catalog={"type": "rest", "token": "x"}), "holds a secret"),
        (lambda: Table("t", column_types={"a": "decimal(39,1)"}), "not a type"),
        (lambda: IcebergSink(warehouse="/a", catalog={"uri": "https://x"}), "no type"),
        (lambda: IcebergSink(warehouse="{{ x }}", catalog={"type": "rest"}), "not templated"),
        (lambda: Table("t", properties={"a": 5}), "not a string"),
        (lambda: Table("s.*", rename_to="s.t"), "cannot be renamed"),
        (lambda: LSN.parse("16B3748"), "not an LSN"),
        (lambda: parse_edge("yesterday"), "neither an LSN nor a time"),
    ],
)
def test_other_bad_arguments(declare, message):
    with pytest.raises(PglogicalError, match=message):
        declare()


def test_paths_and_mappings_of_other_classes_are_taken():
    sinks = [DeltaSink(warehouse=Path("/a")), IcebergSink(warehouse=Path("/b"))]
    given = {
        "log_uri": Path("/log"),
        "type_map": MappingProxyType({"date": "text"}),
        "sinks": sinks,
    }
    pipeline = Pipeline(**GOOD | given)
    assert (pipeline.locations, pipeline.type_map) == (["/log", "/a", "/b"], {"date": "string"})


@pytest.mark.parametrize(
    "text", ["Orders", ' Billing . "Line ""Items""" ', '"a.b"."*"', "ÉTÉ.倉庫", "a$1", '"{{ ds }}"']
)
def test_names_are_read_as_postgresql_reads_them(server, text):
    name = TableName.parse(text)
    assert ["public", *server.query("SELECT parse_ident(%s)", text)[0][0]][-2:] == list(name)
    assert TableName.parse(str(name)) == TableName.parse(name.sql) == name


def test_local_spark_drops_only_its_own_archives_from_the_path():
    kept = ["/usr/python/lib/python3.12", "/usr/python/lib/python312.zip", "/tmp/mine.zip"]
    archives = ["/spark/python/lib/pyspark.zip", "/spark/python/lib/py4j-0.10.9.9-src.zip"]
    assert without_archives(archives + kept) == kept


def test_parsing_dags_imports_neither_spark_nor_arrow():
    script = """
import glob, runpy, sys
for file in glob.glob("*.py"):
    runpy.run_path(file)
print("loaded:", sorted({"pyspark", "pyarrow", "obstore"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=DAGS, capture_output=True, text=True)
    assert "loaded: []" in done.stdout, done.stderr
