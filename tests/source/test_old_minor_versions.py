"""Before May 2025, pg_replication_slot_advance could move a slot's catalog_xmin too far."""

import pytest

from airflow_provider_pglogical import PgOutput
from airflow_provider_pglogical.errors import GapError
from airflow_provider_pglogical.steps import setup
from dev import tools
from dev.postgres import Server
from tests.source.helpers import run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def old():
    with Server(tools.postgres_bin("16.4"), autovacuum="off") as server:
        yield server


@pytest.mark.parametrize(
    "plugin", [PgOutput(), PgOutput(streaming=True, two_phase=True)], ids=["plain", "all"]
)
def test_the_catalog_that_an_open_transaction_needs_outlives_vacuum(make_rig, old, plugin):
    rig = make_rig(old, plugin=plugin)
    run(rig, "CREATE TYPE pair AS (a int, b int); CREATE TABLE t (id int PRIMARY KEY, p pair)")
    with rig.connect(autocommit=False) as early, rig.connect(autocommit=False) as late:
        early.execute("SELECT pg_current_xact_id()")
        late.execute("INSERT INTO t VALUES (1, (2, 3))")
        early.execute("ALTER TYPE pair DROP ATTRIBUTE b")
        early.commit()
        for _ in range(2):
            rig.capture("CHECKPOINT")
        late.commit()
    rig.capture("VACUUM pg_attribute")
    assert [change["new"] for change in rig.changes()] == [{"id": "1", "p": "(2,3)"}]


def test_the_slot_still_lets_go_of_wal(make_rig, old):
    rig = make_rig(old)
    run(rig, "CREATE TABLE t (id int PRIMARY KEY)")
    before = rig.lsn()
    for number in range(2):
        rig.capture(f"INSERT INTO t VALUES ({number}); CHECKPOINT", max_bytes=100)
        assert rig.confirmed() == rig.log.head().end.lsn
    moved = "SELECT restart_lsn > %s::pg_lsn FROM pg_replication_slots WHERE slot_name = %s"
    assert rig.value(moved, str(before), rig.name)
    assert len(rig.changes()) == 2


def test_a_later_change_that_cannot_be_decoded_is_a_gap_with_its_way_out(make_rig, old):
    rig = make_rig(old)
    run(rig, "CREATE TABLE t (id int PRIMARY KEY)")
    rig.sql("INSERT INTO t VALUES (1)")
    sound = rig.lsn()
    rig.sql(f"""ALTER PUBLICATION {rig.name} RENAME TO away; INSERT INTO t VALUES (2);
        ALTER PUBLICATION away RENAME TO {rig.name}""")
    with pytest.raises(GapError, match="cannot decode"):
        rig.capture(end_lsn=sound), rig.capture()
    assert len(rig.changes()) == 1
    assert setup.recover(rig.bound)
    assert run(rig) == {"t"}
