"""`Table(where=...)`."""

from dataclasses import replace

import psycopg
import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput, Table
from airflow_provider_pglogical.source.snapshot.copying import Copying
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange
from dev import tools
from dev.postgres import Server
from tests.source.helpers import (
    at_source,
    definition,
    logged,
    obey,
    problems,
    publications,
    run,
)

TABLE = """
    CREATE TABLE t (id int PRIMARY KEY, v int, note text);
    INSERT INTO t SELECT n, n FROM generate_series(1, 9) n;
"""
PARTITIONED = """
    CREATE TABLE p (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
    CREATE TABLE p2 (v int, id int NOT NULL); ALTER TABLE p ATTACH PARTITION p2 FOR VALUES FROM (10) TO (20);
    INSERT INTO p SELECT n, n FROM generate_series(1, 15) n;
"""
EDITS = """
    INSERT INTO {0} VALUES (16), (17); UPDATE {0} SET v = -v; DELETE FROM {0} WHERE id IN (3, 4);
    UPDATE {0} SET id = 18 WHERE id = 1; UPDATE {0} SET id = 19 WHERE id = 2;
"""


def test_a_filter_holds_in_bases_and_changes_and_a_new_one_costs_a_base(make_rig):
    def filtered(where):
        return [Table("t*", where=where), Table("p", where=where)]

    def assert_filtered(where):
        for name in ("t", "t2", "p"):
            assert logged(rig, name) == at_source(rig, name, where)

    rig = make_rig(sinks=[], tables=filtered("id % 2 = 0"))
    run(rig, TABLE + PARTITIONED + "CREATE TABLE t2 (id int PRIMARY KEY, v int)")
    before = publications(rig)
    assert not run(rig, "".join(EDITS.format(name) for name in ("t", "t2", "p")))
    assert not problems(rig)
    assert publications(rig) == before
    assert_filtered("id % 2 = 0")

    new = "CREATE TABLE p3 PARTITION OF p DEFAULT; INSERT INTO p VALUES (20), (21);"
    assert run(rig, new) == {"p"}
    assert not run(rig, "INSERT INTO p VALUES (22), (23)")
    assert_filtered("id % 2 = 0")

    where = """"id" > 7 AND ''';--)$ /*\\d' <> 'é'"""
    assert run(rig, tables=filtered(where)) == {"t", "t2", "p"}
    assert not run(rig)
    assert_filtered("id > 7")
    assert run(rig, tables=filtered(None)) == {"t", "t2", "p"}
    assert not run(rig, "INSERT INTO t VALUES (0); INSERT INTO p VALUES (0)")
    assert_filtered("true")


def test_a_wrong_filter_is_refused_before_anything_is_published(make_rig):
    rig = make_rig(sinks=[])
    rig.sql(f"""{TABLE} CREATE TABLE other (id int);
        CREATE FUNCTION own(int) RETURNS bool IMMUTABLE RETURN true;""")
    for where, reason in {
        "v > 1": "column 'v', which is not in the replica identity of public.t",
        "idd > 1": 'column "idd" does not exist',
        "id >": "syntax error",
        " ": "syntax error",
        "id": "must be type boolean",
        "id > random()": "mutable functions are not allowed",
        "public.own(id)": "User-defined",
        "t IS NOT NULL": "User-defined types",
        "xmin = 1": "System columns",
        "id IN (SELECT 1)": "refuses its where",
        "id > 1, id < 3": "refuses its where",
        "id > 1;": "';', but must be one SQL expression",
        "true); DROP TABLE other; SELECT (1": "one SQL expression",
        "true), other WHERE (true": "unbalanced parentheses",
        "(id > 1": "unbalanced parentheses",
        "id > 1 -- why": "'--'",
        "id > 1 /* why */": "'/*'",
        "note = $$a$$": "'$'",
        "note = E'\\''": "backslash",
        "note = 'a": "an open quote",
        "id > 1\0": "one SQL expression",
    }.items():
        (problem,) = problems(rig, tables=[Table("t", where=where)])
        assert problem.startswith("public.t: ")
        assert reason in problem, where
    with pytest.raises(PglogicalError, match="UPDATE and DELETE fail"):
        run(rig, tables=[Table("t", where="v > 1")])
    assert publications(rig) == [[], []]
    assert not rig.query("TABLE other")


def test_the_ways_out_for_a_filter_outside_the_identity(make_rig):
    rig = make_rig(sinks=[], tables=["p", "t"])
    run(
        rig,
        TABLE
        + PARTITIONED
        + "ALTER TABLE p REPLICA IDENTITY FULL; ALTER TABLE p1 REPLICA IDENTITY FULL",
    )
    before = publications(rig)
    (problem,) = problems(rig, tables=[Table("p", where="v > 4"), "t"])
    assert "replica identity of public.p2" in problem
    assert not run(rig, "UPDATE p SET v = v + 1")
    assert publications(rig) == before
    assert "its sinks wait" in definition(rig, "p").misfit

    obey(rig, problem)
    tables = [Table("p", where="v > 4"), Table("t", where="v > 4", append_only=True)]
    assert run(rig, tables=tables) == {"p", "t"}
    assert not run(
        rig,
        EDITS.format("p")
        + EDITS.format("t")
        + "INSERT INTO t VALUES (30, 5); UPDATE p SET v = 20 - id",
    )
    assert not definition(rig, "p").misfit
    assert logged(rig, "p") == at_source(rig, "p", "v > 4")
    assert logged(rig, "t") == [5, 6, 7, 8, 9, 30]

    # DDL brings the trouble back, and taking the filter away ends it.
    rig.capture("ALTER TABLE p2 REPLICA IDENTITY DEFAULT")
    with pytest.raises(psycopg.errors.InvalidColumnReference):
        rig.query("UPDATE p SET v = 0")
    assert "replica identity of public.p2" in definition(rig, "p").misfit
    assert problems(rig) == [problem]
    assert run(rig, tables=["p"]) == {"p"}
    rig.query("UPDATE p SET v = 0")


def test_a_longer_column_list_keeps_the_filter(make_rig):
    rig = make_rig(sinks=[], tables=[Table("t", where="id > 4", exclude_columns=["note"])])
    run(rig, TABLE)
    old = definition(rig, "t")
    assert not run(rig, "ALTER TABLE t ADD more int")
    assert not run(rig, "INSERT INTO t VALUES (0), (10)")
    assert "more" in rig.changes()[-1]["new"]
    assert logged(rig, "t") == at_source(rig, "t", "id > 4")

    # A range of a snapshot that began earlier must not be read without the filter.
    copying = Copying({old.name: old}, {old.name: "attempt"}, 60, None)
    copied = copying.copy(rig.bound.source, rig.log.store, BlockRange(old.name, old.oid, "true"))
    assert copied.transient


def test_a_filter_that_was_put_there_by_hand(make_rig):
    rig = make_rig(sinks=[], tables=["t"])
    run(rig, TABLE)
    by_hand = f"ALTER PUBLICATION {rig.name} SET TABLE t WHERE (id < 3)"
    run(rig, by_hand)
    assert logged(rig, "t") == [1, 2]
    run(rig, tables=[Table("t", where="id > 7")])
    assert run(rig, by_hand) == {"t"}
    assert logged(rig, "t") == [8, 9]


def test_where_the_pipeline_cannot_filter(make_rig):
    tables = [Table("t", where="id > 4")]
    rig = make_rig(sinks=[], plugin=PgOutput(publications=["theirs"]), tables=tables)
    rig.sql(TABLE + "CREATE PUBLICATION theirs FOR TABLE t")
    with pytest.raises(PglogicalError, match="does not alter a DBA's publication"):
        run(rig)
    run(
        rig,
        "ALTER PUBLICATION theirs SET TABLE t WHERE (id > 4)",
        tables=[replace(tables[0], where=None)],
    )
    assert logged(rig, "t") == at_source(rig, "t", "id > 4")

    rig = make_rig(sinks=[], plugin=PgLogical(), tables=tables)
    with pytest.raises(PglogicalError, match=r"Remove the where, or use PgOutput\(\)"):
        run(rig, TABLE)
    assert run(rig, plugin=PgOutput()) == {"t"}


@pytest.mark.slow
def test_an_old_server(make_rig):
    with Server(tools.postgres_bin(13)) as server:
        rig = make_rig(server, sinks=[], tables=[Table("t", where="id > 4")])
        with pytest.raises(PglogicalError, match="where needs PostgreSQL 15, and this is 13"):
            run(rig, TABLE)
        assert run(rig, tables=["t"]) == {"t"}


@pytest.mark.slow
def test_a_new_server(make_rig):
    with Server(tools.postgres_bin(18)) as server:
        rig = make_rig(server, sinks=[], tables=[Table("t", where="id > 4")])
        run(rig, TABLE + "ALTER TABLE t ADD twice int GENERATED ALWAYS AS (2 * v) VIRTUAL")
        assert not run(rig, EDITS.format("t"))
        assert logged(rig, "t") == at_source(rig, "t", "id > 4")
        assert (
            "not in the replica identity"
            in problems(rig, tables=[Table("t", where="twice > 4")])[0]
        )
