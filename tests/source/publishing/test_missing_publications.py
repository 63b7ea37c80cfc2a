"""From 18, the server skips the changes for which a publication is missing, and only warns."""

import pytest

from airflow_provider_pglogical import PgOutput
from airflow_provider_pglogical.errors import GapError
from airflow_provider_pglogical.source import read_ahead
from airflow_provider_pglogical.source.window_reader import WindowReader
from airflow_provider_pglogical.steps import setup
from airflow_provider_pglogical.steps.check import check
from dev import tools
from dev.postgres import Server
from tests.source.helpers import at_source, logged, run

pytestmark = pytest.mark.slow
RENAMED = "ALTER PUBLICATION {0} RENAME TO away; {1}; ALTER PUBLICATION away RENAME TO {0}"
MADE_AGAIN = "DROP PUBLICATION {0}; {1}; CREATE PUBLICATION {0} FOR TABLE t"


@pytest.fixture(scope="module")
def quiet():
    with Server(tools.postgres_bin(18), client_min_messages="error") as server:
        yield server


@pytest.mark.parametrize(
    ("how", "script"),
    [("sql", RENAMED), ("stream", RENAMED), ("ahead", RENAMED), ("sql", MADE_AGAIN)],
    ids=["sql", "stream", "ahead", "made-again"],
)
def test_changes_that_were_skipped_are_a_gap(make_rig, quiet, monkeypatch, how, script):
    rig = make_rig(quiet, sinks=[], transport=how.replace("ahead", "sql"))
    run(rig, "CREATE TABLE t (id int PRIMARY KEY)")
    peeked, read = [], WindowReader.read_peeked
    monkeypatch.setattr(WindowReader, "read_peeked", lambda *a: peeked.append(1) or read(*a))
    rig.sql("INSERT INTO t SELECT generate_series(1, 2000)")
    rig.sql(script.format(rig.name, "INSERT INTO t VALUES (0)"))
    assert "The server left out changes" in check(rig.bound)[0]
    with monkeypatch.context() as patch:
        if how == "ahead":
            patch.setattr(read_ahead, "MIN_BACKLOG", 1)
        with pytest.raises(GapError, match=f"left out changes.*{rig.name}"):
            rig.capture()
    assert bool(peeked) == (how == "ahead")
    assert setup.recover(rig.bound)
    assert run(rig) == {"t"}
    assert logged(rig, "t") == at_source(rig, "t")


def test_nothing_is_lost_while_nothing_is_written(make_rig, quiet):
    rig = make_rig(quiet, sinks=[])
    run(rig, "CREATE TABLE t (id int PRIMARY KEY)")
    run(rig, RENAMED.format(rig.name, "SELECT") + "; INSERT INTO t VALUES (1)")
    assert logged(rig, "t") == [1]


def test_a_publication_may_be_newer_than_the_changes_when_it_is_first_named(make_rig, quiet):
    rig = make_rig(quiet, sinks=[], tables=["t"], plugin=PgOutput(publications=["one"]))
    run(rig, "CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION one FOR TABLE t")
    rig.sql(
        "INSERT INTO t VALUES (1); CREATE TABLE u (id int PRIMARY KEY); CREATE PUBLICATION one_more FOR TABLE u"
    )
    rig.configure(tables=["t", "u"], plugin=PgOutput(publications=["one", "one_more"]))
    assert check(rig.bound) == []
    assert (run(rig), logged(rig, "t")) == ({"u"}, [1])
