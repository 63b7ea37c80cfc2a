"""A backlog is read in pairs of windows, the second of each from a copy of the slot."""

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput, Table
from airflow_provider_pglogical.source import pacing, read_ahead
from airflow_provider_pglogical.source.window_reader import WindowReader
from dev.process import wait_for

ROWS = "".join(f"INSERT INTO t SELECT generate_series({n}, {n + 49});" for n in range(0, 2000, 50))


@pytest.fixture
def peeked(monkeypatch):
    """The windows that came from a copy."""
    windows, read = [], WindowReader.read_peeked
    monkeypatch.setattr(read_ahead, "MIN_BACKLOG", 1)
    monkeypatch.setattr(
        WindowReader, "read_peeked", lambda *a: (windows.append(a[0].window), read(*a))[1]
    )
    return windows


@pytest.mark.parametrize(
    ("plugin", "most_changes"), [(PgOutput(), 10**6), (PgLogical(), 10**6), (PgOutput(), 120)]
)
def test_each_change_comes_once_and_no_copy_stays(
    make_rig, monkeypatch, peeked, plugin, most_changes
):
    monkeypatch.setitem(pacing.DEFAULT_BOUNDS, "sql", (most_changes, 50_000))
    rig = make_rig(sinks=[], plugin=plugin, transport="sql")
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    peeked.clear()
    with rig.connect(autocommit=False) as spanning:
        spanning.execute("INSERT INTO t VALUES (2000)")
        rig.sql(ROWS)
    rig.capture()
    assert [int(change["new"]["id"]) for change in rig.changes()] == list(range(2001))
    assert len(peeked) >= 2 or most_changes == 120  # a window that ends early spoils the next
    slots = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
    wait_for(lambda: rig.query(slots) == [(rig.name,)], "the copy to go")


def test_a_small_window_comes_before_the_pair(make_rig, monkeypatch, peeked):
    rig = make_rig(sinks=[])
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    monkeypatch.setattr(read_ahead, "MIN_BACKLOG", 200_000)
    peeked.clear()
    assert rig.capture(ROWS).windows == 3
    log = rig.log
    sizes = [log.segment(log.head().number - back).changes for back in (2, 1, 0)]
    assert (sum(sizes), len(peeked)) == (2000, 1)
    assert 0 < sizes[0] < min(sizes[1:])


def test_a_window_that_came_from_the_copy_can_be_read_again(make_rig, peeked):
    """It is, once it has shown a protected column that the catalog never did."""
    rig = make_rig(sinks=[], tables=[Table("public.*", exclude_columns=["ssn"])])
    rig.start("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY, ssn text)")
    peeked.clear()
    rig.sql(ROWS + "ALTER TABLE t ADD ssn text; INSERT INTO t VALUES (2000, 'x')")
    rig.capture("ALTER TABLE t RENAME ssn TO s")
    assert peeked
    assert [change["new"] for change in rig.changes()] == [{"id": str(n)} for n in range(2001)]


def test_the_last_free_slot_is_not_taken(make_rig, peeked):
    rig = make_rig(sinks=[])
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    peeked.clear()
    temporary = "SELECT FROM pg_replication_slots WHERE temporary"
    wait_for(lambda: not rig.query(temporary), "the snapshot's slot to go")
    with rig.connect() as others:
        others.execute(
            "SELECT pg_create_physical_replication_slot('other_' || g, false, true) FROM"
            " generate_series(2 + (SELECT count(*) FROM pg_replication_slots)::int,"
            " current_setting('max_replication_slots')::int) g"
        )
        rig.capture(ROWS)
    assert (len(rig.changes()), peeked) == (2000, [])
