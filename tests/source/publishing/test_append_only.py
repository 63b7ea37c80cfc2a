"""`Table(append_only=True)`."""

from datetime import timedelta

import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput, Table
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.source.publishing.publisher import inserts_name
from airflow_provider_pglogical.steps import drop, inspect, setup
from dev import tools
from dev.postgres import Server
from tests.source.helpers import (
    at_source,
    definition,
    logged,
    obey,
    operations,
    problems,
    publications,
    run,
)

PLUGINS = pytest.mark.parametrize("plugin", [PgOutput(), PgLogical()], ids=lambda each: each.kind)
TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1);
    CREATE TABLE e (id int, v int, note text); INSERT INTO e VALUES (1), (1);
"""


def appended(*names, **options):
    return [Table(name, append_only=True, **options) for name in names]


def edits(table, n):
    return f"INSERT INTO {table} VALUES ({n}), ({n + 1}); UPDATE {table} SET v = 0; DELETE FROM {table} WHERE id = {n};"


@PLUGINS
def test_only_inserts_and_truncations_are_kept_and_the_application_can_write(make_rig, plugin):
    rig = make_rig(sinks=[], plugin=plugin)
    rig.sql(f"""{TABLES}
        CREATE TABLE keyed (id int PRIMARY KEY, v int, secret text DEFAULT 'hidden');
        CREATE TABLE whole (LIKE keyed INCLUDING DEFAULTS); ALTER TABLE whole REPLICA IDENTITY FULL;
        CREATE TABLE p (id int, v int) PARTITION BY RANGE (id);
        CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (100);
    """)
    with pytest.raises(PglogicalError, match=r"public\.e has no replica .*Table\(append_only=True"):
        run(rig)
    tables = ["t", *appended("e", "p"), *appended("keyed", "whole", exclude_columns=["secret"])]
    names = ["e", "keyed", "whole", "p"]
    assert run(rig, tables=tables) == {"t", *names}
    before = publications(rig)
    assert not run(rig, "".join(edits(name, 5) for name in ["t", *names]))
    assert publications(rig) == before
    assert logged(rig, "t") == at_source(rig, "t")
    for name in names:
        assert (definition(rig, name).append_only, definition(rig, name).key) == (True, ())
        assert logged(rig, name) == sorted([*at_source(rig, name), 5])
    assert not any(b"hidden" in rig.log.store.get(path) for path in rig.files())
    assert rig.value("SELECT relreplident FROM pg_class WHERE relname = 'e'") == "d"

    new_partition = "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (100) TO (200);"
    assert run(rig, f"TRUNCATE e; INSERT INTO e VALUES (9); {new_partition}") <= {"p"}
    assert not run(rig, edits("p", 100))
    assert operations(rig, "e") == ["insert", "insert", "truncate", "insert"]
    assert (logged(rig, "e"), logged(rig, "p")) == ([9], [5, 6, 100, 101])

    assert sum(rig.name + "-inserts" in what for what in drop.drop(rig.bound)) == 1
    assert publications(rig) == [[], []]
    if isinstance(plugin, PgLogical):
        assert not rig.query("TABLE pglogical.node")


def turn_on_and_off(rig):
    run(rig, TABLES, tables=["t"])
    assert not rig.query("SELECT FROM pg_publication WHERE pubname <> %s", rig.name)
    # The slot holds changes that are older than the second publication.
    assert run(rig, edits("t", 5), tables=["t", *appended("e")]) == {"e"}
    assert not run(rig, edits("e", 5))
    assert (logged(rig, "t"), logged(rig, "e")) == ([1, 6], [1, 1, 5, 6])
    assert run(rig, tables=appended("t", "e")) == {"t"}
    assert not run(rig, edits("t", 7))
    assert logged(rig, "t") == [1, 6, 7, 8]
    assert run(rig, tables=["t", *appended("e")]) == {"t"}
    assert not run(rig, edits("t", 9))
    assert logged(rig, "t") == at_source(rig, "t")
    assert not problems(rig)


@PLUGINS
def test_turning_it_on_and_off_in_a_running_pipeline(make_rig, plugin):
    turn_on_and_off(make_rig(sinks=[], plugin=plugin))


@pytest.mark.slow
@pytest.mark.parametrize("version", [13, 18])
def test_on_other_servers(make_rig, version):
    with Server(tools.postgres_bin(version)) as server:
        turn_on_and_off(make_rig(server, sinks=[]))


def test_the_new_publication_is_not_asked_for_while_an_older_transaction_is_open(make_rig):
    rig = make_rig(sinks=[], tables=["t"], snapshot_lock_timeout=timedelta(milliseconds=200))
    run(rig, TABLES)
    with rig.connect(autocommit=False) as older:
        older.execute("INSERT INTO t VALUES (2); INSERT INTO e VALUES (2)")
        with pytest.raises(TransientError, match="Waited"):
            run(rig, tables=["t", *appended("e")])
        older.commit()
    assert not problems(rig)
    assert len(list(inspect.in_slot(rig.bound))) == 1
    assert run(rig, snapshot_lock_timeout=timedelta(minutes=1)) == {"e"}
    assert (logged(rig, "t"), logged(rig, "e")) == ([1, 2], [1, 1, 2])


def test_it_is_a_way_out_for_a_table_that_has_lost_its_key_and_survives_a_gap(make_rig):
    rig = make_rig(sinks=[], tables=["t"])
    run(rig, TABLES)
    rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
    rig.configure(tables=appended("t"))
    setup.create(rig.bound)
    rig.sql(edits("t", 5))  # from the first step on
    rig.query("SELECT pg_drop_replication_slot(%s)", rig.name)
    assert setup.recover(rig.bound)
    assert run(rig) == {"t"}
    assert not run(rig, edits("t", 7))
    assert logged(rig, "t") == [1, 6, 7, 8]


@pytest.mark.slow
def test_a_crash_takes_the_slot_back_to_before_the_new_publication(make_rig):
    with Server() as server:
        rig = make_rig(server, sinks=[], tables=["t"])
        run(rig, TABLES)
        start = rig.confirmed()
        rig.query("SELECT pg_copy_logical_replication_slot(%s, 'kept')", rig.name)
        run(rig, edits("t", 5), tables=["t", *appended("e")])
        run(rig, edits("e", 5))
        rig.query("SELECT pg_drop_replication_slot(%s)", rig.name)
        rig.query("SELECT pg_copy_logical_replication_slot('kept', %s)", rig.name)
        assert rig.confirmed() == start
        assert not run(rig, edits("e", 7))
        assert logged(rig, "e") == [1, 1, 5, 6, 7, 8]


def test_a_dbas_publications(make_rig, caplog):
    rig = make_rig(sinks=[], plugin=PgOutput(publications=["every"]), tables=["t", *appended("e")])
    rig.sql(TABLES)
    obey(rig, *problems(rig))
    (problem,) = problems(rig)
    assert "PgOutput(publications=['every', 'every_inserts'])" in problem
    obey(rig, problem)
    assert run(rig, plugin=PgOutput(publications=["every", "every_inserts"])) == {"t", "e"}
    assert not run(rig, edits("e", 5))

    # A whole schema, without truncations.
    rig.sql("ALTER PUBLICATION every_inserts SET TABLES IN SCHEMA public")
    run(rig, "ALTER PUBLICATION every_inserts SET (publish = 'insert'); ALTER TABLE e ADD x text")
    assert not run(rig, edits("e", 7) + edits("t", 7))
    assert logged(rig, "t") == at_source(rig, "t")
    assert run(rig, "TRUNCATE e; INSERT INTO e VALUES (3)") == {"e"}
    assert logged(rig, "e") == [3]

    # One that sends more than is wanted.
    assert run(rig, tables=appended("t", "e")) == {"t"}
    count = len(operations(rig, "t"))
    assert not run(rig, edits("t", 10) + "UPDATE t SET v = 1")
    assert operations(rig, "t")[count:] == ["insert", "insert"]

    rig.sql("ALTER PUBLICATION every SET TABLE e, t WHERE (id > 5)")
    (problem,) = problems(rig)
    assert "sends an update that enters its row filter as if it were an insert" in problem
    assert "public.e has no replica identity and is in a publication that sends" in caplog.text
    rig.sql("ALTER PUBLICATION every DROP TABLE e, t")
    assert not problems(rig)
    assert "use Table(append_only=True)" in problems(rig, tables=["t"])[0]


def test_a_dba_adds_a_publication_to_a_running_pipeline(make_rig):
    rig = make_rig(sinks=[], plugin=PgOutput(publications=["every"]), tables=["t"])
    run(rig, TABLES + "CREATE PUBLICATION every FOR TABLE t")
    rig.sql(edits("t", 5))
    obey(rig, *problems(rig, tables=["t", *appended("e")]))
    rig.capture()
    assert run(rig, plugin=PgOutput(publications=["every", "every_inserts"])) == {"e"}
    assert (logged(rig, "t"), logged(rig, "e")) == ([1, 6], [1, 1])


def test_a_role_that_may_not_publish_is_told_of_both_publications(make_rig):
    rig = make_rig(sinks=[], tables=["t", *appended("e")])
    rig.sql(
        f"{TABLES} CREATE ROLE {rig.name} LOGIN REPLICATION; GRANT SELECT ON t, e TO {rig.name}"
    )
    rig.uris["source"] = rig.server.uri(rig.name, rig.name)
    obey(rig, *problems(rig))
    assert run(rig) == {"t", "e"}
    assert not run(rig, edits("e", 5))
    assert logged(rig, "e") == [1, 1, 5, 6]


def test_a_role_that_has_lost_the_right_to_make_publications(make_rig):
    rig = make_rig(sinks=[], tables=["t"])
    role, right = rig.name, f"CREATE ON DATABASE {rig.name}"
    rig.sql(f"{TABLES} CREATE ROLE {role} LOGIN REPLICATION; GRANT {right} TO {role}")
    rig.uris["source"] = rig.server.uri(rig.name, role)
    run(rig, f"ALTER TABLE t OWNER TO {role}; ALTER TABLE e OWNER TO {role}")
    rig.sql(f"REVOKE {right} FROM {role}")
    obey(rig, *problems(rig, tables=["t", *appended("e")]))
    assert run(rig) == {"e"}


def test_a_keyed_table_that_is_sent_as_its_root(make_rig):
    rig = make_rig(sinks=[], tables=appended("p"))
    run(
        rig,
        "CREATE TABLE p (id int PRIMARY KEY, v int) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p DEFAULT;"
        f"CREATE PUBLICATION {rig.name} FOR ALL TABLES WITH (publish_via_partition_root)",
    )
    assert not run(rig, edits("p", 5))
    assert operations(rig, "p") == ["insert", "insert"]


def test_a_dbas_replication_sets(make_rig):
    plugin = PgLogical(replication_sets=["default"])
    rig = make_rig(sinks=[], plugin=plugin, tables=appended("t", "e"))
    rig.sql(
        f"{TABLES} SELECT pglogical.create_node('n', 'dbname=unused');"
        "SELECT pglogical.replication_set_add_table('default', 't')"
    )
    obey(rig, *problems(rig))
    run(rig, plugin=PgLogical(replication_sets=["default", f"{rig.name}-inserts"]))
    assert not run(rig, edits("t", 5) + edits("e", 5))
    assert operations(rig, "t") == operations(rig, "e") == ["insert", "insert"]


def test_long_names_stay_apart():
    names = {inserts_name("p" * n + last) for n in range(53, 63) for last in "ab"}
    assert len(names) == 20
    assert max(map(len, names)) == 63


@pytest.mark.slow
def test_the_sinks_get_appended_and_filtered_tables(both):
    both.configure(tables=[Table("t", where="id > 1"), *appended("e")])
    both.sync(TABLES)
    both.sync(edits("t", 5) + "INSERT INTO e VALUES (1), (2)")
    both.assert_equal("e")
    both.assert_equal("t", where="id > 1")
    with pytest.raises(PglogicalError, match="Its where is not yet the filter that is published"):
        both.configure(tables=[Table("t", where="v > 1"), *appended("e")])
        both.sync()
