"""What only a PostgreSQL sink does."""

import re
import threading

import pytest

from airflow_provider_pglogical import PglogicalError
from airflow_provider_pglogical.sinks.postgres.writer import PostgresWriter
from airflow_provider_pglogical.steps import check
from tests.sinks.test_contract import TOASTED

pytestmark = pytest.mark.no_spark

SHOP = """
    CREATE TABLE customers (id int PRIMARY KEY, email varchar(20) UNIQUE);
    CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE);
"""
ROWS = "INSERT INTO customers VALUES (1, 'a'), (2, 'b'); INSERT INTO orders VALUES (1, 1), (2, 2);"


@pytest.fixture
def rig(make_rig):
    return make_rig(sinks=["postgres"])


def test_a_created_table_has_the_source_types_and_key(rig):
    rig.check(SHOP + ROWS)
    query = (
        "SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = 'customers'::regclass"
    )
    assert rig.target(query) == [("PRIMARY KEY (id)",)]
    query = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attname = 'email'"
    assert rig.target(query) == [("character varying(20)",)]
    assert rig.target("SELECT tablename FROM pg_tables WHERE schemaname = '_cdc'") == [
        ("watermarks",)
    ]


def test_existing_tables_must_be_handed_over_and_keep_their_constraints(rig):
    rig.target(
        SHOP + "INSERT INTO customers VALUES (9, 'stale'); ALTER TABLE orders ADD CHECK (id < 9)"
    )
    rig.target("INSERT INTO orders VALUES (8, 9); CREATE TABLE plain AS SELECT 1 AS id")
    with pytest.raises(PglogicalError) as caught:
        rig.sync(SHOP + ROWS + "CREATE TABLE plain (id int PRIMARY KEY)")
    assert str(caught.value).count("holds rows that no pipeline wrote") == 3
    hand_over = re.findall(r"run: (.*;)", str(caught.value))
    rig.target(next(each for each in hand_over if "customers" in each))
    assert rig.target("SELECT id FROM orders UNION ALL TABLE plain") == [(8,), (1,)]
    rig.target("".join(hand_over))
    rig.check()
    rig.check("""
        UPDATE customers SET email = 'c' WHERE id = 1; UPDATE customers SET email = 'a' WHERE id = 2;
        UPDATE customers SET email = 'b' WHERE id = 1;
    """)
    with pytest.raises(PglogicalError, match=r"public\.orders.*orders_id_check") as caught:
        rig.sync("INSERT INTO orders VALUES (4711, 1); INSERT INTO customers VALUES (3)")
    assert "4711" not in str(caught.value)
    rig.assert_equal("customers")


def test_a_column_that_would_round_and_a_foreign_key_that_would_fire_are_refused(rig):
    rig.target(f"""
        CREATE ROLE {rig.name} LOGIN; GRANT CREATE ON DATABASE {rig.name}_target TO {rig.name};
        {SHOP} CREATE TABLE prices (amount numeric(9, 1));
        GRANT ALL ON ALL TABLES IN SCHEMA public TO {rig.name};
    """)
    rig.uris["target"] = rig.server.uri(f"{rig.name}_target", rig.name)
    with pytest.raises(PglogicalError) as caught:
        rig.sync(SHOP + ROWS + "CREATE TABLE prices (amount numeric(9, 2) PRIMARY KEY)")
    assert "numeric(9,1), which cannot hold every numeric(9,2)" in str(caught.value)
    assert "GRANT SET ON PARAMETER session_replication_role" in str(caught.value)


def test_check_gives_every_grant_that_the_role_lacks(rig):
    rig.configure(tables=["*.*"])
    rig.sql("""
        CREATE SCHEMA "New"; CREATE SCHEMA shut; CREATE TABLE t (id int PRIMARY KEY);
        CREATE TABLE "New"."100%" (LIKE t INCLUDING ALL); CREATE TABLE shut.t (LIKE t INCLUDING ALL);
        INSERT INTO t VALUES (1); INSERT INTO shut.t VALUES (2);
    """)
    rig.target(f"""
        CREATE ROLE {rig.name} LOGIN; CREATE SCHEMA _cdc AUTHORIZATION {rig.name};
        REVOKE CREATE ON SCHEMA public FROM PUBLIC; CREATE SCHEMA shut; CREATE TABLE shut.t (id int);
    """)
    owner, rig.uris["target"] = rig.uris["target"], rig.server.uri(f"{rig.name}_target", rig.name)
    (problem,) = check.check(rig.bound)
    assert problem.count("GRANT") == 4
    rig.server.script(problem.partition("run: ")[2], f"{rig.name}_target")
    assert check.check(rig.bound) == []
    rig.sync("UPDATE shut.t SET id = 3")
    rig.sync("UPDATE shut.t SET id = 4")
    rig.uris["target"] = owner
    rig.assert_equal()


def test_the_source_is_never_its_own_sink(rig):
    rig.uris["target"] = rig.uris["source"]
    with pytest.raises(PglogicalError, match="leads to the source database"):
        rig.sync(SHOP + ROWS)


def test_readers_see_whole_source_transactions(rig):
    rig.sync(SHOP + ROWS)
    seen, stop = set(), threading.Event()

    def watch():
        with rig.server.connect(f"{rig.name}_target") as reader:
            while not stop.wait(0.001):
                counts = "SELECT (SELECT count(*) FROM customers), (SELECT count(*) FROM orders)"
                seen.add(reader.execute(counts).fetchone())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        rig.check("""
            BEGIN; INSERT INTO customers SELECT generate_series(3, 20000);
            INSERT INTO orders SELECT generate_series(3, 20000); COMMIT;
        """)
    finally:
        stop.set()
        watcher.join(30)
    assert seen == {(2, 2), (20000, 20000)}


def test_the_other_tables_wait_for_one_that_must_be_loaded_again(rig, monkeypatch):
    rig.sync(TOASTED + SHOP + ROWS)
    rig.target("DELETE FROM t WHERE id = 1")
    seen, end_batch = [], PostgresWriter.end_batch

    def watched(*arguments):
        errors = end_batch(*arguments)
        seen.extend(rig.target("SELECT (SELECT max(n) FROM t), (SELECT count(*) FROM orders)"))
        return errors

    monkeypatch.setattr(PostgresWriter, "end_batch", watched)
    report = rig.check("BEGIN; UPDATE t SET n = 1; DELETE FROM orders; COMMIT")
    assert report["public.t"].loaded
    assert seen == [(0, 2), (1, 0)]
