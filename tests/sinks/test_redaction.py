"""Once a column is hashed or excluded, no file of a sink has its clear values."""

from dataclasses import replace

import pytest

from airflow_provider_pglogical import Table
from airflow_provider_pglogical.plan import redaction
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.sinks.delta import vacuum
from airflow_provider_pglogical.sinks.iceberg.arrow import cleanup
from airflow_provider_pglogical.sinks.lake import disk
from tests.sinks.test_lakes import Killed
from tests.sinks.test_table_options import digest
from tests.support.leaks import files_with
from tests.support.modes import Reconciled

pytestmark = pytest.mark.no_spark
LAKES = ["iceberg", "iceberg-sql", "delta"]
PEOPLE = """
    CREATE TABLE t (id int PRIMARY KEY, name text, mail text, ssn text, score numeric(5,1));
    INSERT INTO t VALUES (1, 'Ann', 'SECRET-a', 'SECRET-1', 'NaN'), (2, 'Bo', 'SECRET-b', 'SECRET-2', 1);
"""
CHANGES = """
    INSERT INTO t VALUES (3, 'Cy', 'SECRET-c', 'SECRET-3', 'NaN'), (4, 'Di', NULL, NULL, NULL);
    UPDATE t SET mail = 'SECRET-d' WHERE id = 1; DELETE FROM t WHERE id = 2;
"""
PROTECTED = Table("t", hash_columns=["mail"], exclude_columns=["ssn", "score"])


def plan_as_release_2(patch):
    patch.setattr(redaction, "next_step", lambda job, *rest: mode_of(job.sink).next_step(*rest))


def changes(rig, kind):
    """The new rows of a changelog's changes, in their order."""
    if kind == "postgres":
        query = (
            "SELECT _cdc_new FROM t_changes WHERE _cdc_operation <> 'gap' ORDER BY _cdc_commit_lsn"
        )
        return [new for (new,) in rig.target(query)]
    rows = [row for row in rig.rows("t_changes").to_pylist() if row["_cdc_operation"] != "gap"]
    rows.sort(key=lambda row: (row["_cdc_commit_lsn"], row["_cdc_position"]))
    return [row["_cdc_new"] and dict(row["_cdc_new"]) for row in rows]


def protect_later(rig, caplog):
    """Return the hashes of the four addresses."""
    rig.sync(PEOPLE)
    rig.sync(CHANGES)
    assert files_with(rig.folder, "SECRET")
    rig.configure(tables=[PROTECTED])
    rig.sync()
    assert files_with(rig.folder, "SECRET") == []
    assert "time travel to before now is gone" in caplog.text
    return (digest(f"SECRET-{letter}") for letter in "abcd")


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAKES)
def test_deleted_rows_and_past_versions_lose_their_clear_values(make_rig, kind, caplog):
    sinks = Reconciled(make_rig, kind, "soft", "history", hash_conn_id="key")
    a, b, c, d = protect_later(sinks.rig, caplog)
    assert sorted(sinks.show("soft", "t", "mail")) == sorted([b, c, d, "-"])
    assert sorted(sinks.show("history", "t", "mail")) == sorted([a, b, c, d, "-"])
    assert {key for row in sinks.rows("history", "t") for key in row}.isdisjoint({"ssn", "score"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAKES)
def test_so_do_a_changelog_and_a_mirror_with_them_in_its_partitions(make_rig, kind, caplog):
    sinks = Reconciled(make_rig, kind, hash_conn_id="key")
    rig, mirror = sinks.rig, sinks.sink("mirror", tables=[Table("t", partition_by=["mail"])])
    rig.configure(sinks=[sinks.sink("changes", mode="changelog"), mirror])
    _, _, c, d = protect_later(rig, caplog)
    assert sorted(sinks.show("mirror", "t", "id", "mail")) == [f"1 {d}", f"3 {c}", "4 -"]
    assert changes(rig, kind) == [
        {"id": "3", "name": "Cy", "mail": c},
        {"id": "4", "name": "Di", "mail": None},
        {"id": "1", "name": "Ann", "mail": d},
        None,
    ]
    jobs = rig.launcher.jobs
    assert (rig.sync(), rig.launcher.jobs) == ({}, jobs)


@pytest.mark.parametrize("kind", ["postgres", pytest.param("iceberg", marks=pytest.mark.slow)])
def test_a_changelog_hashes_each_value_once_under_every_name_that_it_had(make_rig, kind):
    rig = make_rig(sinks=[kind], hash_conn_id="key")

    def hashing(*columns):
        own = [Table("t", hash_columns=columns)]
        rig.configure(sinks=[replace(rig.pipeline.sinks[0], mode="changelog", tables=own)])

    hashing("email")
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, email text)")
    rig.sync("INSERT INTO t VALUES (1, 'a')")
    hashing()
    rig.sync(f"INSERT INTO t VALUES (2, '{'f' * 64}')")
    rig.sync("ALTER TABLE t RENAME email TO reason; INSERT INTO t VALUES (3, 'c')")
    rig.sync("ALTER TABLE t ADD email text; INSERT INTO t VALUES (4, 'd', 'another column')")
    hashing("reason")
    rig.sync()
    assert changes(rig, kind) == [
        {"id": "1", "email": digest("a")},
        {"id": "2", "email": digest("f" * 64)},
        {"id": "3", "reason": digest("c")},
        {"id": "4", "reason": digest("d"), "email": "another column"},
    ]


@pytest.mark.slow
def test_a_changelog_of_an_earlier_release_is_cleared_once(make_rig, monkeypatch):
    rig = make_rig(sinks=["postgres"], hash_conn_id="key")
    sink = replace(rig.pipeline.sinks[0], mode="changelog")
    with monkeypatch.context() as patch:
        plan_as_release_2(patch)
        rig.configure(sinks=[sink])
        rig.sync("CREATE TABLE t (id int PRIMARY KEY, mail text, ssn text, score int)")
        rig.sync("INSERT INTO t VALUES (1, 'a', 'x')")
        rig.configure(sinks=[replace(sink, tables=[PROTECTED])])
        rig.sync("INSERT INTO t VALUES (2, 'b', 'y')")
    assert changes(rig, "postgres")[0]["ssn"] == "x"
    rig.sync()
    wanted = [{"id": "1", "mail": digest("a")}, {"id": "2", "mail": digest("b")}]
    assert (changes(rig, "postgres"), rig.sync()) == (wanted, {})


@pytest.mark.slow
def test_so_it_is_of_a_column_that_was_dropped_under_that_release(make_rig, monkeypatch):
    rig = make_rig(sinks=["postgres"])
    rig.configure(sinks=[replace(rig.pipeline.sinks[0], mode="changelog")])
    with monkeypatch.context() as patch:
        plan_as_release_2(patch)
        rig.sync("CREATE TABLE t (id int PRIMARY KEY, ssn text)")
        rig.sync("INSERT INTO t VALUES (1, 'x')")
        rig.sync("ALTER TABLE t DROP ssn")
    rig.sync("INSERT INTO t VALUES (2); CREATE TABLE u (id int PRIMARY KEY, ssn text)")
    rig.configure(tables=[Table("public.*", exclude_columns=["ssn"])])
    rig.sync()
    assert (changes(rig, "postgres"), rig.sync()) == ([{"id": "1"}, {"id": "2"}], {})


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAKES)
def test_so_is_a_mirror_if_it_ever_had_the_column_in_clear(make_rig, monkeypatch, caplog, kind):
    rig = make_rig(sinks=[kind], hash_conn_id="key", compact_every=None)
    always = Table("u", hash_columns=["mail"])
    rig.configure(tables=["t", always])
    with monkeypatch.context() as patch:
        plan_as_release_2(patch)
        rig.sync(f"{PEOPLE} CREATE TABLE u (id int PRIMARY KEY, mail text)")
        rig.configure(tables=[PROTECTED, always])
        rig.sync()
    assert files_with(rig.folder, "SECRET")
    rig.sync("INSERT INTO t VALUES (3); INSERT INTO u VALUES (1)")
    assert files_with(rig.folder, "SECRET") == []
    assert "earlier versions of public.t had" in caplog.text
    assert "earlier versions of public.u had" not in caplog.text


@pytest.mark.slow
def test_a_pattern_reaches_dropped_columns_and_spares_tables_that_never_had_one(make_rig):
    sinks = Reconciled(make_rig, "iceberg", "history", "mirror")
    rig = sinks.rig
    rig.sync(
        "CREATE TABLE t (id int PRIMARY KEY, ssn text); INSERT INTO t VALUES (1, 'SECRET');"
        "CREATE TABLE u (id int PRIMARY KEY); CREATE TABLE v (id int PRIMARY KEY, ssn text)"
    )
    rig.sync("ALTER TABLE t DROP ssn; INSERT INTO u VALUES (1)")
    rig.configure(tables=[Table("public.*", exclude_columns=["ssn"])])
    rig.sync()
    assert files_with(rig.folder, "SECRET") == []
    assert len(rig.iceberg("u").snapshots()) == 2
    assert sinks.show("mirror", "t", "id") == ["1"]


@pytest.mark.parametrize(
    ("kind", "owner", "step"),
    [
        ("iceberg", cleanup, "delete_unused"),
        pytest.param("iceberg-sql", disk, "delete_empty_partitions", marks=pytest.mark.slow),
        ("delta", vacuum, "delete_log_before"),
    ],
)
def test_the_next_run_finishes_what_a_killed_one_began(make_rig, monkeypatch, kind, owner, step):
    retention = {"delta.deletedFileRetentionDuration": "interval 9 days"} if kind == "delta" else {}
    rig = make_rig(sinks=[kind], tables=[Table("t", partition_by=["ssn"], properties=retention)])
    rig.sync(PEOPLE)
    if kind != "delta":
        rig.lake_sql("ALTER TABLE t CREATE TAG kept")

    def die(*_):
        raise Killed

    own = [Table("t", exclude_columns=["mail", "ssn"])]
    rig.configure(sinks=[replace(rig.pipeline.sinks[0], tables=own)])
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, step, die)
        rig.sync()
    rig.sync()
    assert files_with(rig.folder / ("delta" if kind == "delta" else "lake"), "SECRET") == []
    assert not rig.sync("DELETE FROM t WHERE id = 1")["public.t"].loaded
    rig.assert_equal(names=["id", "name", "score"])
    if kind == "delta":
        stored = rig.delta("t").metadata().configuration
        assert {
            key: value for key, value in stored.items() if key.startswith("delta.")
        } == retention
