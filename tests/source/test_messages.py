"""A non-transactional message is one WAL record, inside which a window may be told to end."""

import pytest

from airflow_provider_pglogical import PgOutput


@pytest.mark.parametrize("transport", ["sql", "stream"])
def test_each_comes_once_wherever_windows_end(make_rig, transport):
    rig = make_rig(plugin=PgOutput(messages=True), transport=transport)
    rig.start("CREATE TABLE t (id int PRIMARY KEY)")
    sizes = [1, 900, 2500, 0, 20_000, 700]
    emit = "SELECT pg_logical_emit_message(false, 'app', repeat('x', {0})); INSERT INTO t VALUES ({0});"
    start = rig.lsn()
    rig.sql("".join(map(emit.format, sizes)))
    rig.capture(max_bytes=(rig.lsn() - start) // 12)
    changes = rig.changes()
    assert [len(each["content"]) for each in changes[::2]] == sizes
    assert [int(each["new"]["id"]) for each in changes[1::2]] == sizes
