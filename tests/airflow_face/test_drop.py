"""The operator and the command that drop a pipeline, when its `log.json` is damaged."""

import pytest


@pytest.mark.parametrize("by", ["operator", "command"])
def test_a_damaged_log_is_dropped(rig, dags, run, by):
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    (rig.folder / "log/log.json").write_text("{")
    if by == "operator":
        dags.define('DropSlotOperator(task_id="drop", pipeline=pipeline)')
        dags.run()
    else:
        run("drop", "--yes")
    assert rig.files() == set()
    assert not rig.query("SELECT FROM pg_replication_slots WHERE slot_name = %s", rig.name)
