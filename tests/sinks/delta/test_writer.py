"""What the Delta writer commits, with delta-rs as the reader."""

import errno
import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from airflow_provider_pglogical import DeltaSink, PglogicalError, Pipeline, Table
from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.sinks.access import access_to
from airflow_provider_pglogical.sinks.delta import partitions
from airflow_provider_pglogical.sinks.delta.writer import DeltaWriter
from airflow_provider_pglogical.steps.check import check
from tests.sinks.test_contract import SWAP, TOASTED
from tests.sinks.test_filtered_reads import delta_misses, fill
from tests.support import delta

pytestmark = pytest.mark.no_spark
VECTORS, FEED = {"delta.enableDeletionVectors": "true"}, {"delta.enableChangeDataFeed": "true"}


def folder(rig, table="t"):
    return rig.folder / "delta/public" / table


def test_a_batch_is_one_entry_and_has_metadata_only_if_that_changes(rig):
    rig.check(TOASTED)
    rig.check(SWAP)
    rig.check("ALTER TABLE t ADD at timestamp; INSERT INTO t VALUES (10, 0, '', '2020-01-01')")
    rig.configure(tables=[Table("t", properties={"owner": "me"})])
    rig.check("DELETE FROM t WHERE id = 10")
    rig.check("INSERT INTO t VALUES (11)")
    entries = delta.entries(folder(rig))
    assert [sorted(entry.keys() - {"commitInfo"}) for entry in entries] == [
        ["add", "metaData", "protocol", "txn"],
        ["add", "remove", "txn"],
        ["add", "metaData", "protocol", "txn"],
        ["metaData", "remove", "txn"],
        ["add", "txn"],
    ]
    assert entries[0]["protocol"] == [{"minReaderVersion": 1, "minWriterVersion": 2}]
    assert rig.delta("t").protocol().reader_features == ["timestampNtz"]
    assert rig.delta("t").metadata().configuration["owner"] == "me"


def test_columns_are_renamed_dropped_and_widened_without_a_load(rig):
    rig.configure(tables=[Table("t", partition_by=["id"]), "odd"])
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, gone int, day date, price numeric(5,1));
        INSERT INTO t VALUES (1, 1, 'infinity', 1.5), (2, 2, NULL, 2.5);
        CREATE TABLE odd (id int PRIMARY KEY, "a b" int, "A" int, a int)
    """)
    assert rig.rows("odd").column_names == ["id", "a_x20b", "A", "a_", "_cdc_rescued"]
    report = rig.sync("""
        ALTER TABLE t DROP gone, ALTER price TYPE numeric(30,1); ALTER TABLE t RENAME day TO until;
        UPDATE t SET price = 1e25 WHERE id = 2
    """)
    rig.assert_equal("t")
    assert not report["public.t"].loaded
    delta.change(folder(rig).parent, "ALTER TABLE t ADD COLUMN note long")
    assert rig.sync("ALTER TABLE t ADD note text; UPDATE t SET note = 'ours'")["public.t"].loaded
    rig.assert_equal("t")


def test_statistics_hide_no_row(rig):
    fill(rig)
    assert delta_misses(rig, ["wide", "cents", "f", "s", "ts"]) == []
    first = json.loads(delta.entries(folder(rig))[0]["add"][0]["stats"])
    assert "f" not in first["maxValues"]  # it has a NaN
    assert first["minValues"]["ts"] == "1960-01-01T00:00:00.000Z"
    assert first["maxValues"]["ts"] == "2020-01-01T00:00:00.001Z"
    rig.configure(tables=[Table("t", properties={"delta.dataSkippingStatsColumns": "id, `cents`"})])
    rig.check("INSERT INTO t VALUES (7, 1, 1, 1, 'a')")
    last = json.loads(delta.entries(folder(rig))[-1]["add"][0]["stats"])
    assert list(last["minValues"]) == ["id", "cents"]


def test_a_partition_column_that_would_lose_a_value_is_given_up(rig, caplog):
    rig.configure(tables=[Table("t", partition_by=["e", "h", "l", "b", "a", "k k"])])
    rig.check("""
        CREATE TABLE t (id int PRIMARY KEY, e text, h text, l text, b bytea, a int[], "k k" text);
        INSERT INTO t VALUES (1, 'x', '__HIVE_DEFAULT_PARTITION__', repeat('/', 85), '\\xff', '{1}', repeat('/', 82));
    """)
    assert rig.delta("t").metadata().partition_columns == ["e", "k_x20k"]
    rig.check("UPDATE t SET e = ''; ALTER TABLE t ADD times timestamp[]")
    assert rig.delta("t").metadata().partition_columns == ["k_x20k"]
    assert "public.t is not partitioned by 'e'" in caplog.text


def test_a_table_in_which_release_1_lost_a_value_is_loaded_again(rig, monkeypatch):
    rig.configure(tables=[Table("t", partition_by=["r"])])
    publish = DeltaWriter.publish

    def in_format_1(writer, commit, actions):
        publish(writer, replace(commit, watermark=replace(commit.watermark, format=1)), actions)

    with monkeypatch.context() as patch:
        patch.setattr(partitions, "to_text", lambda value: value.as_py() or None)
        patch.setattr(DeltaWriter, "publish", in_format_1)
        rig.sync("CREATE TABLE t (id int PRIMARY KEY, r text); INSERT INTO t VALUES (1, '')")
    assert rig.rows("t")["r"].to_pylist() == [None]
    assert rig.check("INSERT INTO t VALUES (2, 'x')")["public.t"].loaded
    assert not rig.check("ALTER TABLE t ADD n int; UPDATE t SET n = 1")["public.t"].loaded


def test_deletion_vectors_and_the_change_data_feed(rig):
    kinds = {"vectors": VECTORS, "feed": FEED, "two": VECTORS | FEED}
    rig.configure(tables=[Table(t, properties=p, partition_by=["p"]) for t, p in kinds.items()])
    for script in (
        "CREATE TABLE {0} (id int PRIMARY KEY, p int, n int); INSERT INTO {0} SELECT g, g % 2, 0 FROM generate_series(1, 20) g;",
        "UPDATE {0} SET n = 1 WHERE id = 1; DELETE FROM {0} WHERE id = 2;",
        "DELETE FROM {0} WHERE id = 3;",
        "INSERT INTO {0} VALUES (21, 1, 0);",
    ):
        rig.check("".join(map(script.format, kinds)))
    for name in ("vectors", "two"):
        loaded, _, deleted, _ = delta.entries(folder(rig, name))
        (add,) = deleted["add"]
        assert add["path"] in [each["path"] for each in loaded["add"]]
        assert add["deletionVector"]["cardinality"] == 2
    for name in ("feed", "two"):
        changes = pa.table(rig.delta(name).load_cdf(starting_version=1).read_all())
        columns = changes.select(["_commit_version", "_change_type", "id", "p", "n"])
        assert sorted(tuple(row.values()) for row in columns.to_pylist()) == [
            (1, "delete", 1, 1, 0),
            (1, "delete", 2, 0, 0),
            (1, "insert", 1, 1, 1),
            (2, "delete", 3, 1, 0),
            (3, "insert", 21, 1, 0),
        ]
    # Vectors that are there still count once the table has turned them off.
    rig.configure(
        tables=[
            Table(t, properties=dict.fromkeys(VECTORS, "false"), partition_by=["p"]) for t in kinds
        ]
    )
    rig.check("DELETE FROM vectors WHERE id = 5")
    assert "deletionVector" not in delta.entries(folder(rig, "vectors"))[-1]["add"][0]


def test_a_feature_that_cannot_be_honoured_is_refused_by_name(rig):
    asked = {
        "columnMapping": {"delta.columnMapping.mode": "name"},
        "rowTracking": {"delta.enablerowtracking": "true"},
        "v2Checkpoint": {"delta.checkpointPolicy": "v2"},
        "clustering": {"delta.feature.clustering": "supported"},
        "appendOnly": {"delta.appendOnly": "true"},
        "checkConstraints": {},
    }
    names = [name.lower() for name in asked]
    rig.sync(
        "".join(
            f"CREATE TABLE {t} (id int PRIMARY KEY); INSERT INTO {t} VALUES (1), (2);"
            for t in names
        )
    )
    rig.delta("checkconstraints").alter.add_constraint({"positive": "id > 0"})
    rig.configure(tables=[Table(name.lower(), properties=each) for name, each in asked.items()])
    with pytest.raises(PglogicalError) as raised:
        rig.sync("".join(f"DELETE FROM {name} WHERE id = 1;" for name in names))
    for name in asked:
        assert f"{name.lower()} has the Delta feature {name}," in str(raised.value)
        assert len(rig.rows(name.lower())) == 2
    rig.delta("checkconstraints").alter.drop_constraint("positive")
    rig.configure(tables=names)
    rig.check()


def test_someone_elses_rows_are_not_overwritten(rig):
    write_deltalake(folder(rig), pa.table({"theirs": [1]}), mode="overwrite")
    with pytest.raises(PglogicalError, match="holds rows that no pipeline wrote"):
        rig.sync(TOASTED)
    assert rig.rows("t").to_pylist() == [{"theirs": 1}]
    rig.delta("t").delete()
    rig.check()


@pytest.mark.parametrize("is_in_the_way", [False, True])
def test_a_commit_that_another_program_overtakes(rig, monkeypatch, is_in_the_way):
    rig.sync(TOASTED)
    rig.sync("INSERT INTO t VALUES (10)")
    publish, calls = DeltaWriter.publish, []

    def overtaken(writer, commit, finished):
        if not calls:
            rig.delta("t").optimize.compact()
        calls.append(commit.layout.target)
        publish(writer, commit, finished)

    monkeypatch.setattr(DeltaWriter, "publish", overtaken)
    script = SWAP if is_in_the_way else "INSERT INTO t VALUES (11)"
    assert not rig.check(script)["public.t"].loaded
    assert calls.count("public.t") == 1 + is_in_the_way
    listed = {add["path"] for entry in delta.entries(folder(rig)) for add in entry["add"]}
    assert {file.name for file in folder(rig).glob("*.parquet")} == listed


def test_a_full_disk_is_named_and_the_files_before_it_go(rig, monkeypatch):
    rig.sync(TOASTED)
    before, link = set(folder(rig).rglob("*.*")), os.replace

    def fill_up(source, target):
        if set(folder(rig).rglob("*.*")) > before and str(target).endswith(".parquet"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        link(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fill_up)
        with pytest.raises(TransientError, match=f"Could not write {folder(rig)}/.*No space left"):
            rig.sync(SWAP)
    assert set(folder(rig).rglob("*.*")) == before
    rig.check()


def test_a_warehouse_on_hdfs_is_refused(rig):
    rig.configure(sinks=[DeltaSink(warehouse="hdfs://127.0.0.1:1/delta")])
    rig.sql(TOASTED)
    assert "Mount that folder" in str(check(rig.bound))


@pytest.mark.parametrize(
    ("log_uri", "own", "wanted"),
    [
        ("s3://lake/log", None, {"of": "pipeline"}),
        ("/log", None, {"of": "pipeline"}),
        ("gs://lake/log", None, {}),
        ("gs://lake/log", "sink", {"of": "sink"}),
    ],
)
def test_which_connection_reaches_the_warehouse(log_uri, own, wanted):
    sink = DeltaSink(warehouse="s3a://lake/delta", storage_conn_id=own)
    fields = {"name": "p", "conn_id": "c", "tables": ["t"], "storage_conn_id": "pipeline"}
    connections = SimpleNamespace(storage=lambda conn_id: {"of": conn_id}, properties=None)
    bound = BoundPipeline(Pipeline(log_uri=log_uri, sinks=[sink], **fields), connections, None)
    assert access_to(sink, log_uri, bound.sink_secrets(sink))._warehouse().options == wanted
