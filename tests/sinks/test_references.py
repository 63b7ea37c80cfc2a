"""Values of the reg* types in a PostgreSQL sink."""

import pytest

from airflow_provider_pglogical import PglogicalError

pytestmark = pytest.mark.no_spark

TYPES = "SELECT format_type(atttypid, NULL) FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 1 ORDER BY attnum"
FUNCTION = "CREATE SCHEMA o; CREATE FUNCTION o.f() RETURNS int LANGUAGE sql AS 'SELECT 1';"


@pytest.fixture
def rig(make_rig):
    return make_rig(sinks=["postgres"], tables=["t"])


@pytest.mark.slow
def test_a_missing_relation_has_a_stand_in_until_it_is_mirrored(rig, caplog):
    rig.sql(f"""
        {FUNCTION} CREATE SCHEMA "O s"; CREATE TABLE "O s".later (id int PRIMARY KEY);
        CREATE TABLE t (id int PRIMARY KEY, one regclass, many regclass[], p regproc, k regtype);
        INSERT INTO t VALUES (1, '"O s".later', ARRAY['"O s".later', 't_pkey', NULL]::regclass[], 'now', 'int'), (2, 4000000000, NULL, NULL, NULL);
    """)
    rig.sync()
    rig.sync(
        """ALTER TABLE t ADD whole "O s".later; INSERT INTO t (id, p, whole) VALUES (3, 'o.f', '(1)')"""
    )
    rig.assert_equal("t")
    assert "The column becomes text" in caplog.text
    rig.configure(tables=["t", '"O s".later'])
    rig.check()
    assert rig.target(TYPES, "t") == [
        ("regclass",),
        ("regclass[]",),
        ("text",),
        ("regtype",),
        ("text",),
    ]
    rig.target('DROP TABLE "O s".later')
    rig.check('INSERT INTO "O s".later VALUES (1)')


def test_the_users_own_column_is_left_to_the_user(rig):
    table = "CREATE TABLE t (id int PRIMARY KEY, p regproc, q regprocedure, c text);"
    rig.target(table)
    rig.sql(
        f"{FUNCTION} {table.replace('text', 'regclass')} CREATE VIEW o.v AS SELECT 1; INSERT INTO t VALUES (1, 'o.f', 'o.f()', 'o.v')"
    )
    with pytest.raises(PglogicalError, match='ALTER "p" TYPE text') as caught:
        rig.sync()
    rig.target(str(caught.value).partition("run: ")[2])
    with pytest.raises(PglogicalError, match=r'"q".*Create that object there'):
        rig.sync()
    rig.target(FUNCTION)
    rig.check()
    assert rig.target("SELECT to_regclass('o.v')") == [(None,)]
