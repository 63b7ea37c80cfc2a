"""SIGKILL before and after each durable step. A plain retry must end equal, and leave nothing."""

import contextlib
import itertools
import json
import multiprocessing
import os
import signal
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import pytest

from airflow_provider_pglogical import IcebergSink, SparkOptions
from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.steps import drop
from dev import services
from dev.process import free_port, wait_for
from tests.sinks.test_contract import SWAP, TOASTED
from tests.support import killing
from tests.support.airflow import environment, write_file

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([killing.__name__])


def was_killed(step, rig, point):
    """Or else the step had no such point."""
    process = _forks.Process(target=step, args=(rig.pipeline, rig.uris, point))
    process.start()
    process.join(120)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def assert_nothing_left(rig):
    log = rig.log
    segments = [log.segment(n) for n in range(log.floor() + 1, log.head().number + 1)]
    used = {c.extent.file for s in segments for entry in s.tables.values() for c in entry.chunks}
    used |= {part.extent.file for base in bases.newest(log).values() for part in base.parts}
    assert set(log.store.list("data")) == used
    assert not log.store.list("attempts")
    slots = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
    wait_for(lambda: rig.query(slots) == [(rig.name,)], "other slots to go")


@pytest.mark.slow
def test_kills_while_a_pipeline_is_being_made(make_rig):
    rig = make_rig(sinks=[])
    rig.sql(TOASTED)
    for point in itertools.count():
        killed = was_killed(killing.sync, rig, point)
        rig.sync()
        assert bases.newest(rig.log)["public.t"].rows == 9
        assert_nothing_left(rig)
        drop.drop(rig.bound)
        if not killed:
            break
    assert point > 25


@pytest.mark.slow
def test_kills_while_capturing_and_pruning(rig):
    rig.sync(TOASTED + "CREATE TABLE noise (id serial PRIMARY KEY);")
    sinks = rig.pipeline.sinks
    rig.configure(sinks=[])
    for point in itertools.count():
        rig.sql(SWAP + f"UPDATE t SET n = {point} WHERE id = 1")
        killed = was_killed(killing.sync, rig, point)
        rig.sync()
        assert len(rig.changes()) == 4 * (point + 1)
        assert_nothing_left(rig)
        if not killed:
            break
    assert point > 10
    rig.configure(sinks=sinks)
    rig.check()

    rig.configure(sinks=[], retention=timedelta(microseconds=1))
    for point in itertools.count():
        # With a base that is newer than every change, pruning needs no Spark.
        rig.capture("INSERT INTO noise DEFAULT VALUES")
        rig.snapshot("*")
        killed = was_killed(killing.sync, rig, point)
        rig.sync()
        assert len(rig.log.store.list("segments")) == 2
        assert_nothing_left(rig)
        if not killed:
            break
    rig.configure(sinks=sinks)
    rig.check()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_kills_while_applying(make_rig, tmp_path):
    lake = IcebergSink(warehouse=f"file://{tmp_path}/lake", writer="spark")
    with services.spark_connect(tmp_path, services.conf_for(lake), sys.executable) as port:
        for sink in ("iceberg", "iceberg-sql", "postgres"):
            rig = make_rig(sinks=[sink], compact_every=None)
            rig.uris["spark"] = f"spark-connect://127.0.0.1:{port}"
            rig.configure(log_uri=f"file://{rig.folder}/log")
            if sink != "postgres":
                there = f"file://{rig.folder}/lake"
                rig.configure(sinks=[replace(rig.pipeline.sinks[0], warehouse=there)])
            rig.sync(TOASTED)
            # Little happens between two steps, but for the commit of a PostgreSQL sink.
            for point in itertools.count(1, 2 if sink == "iceberg-sql" else 1):
                rig.capture(SWAP)
                killed = was_killed(killing.apply, rig, point)
                rig.apply(run=str(point))
                rig.assert_equal()
                if sink != "postgres":
                    assert list(rig.iceberg("t").refs()) == ["main"]
                else:
                    assert rig.target("SELECT FROM pg_tables WHERE tablename ~ '^staging'") == []
                if not killed:
                    break
            assert point > 12


def test_staging_tables_of_a_dead_job_are_dropped(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.sync(TOASTED)
    rig.target("CREATE TABLE _cdc.staging_dead_beef ()")
    rig.check(SWAP)
    assert rig.target("SELECT tablename FROM pg_tables WHERE schemaname = '_cdc'") == [
        ("watermarks",)
    ]


def test_a_killed_task_leaves_no_query_running(make_rig):
    rig = make_rig(sinks=[])
    rig.sync(TOASTED)
    rig.log.store.delete_folder("bases")
    waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    with rig.connect(autocommit=False) as writer:
        writer.execute("UPDATE t SET n = 1")
        process = _forks.Process(target=killing.sync, args=(rig.pipeline, rig.uris, -1))
        process.start()
        wait_for(lambda: rig.query(waiting), "the snapshot to wait")
        process.kill()
        wait_for(lambda: not rig.query(waiting), "the server to notice", 20)
        assert (
            rig.query(
                "SELECT FROM pg_replication_slots WHERE database = current_database() AND temporary"
            )
            == []
        )


def family(process):
    return [process, *process.children(recursive=True)]


@pytest.mark.slow
def test_a_stopped_task_takes_its_spark_job_along(rig):
    rig.sql(TOASTED)
    file = write_file(rig, rig.folder)
    with psutil.Popen(["airflow", "pglogical", "sync", file], env=environment(rig)) as sync:
        wait_for(
            lambda: [p for p in family(sync) if p.name() == "java" and p.children()], "the driver"
        )
        started = family(sync)[1:]
        sync.terminate()
        assert sync.wait(60) == 130
    wait_for(
        lambda: not [p for p in started if p.is_running() and p.status() != "zombie"],
        "Spark to end",
        120,
    )
    rig.check()


@pytest.mark.slow
def test_a_planted_password_shows_nowhere(make_rig, metadata_database):
    secret, value = "pl4nted s3cret/ü", "row-value-4711"
    rig = make_rig(sinks=["postgres", "iceberg"])
    events, home = rig.folder / "events", os.environ["AIRFLOW_HOME"]
    events.mkdir()
    conf = {
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": str(events),
        "spark.eventLog.compress": "false",
        "spark.ui.enabled": "true",
        "spark.ui.port": str(port := free_port()),
    }
    lake = replace(rig.pipeline.sinks[1], conn_id="catalog")
    rig.configure(sinks=[rig.pipeline.sinks[0], lake], spark=SparkOptions(conf=conf))
    rig.sql(f"CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, '{value}')")
    for name in ("source", "target"):
        rig.uris[name] = rig.uris[name].replace("@", f":{quote(secret, safe='')}@")
    rig.uris["catalog"] = json.dumps({"conn_type": "generic", "extra": {"credential": secret}})
    file = write_file(
        rig,
        Path(home, "dags"),
        f"with DAG({rig.name!r}):\n    ReplicationTaskGroup(pipeline=pipeline)",
    )
    seen = set()
    with (
        (rig.folder / "output").open("w") as out,
        psutil.Popen(
            ["airflow", "dags", "test", rig.name], env=environment(rig), stdout=out, stderr=out
        ) as run,
    ):

        def ended():
            with contextlib.suppress(psutil.Error, OSError):
                seen.update(" ".join(each.cmdline()).encode() for each in family(run))
                seen.update(job.read_bytes() for job in rig.folder.glob("log/jobs/*/*"))
            with contextlib.suppress(httpx.HTTPError, ValueError, LookupError):
                api = f"http://127.0.0.1:{port}/api/v1/applications"
                api += f"/{httpx.get(api, trust_env=False).json()[0]['id']}"
                seen.update(
                    httpx.get(f"{api}/{page}", trust_env=False).content
                    for page in ("environment", "sql")
                )
            return run.poll() is not None

        wait_for(ended, "the DAG run", 400, pause=1)
    file.unlink()
    assert run.returncode == 0
    rig.assert_equal()
    assert len(list(events.iterdir())) == 2
    assert all(any(sign in each for each in seen) for sign in (b"SparkSubmit", b"sparkProperties"))
    stored = [path for top in (rig.folder, Path(home)) for path in top.rglob("*") if path.is_file()]
    assert [path for path in stored if b"pl4nted" in path.read_bytes()] == []
    assert [each for each in seen if b"pl4nted" in each] == []
    assert value not in (rig.folder / "output").read_text()


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("transport", ["sql", "stream"])
def test_a_transaction_of_2_gb_and_a_value_of_100_mb(make_rig, transport):
    rig = make_rig(sinks=["postgres" if transport == "sql" else "iceberg"], transport=transport)
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, v text)")
    rig.sql("""
        INSERT INTO t SELECT g, repeat(md5(g::text), CASE g WHEN 0 THEN 3200000 ELSE 3200 END)
        FROM generate_series(0, 20000) g
    """)
    with _forks.Pool(1) as pool:
        peak = pool.apply(killing.peak_of_capture, (rig.pipeline, rig.uris))
    assert rig.log.head().changes == 20001
    assert peak < 10**9
    rig.apply()
    query = "SELECT count(*), sum(length(v)), max(md5(v)) FROM t"
    assert [
        tuple(row) for row in (rig.target if transport == "sql" else rig.lake_sql)(query)
    ] == rig.query(query)
