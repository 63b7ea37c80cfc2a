"""Random histories over drifting tenants in two databases, with kills, into the same tables."""

import contextlib
import itertools
import random

import psycopg
import pytest

from airflow_provider_pglogical.log.store import Store
from tests.support import killing
from tests.support.dying import Killed
from tests.support.tenants import Shards
from tests.test_kills import was_killed

pytestmark = pytest.mark.no_spark
WIDENINGS = ["smallint", "int", "numeric(12,2)", "bigint", "numeric(22,3)"]
EXTRA = "xyz"


class History:
    """Of one database. Each tenant has `orders` with a key, and `visits` without one."""

    def __init__(self, rig, chance):
        self.rig, self.chance, self.serial, self.tenants = rig, chance, itertools.count(1), []

    def new_tenant(self):
        name, pick = f"tenant_{next(self.serial)}", self.chance.choice
        columns = [f"id {pick(['int', 'bigint'])} NOT NULL", f"n {pick(WIDENINGS)}", "big text"]
        columns += [
            f"state {name}.state DEFAULT 'new'",
            *(f"{e} int" for e in pick(["", "x", "zy"])),
        ]
        self.chance.shuffle(columns)
        parted = self.chance.random() < 0.3
        self.tenants.append(name)
        return f"""
            CREATE SCHEMA {name}; CREATE TYPE {name}.state AS ENUM ('new', 'paid');
            CREATE TABLE {name}.orders ({", ".join(columns)}, PRIMARY KEY (id))
                {"PARTITION BY RANGE (id)" * parted};
            ALTER TABLE {name}.orders ALTER big SET STORAGE EXTERNAL;
            {f"CREATE TABLE {name}.low PARTITION OF {name}.orders FOR VALUES FROM (0) TO (4);" * parted}
            {f"CREATE TABLE {name}.high PARTITION OF {name}.orders DEFAULT;" * parted}
            CREATE TABLE {name}.visits (id int, n {pick(WIDENINGS)});
            ALTER TABLE {name}.visits REPLICA IDENTITY FULL;
            INSERT INTO {name}.orders (id, n, big) SELECT n, n, repeat('{name}', 400 * (n % 2))
                FROM generate_series(0, 6, 3) n;
            INSERT INTO {name}.visits SELECT n % 2, 1 FROM generate_series(1, 4) n;
        """

    def statement(self):
        pick, number, roll = self.chance.choice, next(self.serial), self.chance.random()
        if roll < 0.04 or len(self.tenants) < 2:
            return self.new_tenant()
        name = pick(self.tenants)
        if roll < 0.07:
            self.tenants.remove(name)
            if roll < 0.055:
                return f"DROP SCHEMA {name} CASCADE"
            self.tenants.append(f"tenant_{number}")
            return f"ALTER SCHEMA {name} RENAME TO tenant_{number}"
        table, a, b = (
            f"{name}.{pick(['orders', 'orders', 'visits'])}",
            *self.chance.sample(range(8), 2),
        )
        if roll < 0.25:
            return pick(
                [
                    f"ALTER TABLE {table} ADD {pick(EXTRA)} int {pick(['', f'DEFAULT {number}'])}",
                    f"ALTER TABLE {table} DROP {pick(EXTRA)}",
                    f"ALTER TABLE {table} RENAME {pick(EXTRA)} TO {pick(EXTRA)}",
                    f"ALTER TABLE {table} ALTER n TYPE {pick(WIDENINGS)}",
                    f"TRUNCATE {table}",
                    f"TRUNCATE {name}.low",
                ]
            )
        return pick(
            [
                f"INSERT INTO {table} (id, n) VALUES ({a}, {number})",
                f"UPDATE {table} SET n = {number}.25 WHERE id <= {a}",
                f"UPDATE {table} SET {pick(EXTRA)} = {number} WHERE id >= {a}",
                f"UPDATE {table} SET big = repeat('{number} ', 1500), state = 'paid' WHERE id = {a}",
                f"UPDATE {table} SET id = {b} WHERE id = {a}",
                f"DELETE FROM {table} WHERE (tableoid, ctid) IN "
                f"(SELECT tableoid, ctid FROM {table} WHERE id >= {a} LIMIT 1)",
            ]
        )

    def go_on(self, count):
        with self.rig.connect() as source:
            for _ in range(count):
                with contextlib.suppress(psycopg.IntegrityError, psycopg.ProgrammingError):
                    source.execute(self.statement())


def interrupted(rig, point):
    """Apply, until some moment around a write. As after a kill, no later write takes place."""
    points, write = itertools.count(), Store._write

    def mortal(*arguments, **options):
        if next(points) >= point:
            raise Killed
        result = write(*arguments, **options)
        if next(points) >= point:
            raise Killed
        return result

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(Store, "_write", mortal)
        rig.apply()


def killed(rig, point):
    was_killed(killing.apply_here, rig, point)


def run(make_rig, kind, variants, seed, rounds, stop):
    chance, shards = random.Random(seed), Shards(make_rig, kind, variants, count=2)
    histories = [History(rig, chance) for rig in shards.rigs]
    for each in histories:
        if "history" in variants:  # which takes no table without a key
            sinks = [shards.first.sink("history", tables=["tenant_*.orders"])]
            others = [sink for sink in each.rig.pipeline.sinks if sink.name != "history"]
            each.rig.configure(sinks=sinks + others)
        each.rig.start(each.new_tenant() + each.new_tenant())
    for _ in range(rounds):
        for each in chance.sample(histories, 2):
            each.go_on(20)
            each.rig.capture()
            each.rig.snapshot()
            stop(each.rig, chance.randrange(4, 30 * len(variants)))
            each.go_on(5)
        for rig in shards.rigs:
            rig.sync()
        shards.assert_equal("orders")
        shards.variants = [each for each in variants if each != "history"]
        shards.assert_equal("visits")
        shards.variants = variants


@pytest.mark.parametrize(
    ("kind", "variant"), [("iceberg", "history"), ("delta", "soft"), ("postgres", "mirror")]
)
def test_a_merged_table_is_the_union_of_its_sources(make_rig, kind, variant):
    run(make_rig, kind, [variant], seed=kind, rounds=2, stop=interrupted)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [interrupted, killed])
@pytest.mark.parametrize("kind", ["iceberg", "delta", "postgres"])
def test_so_is_it_in_every_mode_after_a_longer_history(make_rig, kind, stop):
    variants = ["mirror", "metadata", "soft", "history", "changelog"]
    run(make_rig, kind, variants, seed=f"{kind} {stop.__name__}", rounds=4, stop=stop)
