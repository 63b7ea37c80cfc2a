"""What `check` advises is short, and safe to run as it stands."""

from airflow_provider_pglogical.steps.check import check
from dev.postgres import Server
from dev.process import wait_for
from tests.source.helpers import obey, run


def test_unlimited_wal_is_warned_of(make_rig, caplog):
    with Server() as server:
        rig = make_rig(server, sinks=[])
        run(rig, "CREATE TABLE t (id int PRIMARY KEY)")
        assert check(rig.runtime) == []
        (warning,) = (text for text in caplog.messages if "max_slot_wal_keep_size" in text)
        obey(rig, warning)
        wait_for(lambda: rig.value("SHOW max_slot_wal_keep_size") == "50GB", "the reload")
        caplog.clear()
        assert check(rig.runtime) == []
        assert "max_slot_wal_keep_size" not in caplog.text
