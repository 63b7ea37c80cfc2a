"""How a PostgreSQL sink reads its own rows, and what it makes of trouble between two steps."""

from functools import partial

import pytest

from airflow_provider_pglogical import PostgresSink
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.kernel.edit import Lookup
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.sinks.postgres import staging
from dev.process import wait_for
from tests.sinks.test_contract import has_id
from tests.support.writing import Writing, rows_of

pytestmark = pytest.mark.no_spark

OTHERS = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
READS = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = 't_history'"


def test_a_few_changes_read_a_few_rows_whatever_the_key(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.configure(sinks=[PostgresSink(conn_id="target", mode="history")])
    rig.target("CREATE EXTENSION citext")
    rig.sync(r"""
        CREATE EXTENSION citext;
        CREATE TABLE t (tenant int, name citext, v int, PRIMARY KEY (tenant, name));
        INSERT INTO t SELECT 1, '%s ''\"{,}' || g, 0 FROM generate_series(1, 5000) g;
    """)

    def reads():
        wait_for(lambda: not rig.target(OTHERS), "the target's connections to end")
        return rig.target(READS)[0][0]

    before = reads()
    rig.sync("UPDATE t SET v = 1 WHERE name LIKE '%}7'; DELETE FROM t WHERE name LIKE '%}8'")
    assert reads() - before < 20
    ended = "SELECT right(name, 1), _cdc_ended_by FROM t_history WHERE _cdc_valid_to IS NOT NULL"
    assert sorted(rig.target(ended)) == [("7", "update"), ("8", "delete")]


@pytest.mark.parametrize("partitioned", [False, True])
def test_the_ranges_of_a_scan_share_a_snapshot(make_rig, monkeypatch, partitioned):
    monkeypatch.setattr(copy, "RANGE_BYTES", 16 << 10)
    writing, rows = Writing(make_rig(sinks=["postgres"])), [(n, n, "v") for n in range(2000)]
    rig, lookup = writing.rig, Lookup(["id", "n", "v"], partial(has_id, range(0, 2000, 7)), ["id"])
    if partitioned:
        rig.target("""
            CREATE TABLE t (id int, n int, v text) PARTITION BY HASH (id);
            CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (modulus 2, remainder 0);
            CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (modulus 2, remainder 1);
        """)
    with writing.open() as writer:
        writing.write(writer, rows)
        stored = writer.begin(writing.next_commit(writer)).stored_rows()
        assert partitioned or len(stored.scan(lookup)) > 2
        rig.target("UPDATE t SET v = 'moved'")
        found = rows_of(stored, lookup)
        assert len(found) == len(set(found)) < 1000
        assert set(rows[::7]) <= set(found) <= set(rows)
        rig.target("ALTER TABLE t ADD own float DEFAULT random()")
        with pytest.raises(TransientError, match="was rewritten meanwhile"):
            rows_of(stored, lookup)


def test_a_scan_whose_snapshot_has_lost_its_connection_can_be_retried(make_rig):
    writing = Writing(make_rig(sinks=["postgres"]))
    with writing.open() as writer:
        writing.write(writer, [(1, 1, "v")])
        stored = writer.begin(writing.next_commit(writer)).stored_rows()
        holders = f"{OTHERS} AND state = 'idle in transaction'"
        writing.rig.target(holders.replace("SELECT", "SELECT pg_terminate_backend(pid, 9000)"))
        with pytest.raises(TransientError, match="snapshot"):
            rows_of(stored, Lookup(["id", "n", "v"]))
        writer.end_batch([])


def test_staged_rows_that_a_crash_has_taken_are_missed(make_rig, monkeypatch):
    monkeypatch.setattr(staging, "RESULT_BYTES", 0)
    writing = Writing(make_rig(sinks=["postgres"]))
    with writing.open() as writer:
        commit = writing.next_commit(writer)
        finished = writing.prepare(writer, commit, [(1, 1, "a")])
        writing.rig.target(f"TRUNCATE {finished.edits.loads[0].table}")  # as recovery does
        with pytest.raises(TransientError, match="staged rows are incomplete"):
            writing.publish(writer, commit, finished)
        assert writer.watermark(commit.layout.target) is None


@pytest.mark.slow
def test_an_unchanged_value_of_250_mb_is_read_back(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, n int, v text); ALTER TABLE t ALTER v SET STORAGE EXTERNAL;
        INSERT INTO t VALUES (1, 0, repeat('0123456789', 25000000));
    """)
    assert not rig.sync("UPDATE t SET n = 1")["public.t"].loaded
    query = "SELECT n, length(v), md5(v) FROM t"
    assert rig.target(query) == rig.query(query)
