"""What is declared to stay out stays out, whatever is misspelt, renamed or run again."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from airflow_provider_pglogical import IcebergSink, PglogicalError, PostgresSink, Table
from airflow_provider_pglogical.plan.ranges import Request
from airflow_provider_pglogical.steps import apply, setup, sync
from airflow_provider_pglogical.steps.check import check

CHANGELOG = PostgresSink(conn_id="target", name="changelog", mode="changelog")


def test_an_exclusion_that_keeps_nothing_out(make_rig, caplog):
    rig = make_rig(sinks=[])
    rig.sql("""
        CREATE SCHEMA hr; CREATE TABLE hr.salaries (id int PRIMARY KEY); CREATE TABLE hr.staff (LIKE hr.salaries INCLUDING ALL);
        CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE p_1 PARTITION OF p DEFAULT;
    """)
    rig.configure(tables=["hr.*", "public.*"], exclude_tables=["hr.salary", "hrr.*", "p_1"])
    *held, table, schema, partition = check(rig.bound)
    assert [each.split(":")[0] for each in held] == ["hr.salaries", "hr.staff", "public.p"]
    assert "hr.salary, which matches no table. The nearest that is copied is hr.salaries." in table
    assert "The nearest that is copied is hr.*." in schema
    assert "matches partitions only" in partition
    with pytest.raises(PglogicalError, match="exclude_tables has its partition p_1"):
        setup.create(rig.bound)
    rig.configure(exclude_tables=["hr.salaries", "p"])
    assert check(rig.bound) == []
    rig.sync()
    rig.configure(exclude_tables=["hr.salary", "p"])
    with pytest.raises(PglogicalError, match=r"^hr\.salaries: exclude_tables has hr\.salary"):
        rig.sync()
    assert "hr.salary, which matches no table" in caplog.text


def test_an_excluded_column_is_renamed_dropped_or_misspelt(make_rig, caplog):
    names = ["listed", "whole"]  # the server leaves the column out of one, and sends the other's
    rig = make_rig(sinks=["postgres", CHANGELOG])

    def exclude(column):
        rig.configure(tables=[Table(name, exclude_columns=[column]) for name in names])

    def both(script):
        return "".join(script.format(name) for name in names)

    def assert_changelogs(*ids):
        for name in names:
            rows = rig.target(f"SELECT _cdc_new FROM {name}_changes ORDER BY _cdc_commit_lsn")
            assert rows == [({"id": each},) for each in ids]

    exclude("ssn")
    rig.sync(
        both("CREATE TABLE {} (id int PRIMARY KEY, ssn text DEFAULT 'secret');")
        + "ALTER TABLE whole REPLICA IDENTITY FULL"
    )
    with pytest.raises(PglogicalError, match="excluded column 'ssn' is now called 'tax_id'"):
        rig.sync(both("ALTER TABLE {0} RENAME ssn TO tax_id; INSERT INTO {0} VALUES (1);"))
    assert set(rig.states().values()) == {"stopped"}
    assert [change["new"] for change in rig.changes()] == [{"id": "1"}] * 2

    exclude("tax_id")
    rig.sync()
    assert_changelogs("1")
    assert rig.target("TABLE whole") == [(1,)]

    rig.sync(
        both("INSERT INTO {0} VALUES (2); ALTER TABLE {0} DROP tax_id; INSERT INTO {0} VALUES (3);")
    )
    assert "public.whole: The excluded column 'tax_id' is gone" in caplog.text
    assert_changelogs("1", "2", "3")
    assert rig.target("SELECT count(*) FROM listed") == [(3,)]

    exclude("emial")
    with pytest.raises(
        PglogicalError, match=r"names 'emial'.*Until then the log keeps its changes"
    ):
        rig.sync()


def test_an_older_declaration_obeys_the_newer_until_it_is_declared_again(make_rig, caplog):
    rig = make_rig(sinks=[], tables=["t"])
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, ssn text); CREATE TABLE u (id int PRIMARY KEY)")
    old, under_way = rig.pipeline, rig.bound
    rig.configure(tables=[Table("t", exclude_columns=["ssn"]), "u"])
    rig.sync()

    rig.sql("INSERT INTO t VALUES (1, 'secret'); INSERT INTO u VALUES (1)")
    cleared = replace(under_way, pipeline=replace(old, retention=timedelta(microseconds=1)))
    for stale in (under_way, cleared):
        sync.sync(stale)
    assert "has been declared anew" in caplog.text
    assert [change["new"] for change in rig.changes()] == [{"id": "1"}] * 2
    assert not any(b"secret" in rig.log.store.get(path) for path in rig.files())
    published = "SELECT tablename::text, attnames::text FROM pg_publication_tables ORDER BY 1"
    assert rig.query(published) == [("t", "{id}"), ("u", "{id}")]

    # Not even a declaration that a fast clock dated holds up a deliberate return.
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    alone = replace(old, tables=[Table("t", exclude_columns=["ssn"])])
    sync.sync(replace(rig.bound, pipeline=alone, declared_at=tomorrow))
    rig.pipeline = old
    rig.sync()
    assert rig.query(published) == [("t", "{id,ssn}")]


def test_an_older_run_drops_a_sink_that_no_longer_fits(make_rig):
    catalog = {"type": "rest", "uri": "http://127.0.0.1:1"}
    lake, picky = IcebergSink(catalog=catalog), PostgresSink(conn_id="target", tables=["u"])
    rig = make_rig(sinks=[lake, picky], tables=["t", "u"])
    rig.start("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY)")
    old = rig.bound
    rig.configure(tables=["t"], sinks=[lake], type_map={"date": "string"})
    rig.bound.obey_newest_declaration()
    with pytest.raises(PglogicalError, match="Sink postgres has been removed"):
        apply.apply(old, picky, Request())
    assert (old.pipeline.sinks, old.pipeline.type_map) == ((lake,), {"date": "string"})
