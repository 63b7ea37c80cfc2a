"""After a dump and a restore, OIDs and attnums are other tables' and columns'."""

import pytest

from airflow_provider_pglogical import PglogicalError, Table
from airflow_provider_pglogical.steps import sync
from dev import tools
from dev.postgres import Server
from tests.sinks.test_table_options import digest
from tests.support.leaks import files_with
from tests.support.modes import Reconciled


@pytest.mark.slow
def test_tables_and_columns_are_matched_by_name_on_another_server(make_rig, caplog):
    with Server(tools.postgres_bin()) as old, Server(tools.postgres_bin()) as new:
        tables = ["public.*", Table("people", hash_columns=["mail"])]
        sinks = Reconciled(
            make_rig, "postgres", "history", server=old, tables=tables, hash_conn_id="key"
        )
        rig = sinks.rig
        rig.sync("""
            CREATE TABLE same (id int PRIMARY KEY, gone int, a int, b int); ALTER TABLE same DROP gone;
            CREATE TABLE people (id int PRIMARY KEY, mail text); CREATE TABLE last (id int PRIMARY KEY);
            INSERT INTO same VALUES (1, 2, 3); INSERT INTO people VALUES (1, 'SECRET');
        """)
        with pytest.raises(PglogicalError, match=r"rows of public\.people"):
            rig.sync("ALTER TABLE people RENAME TO former")
        oids = "SELECT relname, oid FROM pg_class WHERE relnamespace = 'public'::regnamespace"
        before = dict(rig.query(oids))

        for name in (rig.name, "spare"):
            new.query(f"CREATE DATABASE {name} TEMPLATE template0")
        rig.uris["source"] = new.uri(rig.name)
        restored = """
            CREATE TABLE same (id int PRIMARY KEY, a int, b int); CREATE INDEX ON same (a);
            CREATE TABLE last (id int PRIMARY KEY); CREATE TABLE former (mail text, id int PRIMARY KEY);
            INSERT INTO same VALUES (1, 2, 3); INSERT INTO former VALUES ('SECRET', 1);
        """
        new.script(restored, rig.name)
        after = dict(new.query(oids, database=rig.name))
        assert (after["same"], after["same_a_idx"]) == (before["same"], before["former"])

        with pytest.raises(
            PglogicalError, match=r"^public\.former.*rows of public\.people"
        ) as error:
            sync.resnapshot(rig.bound)
        assert "GRANT" not in str(error.value) and "took its name" not in caplog.text
        rig.configure(tables=["public.*", Table("former", hash_columns=["mail"])])
        new.script("UPDATE same SET b = 4", rig.name)
        sync.sync(rig.bound)
        assert sinks.show("history", "same", "id", "a", "b") == ["1 2 3", "1 2 4"]
        assert sinks.show("history", "former", "mail") == [digest("SECRET")]
        assert files_with(rig.folder, "SECRET") == []
