"""What `verify` tells, whom it tells it, and that its advice works."""

import logging
import re
import shlex

import pytest
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session

from airflow_provider_pglogical import IcebergSink, PgOutput

PEOPLE = """
    CREATE TABLE t (email text PRIMARY KEY, "Full Name" text, age int, city text);
    INSERT INTO t VALUES ('ann@secret', 'Ann', 1, 'a'), ('bob@secret', 'Bob', 2, 'b'), ('eve@secret', 'Eve', 3, 'c');
    CREATE TABLE keyless (note text, n int); ALTER TABLE keyless REPLICA IDENTITY FULL;
    INSERT INTO keyless VALUES ('secret note', 1), ('secret note', 1);
"""
DAMAGE = (
    'UPDATE t SET age = 3 - age, "Full Name" = NULL WHERE age < 3',  # swaps two values
    "DELETE FROM t WHERE age = 3",
    "INSERT INTO t (email) VALUES ('mal@secret')",
    "UPDATE keyless SET n = 2",
)


@pytest.fixture
def rig(make_rig):
    return make_rig(sinks=["postgres"])


def follow(run, advice):
    """Run each command that the text advises, and return their names."""
    commands = [shlex.split(each) for each in re.findall("`airflow pglogical ([^`]+)`", advice)]
    for name, file, *arguments in commands:
        assert file.endswith(".py")
        run(name, *arguments)
    return [command[0] for command in commands]


def test_a_task_tells_counts_and_columns_and_no_values(rig, dags, caplog, capfd):
    caplog.set_level(logging.INFO)
    rig.sync(PEOPLE)
    rig.tamper(*DAMAGE)
    dags.define('VerifyOperator(task_id="verify", pipeline=pipeline)')
    tables = dags.run(expect="failed").xcom("verify")["postgres"]["tables"]
    counts = [tables["public.t"][kind]["count"] for kind in ("missing", "extra", "differing")]
    assert (counts, tables["public.t"]["columns"]) == ([1, 1, 2], ["Full Name", "age"])
    assert tables["public.keyless"]["columns"] == ["n"]
    with create_session() as session:
        stored = str([each.value for each in session.query(XComModel).filter_by(dag_id=rig.name)])
    assert "1 missing, 1 extra, 2 differing" in stored
    assert not re.search("@secret|secret note", stored + caplog.text + str(capfd.readouterr()))


def test_the_command_prints_keys_and_its_advice_mends_the_sink(rig, run):
    rig.sync(PEOPLE)
    rig.tamper(*DAMAGE)
    told = run("verify", "--table", "t", status=1)
    assert 'public.t in postgres, missing: {"email":"eve@secret"}' in told.out
    assert 'Values differ in "Full Name", age. The log is right' in told.err
    assert follow(run, told.err) == ["repair"]
    rig.assert_equal("t")
    assert rig.target("SELECT n FROM keyless") == [(2,), (2,)]


@pytest.mark.slow
def test_a_difference_that_the_log_shares_needs_a_resnapshot(rig, run):
    rig.configure(plugin=PgOutput(origin="none"))
    rig.sync(PEOPLE)
    rig.sql(f"""
        SELECT pg_replication_origin_create('{rig.name}');
        SELECT pg_replication_origin_session_setup('{rig.name}');
        UPDATE t SET city = 'unsent' WHERE age = 1;
    """)
    told = run("verify", "--table", "t", status=1).err
    assert "Values differ in city. The log differs from the source too" in told
    assert follow(run, told) == ["resnapshot"]
    rig.assert_equal()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"mode": "history"}, {"deletes": "soft"}])
def test_the_advice_mends_a_partitioned_table_in_each_mode(rig, run, options):
    rig.configure(sinks=[IcebergSink(warehouse=str(rig.folder / "lake"), **options)])
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, v numeric) PARTITION BY RANGE (id);
        CREATE TABLE t1 PARTITION OF t DEFAULT; INSERT INTO t VALUES (1, 1), (2, 'NaN');
    """)
    rig.sync("INSERT INTO t VALUES (3, 3)")
    rig.tamper(f"UPDATE {'t_history' if 'mode' in options else 't'} SET v = 7 WHERE id = 1")
    told = run("verify", status=1).err
    assert "1 differing. Values differ in v. The log is right" in told
    follow(run, told)
    run("verify")


def test_repair_takes_a_start_needs_no_source_and_refuses_mistakes(rig, run, monkeypatch):
    rig.sync(PEOPLE)
    start = str(rig.lsn())
    rig.sync("UPDATE t SET city = 'x' WHERE age = 1")
    rig.tamper("UPDATE t SET city = 'damaged'")
    monkeypatch.delenv("AIRFLOW_CONN_SOURCE")
    assert "1 row rewritten" in run("repair", "--start", start).err
    assert rig.target("SELECT city FROM t ORDER BY age") == [("x",), ("damaged",), ("damaged",)]
    for arguments, error in [
        (["--table", "tt"], "has no table public.tt"),
        (["--sink", "lake"], "lake"),
        (["--start", "12/30"], "could be a date or an LSN"),
        (["--start", "2999-01-01"], "--start is 2999-01-01 00:00:00 UTC"),
    ]:
        assert error in run("repair", *arguments, status=1).err
    rig.configure(sinks=[IcebergSink(warehouse=str(rig.folder / "lake"), mode="changelog")])
    assert "A changelog is never rewritten" in run("repair", status=1).err
