"""Checking the server, publishing, and dropping."""

import re
import socket
from datetime import timedelta
from pathlib import Path

import pytest

from airflow_provider_pglogical import IcebergSink, PgLogical, PglogicalError, PgOutput, Table
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.steps import drop, setup
from airflow_provider_pglogical.steps.check import check
from dev.postgres import Server

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text);"


def created(rig):
    query = """
        SELECT pubname FROM pg_publication
        UNION ALL SELECT slot_name FROM pg_replication_slots WHERE database = current_database()
    """
    return [name for (name,) in rig.query(query)] + sorted(rig.files())


def published(rig):
    return [name for (name,) in rig.query("SELECT tablename FROM pg_publication_tables ORDER BY 1")]


def as_role(rig, attributes=""):
    rig.sql(f"CREATE ROLE {rig.name} LOGIN {attributes}")
    rig.uris["source"] = rig.server.uri(rig.name, rig.name)


@pytest.mark.parametrize("plugin", [PgOutput(), PgLogical()], ids=["pgoutput", "pglogical"])
def test_creating_twice_and_dropping(make_rig, plugin):
    rig = make_rig(plugin=plugin)
    rig.sql(TABLE)
    assert check(rig.bound) == created(rig) == []
    assert setup.create(rig.bound) == setup.create(rig.bound)
    rig.start()
    assert len(drop.droppable(rig.bound)) == 3
    assert drop.droppable(rig.bound) == drop.drop(rig.bound)
    assert drop.drop(rig.bound) == created(rig) == []
    if isinstance(plugin, PgLogical):
        assert rig.query("SELECT * FROM pglogical.node") == []


def test_a_table_that_cannot_be_followed_is_refused_before_anything_exists(rig):
    rig.sql(f"""{TABLE}
        CREATE TABLE keyless (a int); CREATE TABLE deferred (a int PRIMARY KEY DEFERRABLE);
        CREATE UNLOGGED TABLE scratch (a int PRIMARY KEY); CREATE VIEW v AS SELECT 1;
        CREATE TABLE "Quoted" (a int PRIMARY KEY); CREATE TABLE p (a int, b int) PARTITION BY LIST (a);
        CREATE TABLE leaf PARTITION OF p (PRIMARY KEY (b)) DEFAULT;
    """)
    messages = {
        "keyless": "UPDATE and DELETE fail .* REPLICA IDENTITY FULL;",
        "deferred": "no replica identity",
        "scratch": "unlogged",
        "v": "It is a view",
        "quoted": "no such table",
        "p": "no key of the whole table",
    }
    rig.configure(tables=["t", *messages])
    with pytest.raises(PglogicalError) as caught:
        setup.create(rig.bound)
    for name, message in messages.items():
        assert re.search(rf"public\.{name}: .*{message}", str(caught.value))
    assert not isinstance(caught.value, TransientError)
    assert created(rig) == []


def test_a_running_pipeline_goes_on_without_a_new_table_that_it_must_refuse(rig):
    rig.start(TABLE)
    rig.sql(
        "CREATE TABLE bad (a int); CREATE TABLE good (a int PRIMARY KEY); INSERT INTO t VALUES (1)"
    )
    with pytest.raises(PglogicalError, match=r"^public\.bad: .*no replica identity"):
        rig.sync()
    rig.assert_equal("t", "good")
    assert published(rig) == ["good", "t"]
    rig.configure(exclude_tables=["bad", "good"])
    rig.sync()
    assert published(rig) == ["t"]


def test_two_tables_cannot_land_on_one_name(rig):
    rig.sql(TABLE + "CREATE TABLE u (id int PRIMARY KEY)")
    rig.configure(tables=["t", Table("u", rename_to="t")])
    with pytest.raises(
        PglogicalError, match=r"public\.t and public\.u would all land on public\.t"
    ):
        setup.create(rig.bound)


def test_check_lists_every_problem_and_its_sql_mends_them(rig):
    rig.sql(TABLE + "CREATE TABLE u (id int PRIMARY KEY); ALTER TABLE u ENABLE ROW LEVEL SECURITY")
    as_role(rig)
    rig.sql(f"GRANT SELECT ON u TO {rig.name}; INSERT INTO u VALUES (1)")
    problems = check(rig.bound)
    assert len(problems) == 4
    rig.sql("".join(problem.partition("Have a DBA run: ")[2] for problem in problems))
    assert check(rig.bound) == []
    rig.sql(f"""
        ALTER ROLE {rig.name} SET statement_timeout = '20ms';
        ALTER ROLE {rig.name} SET idle_in_transaction_session_timeout = '1ms';
        ALTER ROLE {rig.name} SET default_transaction_read_only = on;
    """)
    rig.start()
    rig.check("INSERT INTO t SELECT generate_series(1, 50000)")
    assert not any("publication" in thing for thing in drop.drop(rig.bound))
    assert published(rig) == ["t", "u"]


def test_check_looks_at_the_log_and_the_sinks_too(make_rig):
    rig = make_rig(sinks=["postgres", "iceberg"])
    rig.sql(f"{TABLE} CREATE ROLE {rig.name} LOGIN")
    rig.uris["target"] = rig.server.uri(f"{rig.name}_target", rig.name)
    (rig.folder / "lake").touch()
    *target, lake = check(rig.bound)
    assert "lake is not a folder that this user may write" in lake
    rig.target("".join(each.partition("run: ")[2] for each in target))
    assert check(rig.bound) == [lake]

    rig.target("CREATE SCHEMA _cdc")  # another role's
    by_property = IcebergSink(catalog={"warehouse": str(rig.folder / "lake")})
    rig.configure(sinks=[rig.pipeline.sinks[0], by_property])
    target, _ = check(rig.bound)
    rig.target(target.partition("run: ")[2])
    assert check(rig.bound) == [lake]


def test_a_server_without_logical_wal_or_free_slots(make_rig):
    with Server(wal_level="replica", max_replication_slots=1) as server:
        rig = make_rig(server)
        rig.sql(TABLE)
        with pytest.raises(PglogicalError, match=r"(?s)SET wal_level = logical;.*slots = 4;"):
            setup.create(rig.bound)
        assert created(rig) == []


def test_a_wrong_database_is_final_and_a_server_that_is_down_is_not(rig):
    rig.uris["source"] = rig.server.uri("nowhere")
    with pytest.raises(PglogicalError, match=r"'source': .*does not exist") as caught:
        setup.create(rig.bound)
    assert not isinstance(caught.value, TransientError)
    with socket.socket() as down:  # its port is taken, and refuses connections
        down.bind(("127.0.0.1", 0))
        rig.uris["source"] = f"postgres://postgres@127.0.0.1:{down.getsockname()[1]}/postgres"
        with pytest.raises(TransientError, match="that the server is up"):
            setup.create(rig.bound)
    rig.uris["source"] = f"host={rig.folder}/invalid-certificates-db"  # a folder without a socket
    with pytest.raises(TransientError, match="certificates-db"):  # whatever its name says
        setup.create(rig.bound)


def test_a_slot_is_only_adopted_on_purpose_and_a_log_never(rig):
    rig.sql(f"{TABLE} CREATE PUBLICATION {rig.name} FOR TABLE t;")
    rig.sql(f"SELECT pg_create_logical_replication_slot('{rig.name}', 'pgoutput')")
    with pytest.raises(PglogicalError, match=r"someone else's.*adopt_slot=True"):
        setup.create(rig.bound)
    rig.configure(adopt_slot=True)
    rig.start("INSERT INTO t VALUES (1)")
    assert len(rig.changes()) == 1
    ours = rig.pipeline
    rig.configure(name="other")
    with pytest.raises(PglogicalError, match="belongs to the pipeline"):
        drop.drop(rig.bound)
    rig.pipeline = ours
    drop.drop(rig.bound)
    assert created(rig) == [rig.name, rig.name]


def test_a_publication_that_leaves_out_changes_is_refused(rig):
    rig.sql(f"{TABLE} CREATE PUBLICATION {rig.name} FOR TABLE t WITH (publish = 'insert')")
    with pytest.raises(PglogicalError, match="leaves out some kinds of change"):
        setup.create(rig.bound)


def test_an_open_transaction_times_a_snapshot_out_and_is_named(rig):
    rig.start(TABLE)
    rig.configure(snapshot_lock_timeout=timedelta(milliseconds=200))
    with rig.connect(autocommit=False, application_name="nightly") as writer:
        writer.execute("INSERT INTO t VALUES (1)")
        with pytest.raises(TransientError, match=f"pid {writer.info.backend_pid} .*'nightly'"):
            rig.snapshot("t")
    assert rig.snapshot("t").rows == {"public.t": 1}


def test_a_locked_table_holds_up_neither_the_slot_nor_other_tables(make_rig):
    rig = make_rig(sinks=[], snapshot_lock_timeout=timedelta(milliseconds=200))
    rig.start(TABLE)
    rig.sql(
        "CREATE TABLE busy (id int PRIMARY KEY); CREATE TABLE free (id int PRIMARY KEY); INSERT INTO t VALUES (1)"
    )
    with rig.connect(autocommit=False) as holder:
        holder.execute("LOCK busy IN SHARE UPDATE EXCLUSIVE MODE")
        with pytest.raises(
            PglogicalError, match=r"^public\.busy: It is not in the publication yet"
        ):
            rig.sync()
    assert (published(rig), len(rig.changes())) == (["free", "t"], 1)
    assert rig.snapshot().rows == {"public.busy": 0}


def test_a_locked_table_with_a_row_filter_holds_nothing_up(make_rig):
    rig = make_rig(sinks=[], tables=["t", "filtered"])
    rig.sync(f"""
        {TABLE} CREATE TABLE filtered (id int PRIMARY KEY); CREATE TABLE other (id int PRIMARY KEY);
        CREATE PUBLICATION {rig.name} FOR TABLE t, filtered WHERE (id > 1), other WHERE (id > 1);
    """)
    with rig.connect(autocommit=False) as holder:
        holder.execute("LOCK filtered, other")
        rig.sync("INSERT INTO t VALUES (1)")
        assert (len(rig.changes()), check(rig.bound)) == (1, [])


def test_check_names_all_grants_at_once_and_the_manuals_recipe_covers_later_partitions(make_rig):
    rig = make_rig(sinks=[], tables=["orders"])
    leaf = "CREATE TABLE {0}.o{1} PARTITION OF orders FOR VALUES IN ({1}); INSERT INTO orders VALUES ({1});"
    page = (Path(__file__).parents[2] / "docs/postgresql.md").read_text()
    recipe = re.search(r"```sql\n(CREATE ROLE.*?)```", page, re.S)[1]
    role, *grants, publication = re.sub("cdc|shop", rig.name, recipe).splitlines()
    rig.sql(f"""
        CREATE SCHEMA billing; CREATE TABLE billing.invoices (id int PRIMARY KEY);
        CREATE TABLE orders (id int PRIMARY KEY) PARTITION BY LIST (id);
        {leaf.format("public", 1)} {leaf.format("billing", 2)} {role} {publication}
    """)
    rig.uris["source"] = rig.server.uri(rig.name, rig.name)
    (problem,) = check(rig.bound)
    assert re.search(r'USAGE ON SCHEMA "billing".*SELECT ON "public"."o1", "billing"."o2"', problem)
    rig.start("\n".join(grants))
    rig.sql(leaf.format("billing", 3))
    assert check(rig.bound) == []
    assert rig.snapshot("orders").rows == {"public.orders": 3}
