"""Generated columns, comments, and names of columns that match nothing."""

import pytest

from airflow_provider_pglogical import PglogicalError, PgOutput, PostgresSink, Table
from airflow_provider_pglogical.steps import setup
from dev import tools
from dev.postgres import Server
from tests.source.helpers import at_source, definition, logged, problems, run

GENERATED = """
    CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (2 * id) STORED, secret text);
    INSERT INTO t VALUES (1);
"""
LEFT_OUT = "public.t: These generated columns are left out: 'twice'."


def test_check_and_the_first_load_name_the_generated_columns_that_are_left_out(make_rig, caplog):
    rig = make_rig(sinks=[])
    rig.sql(GENERATED)
    assert not problems(rig, tables=[Table("t", exclude_columns=["twice"])])
    assert LEFT_OUT not in caplog.text
    assert not problems(rig, tables=["t"])
    assert caplog.text.count(LEFT_OUT) == 1
    run(rig)
    run(rig)
    rig.snapshot("t")
    assert caplog.text.count(LEFT_OUT) == 2


@pytest.mark.slow
def test_an_older_server_cannot_copy_them(make_rig):
    with Server(tools.postgres_bin(17)) as server:
        rig = make_rig(server, sinks=[], generated_columns=True)
        with pytest.raises(
            PglogicalError, match="generated_columns needs PostgreSQL 18, and this is 17"
        ):
            run(rig, GENERATED)
        assert run(rig, generated_columns=False) == {"t"}
        assert not run(rig, generated_columns=True)
        assert "needs PostgreSQL 18" in definition(rig, "t").misfit


@pytest.mark.slow
def test_stored_generated_columns_are_copied(make_rig, caplog):
    def assert_copied():
        assert not run(rig, "INSERT INTO t SELECT max(id) + 1 FROM t")
        assert logged(rig, "t", "twice") == at_source(rig, "t", column="twice")

    with Server(tools.postgres_bin(18)) as server:
        for options in ({}, {"exclude_columns": ["secret"]}, {"append_only": True}):
            rig = make_rig(server, sinks=[], tables=[Table("t", **options)])
            run(rig, GENERATED + "ALTER TABLE t ADD thrice int GENERATED ALWAYS AS (3 * id)")
            assert f"{LEFT_OUT} Pipeline(generated_columns=True) copies them." in caplog.text
            assert run(rig, generated_columns=True) == {"t"}
            assert_copied()
            assert run(rig, "ALTER TABLE t ALTER twice SET EXPRESSION AS (4 * id)") == {"t"}
            assert_copied()
            caplog.clear()
            assert not problems(rig)
            assert LEFT_OUT not in caplog.text
            assert "'thrice'. PostgreSQL never sends virtual ones." in caplog.text
            # A shorter column list is another way of publishing.
            assert bool(run(rig, generated_columns=False)) == ("exclude_columns" in options)
            assert "twice" not in [column.name for column in definition(rig, "t").mirrored]

        rig = make_rig(
            server, sinks=[], plugin=PgOutput(publications=["p"]), generated_columns=True
        )
        rig.sql(GENERATED + "CREATE PUBLICATION p FOR TABLE t")
        assert "SET (publish_generated_columns = stored)" in problems(rig)[0]
        assert not problems(rig, tables=[Table("t", exclude_columns=["twice"])])
        run(rig, "ALTER PUBLICATION p SET (publish_generated_columns = stored)", tables=["t"])
        assert_copied()


def test_comments_are_recorded_and_disturb_nothing(make_rig):
    def comments():
        table = definition(rig, "t")
        return [table.comment, *(column.comment for column in table.columns)]

    rig = make_rig(sinks=[])
    run(rig, "CREATE TABLE t (id int PRIMARY KEY, v text); COMMENT ON TABLE t IS 'It''s é'")
    assert comments() == ["It's é", None, None]
    assert not run(
        rig, "COMMENT ON TABLE t IS NULL; COMMENT ON COLUMN t.v IS 'V'; INSERT INTO t VALUES (1)"
    )
    assert comments() == [None, None, "V"]
    rig.capture("COMMENT ON COLUMN t.id IS 'Id'")
    assert not rig.log.head().entry("public.t").former
    assert logged(rig, "t") == [1]


@pytest.mark.parametrize(("encoding", "text"), [("WIN1252", "é\ufffd"), ("SQL_ASCII", "\ufffd")])
def test_a_comment_without_a_form_in_utf8_stops_nothing(make_rig, encoding, text):
    rig = make_rig(sinks=[], encoding=encoding)
    run(rig, r"CREATE TABLE t (id int PRIMARY KEY); COMMENT ON TABLE t IS E'\xe9\x81'")
    assert definition(rig, "t").comment == text


def test_check_and_runs_name_the_columns_and_sinks_patterns_that_match_nothing(make_rig, caplog):
    def declared(email, seen, *more):
        options = {"hash_columns": [email], "untracked_columns": [seen]}
        picked = [Table("t*", exclude_columns=["card", seen + "2"], **options), "empty.*", *more]
        return {
            "tables": [Table("public.*", exclude_columns=["card"], **options), "empty.*"],
            "sinks": [PostgresSink(conn_id="target", tables=picked)],
        }

    rig = make_rig(sinks=[], hash_conn_id="key")
    rig.sql(
        "CREATE SCHEMA empty; CREATE SCHEMA other; CREATE TABLE u (id int PRIMARY KEY);"
        "CREATE TABLE t (id int PRIMARY KEY, email text, seen date, seen2 date, card text)"
    )
    assert not problems(rig, **declared("email", "seen"))
    held, *found = problems(rig, **declared("emial", "sen", "x*", "other.*"))
    assert held.startswith("public.t: hash_columns of public.* in tables names 'emial'")
    assert [each.split(", which")[0] for each in found] == [
        "hash_columns of public.* names 'emial'",
        "untracked_columns of public.* names 'sen'",
        "exclude_columns of t* in sink postgres names 'sen2'",
        "hash_columns of t* in sink postgres names 'emial'",
        "untracked_columns of t* in sink postgres names 'sen'",
        "tables of sink postgres has x*",
        "tables of sink postgres has other.*",
    ]
    assert "The nearest that is copied is email." in found[0]
    wrong = rig.pipeline
    assert not problems(rig, **declared("email", "seen"))
    rig.start()
    rig.pipeline = wrong
    setup.create(rig.bound)
    assert all(each in caplog.text for each in found)
