"""Random histories on a real server, with window and range edges anywhere."""

import contextlib
import itertools
import random
from dataclasses import replace

import psycopg
import pytest

from airflow_provider_pglogical import PgOutput, Table
from airflow_provider_pglogical.kernel import work
from airflow_provider_pglogical.protocol.lsn import LSN

pytestmark = pytest.mark.no_spark
TABLES = {
    "plain": "(id int PRIMARY KEY, k int NOT NULL, n int, big text, d date[])",
    "pair": "(id int, k int, n int, big text, d date[], PRIMARY KEY (k, id))",
    "whole": "(id int PRIMARY KEY, k int NOT NULL, n int, big text, d date[])",
    "keyless": "(id int, k int, n int, big text, d date[])",
    "zoned": "(id int, k int, n int, big text, d date[], zone text DEFAULT 'a', PRIMARY KEY (id, zone))",
    "parted": "(id int PRIMARY KEY, k int, n int, big text, d date[]) PARTITION BY RANGE (id)",
}
SET_UP = """
    ALTER TABLE whole REPLICA IDENTITY FULL; ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE low PARTITION OF parted FOR VALUES FROM (MINVALUE) TO (6);
    CREATE TABLE high (d date[], big text, n int, k int, id int NOT NULL);
    ALTER TABLE high ALTER big SET STORAGE EXTERNAL, ALTER d SET STORAGE EXTERNAL;
    ALTER TABLE parted ATTACH PARTITION high DEFAULT;
    ALTER TABLE plain ADD until0 date[]; ALTER TABLE plain ALTER until0 SET STORAGE EXTERNAL;
    ALTER TABLE keyless ADD until0 date;
    INSERT INTO plain (id, k, until0) VALUES (50, 0, array_fill('infinity'::date, ARRAY[700]));
    INSERT INTO keyless (id, until0) SELECT 50, 'infinity' FROM generate_series(1, 9);
"""
EXTRA = "xyz"
EXTRAS = f"""SELECT attname, atttypid::regtype::text FROM pg_attribute
             WHERE attrelid = %s::regclass AND attname ~ '^[{EXTRA}]$' ORDER BY 1"""
ZONES = ["a", "b", ""]


class History:
    def __init__(self, seed):
        self.chance, self.serial = random.Random(seed), itertools.count()
        self.partitions = itertools.count(100, 100)

    def statement(self, table, extras):
        """One that can fail only on a constraint. `extras` are its extra columns' types."""
        pick, number = self.chance.choice, next(self.serial)
        a, b = self.chance.randrange(12), self.chance.randrange(12)
        free = [name for name in EXTRA if name not in extras]
        numbers = [name for name, kind in extras.items() if kind != "date"]
        big = pick(["NULL", "'small'", f"repeat('{number} ', 1500)"])
        days = pick(
            ["NULL", "'{2020-01-01}'", f"array_fill('infinity'::date, ARRAY[{700 + number}])"]
        )
        data = [
            f"INSERT INTO {table} (id, k, n, big, d) VALUES ({a}, {b % 2}, 0, {big}, {days})",
            f"INSERT INTO {table} (id, k, n, big) VALUES ({a}, 0, 0, {big}), ({b}, 0, 0, {big})",
            f"UPDATE {table} SET n = {number} WHERE id BETWEEN {a} AND {b}",
            f"UPDATE {table} SET big = {big}, d = {days} WHERE id = {a}",
            f"UPDATE {table} SET id = {b} WHERE id = {a}",
            f"UPDATE {table} SET id = -1 WHERE id = {a}; UPDATE {table} SET id = {a} WHERE id = {b};"
            f"UPDATE {table} SET id = {b} WHERE id = -1",
            *(f"UPDATE {table} SET {name} = {number} WHERE id <= {a}" for name in numbers),
            f"DELETE FROM {table} WHERE (tableoid, ctid) IN"
            f" (SELECT tableoid, ctid FROM {table} WHERE id = {a} LIMIT 1)",
        ]
        if table == "zoned":
            data.append(f"UPDATE zoned SET zone = '{pick(ZONES)}' WHERE id = {a}")
        kinds = ("int", f"int DEFAULT {number}", "date DEFAULT 'infinity'")
        mild = [
            *(f"ALTER TABLE {table} ADD {name} {pick(kinds)}" for name in free),
            *(f"ALTER TABLE {table} DROP {name}" for name in extras),
            *(f"ALTER TABLE {table} RENAME {old} TO {new}" for old in extras for new in free),
        ]
        harsh = [
            f"TRUNCATE {table}",
            f"TRUNCATE {pick([table, 'low'])}",
            *(f"ALTER TABLE {table} ALTER {name} TYPE bigint USING {name} + 1" for name in numbers),
            *(
                f"ALTER TABLE {table} ADD {name} int DEFAULT (random() * 9)::int"
                for name in free[:1]
            ),
        ]
        return pick(self.chance.choices([data, mild, harsh], [100, 4, 0.7])[0])

    def upheaval(self):
        """Each of these needs a change to the same rows in its window, which chance seldom gives."""
        low = next(self.partitions)
        old, new = f"until{low - 100}", f"until{low}"
        renames = "".join(
            f"ALTER TABLE {table} RENAME {old} TO {new}; UPDATE {table} SET n = {low} WHERE ctid = (SELECT min(ctid) FROM {table} WHERE id = 50);"
            for table in ("plain", "keyless")
        )
        return f"""
            {renames}
            CREATE UNLOGGED TABLE from{low} PARTITION OF parted FOR VALUES FROM ({low}) TO ({low + 100});
            INSERT INTO parted (id) VALUES ({low}); ALTER TABLE from{low} SET LOGGED;
        """

    def transaction(self, connection):
        with connection.transaction(force_rollback=self.chance.random() < 0.1):
            for _ in range(self.chance.randint(1, 8)):
                table = self.chance.choice(list(TABLES))
                statement = self.statement(
                    table, dict(connection.execute(EXTRAS, [table]).fetchall())
                )
                # A statement that cannot run is a savepoint that is rolled back.
                with (
                    contextlib.suppress(psycopg.IntegrityError),
                    connection.transaction(force_rollback=self.chance.random() < 0.1),
                ):
                    connection.execute(statement)


@pytest.mark.parametrize(
    ("seed", "steps"), [(1, 2), *(pytest.param(n, 4, marks=pytest.mark.slow) for n in range(2, 7))]
)
def test_the_sinks_equal_the_source(make_rig, monkeypatch, seed, steps):
    history = History(seed)
    chance = history.chance
    plugin, transport = PgOutput(streaming=seed % 2 == 0), chance.choice(["sql", "stream"])
    sinks = ["postgres", "iceberg", *["delta"] * (seed in (2, 3))]
    tables = ["public.*", Table("zoned", partition_by=["zone"])]
    rig = make_rig(sinks=sinks, tables=tables, plugin=plugin, transport=transport)
    for name, columns in TABLES.items():
        external = "ALTER big SET STORAGE EXTERNAL, ALTER d SET STORAGE EXTERNAL"
        rig.sql(f"CREATE TABLE {name} {columns}; ALTER TABLE {name} {external}")
    rig.start(f"{SET_UP} ALTER DATABASE {rig.name} SET logical_decoding_work_mem = '64kB';")
    with rig.connect(prepare_threshold=None) as connection:
        for step in range(steps):
            # One task and many, and each Iceberg writer, carry on from the other.
            monkeypatch.setattr(work, "ONE_TASK_BYTES", -1 if (seed + step) % 2 else 1 << 26)
            writer = "spark" if seed > 1 and chance.random() < 0.4 else "arrow"
            postgres, iceberg, *others = rig.pipeline.sinks
            rig.configure(sinks=[postgres, replace(iceberg, writer=writer), *others])
            start = rig.log.head().end.lsn
            for _ in range(40):
                history.transaction(connection)
                if chance.random() < 0.1:
                    edge = LSN(chance.randint(rig.log.head().end.lsn, rig.lsn()))
                    rig.capture(end_lsn=edge, max_changes=chance.choice([5, 50, None]))
            if step % 2:
                connection.execute(history.upheaval())
                rig.apply(end=LSN(chance.randint(start, rig.log.head().end.lsn)))
            rig.check()
