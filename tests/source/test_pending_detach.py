"""A partition whose DETACH CONCURRENTLY was interrupted is no longer part of its table."""

import psycopg
import pytest

from airflow_provider_pglogical import PgLogical, PgOutput
from tests.source.helpers import definition, run

TABLE = """
    CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE t_1 PARTITION OF t FOR VALUES FROM (0) TO (10); INSERT INTO t VALUES (1);
"""
NESTED = """
    CREATE TABLE t_2 PARTITION OF t FOR VALUES FROM (10) TO (20) PARTITION BY HASH (id);
    CREATE TABLE t_2_0 PARTITION OF t_2 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
    INSERT INTO t VALUES (11);
"""
PLAIN = "CREATE TABLE t_2 PARTITION OF t FOR VALUES FROM (10) TO (20); INSERT INTO t VALUES (11);"


def begin_to_detach(rig):
    with rig.connect() as reader, reader.transaction(), rig.connect() as other:
        reader.execute("LOCK t IN ACCESS SHARE MODE")
        other.execute("SET lock_timeout = '200ms'")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            other.execute("ALTER TABLE t DETACH PARTITION t_2 CONCURRENTLY")
    assert rig.query("TABLE t") == [(1,)]


@pytest.mark.parametrize(
    ("plugin", "second"), [(PgOutput, NESTED), (PgLogical, PLAIN)], ids=["nested", "pglogical"]
)
def test_it_leaves_at_no_cost_and_is_a_table_once_that_is_finished(make_rig, plugin, second):
    rig = make_rig(plugin=plugin())
    run(rig, TABLE + second)
    begin_to_detach(rig)
    assert run(rig, "INSERT INTO t_2 VALUES (12)") == set()
    assert [leaf.name for leaf in definition(rig, "t").leaves] == ["public.t_1"]
    assert run(rig, "ALTER TABLE t DETACH PARTITION t_2 FINALIZE") == {"t_2"}


@pytest.mark.parametrize("via_root", [False, True])
def test_one_that_came_and_went_between_two_captures_is_noticed(rig, via_root):
    publish = (
        f"CREATE PUBLICATION {rig.name} FOR TABLE t WITH (publish_via_partition_root = {via_root})"
    )
    run(rig, TABLE + publish)
    rig.sql(PLAIN)
    begin_to_detach(rig)
    assert run(rig) == ({"t"} if via_root else set())
    assert via_root or "t_2 may have been" in rig.log.head().tables["public.t"].last_loss.reason


def test_one_that_came_and_went_on_to_another_table_is_noticed(make_rig):
    rig = make_rig(tables=["t"])
    run(
        rig,
        f"""{TABLE} CREATE TABLE archive (LIKE t INCLUDING ALL) PARTITION BY RANGE (id);
        CREATE PUBLICATION {rig.name} FOR TABLE t, archive WITH (publish_via_partition_root)""",
    )
    moved = "ALTER TABLE t DETACH PARTITION t_2; ALTER TABLE archive ATTACH PARTITION t_2 DEFAULT"
    assert run(rig, PLAIN + moved) == {"t"}
    assert run(rig, "INSERT INTO t VALUES (2); INSERT INTO archive VALUES (12)") == set()
