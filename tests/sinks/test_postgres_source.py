"""A PostgreSQL sink whose server has the source's system identifier."""

import pytest

from airflow_provider_pglogical import PglogicalError, PostgresSink
from dev import tools
from dev.postgres import Server
from tests.source.test_recovery import catch_up, standby_of

pytestmark = pytest.mark.slow

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);
    CREATE TABLE empty (id int PRIMARY KEY);
"""


def test_a_standbys_primary_is_refused_and_a_restored_copy_is_not(make_rig):
    with Server(tools.postgres_bin(16)) as primary, standby_of(primary) as standby:
        rig = make_rig(primary, sinks=[])
        rig.sql(f"{TABLES} CREATE PUBLICATION {rig.name} FOR TABLE t, empty")
        rig.uris |= {"source": standby.uri(rig.name), "target": primary.uri(rig.name)}
        rig.configure(sinks=[PostgresSink(conn_id="target")])
        # A new slot on a standby waits for the primary to list its running transactions.
        (rig.folder / "tick.sql").write_text("SELECT pg_log_standby_snapshot()")
        with primary.pgbench(rig.name, "-R", 5, "-f", rig.folder / "tick.sql"):
            catch_up(standby, rig)
            with pytest.raises(PglogicalError) as caught:
                rig.sync()
        assert str(caught.value).count("leads to the source database") == 2
        assert rig.query("SELECT xmax::text, id FROM t") == [("0", 1)]

        with Server(primary.programs, copy_of=primary) as restored:
            rig.uris["target"] = restored.uri(rig.name)
            with pytest.raises(PglogicalError, match=r"no pipeline wrote.* a copy of") as caught:
                rig.sync()
            restored.script(str(caught.value).partition("run: ")[2], rig.name)
            rig.sql("INSERT INTO t VALUES (2); INSERT INTO empty VALUES (3)")
            catch_up(standby, rig)
            rig.sync()
            both = "TABLE t UNION ALL TABLE empty ORDER BY 1"
            assert restored.query(both, database=rig.name) == [(1,), (2,), (3,)]

            # A copy of the files has the slot too.
            restored.script(
                f"SELECT pg_create_logical_replication_slot('{rig.name}', 'pgoutput')", rig.name
            )
            rig.sql("DELETE FROM t")
            catch_up(standby, rig)
            with pytest.raises(PglogicalError, match=f"restored copy, drop its slot {rig.name}"):
                rig.sync()
            restored.script(f"SELECT pg_drop_replication_slot('{rig.name}')", rig.name)
            rig.sync()
            assert restored.query(both, database=rig.name) == [(3,)]
