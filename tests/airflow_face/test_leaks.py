"""Whatever DDL runs, no byte that the pipeline stores or prints has a protected value."""

import contextlib
import itertools
import random
import re
from dataclasses import replace

import psycopg
import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput, Table
from tests.conftest import HOME
from tests.sinks.test_table_options import digest
from tests.support.leaks import files_with, tables_with

TASKS = """
    group = ReplicationTaskGroup(pipeline=pipeline)
    group >> VerifyOperator(task_id="verify", pipeline=pipeline, trigger_rule="all_done")
"""
COLUMNS = "(id int PRIMARY KEY, note text, mail text, ssn text)"
START = f"""
    CREATE SCHEMA away; CREATE TABLE plain (id int PRIMARY KEY, shown text DEFAULT 'VISIBLE'); INSERT INTO plain VALUES (1);
    CREATE TABLE listed {COLUMNS}; CREATE TABLE whole {COLUMNS}; ALTER TABLE whole REPLICA IDENTITY FULL;
    CREATE TABLE parted {COLUMNS} PARTITION BY LIST ((id));
    CREATE TABLE rest PARTITION OF parted DEFAULT;
"""
# Only a comment tells the test which columns are protected, whatever they are called by then.
TABLES = """
    SELECT oid::regclass::text, relname, relkind = 'p', relispartition, relnamespace = 'public'::regnamespace
    FROM pg_class WHERE relkind IN ('r', 'p') AND relname <> 'plain'
      AND relnamespace::regnamespace::text IN ('public', 'away') ORDER BY oid
"""
MARKED = """
    SELECT attname, col_description(attrelid, attnum) FROM pg_attribute
    WHERE attrelid = %s::regclass AND attnum > 1 AND NOT attisdropped ORDER BY attnum
"""


class Application:
    """Random DDL, each statement followed by writes of secrets to the protected columns."""

    def __init__(self, rig, seed):
        self.rig, self.chance, self.serial = rig, random.Random(seed), itertools.count(1)
        is_pglogical = isinstance(rig.pipeline.plugin, PgLogical)
        rig.sql(START.replace("FULL", "DEFAULT") if is_pglogical else START)
        for name in ("listed", "whole", "parted", "rest"):
            self.mark(name, {"mail": "hash_columns", "ssn": "exclude_columns"})
        self.write()

    def mark(self, table, columns):
        for name, option in columns.items():
            self.rig.sql(f"COMMENT ON COLUMN {table}.{name} IS '{option}'")

    def protected(self, table):
        return {name: option for name, option in self.rig.query(MARKED, table) if option}

    def write(self):
        for table, _, _, is_partition, _ in self.rig.query(TABLES):
            if is_partition:
                continue
            number, names = next(self.serial), list(self.protected(table))
            values = "".join(f", 'SECRET-{number}'" for _ in names)
            self.attempt(f"""
                INSERT INTO {table} ({", ".join(["id", *names])}) VALUES ({number}{values});
                UPDATE {table} SET id = -id WHERE id = (SELECT max(id) FROM {table} WHERE id < {number});
                DELETE FROM {table} WHERE id % 5 = {number % 5} AND id <> {number}
            """)

    def attempt(self, script):
        """Some tables cannot take some statements, as one without a partition takes no row."""
        refusals = (psycopg.errors.CheckViolation, psycopg.errors.DependentObjectsStillExist)
        try:
            with self.rig.connect() as connection:
                connection.execute(script)
        except (*refusals, psycopg.errors.FeatureNotSupported):
            return False
        return True

    def alter(self):
        pick, number = self.chance.choice, next(self.serial)
        tables = self.rig.query(TABLES)
        table, name, _, is_partition, is_public = pick(tables)
        other, other_name, *_, other_is_public = pick(tables)
        columns = [name for name, _ in self.rig.query(MARKED, table)]
        one, two = pick(columns), pick(columns)
        statements = [
            f"ALTER TABLE {table} RENAME TO t{number}",
            f"ALTER TABLE {table} SET SCHEMA {'away' if is_public else 'public'}",
        ]
        if other != table and is_public and other_is_public:
            statements.append(
                f"ALTER TABLE {table} RENAME TO x; ALTER TABLE {other} RENAME TO {name}; ALTER TABLE x RENAME TO {other_name}"
            )
        if is_partition:
            root = self.rig.value("SELECT pg_partition_root(%s)::text", table)
            statements += [f"ALTER TABLE {root} DETACH PARTITION {table}"] * 2
        else:
            statements += [
                f"ALTER TABLE {table} RENAME {one} TO c{number}",
                f"ALTER TABLE {table} ADD c{number} text DEFAULT 'new'",
                f"TRUNCATE {table}",
            ]
            if len(columns) > 2:
                statements.append(f"ALTER TABLE {table} DROP {one}")
            if one != two:
                statements.append(
                    f"ALTER TABLE {table} RENAME {one} TO x; ALTER TABLE {table} RENAME {two} TO {one}; ALTER TABLE {table} RENAME x TO {two}"
                )
        self.attempt(pick(statements))
        for table, _, is_root, *_ in self.rig.query(TABLES):
            if is_root and self.rig.value("SELECT count(*) = 1 FROM pg_partition_tree(%s)", table):
                self.rig.sql(f"CREATE TABLE p{number} PARTITION OF {table} DEFAULT")
                self.mark(f"p{number}", self.protected(table))
        self.write()

    def entries(self):
        """What a careful user would declare for the tables as they are."""
        for table, _, _, is_partition, is_public in self.rig.query(TABLES):
            if is_public and not is_partition:
                marked = self.protected(table)
                options = {e: [n for n in marked if marked[n] == e] for e in marked.values()}
                yield Table(table, **options)


def lake_and_database(rig):
    lake, postgres = rig.pipeline.sinks
    return [postgres, replace(lake, mode="changelog")]


def every_mode(rig):
    lake, postgres = rig.pipeline.sinks
    return [
        postgres,
        replace(lake, mode="changelog"),
        replace(postgres, name="past", mode="history"),
        replace(lake, name="lake"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "plugin", "sinks", "rounds"),
    [
        (1, PgOutput(), lake_and_database, 2),
        (2, PgOutput(binary=True), every_mode, 4),
        (3, PgLogical(), every_mode, 4),
    ],
    ids=["quick", "pgoutput", "pglogical"],
)
def test_no_byte_has_a_protected_value_after_random_ddl(
    make_rig, dags, monkeypatch, capfd, caplog, seed, plugin, sinks, rounds
):
    rig = make_rig(sinks=["iceberg", "postgres"], plugin=plugin, hash_conn_id="key")
    dags.rig, rig.launcher = rig, dags.rig.launcher
    for name, uri in rig.uris.items():
        monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", uri)
    monkeypatch.setenv("AIRFLOW_CONN_KEY", '{"conn_type": "generic", "password": "a key"}')
    application = Application(rig, seed)
    rig.configure(tables=["public.*", *application.entries()], sinks=sinks(rig))
    rig.sync()

    dags.define(TASKS)
    for _ in range(rounds):
        for _ in range(5):
            application.alter()
        dags.dag.test()
    rig.configure(tables=["public.*", *application.entries()], sinks=rig.pipeline.sinks[:1])
    application.write()
    rig.sync()

    printed = "".join([*capfd.readouterr(), caplog.text])
    assert "It may hold the rows of" in printed and not re.search("SECRET", printed)
    assert files_with(rig.folder, "SECRET") == files_with(HOME, "SECRET-") == []
    assert files_with(rig.folder, "VISIBLE")
    with rig.server.connect(f"{rig.name}_target") as target:
        assert tables_with(target, "SECRET") == []
    for entry in application.entries():
        for column in entry.hash_columns:
            query = f"SELECT id, {column} FROM {entry.name}"
            assert dict(rig.target(query)) == {n: v and digest(v) for n, v in rig.query(query)}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_log_has_no_protected_value_after_longer_runs_of_random_ddl(make_rig, seed):
    """A publication of all tables sends the most. Now and then the declaration catches up."""
    plugin = [PgOutput(), PgOutput(publications=["everything"]), PgLogical()][seed % 3]
    rig = make_rig(sinks=[], plugin=plugin, hash_conn_id="key")
    application = Application(rig, seed)
    rig.sql("CREATE PUBLICATION everything FOR ALL TABLES" * (seed % 3 == 1))
    for step in range(9):
        if step % 4 == 0:
            rig.configure(tables=["public.*", *application.entries()])
            rig.sync()
        for _ in range(application.chance.randint(1, 4)):
            application.alter()
        with contextlib.suppress(PglogicalError):
            rig.sync()
        assert files_with(rig.folder, "SECRET") == []
