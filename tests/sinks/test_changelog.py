"""`mode="changelog"`: each change exactly once."""

from dataclasses import replace
from datetime import timedelta

from airflow_provider_pglogical import PostgresSink
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.steps import maintain, sync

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


def changelog(rig):
    if isinstance(rig.pipeline.sinks[0], PostgresSink):
        names = [f"_cdc_{n}" + " - '0/0'" * (n == "commit_lsn") for n in COLUMNS]
        return sorted(rig.target(f"SELECT {', '.join(names)} FROM t_changes"))
    rows = rig.rows("t_changes").to_pylist(maps_as_pydicts="strict")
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
    maintain.maintain(rig.runtime)
    assert rig.log.segment(rig.log.floor()).end == ranges[1].end
    rig.configure(retention=timedelta(days=1))
    logged = rig.changes()
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}')")
    sync.resnapshot(rig.runtime)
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
