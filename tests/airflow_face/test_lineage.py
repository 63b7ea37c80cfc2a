"""The events that Airflow's OpenLineage provider sends of a run."""

import json

import pytest

from airflow_provider_pglogical import IcebergSink, Table
from airflow_provider_pglogical.config.names import TableName
from dev import environments
from tests.support.airflow import command, environment, write_file

DAG = """
    with DAG("lineage"):
        ReplicationTaskGroup(pipeline=pipeline)
"""


@pytest.mark.slow
def test_a_run_reports_tables_schemas_and_columns(both):
    rig = both
    rig.configure(tables=[Table("t", rename_to="raw.things", exclude_columns=["ssn"])])
    rig.sql(
        "CREATE TABLE t (id int PRIMARY KEY, ssn text, _pos numeric(5, 2)); INSERT INTO t VALUES (1)"
    )
    write_file(rig, rig.folder / "dags", DAG)
    transport = {"type": "file", "log_file_path": str(rig.folder / "events"), "append": True}
    env = (
        environment(rig)
        | environments.with_providers()
        | {
            "AIRFLOW_HOME": str(rig.folder / "airflow"),
            "AIRFLOW__CORE__DAGS_FOLDER": str(rig.folder / "dags"),
            "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(transport),
            "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120",
        }
    )
    command("db", "migrate", env=env)
    command("dags", "test", "lineage", env=env)
    events = map(json.loads, (rig.folder / "events").read_text().splitlines())
    done = {e["job"]["name"].split(".")[-1]: e for e in events if e["eventType"] == "COMPLETE"}

    def names(datasets):
        return [(each["namespace"], each["name"]) for each in datasets]

    def columns(dataset):
        return [(each["name"], each["type"]) for each in dataset["facets"]["schema"]["fields"]]

    server = f"postgres://127.0.0.1:{rig.server.port}"
    source = (server, f"{rig.name}.public.t")
    for task, output in {
        "snapshot": ("file", str(rig.folder / "log")),
        "apply_iceberg": ("file", str(rig.folder / "lake/raw/things")),
        "apply_postgres": (server, f"{rig.name}_target.raw.things"),
    }.items():
        assert (names(done[task]["inputs"]), names(done[task]["outputs"])) == ([source], [output])
        assert columns(done[task]["inputs"][0]) == [("id", "integer"), ("_pos", "numeric(5,2)")]
        assert done[task]["outputs"][0]["outputFacets"]["outputStatistics"]["rowCount"] == 1
    (lake,) = done["apply_iceberg"]["outputs"]
    assert columns(lake)[:2] == [("id", "int"), ("_pos_", "decimal(5,2)")]
    assert [name for name, _ in columns(lake)] == rig.rows("things", "raw").column_names
    (origin,) = lake["facets"]["columnLineage"]["fields"]["_pos_"]["inputFields"]
    assert (origin["namespace"], origin["name"], origin["field"]) == (*source, "_pos")


@pytest.mark.parametrize(
    ("catalog", "entry"),
    [
        ({"type": "rest", "uri": "https://c/api"}, ("https://c/api", "raw.t")),
        ({"type": "hive", "uri": "thrift://a:9083,thrift://b:9083"}, ("hive://a:9083", "raw.t")),
        ({"type": "jdbc", "uri": "jdbc:postgresql://c/db?user=u"}, ("postgresql://c/db", "raw.t")),
        ({"type": "glue", "client.region": "eu-west-1", "glue.id": "7"}, ("arn:aws:glue:eu-west-1:7", "table/raw/t")),
    ],
)  # fmt: skip
def test_a_table_in_a_catalog_has_the_catalogs_name(catalog, entry):
    assert IcebergSink(catalog=catalog).catalog_entry(TableName("raw", "t")) == entry
