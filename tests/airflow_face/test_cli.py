"""The commands: through Airflow's parser in this process, and as the real `airflow` command."""

import contextlib
import json
import os
import pty
import subprocess
from dataclasses import replace
from datetime import timedelta

import pytest
from airflow.providers_manager import ProvidersManager

from airflow_provider_pglogical import PglogicalError
from airflow_provider_pglogical.cli import durations
from airflow_provider_pglogical.cli.loading import load_pipeline
from airflow_provider_pglogical.hooks.binding import bind
from tests.support.airflow import command, environment, write_file

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a');"


def test_airflow_lists_the_provider():
    assert "airflow-provider-pglogical" in ProvidersManager().providers


def test_check_sync_status_and_drop(rig, run):
    rig.sql(TABLE)
    assert "is ready" in run("check").out
    assert f"{rig.name}: Not started." in run("status").out
    assert "public.t: loaded, 1 insert;" in run("sync").err
    rig.assert_equal()
    status = json.loads(run("status", "--json").out)
    (table,) = status["tables"]
    assert (status["slot"]["state"], table["state"], status["problems"]) == ("ok", "current", [])
    assert table["watermark"] == status["log"]["head"]
    assert (table["complete_at"], type(table["age_seconds"])) == (status["log"]["captured_at"], int)
    assert f"- slot {rig.name}\n- publication {rig.name}\n- the log" in run("drop", status=1).out
    assert rig.files()
    run("drop", "--yes")
    assert not rig.files()
    rig.assert_equal()


def test_status_with_a_max_age_fails_for_what_is_older_or_stopped(rig, run):
    def failure(max_age="15m"):
        return run("status", "--max-age", max_age, status=1)

    assert f"slot {rig.name}, the log." in failure().err
    rig.start(TABLE)
    assert "over 15 min old: public.t in iceberg." in failure().err
    rig.sync()
    assert f"{rig.name}: The oldest data is " in run("status", "--max-age", "15m").out
    assert "Stalled." in failure("0s").out
    assert "--max-age is '15', but must be a number with a unit" in failure("15").err

    rig.sql("CREATE TABLE keyless (a int)")
    run("sync", status=1)
    assert "public.keyless in iceberg." in failure().err
    assert "- public.keyless has stopped." in run("status").out
    rig.sync("DROP TABLE keyless")
    run("status", "--max-age", "15m")
    rig.query("SELECT pg_drop_replication_slot(%s)", rig.name)
    assert "What to do: Make sure that the connection leads" in failure().out


@pytest.mark.parametrize("text", ["90m", "1h30m", "1 h 30 min", "1.5H", "90 minutes", " 5400s"])
def test_a_length_of_time_is_read_in_its_usual_spellings(text):
    assert durations.parse(text, "--max-age") == timedelta(minutes=90)


@pytest.mark.slow
def test_the_real_command_finds_connections_in_airflows_database(
    make_rig, metadata_database, request
):
    rig = make_rig(sinks=["postgres"])
    file, env = (
        write_file(rig, rig.folder),
        os.environ | {"AIRFLOW_CONN_TARGET": rig.uris["target"]},
    )
    checked = command("pglogical", "check", file, env=env, status=1)
    assert "no Airflow connection 'source'" in checked.stdout
    command("connections", "add", "source", "--conn-uri", rig.uris["source"], env=env)
    request.addfinalizer(lambda: command("connections", "delete", "source", env=env))
    rig.sql(f"""
        {TABLE} CREATE SCHEMA o; CREATE FUNCTION o.f() RETURNS int LANGUAGE sql AS 'SELECT 1';
        ALTER TABLE t ADD not_in_the_target regproc; UPDATE t SET not_in_the_target = 'o.f';
    """)
    synced = command("pglogical", "sync", file, env=env)
    assert "public.t: loaded, 1 insert;" in synced.stderr
    assert "Spark version" not in synced.stdout + synced.stderr
    told = [line for line in synced.stderr.splitlines() if "The column becomes text" in line]
    assert [line.split(":")[0] for line in told] == ["warning"]
    rig.assert_equal()
    status = command("pglogical", "status", file, "--json", "--max-age", "1h", env=env)
    assert json.loads(status.stdout)["tables"][0]["state"] == "current"


def test_inspect_status_and_one_clear_error(rig, run):
    rig.start(TABLE + "CREATE TABLE u (id int PRIMARY KEY)")
    rig.capture("UPDATE t SET id = 2, v = NULL; INSERT INTO u VALUES (1)")
    rig.sql("DELETE FROM t")
    text = run("inspect", "--table", "t").out
    assert text.endswith(" UPDATE public.t old(id='1', v=NULL) new(id='2', v=NULL)\n")
    assert text.count("\n") == 1
    waiting = json.loads(run("inspect", "--slot", "--json").out)
    assert (waiting["operation"], waiting["old"]["id"]) == ("delete", "2")
    assert run("status").out.split()[-6:] == ["iceberg", "public.u", "-", "-", "-", "behind"]
    failed = run("inspect", "--start", "0/x", status=1).err
    assert failed.startswith("error: --start is '0/x', which is neither an LSN nor a time.")
    assert failed.count("\n") == 1


def test_the_real_command_syncs_through_spark_submit_and_shows_progress(rig):
    """On a terminal, and where Airflow has no database."""
    rig.sql(TABLE)
    ours, theirs = pty.openpty()
    env = environment(rig) | {"TERM": "xterm", "AIRFLOW_HOME": str(rig.folder / "no-database")}
    arguments, shown = ["airflow", "pglogical", "sync", write_file(rig, rig.folder)], b""
    with subprocess.Popen(arguments, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while more := os.read(ours, 4096):
                shown += more
        assert process.wait(120) == 0, shown
    os.close(ours)
    for text in (f"Syncing {rig.name}", "a base, with 1 row", "public.t: loaded, 1 insert;"):
        assert text.encode() in shown
    assert b"Spark version" not in shown
    rig.assert_equal()


def test_a_file_must_have_one_pipeline_or_name_it(rig):
    file = write_file(
        rig, rig.folder, "import dataclasses\nother = dataclasses.replace(pipeline, name='b')"
    )
    assert load_pipeline(f"{file}:other").name == "b"
    for argument, text, message in [
        (file, None, "has the pipelines pipeline, other. Pick one"),
        (f"{file}:third", None, "Pick one"),
        (rig.folder, None, "There is no file"),
        (file, "x = 1", "has no Pipeline"),
        (file, "\nimport nothing_like_it", "line 2: ModuleNotFoundError"),
    ]:
        if text:
            file.write_text(text)
        with pytest.raises(PglogicalError, match=message):
            load_pipeline(str(argument))


def test_what_spark_needs_is_checked_before_it_starts(pipeline, tmp_path, monkeypatch):
    def refused(message, **options):
        with pytest.raises(PglogicalError, match=message):
            bind(replace(pipeline, **options)).launcher.check()
        monkeypatch.undo()

    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    refused("There is no Java in JAVA_HOME")
    (tmp_path / "jars").mkdir()
    (tmp_path / "jars/spark-core_2.12-3.4.1.jar").touch()
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    refused(r"is Spark 3\.4, and jobs need 3\.5")
    refused("no Airflow connection 'cluster'", spark_conn_id="cluster")
