"""Keys that are not what they seem: equal in two spellings, or taken although they look new."""

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput, Table

pytestmark = pytest.mark.no_spark
# Each table's type of key, and two values that are equal but for their text.
SPELLINGS = {
    "words": ("citext", "bob", "Bob"),
    "amounts": ("numeric", "1.0", "1.00"),
    "narrowed": ("numeric", "1.0", "1.00"),
    "zeros": ("float8", "0", "-0"),
    "spans": ("interval", "1 day", "24 hours"),
}


def each_table(template):
    return "".join(
        template.format(name=name, type=kind, one=one, other=other)
        for name, (kind, one, other) in SPELLINGS.items()
    )


@pytest.mark.slow
def test_a_key_that_changes_only_its_spelling(both):
    both.configure(tables=["public.*", Table("narrowed", column_types={"k": "decimal(9,2)"})])
    both.target("CREATE EXTENSION citext")
    both.sync(
        "CREATE EXTENSION citext;"
        + each_table("CREATE TABLE {name} (k {type} PRIMARY KEY, big text);")
        + each_table("ALTER TABLE {name} ALTER big SET STORAGE EXTERNAL;")
    )
    first = both.capture(each_table("INSERT INTO {name} VALUES ('{one}', repeat('x', 3000));"))
    both.apply()
    both.sync(each_table("UPDATE {name} SET k = '{other}';"))

    def assert_equal():
        both.assert_equal(*SPELLINGS.keys() - {"narrowed"})
        assert both.rows("narrowed").select(["k", "big"]).to_pylist() == [
            {"k": 1, "big": "x" * 3000}
        ]

    assert_equal()
    both.apply(start=first.start.lsn, end=first.end.lsn, repair=True)
    assert_equal()


@pytest.mark.parametrize("plugin", [PgOutput, PgLogical])
def test_an_insert_after_a_delete_that_the_origin_filter_hid(make_rig, plugin):
    rig = make_rig(plugin=plugin(origin="none"))
    rig.sync(f"""
        CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0);
        SELECT pg_replication_origin_create('{rig.name}')
    """)
    rig.sql(f"SELECT pg_replication_origin_session_setup('{rig.name}'); DELETE FROM t")
    rig.check("INSERT INTO t VALUES (1, 1), (2, 2)")
    assert rig.apply(repair=True).tables["public.t"].loaded
    rig.assert_equal()
