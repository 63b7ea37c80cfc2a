"""A table that is taken out of the pipeline loses nothing that only the log has."""

from datetime import timedelta

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput, Table
from airflow_provider_pglogical.steps.check import check
from tests.support.leaks import files_with
from tests.support.modes import Reconciled

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, n int, ssn text DEFAULT 'SECRET'); INSERT INTO t VALUES (1, 0);
    ALTER TABLE t REPLICA IDENTITY FULL; CREATE TABLE u (id int PRIMARY KEY);
"""
BOTH = ["u", Table("t", rename_to="named", exclude_columns=["ssn"])]
UPDATE = "UPDATE t SET n = n + 1"


def started(make_rig, **options):
    sinks = Reconciled(make_rig, "postgres", tables=BOTH, **options)
    sinks.rig.configure(sinks=[sinks.sink("history"), sinks.sink("changes", mode="changelog")])
    is_pglogical = isinstance(options.get("plugin"), PgLogical)
    sinks.rig.sync(TABLES.replace("FULL", "DEFAULT") if is_pglogical else TABLES)
    sinks.rig.capture(UPDATE)
    return sinks.rig


def stored(rig):
    versions = rig.target("SELECT n FROM named_history ORDER BY n")
    changes = "SELECT coalesce(_cdc_new ->> 'n', _cdc_operation) FROM named_changes ORDER BY _cdc_commit_lsn"
    return [n for (n,) in versions], [text for (text,) in rig.target(changes)]


def published(rig):
    return [name for (name,) in rig.query("SELECT tablename FROM pg_publication_tables ORDER BY 1")]


@pytest.mark.parametrize(
    "plugin", [PgOutput(), pytest.param(PgLogical(), marks=pytest.mark.slow)], ids=str
)
def test_its_captured_changes_are_applied_and_later_ones_wait_for_its_return(
    make_rig, plugin, caplog
):
    rig = started(make_rig, plugin=plugin)
    rig.configure(tables=["u"])
    rig.sync(UPDATE)
    assert "public.t has been taken out of the pipeline" in caplog.text
    assert stored(rig) == ([0, 1], ["1"])
    jobs = rig.launcher.jobs
    rig.sync("ALTER TABLE t ADD more int")
    rig.sync(f"{UPDATE}, more = 7")
    assert (rig.launcher.jobs, rig.states().keys(), check(rig.bound)) == (jobs, {"public.u"}, [])

    rig.configure(tables=["public.*"])
    assert "whose protected columns it would copy in clear" in check(rig.bound)[0]
    rig.configure(tables=BOTH)
    rig.sync(UPDATE)
    assert stored(rig) == ([0, 1, 2, 3, 4], ["1", "2", "3", "4"])
    assert rig.target("SELECT more FROM named_history WHERE n = 3") == [(7,)]
    assert files_with(rig.folder, "SECRET") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"exclude_tables": ["t"]}, {"retention": timedelta(microseconds=1)}], ids=str
)
def test_an_exclusion_or_the_retention_ends_that(make_rig, options):
    rig = started(make_rig)
    rig.configure(tables=["u"], **options)
    rig.sync(UPDATE)
    rig.sync(UPDATE)
    assert published(rig) == ["u"]
    assert stored(rig)[0] == [0, 1]
    assert not any(change["new"]["n"] == "3" for change in rig.changes())


def test_a_table_that_only_mirrors_have_goes_at_once(make_rig):
    rig = make_rig(sinks=["postgres"], tables=BOTH)
    rig.sync(TABLES)
    rig.configure(tables=["u"])
    rig.sync()
    assert published(rig) == ["u"]
