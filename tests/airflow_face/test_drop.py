"""The operator and the command that drop a pipeline, when its `log.json` is damaged."""

import pytest

from tests.support.airflow import command, environment, write_file


def by_operator(rig, dags):
    dags.define('DropSlotOperator(task_id="drop", pipeline=pipeline)')
    dags.run()


def by_command(rig, dags):
    command("pglogical", "drop", write_file(rig, rig.folder), "--yes", env=environment(rig))


@pytest.mark.parametrize("drop", [by_operator, pytest.param(by_command, marks=pytest.mark.slow)])
def test_a_damaged_log_is_dropped(rig, dags, drop):
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    (rig.folder / "log/log.json").write_text("{")
    drop(rig, dags)
    assert rig.files() == set()
    assert not rig.query("SELECT FROM pg_replication_slots WHERE slot_name = %s", rig.name)
