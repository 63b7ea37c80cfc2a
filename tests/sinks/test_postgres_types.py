"""Types that have one name in the source and in a PostgreSQL sink, and may hold other values."""

import re

import pytest

from airflow_provider_pglogical import PglogicalError

pytestmark = pytest.mark.no_spark

# How the source and the target define each, a value, and whether a new column can have it.
TYPES = {
    "cut": ("DOMAIN {} AS varchar(20)", "DOMAIN {} AS varchar(5)", "ABCDE-12345", False),
    "rounded": ("DOMAIN {} AS numeric(12,4)", "DOMAIN {} AS numeric(10,2)", "1.2345", False),
    "instant": ("DOMAIN {} AS timestamp", "DOMAIN {} AS date", "2020-01-02 03:04:05", False),
    "checked": ("DOMAIN {} AS int", "DOMAIN {} AS int CHECK (VALUE > 0)", "-1", False),
    "required": ("DOMAIN {} AS int", "DOMAIN {} AS int NOT NULL", None, False),
    "nested": ("DOMAIN {} AS cut", "DOMAIN {} AS cut", "ABCDE-12345", False),
    "listed": ("DOMAIN {} AS rounded[]", "DOMAIN {} AS rounded[]", "{1.2345}", False),
    "mood": ("TYPE {} AS ENUM ('a', 'b')", "TYPE {} AS ENUM ('a')", "b", False),
    "turned": ("TYPE {} AS (x int, y int)", "TYPE {} AS (y int, x int)", "(1,2)", False),
    "pair": ("TYPE {} AS (x float8)", "TYPE {} AS (x real)", "(0.123456789012)", False),
    "span": (
        "TYPE {} AS RANGE (subtype = float8)",
        "TYPE {} AS RANGE (subtype = real)",
        "[0.123456789012,1)",
        False,
    ),
    "alike": ("DOMAIN {} AS char(3) CHECK (VALUE > '')",) * 2 + ("abc", True),
    "more": ("TYPE {} AS ENUM ('a')", "TYPE {} AS ENUM ('a', 'b')", "a", True),
    "whole": ("TYPE {} AS (a alike[], m more)",) * 2 + ("({abc},a)", True),
}
COLUMNS = "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 1"


def test_a_namesake_that_holds_less_is_not_used(make_rig):
    rig = make_rig(sinks=["postgres"])
    source, target = (
        "".join(f"CREATE {each[side].format(name)};" for name, each in TYPES.items())
        for side in (0, 1)
    )
    columns = ", ".join(f"{name} {name}" for name in TYPES)
    values = ", ".join(f"'{each[2]}'" if each[2] else "NULL" for each in TYPES.values())
    own = ["cut", "nested", "listed", "turned", "pair", "span"]
    theirs = "".join(f"CREATE TABLE own_{name} (id int PRIMARY KEY, v {name});" for name in own)
    rig.target(f"{target} {theirs} CREATE TABLE roomy (id int, a varchar(30), b numeric(14,4))")
    with pytest.raises(PglogicalError) as caught:
        rig.sync(f"""
            {source} {theirs} {"".join(f"INSERT INTO own_{n} VALUES (1, '{TYPES[n][2]}');" for n in own)}
            CREATE TABLE t (id int PRIMARY KEY, {columns}, many cut[], spans span_multirange);
            INSERT INTO t VALUES (1, {values}, '{{ABCDE-12345}}', '{{[0.123456789012,1)}}');
            CREATE TABLE roomy (id int PRIMARY KEY, a nested, b rounded);
            INSERT INTO roomy VALUES (1, 'ABCDE-12345', 1.2345);
        """)
    rig.assert_equal("t", "roomy")
    wanted = {name: name if each[3] else "text" for name, each in TYPES.items()}
    assert dict(rig.target(COLUMNS, "t")) == wanted | {"many": "text", "spans": "text"}
    assert str(caught.value).count("the target defines otherwise") == len(own)
    rig.target("".join(re.findall(r"Run: (.*;)", str(caught.value))))
    rig.check()
