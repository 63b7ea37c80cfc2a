"""`mode="changelog"`: each change exactly once."""

from dataclasses import replace
from datetime import timedelta

import pytest

from airflow_provider_pglogical import PglogicalError, PostgresSink
from airflow_provider_pglogical.plan import freshness
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.steps import maintain, sync

pytestmark = pytest.mark.no_spark
COLUMNS = [
    "epoch",
    "commit_lsn",
    "position",
    "commit_time",
    "xid",
    "origin",
    "operation",
    "old",
    "new",
    "unchanged",
]
BIG = "x" * 5000


def changelog(rig, table="t"):
    if isinstance(rig.pipeline.sinks[0], PostgresSink):
        names = [f"_cdc_{n}" + " - '0/0'" * (n == "commit_lsn") for n in COLUMNS]
        return sorted(rig.target(f"SELECT {', '.join(names)} FROM {table}_changes"))
    rows = rig.rows(f"{table}_changes").to_pylist(maps_as_pydicts="strict")
    return sorted(tuple(row[f"_cdc_{name}"] for name in COLUMNS) for row in rows)


def test_changes_appear_once_through_backfills_ddl_and_a_gap(any_sink):
    rig = any_sink
    rig.configure(sinks=[replace(rig.pipeline.sinks[0], mode="changelog")])
    rig.start(f"""
        CREATE TABLE t (id int PRIMARY KEY, big text); ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
        SELECT pg_replication_origin_create('{rig.name}');
    """)
    ranges = [
        rig.capture(script)
        for script in [
            f"BEGIN; INSERT INTO t VALUES (1, '{BIG}'), (2, NULL); UPDATE t SET id = 3 WHERE id = 1; COMMIT",
            "ALTER TABLE t ADD x int; UPDATE t SET x = 1 WHERE id = 2; ALTER TABLE t ALTER x TYPE text USING 'one'",
            f"SELECT pg_replication_origin_session_setup('{rig.name}'); DELETE FROM t WHERE id = 2; TRUNCATE t",
        ]
    ]
    for each in (ranges[1], ranges[0]):
        rig.log.store.delete_folder("receipts")
        rig.apply(start=each.start.lsn, end=each.end.lsn, repair=True)
    rig.configure(retention=timedelta(microseconds=1))
    maintain.maintain(rig.bound)
    assert rig.log.segment(rig.log.floor()).end == ranges[1].end
    rig.configure(retention=timedelta(days=1))
    logged = rig.changes()
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}')")
    rig.sql("INSERT INTO t VALUES (5); DELETE FROM t")
    sync.resnapshot(rig.bound)
    rig.sync("INSERT INTO t VALUES (4, '', 'four')")

    gaps = [(row[0], row[8]["reason"]) for row in changelog(rig) if row[6] == "gap"]
    assert [(epoch, reason[:10]) for epoch, reason in gaps] == [
        (1, "its column"),
        (2, "the source"),
    ]
    rows = [row for row in changelog(rig) if row[6] != "gap"]
    assert [row[6:] for row in rows] == [
        ("insert", None, {"id": "1", "big": BIG}, []),
        ("insert", None, {"id": "2", "big": None}, []),
        ("update", {"id": "1"}, {"id": "3"}, ["big"]),
        ("update", {"id": "2"}, {"id": "2", "big": None, "x": "1"}, []),
        ("delete", {"id": "2"}, None, []),
        ("truncate", None, None, None),
        ("insert", None, {"id": "4", "big": "", "x": "four"}, []),
    ]
    assert [(row[0], row[2]) for row in rows] == [
        (1, 0),
        (1, 1),
        (1, 2),
        (1, 0),
        (1, 0),
        (1, 0),
        (2, 0),
    ]
    for row, change in zip(rows[4:6], logged, strict=True):
        assert (row[1], row[3].isoformat(), row[4], row[5]) == (
            LSN.parse(change["commit_lsn"]),
            change["commit_time"],
            change["xid"],
            rig.name,
        )
    assert rig.states() == {"public.t": "current"}


@pytest.fixture
def rig(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.configure(sinks=[replace(rig.pipeline.sinks[0], mode="changelog")])
    return rig


def summary(rig, table):
    """The id of each new row, and the reason of each gap."""
    new = (row[COLUMNS.index("new")] for row in changelog(rig, table))
    return sorted(each.get("id") or each["reason"] for each in new)


def test_a_table_that_is_dropped_or_renamed_gets_its_last_changes(rig):
    names, gone = ["dropped", "renamed", "moved", "back"], "it was dropped or renamed"
    insert = "".join(f"INSERT INTO {name} VALUES ({{0}});" for name in names).format
    rig.sync("".join(f"CREATE TABLE {name} (id int PRIMARY KEY);" for name in names))
    rig.capture(insert(1))
    rig.capture(
        f"""{insert(2)} DROP TABLE dropped, back; ALTER TABLE renamed RENAME TO new;
        CREATE SCHEMA away; ALTER TABLE moved SET SCHEMA away;""",
        max_changes=1,
    )
    rig.configure(retention=timedelta(microseconds=1))
    maintain.maintain(rig.bound)
    rig.sync("CREATE TABLE back (id int PRIMARY KEY)")
    assert {name: summary(rig, name) for name in [*names, "new"]} == {
        "dropped": ["1", "2", gone],
        "moved": ["1", "2", gone],
        "renamed": ["1", gone],
        "new": ["2"],
        "back": ["1", "2", "it was gone for a time"],
    }
    jobs = rig.launcher.jobs
    rig.sync()
    rig.sync()
    assert (rig.launcher.jobs, rig.log.head().departed) == (jobs, {})


@pytest.mark.parametrize("leave", ["DROP TABLE t_2", "ALTER TABLE t DETACH PARTITION t_2"])
def test_a_partition_that_came_and_went_leaves_a_gap_row_and_costs_no_base(rig, leave):
    rig.configure(tables=["t"])
    rig.sync(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE t_1 PARTITION OF t FOR VALUES IN (1)"
    )
    rig.capture(f"CREATE TABLE t_2 PARTITION OF t DEFAULT; INSERT INTO t VALUES (1), (2); {leave}")
    assert rig.snapshot().rows == {}
    rig.apply()
    assert summary(rig, "t") == ["1", "public.t_2 may have been its partition for a time"]


def test_a_stopped_changelog_is_not_fresh(rig):
    rig.sync("CREATE TABLE t (id int PRIMARY KEY)")
    with pytest.raises(PglogicalError, match="its changes are lost"):
        rig.sync("ALTER TABLE t DROP CONSTRAINT t_pkey; INSERT INTO t VALUES (1)")
    target = rig.log.head().end
    assert not freshness.measure(rig.log, rig.pipeline.sinks[0], "public.t", target).reached
    rig.sync("ALTER TABLE t ADD PRIMARY KEY (id)")
    assert freshness.measure(rig.log, rig.pipeline.sinks[0], "public.t", target).reached
    assert summary(rig, "t") == ["it could not be followed for a time"]


@pytest.mark.slow
def test_a_table_that_was_never_followed_does_not_hold_up_pruning(rig):
    rig.configure(retention=timedelta(microseconds=1))
    rig.sync("CREATE TABLE t (id int PRIMARY KEY)")
    for script in (
        "CREATE TABLE keyless (id int)",
        "INSERT INTO t VALUES (1)",
        "INSERT INTO t VALUES (2)",
    ):
        before = rig.log.head().number
        with pytest.raises(PglogicalError, match="keyless"):
            rig.sync(script)
    assert rig.log.floor() >= before
    rig.sync("ALTER TABLE keyless ADD PRIMARY KEY (id)")
    rig.sync("INSERT INTO keyless VALUES (3)")
    assert summary(rig, "t") == ["1", "2"]
    assert summary(rig, "keyless") == ["3", "it could not be followed for a time"]


def test_resnapshot_gets_a_changelog_past_a_damaged_file(rig):
    rig.sync("CREATE TABLE t (id int PRIMARY KEY)")
    rig.capture("INSERT INTO t VALUES (1)")
    rig.log.store.delete(rig.log.store.list("data"))
    with pytest.raises(
        PglogicalError, match=r"is missing\. Restore it, or run `airflow pglogical resn"
    ):
        rig.sync("INSERT INTO t VALUES (2)")
    sync.resnapshot(rig.bound, ["t"])
    kept, gap = summary(rig, "t")
    assert (kept, gap.endswith("were in a damaged file")) == ("2", True)
