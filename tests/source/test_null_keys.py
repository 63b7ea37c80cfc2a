"""Under REPLICA IDENTITY FULL, nothing keeps a unique column that serves as the key NOT NULL."""

import pytest

from airflow_provider_pglogical import PostgresSink
from dev import tools
from dev.postgres import Server
from tests.source.helpers import definition, problems, run
from tests.support.modes import Reconciled

TABLE = """
    CREATE TABLE {t} (code text NOT NULL UNIQUE, v text); ALTER TABLE {t} REPLICA IDENTITY FULL;
    INSERT INTO {t} VALUES ('a', 'one'), ('b', 'two');
"""
NULLABLE = "ALTER TABLE {t} ALTER code DROP NOT NULL; {}; ALTER TABLE {t} ALTER code SET NOT NULL;"


def test_only_a_null_that_was_written_costs_a_base(rig):
    scripts = {
        "updated": "UPDATE updated SET code = NULL; UPDATE updated SET code = v",
        "deleted": "INSERT INTO deleted VALUES (NULL); DELETE FROM deleted WHERE code IS NULL",
        "never": "UPDATE never SET v = NULL",
    }
    run(rig, "".join(TABLE.format(t=name) for name in scripts))
    assert run(rig, "".join(NULLABLE.format(sql, t=t) for t, sql in scripts.items())) == {
        "updated",
        "deleted",
    }


@pytest.mark.slow
def test_every_mode_goes_on(make_rig):
    sinks = Reconciled(make_rig, "postgres", "history", "soft", "metadata")
    rig = sinks.rig
    rig.configure(sinks=[*rig.pipeline.sinks, PostgresSink(conn_id="target", mode="changelog")])
    rig.sync(TABLE.format(t="t"))
    script = "UPDATE t SET code = NULL; UPDATE t SET v = upper(v); UPDATE t SET code = 'a' WHERE v = 'ONE'; DELETE FROM t WHERE code IS NULL"
    rig.sync(NULLABLE.format(script, t="t"))
    assert sinks.show("metadata", "t", "code", "v") == ["a ONE"]
    assert sinks.show("soft", "t", "code", "v", "_cdc_operation") == [
        "a ONE insert",
        "b two delete",
    ]
    assert sinks.show("history", "t", "code", "v") == ["a one", "a ONE", "b two"]
    counts = rig.target("SELECT _cdc_operation, count(*) FROM t_changes GROUP BY 1")
    assert dict(counts) == {"update": 5, "delete": 1, "gap": 1}


@pytest.mark.slow
def test_a_constraint_that_is_not_valid_makes_no_key(make_rig):
    not_valid = """
        ALTER TABLE t ALTER code DROP NOT NULL; INSERT INTO t VALUES (NULL, 'x'), (NULL, 'y');
        ALTER TABLE t ADD CONSTRAINT has_code NOT NULL code NOT VALID;
    """
    with Server(tools.postgres_bin(18)) as server:
        rig = make_rig(server, sinks=["postgres"])
        rig.check(TABLE.format(t="t"))
        rig.check(not_valid)
        rig.check("DELETE FROM t WHERE v = 'x'")
        assert definition(rig, "t").key == ()
        rig.sql("ALTER TABLE t REPLICA IDENTITY USING INDEX t_code_key")
        assert "and of NULL" in problems(rig)[0]
        rig.check(
            "ALTER TABLE t REPLICA IDENTITY FULL; UPDATE t SET code = v; ALTER TABLE t VALIDATE CONSTRAINT has_code"
        )
        assert definition(rig, "t").key == (1,)
