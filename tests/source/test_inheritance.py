"""The tables that inherit from a selected one are selected with it."""

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput, PostgresSink, Table
from airflow_provider_pglogical.steps import verify
from tests.source.helpers import definition, logged, problems, run

FAMILY = """
    CREATE SCHEMA other; CREATE TABLE parent (id int PRIMARY KEY, secret text, mail text);
    CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent);
    CREATE TABLE other.grandchild (x int, PRIMARY KEY (id)) INHERITS (child);
    CREATE TABLE stranger (id int PRIMARY KEY);
    INSERT INTO parent VALUES (1, 's', 'm'); INSERT INTO child VALUES (2, 's', 'm'), (-2, 's', 'm');
    INSERT INTO other.grandchild VALUES (3, 's', 'm');
"""


@pytest.mark.parametrize("plugin", [PgOutput, PgLogical])
def test_children_join_and_leave_with_their_inheritance(make_rig, plugin):
    rig = make_rig(tables=["parent"], plugin=plugin())
    assert run(rig, FAMILY) == {"parent", "child", "other.grandchild"}
    with rig.connect() as session:
        session.execute("CREATE TEMPORARY TABLE scratch () INHERITS (parent)")
        assert run(rig, "CREATE TABLE late (PRIMARY KEY (id)) INHERITS (parent)") == {"late"}
    run(rig, "UPDATE parent SET id = id * 10; ALTER TABLE late NO INHERIT parent")
    assert (logged(rig, "parent"), logged(rig, "child")) == ([10], [-20, 20])
    assert rig.log.head().dropped == ("public.late",)


def test_exclude_tables_wins_for_a_child_and_those_below_it(make_rig):
    rig = make_rig(tables=["parent"], exclude_tables=["child"])
    assert run(rig, FAMILY) == {"parent"}
    assert run(rig, tables=["parent", "other.*"]) == {"other.grandchild"}


def test_a_child_that_cannot_be_followed_is_told_apart_from_a_listed_table(make_rig):
    rig = make_rig(tables=["parent"])
    rig.sql(FAMILY + "CREATE TABLE keyless () INHERITS (parent)")
    (problem,) = problems(rig)
    assert "public.keyless: It is selected because it inherits from public.parent" in problem
    assert problems(rig, exclude_tables=["keyless"]) == []


def test_a_child_has_its_parents_options_but_its_own_name(make_rig):
    parent = Table("parent", where="id > 0", exclude_columns=["secret"], rename_to="people")
    sink = PostgresSink(conn_id="target", tables=[Table("parent", hash_columns=["mail"])])
    rig = make_rig(tables=[parent, "stranger"], sinks=["postgres"], hash_conn_id="key")
    rig.configure(sinks=[sink])
    rig.sync(FAMILY)
    rig.sync("INSERT INTO child VALUES (4, 's', 'm'), (-4, 's', 'm')")
    ((_, digest),) = rig.target("TABLE people")
    assert len(digest) == 64
    assert rig.target("TABLE child ORDER BY id") == [(2, digest), (4, digest)]
    assert rig.target("TABLE other.grandchild") == [(3, digest, None)]
    assert list(definition(rig, "child").ancestors) == ["public.parent"]
    names = {"public.parent", "public.child", "other.grandchild"}
    assert rig.states().keys() == names == verify.verify(rig.bound)[sink.name].tables.keys()
