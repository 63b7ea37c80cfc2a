"""What a run costs the source, by the server's own counters and by counts of queries."""

from unittest import mock

import psycopg
import pytest

from airflow_provider_pglogical import PgLogical, PgOutput
from airflow_provider_pglogical.source.snapshot import ranges
from airflow_provider_pglogical.source.window_reader import SpillError, WindowReader
from dev import tools
from dev.postgres import Server

WINDOW = 32 << 10
TABLE = """
    CREATE TABLE t (id serial PRIMARY KEY, v text);
    ALTER DATABASE {} SET logical_decoding_work_mem = '64kB';
"""
FILL = "INSERT INTO t (v) SELECT repeat('x', 500) FROM generate_series(1, {});"


def write_large_transaction(rig):
    """Small ones commit meanwhile, so that hardly a window is empty. Returns the bytes of WAL."""
    start = rig.lsn()
    with rig.connect(autocommit=False) as large, rig.connect() as small:
        for _ in range(100):
            large.execute(FILL.format(40))
            small.execute(FILL.format(1))
        large.commit()
    return rig.lsn() - start


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"transport": "sql"}, {"max_bytes": WINDOW}),
        ({"transport": "sql"}, {"max_changes": 1}),
        ({"plugin": PgOutput(streaming=True)}, {"max_bytes": WINDOW}),
    ],
    ids=["bytes", "changes", "streaming"],
)
def test_a_transaction_of_many_windows_is_not_spilled_again_for_each(make_rig, options, bound):
    rig = make_rig(sinks=[], **options)
    rig.start(TABLE.format(rig.name))
    wal_bytes = write_large_transaction(rig)
    assert wal_bytes > 64 * WINDOW
    assert rig.capture(**bound).changes == {"public.t": 4100}
    query = "SELECT spill_bytes + stream_bytes FROM pg_stat_replication_slots WHERE slot_name = %s"
    assert wal_bytes / 2 < rig.value(query, rig.name) < 5 * wal_bytes


def test_windows_keep_to_their_bounds_while_nothing_spills(make_rig):
    rig = make_rig(sinks=[])
    rig.start(TABLE.format(rig.name))
    assert rig.capture(FILL.format(1) * 8, max_changes=1).windows >= 8


def test_windows_return_to_their_bounds_if_the_server_cannot_hold_larger(make_rig, monkeypatch):
    def read(reader, *arguments, real=WindowReader.read):
        if reader.window.end - reader.window.start > 8 * WINDOW:
            refused.append(reader.window)
            raise SpillError("The server could not hold a peek")
        return real(reader, *arguments)

    rig, refused = make_rig(sinks=[], transport="sql"), []
    rig.start(TABLE.format(rig.name))
    monkeypatch.setattr(WindowReader, "read", read)
    assert rig.capture(FILL.format(2000), max_bytes=8 * WINDOW).changes == {"public.t": 2000}
    assert len(refused) == 1


@pytest.mark.slow
def test_postgresql_13_has_no_counters_and_takes_few_windows_too(make_rig):
    with Server(tools.postgres_bin(13)) as server:
        rig = make_rig(server, sinks=[])
        rig.start(TABLE.format(rig.name))
        write_large_transaction(rig)
        captured = rig.capture(max_bytes=WINDOW)
        assert captured.changes == {"public.t": 4100}
        assert captured.windows < 16


@pytest.mark.parametrize("plugin", [PgOutput, pytest.param(PgLogical, marks=pytest.mark.slow)])
def test_catalog_queries_do_not_grow_with_the_partitions(make_rig, plugin):
    def queries_with(numbers):
        rig.sync("".join(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES IN ({n});" for n in numbers))
        rig.sql(f"INSERT INTO t VALUES ({numbers.start})")  # an empty window takes fewer queries
        execute = psycopg.ClientCursor.execute
        with mock.patch.object(
            psycopg.ClientCursor, "execute", autospec=True, side_effect=execute
        ) as calls:
            rig.sync()
            with rig.bound.source.connect() as connection:
                table = rig.log.head().definitions["public.t"]
                assert len(ranges.divide(connection, [e.oid for e in table.leaves])) == numbers.stop
        # How often the slot and the end of the WAL are asked for depends on the moment.
        queries = [call.args[1] for call in calls.call_args_list]
        return [text for text in queries if "_lsn" not in text and "slot_advance" not in text]

    rig = make_rig(sinks=[], plugin=plugin())
    rig.sql("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id)")
    few, many = queries_with(range(1)), queries_with(range(1, 15))
    assert any("pg_inherits" in text for text in few)
    assert len(many) <= len(few)
