"""Random changes to tables with keys of several columns, in one task and spread over many."""

import random

import pytest

# Each table's key, and SQL for it from a number.
KEYS = {
    "pair": ("a text, b int", "'k' || {0} / 3, {0} % 3"),
    "listed": ("a int[], b date", "ARRAY[{0}], current_date"),
    "parted": ("a int, b numeric", "{0}, 1.0"),
}
TABLES = "".join(
    f"CREATE TABLE {name} ({key}, n int, PRIMARY KEY (a, b))"
    + (" PARTITION BY HASH (a);" if name == "parted" else ";")
    for name, (key, _) in KEYS.items()
) + "".join(
    f"CREATE TABLE p{n} PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER {n});"
    for n in (0, 1)
)


def changes(chance):
    for name, (_, key) in KEYS.items():
        for number in range(40):
            one, other = (key.format(chance.randrange(15)) for _ in "12")
            free = f"NOT EXISTS (SELECT FROM {name} WHERE (a, b) = ({other}))"
            yield chance.choice(
                [
                    f"INSERT INTO {name} VALUES ({one}, {number}) ON CONFLICT DO NOTHING;",
                    f"INSERT INTO {name} VALUES ({other}, {number}) ON CONFLICT DO NOTHING;",
                    f"UPDATE {name} SET n = {number} WHERE (a, b) = ({one});",
                    f"UPDATE {name} SET (a, b) = ({other}) WHERE (a, b) = ({one}) AND {free};",
                    f"DELETE FROM {name} WHERE (a, b) = ({one});",
                ]
            )


@pytest.mark.slow
def test_keys_of_several_columns_and_types(both, request):
    chance = random.Random(1)
    both.sync(TABLES + "".join(changes(chance)))
    for large in (False, True):
        if large:
            request.getfixturevalue("as_if_large")
        both.capture("".join(changes(chance)))
        both.check("".join(changes(chance)))


@pytest.mark.parametrize("large", [False, True])
def test_keys_that_are_new_in_a_range_need_no_delete(rig, request, large):
    if large:
        request.getfixturevalue("as_if_large")
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (0, 0)")
    rig.check("""
        INSERT INTO t SELECT generate_series(1, 9); UPDATE t SET n = 1, id = -id WHERE id > 5;
        DELETE FROM t WHERE id = 1
    """)
    assert {each.summary.operation.value for each in rig.iceberg("t").snapshots()} == {"append"}
