"""The command and the operator that erase, and the places where Airflow might keep the values."""

import io
import sqlite3

import pytest

from airflow_provider_pglogical import EraseOperator, PglogicalError
from airflow_provider_pglogical.cli import value_files
from airflow_provider_pglogical.log.store import Store
from tests.support import leaks

TABLES = """
    CREATE TABLE people (id int PRIMARY KEY, email text);
    CREATE TABLE letters (id int PRIMARY KEY, sent_to text);
    INSERT INTO people VALUES (1, 'bob@x'), (2, 'nemo@x'), (3, 'nemo, jr@x');
    INSERT INTO letters SELECT * FROM people;
"""
LEAVING = "DELETE FROM people WHERE id > 1; DELETE FROM letters WHERE id > 1"


def test_the_command_shows_and_then_erases_several_values_from_several_tables(rig, run, tmp_path):
    rig.sync(TABLES)
    (file := tmp_path / "requests.csv").write_text('email\n"nemo, jr@x"\nnobody@x\n')
    flags = ["--table=people", "--column=email", "--table=let*", "--column=sent_to"]
    flags += ["--value=nemo@x", f"--values-from={file}"]
    assert "still has 2 rows of public.people" in run("erase", *flags, "--yes", status=1).err
    assert "one --column for all" in run("erase", *flags, "--table=more", status=1).err
    rig.sql(LEAVING)
    shown = run("erase", *flags, status=1)
    assert "- public.letters in sink iceberg: 2 stored rows. Cost: time travel to" in shown.out
    assert "No row has the value with the number 3," in shown.out
    assert leaks.files_with(rig.folder / "lake", "nemo")

    done = run("erase", *flags, "--yes")
    assert leaks.files_with(rig.folder, "nemo") == []
    assert "nemo" not in "".join([*shown, *done])
    assert f"Backups and copies of {rig.pipeline.log_uri}." in done.out
    assert done.out.startswith(rig.log.store.get("erasures/000001.txt").decode())
    run("drop", "--yes")
    assert not rig.files()


def test_the_operator_leaves_the_values_nowhere(rig, dags, monkeypatch, capfd, caplog):
    from airflow import settings

    rig.sync(TABLES)
    rig.sql(LEAVING)
    put, of_jobs = Store.put, []

    def noting(store, path, data):
        of_jobs.extend([data] * path.startswith("jobs/"))
        put(store, path, data)

    monkeypatch.setattr(Store, "put", noting)
    monkeypatch.setenv("REQUESTS", "nemo@x;nemo, jr@x")
    dags.define("""
        import os
        both = {"pipeline": pipeline, "columns": {"people": "email", "letters": "sent_to"}}
        EraseOperator(task_id="erase", values=lambda _: os.environ["REQUESTS"].split(";"), **both)
        EraseOperator(task_id="idle", values=[], **both)
    """)
    run = dags.run()
    assert run.states == {"erase": "success", "idle": "skipped"}
    assert (run.xcom("erase")["number"], run.xcom("erase")["untraced"]) == (1, [])
    assert leaks.files_with(rig.folder, "nemo") == []
    with sqlite3.connect(settings.engine.url.database) as database:
        stored = "".join(database.iterdump())
    assert of_jobs and "nemo" not in f"{of_jobs} {stored} {capfd.readouterr()} {caplog.text}"


@pytest.mark.parametrize("values", ["{{ params.ids }}", ["{{ params.id }}"], "7", 7])
def test_the_operator_takes_no_template_and_no_single_value(pipeline, values):
    with pytest.raises(PglogicalError, match="values must be a list, or a function"):
        EraseOperator(task_id="erase", pipeline=pipeline, columns={"t": "id"}, values=values)


@pytest.mark.parametrize(
    ("data", "outcome"),
    [
        (b'\xef\xbb\xbfID\r\n 7 \r\n\r\n"a, b",\r\n', ["7", "a, b"]),
        (b"asked,id,by\nMonday,7,phone\nFriday,,mail\nFriday,8\n", ["7", "8"]),
        (b"Requests\nid\n7\n", "Line 2 of - has the column's name"),
        (b"id\n7,8\n", "Line 2 of - has several values"),
        (b"7\n8,9\n", "Line 2 of - has several values"),
        (b'7\n"8\n9\n', "Line 3 of - is no CSV"),
        ("7\n".encode("utf-16"), "is not in UTF-8"),
    ],
)
def test_a_file_of_values(monkeypatch, data, outcome):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    if isinstance(outcome, list):
        assert value_files.read("-", ["id"]) == outcome
    else:
        with pytest.raises(PglogicalError, match=outcome):
            value_files.read("-", ["id"])
