"""A real PgBouncer, between the pipeline and its source or its sink."""

from datetime import timedelta

import psycopg
import pytest

from airflow_provider_pglogical import IcebergSink, PglogicalError, SlotHealthSensor, SlotLagSensor
from airflow_provider_pglogical.sinks.iceberg.arrow.catalog import ServedCatalog
from airflow_provider_pglogical.source import slot
from airflow_provider_pglogical.steps import check, drop, inspect, setup, verify
from dev.pgbouncer import pgbouncer

pytestmark = pytest.mark.slow

TABLE = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);"
POOLED = "leads to a connection pooler, such as PgBouncer"
LEFT_BEHIND = """
    SELECT name FROM pg_settings
    WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
      AND name !~ '^transaction_(isolation|read_only|deferrable)$'  -- each BEGIN sets these anew
    UNION ALL SELECT 'a lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION ALL SELECT statement FROM pg_prepared_statements
    UNION ALL SELECT slot_name FROM pg_replication_slots WHERE active_pid = pg_backend_pid()
"""


def left_behind(uri, backends=3):
    """Each open transaction takes another of the pool's backends."""
    clients = [psycopg.connect(uri, connect_timeout=30) for _ in range(backends)]
    found = [row for client in clients for row in client.execute(LEFT_BEHIND)]
    for client in clients:
        client.commit()
        client.close()
    return found


@pytest.mark.parametrize("round_robin", [0, 1])
def test_a_source_in_transaction_mode_is_refused_before_anything_is_set(
    make_rig, monkeypatch, round_robin
):
    rig = make_rig(sinks=["postgres"])
    rig.start(TABLE)
    direct = rig.uris["source"]
    with pgbouncer(rig.server, pool_mode="transaction", server_round_robin=round_robin) as pool:
        rig.uris["source"] = uri = pool + rig.name
        monkeypatch.setenv("AIRFLOW_CONN_SOURCE", uri)
        assert left_behind(uri) == []  # and the pool now has several backends
        (problem,) = check.check(rig.bound)
        assert f"Connection 'source' {POOLED}, in transaction" in problem
        sensor = {"task_id": "s", "pipeline": rig.pipeline}
        for step in (
            lambda: setup.create(rig.bound),
            rig.capture,
            lambda: rig.snapshot("t"),
            lambda: verify.verify(rig.bound),
            lambda: list(inspect.in_slot(rig.bound)),
            lambda: drop.drop(rig.bound),
        ):
            with pytest.raises(PglogicalError, match=POOLED):
                step()
        for alert in (SlotLagSensor(**sensor, age=timedelta(0)), SlotHealthSensor(**sensor)):
            assert POOLED in alert.poke({}).xcom_value["message"]
        assert left_behind(uri) == []
    rig.uris["source"] = direct
    rig.capture("INSERT INTO t VALUES (2)")
    assert len(rig.changes()) == 1


@pytest.mark.parametrize("mode", ["transaction", "statement"])
def test_check_refuses_a_pool_of_one_backend(make_rig, mode):
    rig = make_rig(sinks=["postgres"])
    rig.sql(TABLE)
    with pgbouncer(rig.server, pool_mode=mode, default_pool_size=1) as pool:
        rig.uris["target"] = uri = f"{pool}{rig.name}_target"
        assert sum(f"'target' {POOLED}" in each for each in check.check(rig.bound)) == 1
        with psycopg.connect(uri, autocommit=True) as client:
            assert client.execute(LEFT_BEHIND).fetchall() == []


def test_a_sink_is_refused_in_transaction_mode_and_written_in_session_mode(make_rig):
    rig = make_rig(sinks=["postgres"])
    for mode in ("transaction", "session"):
        with pgbouncer(rig.server, pool_mode=mode) as pool:
            rig.uris["target"] = uri = f"{pool}{rig.name}_target"
            if mode == "transaction":
                with pytest.raises(PglogicalError, match=f"'target' {POOLED}"):
                    rig.sync(TABLE)
                assert rig.target("SELECT to_regnamespace('_cdc')") == [(None,)]
            else:
                rig.check("INSERT INTO t VALUES (2)")
            assert left_behind(uri) == []


def test_session_mode_keeps_no_temporary_slot(make_rig):
    rig = make_rig(sinks=[])
    rig.start(TABLE)
    with pgbouncer(rig.server, pool_mode="session") as pool:
        rig.uris["source"] = uri = pool + rig.name
        with rig.bound.source.connect() as connection:
            slot.copy_slot(connection, rig.pipeline.slot)
        assert left_behind(uri) == []


def test_a_jdbc_catalog_works_in_transaction_mode_and_prepares_nothing(rig):
    with pgbouncer(rig.server, pool_mode="transaction") as pool:
        uri = "jdbc:postgresql://" + pool.partition("@")[2] + rig.name
        properties = {"type": "jdbc", "uri": uri, "jdbc.user": "postgres"}
        sink = IcebergSink(warehouse=str(rig.folder / "lake"), catalog=properties)
        client = ServedCatalog(sink, sink.properties).client
        names = [(f"n{number}",) for number in range(8)]
        for name in names:
            client.create_namespace(name)
        for _ in range(8):
            assert sorted(client.list_namespaces()) == names
        assert left_behind(pool + rig.name) == []
