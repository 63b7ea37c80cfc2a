"""What `check` advises is short, and safe to run as it stands."""

import re

from airflow_provider_pglogical import PgLogical, PgOutput
from airflow_provider_pglogical.steps.check import check
from dev.postgres import Server
from dev.process import wait_for
from tests.source.helpers import obey, problems, run


def test_unlimited_wal_is_warned_of(make_rig, caplog):
    with Server() as server:
        rig = make_rig(server, sinks=[])
        run(rig, "CREATE TABLE t (id int PRIMARY KEY)")
        assert check(rig.bound) == []
        (warning,) = (text for text in caplog.messages if "max_slot_wal_keep_size" in text)
        obey(rig, warning)
        wait_for(lambda: rig.value("SHOW max_slot_wal_keep_size") == "50GB", "the reload")
        caplog.clear()
        assert check(rig.bound) == []
        assert "max_slot_wal_keep_size" not in caplog.text


PARTED = "CREATE TABLE t (id int, v int) PARTITION BY LIST (id);" + "".join(
    f"CREATE TABLE t_{n} PARTITION OF t FOR VALUES IN ({n}); INSERT INTO t VALUES ({n});"
    for n in range(6)
)


def follow_all(rig, writes):
    """Obey `check` until it is content. The application's writes must work at every step."""
    rounds = []
    while found := problems(rig):
        rounds.append(found)
        assert len(rounds) < 5
        for problem in found:
            obey(rig, problem)
            rig.sql(writes)
    return rounds


def as_reader(rig, role):
    rig.sql(f'CREATE ROLE "{role}" LOGIN REPLICATION')
    rig.uris["source"] = rig.server.uri(rig.name, role)


def test_every_partition_gets_an_identity_before_the_table_is_published(rig):
    rig.sql(f"""{PARTED} CREATE PUBLICATION {rig.name};
        ALTER TABLE t_0 REPLICA IDENTITY FULL; ALTER TABLE t_1 ADD PRIMARY KEY (id)""")
    (identity,), (publish,) = follow_all(rig, "UPDATE t SET v = 1")
    assert re.findall(r'ALTER TABLE "public"."(\w+)"', identity) == [f"t_{n}" for n in range(1, 6)]
    assert "ADD TABLE" in publish
    assert run(rig) == {"t"}


def test_pglogical_is_advised_of_all_partitions_and_never_of_full(make_rig):
    rig = make_rig(plugin=PgLogical(replication_sets=["default"]))
    rig.sql(f"{PARTED} SELECT pglogical.create_node('n', 'dbname=unused')")
    (problem,) = problems(rig)
    assert "no replica identity" in problem
    assert "FULL" not in problem
    rig.sql("ALTER TABLE t ADD PRIMARY KEY (id)")
    assert len(follow_all(rig, "UPDATE t SET v = 1")) == 1


def test_a_publication_is_not_told_to_send_updates_that_would_fail(make_rig):
    rig = make_rig(tables=["k"])
    rig.sql(f"{PARTED} CREATE TABLE k (id int PRIMARY KEY)")
    for members in ("ALL TABLES", "TABLES IN SCHEMA public", "TABLE k, t"):
        rig.query(f"""DROP PUBLICATION IF EXISTS {rig.name};
            CREATE PUBLICATION {rig.name} FOR {members} WITH (publish = 'insert')""")
        (problem,) = problems(rig)
        assert "would fail on public.t_0, public.t_1, public.t_2 and 3 more" in problem
        assert "ALTER" not in problem
    rig.sql("ALTER TABLE t ADD PRIMARY KEY (id)")
    assert len(follow_all(rig, "UPDATE t SET v = 1")) == 1


def test_what_many_tables_lack_is_said_once_and_opens_no_other_table(make_rig):
    """The role, the publication and a schema have names that are reserved words."""
    rig = make_rig(
        tables=["public.*", "order.*"],
        exclude_tables=["order.salaries"],
        plugin=PgOutput(publications=["all"]),
    )
    tables = (
        f'CREATE TABLE public.t{n} (id int PRIMARY KEY); CREATE TABLE "order".t{n} (id int);'
        for n in range(20)
    )
    rig.sql(
        f'CREATE SCHEMA "order"; CREATE TABLE "order".salaries (); {"".join(tables)} CREATE PUBLICATION "all"'
    )
    as_reader(rig, "user")
    first, second = follow_all(rig, 'UPDATE t7 SET id = 1; UPDATE "order".t7 SET id = 1')
    assert (len(first), len(second)) == (3, 1)
    assert [" ".join(first).count(word) for word in ("GRANT", "ALTER PUBLICATION")] == [3, 1]
    assert not rig.value("""SELECT has_table_privilege('user', '"order".salaries', 'SELECT')""")
    rig.sql('DROP PUBLICATION "all"')
    assert len(follow_all(rig, "")) == 1


def test_generated_columns_of_many_tables_are_one_warning(rig, caplog):
    table = "CREATE TABLE t{} (id int PRIMARY KEY, g int GENERATED ALWAYS AS (id) STORED);"
    rig.sql("".join(map(table.format, range(5))))
    assert problems(rig) == []
    (warning,) = (text for text in caplog.messages if "generated" in text)
    assert warning.count("'g' of public.t") == 5
