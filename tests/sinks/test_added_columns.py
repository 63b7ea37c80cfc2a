"""A column that someone adds to a lake table keeps its values when their rows change."""

import pytest

from tests.sinks.test_contract import TOASTED


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["iceberg", "iceberg-sql", "delta"])
def test_an_update_leaves_the_values_of_an_added_column(make_rig, kind):
    rig = make_rig(sinks=[kind])
    rig.sync(TOASTED)
    rig.tamper("ALTER TABLE t ADD COLUMN note string", "UPDATE t SET note = 'kept' WHERE id < 4")
    rig.sync("UPDATE t SET n = 1; DELETE FROM t WHERE id > 2; INSERT INTO t VALUES (10, 2, '')")
    rows = sorted(rig.rows("t").to_pylist(), key=lambda row: row["id"])
    found = [(row["id"], row["n"], len(row["big"]), row["note"]) for row in rows]
    assert found == [(1, 1, 5000, "kept"), (2, 1, 5000, "kept"), (10, 2, 0, None)]
