"""The source's state after every commit, against history tables and mirrors with metadata."""

import contextlib
import itertools
import random
from collections import Counter
from datetime import timedelta

import psycopg
import pytest

from airflow_provider_pglogical.kernel import work
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.steps import maintain, verify
from tests.support.modes import Reconciled, as_of, bag, text_rows

pytestmark = pytest.mark.no_spark
NAMES = ("id", "n", "big", "day")
COLUMNS = "id int NOT NULL, n int, big text, day date"
TABLES = f"""
    CREATE TABLE plain ({COLUMNS}, PRIMARY KEY (id));
    CREATE TABLE keyless ({COLUMNS}); ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE parted ({COLUMNS}, PRIMARY KEY (id)) PARTITION BY RANGE (id);
    ALTER TABLE plain ALTER big SET STORAGE EXTERNAL; ALTER TABLE parted ALTER big SET STORAGE EXTERNAL;
    CREATE TABLE low PARTITION OF parted FOR VALUES FROM (MINVALUE) TO (4);
    CREATE TABLE high PARTITION OF parted FOR VALUES FROM (4) TO (100);
    INSERT INTO plain SELECT i, 0, repeat('first ', 900), 'infinity' FROM generate_series(1, 4) i;
    INSERT INTO parted TABLE plain; INSERT INTO keyless SELECT 1, 0 FROM plain;
"""


class Source:
    """Random transactions, and each table's rows after each of them."""

    def __init__(self, connection, chance, tables):
        self.connection, self.chance, self.tables = connection, chance, tables
        self.serial, self.states = itertools.count(1), []
        self.record()

    def record(self):
        rows = {name: text_rows(self.connection, "public", name) for name in self.tables}
        self.states.append(
            (self.connection.execute("SELECT clock_timestamp()").fetchone()[0], rows)
        )

    def statement(self):
        pick, number = self.chance.choice, next(self.serial)
        table, a, b = pick(self.tables), self.chance.randrange(8), self.chance.randrange(8)
        big = pick(["NULL", "'small'", f"repeat('{number} ', 1500)"])
        day = pick(["NULL", "'2020-01-02'", "'infinity'"])
        usual = [
            f"INSERT INTO {table} VALUES ({a}, 0, {big}, {day})",
            f"INSERT INTO {table} VALUES ({a}, 0), ({b}, 0)",
            f"UPDATE {table} SET n = {number % 3} WHERE id BETWEEN {a} AND {b}",
            f"UPDATE {table} SET big = {big}, day = {day} WHERE id = {a}",
            f"UPDATE {table} SET id = {b} WHERE id = {a}",
            f"DELETE FROM {table} WHERE id = {a} AND ctid = (SELECT min(ctid) FROM {table} WHERE id = {a})",
        ]
        return pick(usual if self.chance.random() < 0.96 else [f"TRUNCATE {table}", "TRUNCATE low"])

    def transaction(self):
        with self.connection.transaction():
            for _ in range(self.chance.randint(1, 5)):
                with contextlib.suppress(psycopg.IntegrityError), self.connection.transaction():
                    self.connection.execute(self.statement())
        self.record()

    def ever(self, table):
        """The last values of each key that a commit has shown."""
        return {row["id"]: row for _, rows in self.states for row in rows[table]}

    def removed(self, table):
        bags = [bag(rows[table], NAMES) for _, rows in self.states]
        return sum((one - other for one, other in itertools.pairwise(bags)), Counter())


def assert_history(sinks, source, table):
    versions = sinks.rows("history", table)
    for time, rows in source.states:
        assert bag(as_of(versions, time), NAMES) == bag(rows[table], NAMES), (table, time)
    # A version that no commit showed, or one that was cut in two, would be one too many.
    assert len(versions) == source.removed(table).total() + len(source.states[-1][1][table])


def assert_soft(sinks, source, table):
    rows, present = sinks.rows("soft", table), source.states[-1][1][table]
    live, deleted = (
        [row for row in rows if row["_cdc_deleted"] == flag] for flag in ("false", "true")
    )
    assert bag(live, NAMES) == bag(present, NAMES), table
    if table == "keyless":  # a TRUNCATE also deletes the rows that its transaction puts back
        assert source.removed(table) <= bag(deleted, NAMES)
        assert (
            bag(deleted, NAMES).keys() <= source.removed(table).keys() | bag(present, NAMES).keys()
        )
    else:
        assert bag(rows, NAMES) == bag(source.ever(table).values(), NAMES), table


class Reader:
    """Takes the rows that were synced since it last looked, as an incremental model does."""

    def __init__(self):
        self.rows, self.latest = {}, None

    def assert_complete(self, rows):
        new = [row for row in rows if not self.latest or row["_cdc_synced_at"] > self.latest]
        self.rows |= {row["id"]: row for row in new}
        self.latest = max((row["_cdc_synced_at"] for row in new), default=self.latest)
        assert all(self.rows[row["id"]] == row for row in rows)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        ("iceberg", 1),
        *(slow(kind, seed) for seed, kind in enumerate(["iceberg", "postgres", "delta", "iceberg-sql"], 2)),
    ],
)  # fmt: skip
def test_each_moment_is_as_the_source_had_it(make_rig, monkeypatch, kind, seed):
    tables = ["plain", "keyless", "parted"]
    chance, sinks = random.Random(seed), Reconciled(make_rig, kind, tables=tables)
    rig, keyed = sinks.rig, [name for name in tables if name != "keyless"]
    rig.configure(
        sinks=[sinks.sink("history", tables=keyed), sinks.sink("soft"), sinks.sink("metadata")]
    )
    rig.sync(TABLES)
    readers = {variant: Reader() for variant in ("soft", "metadata")}
    with rig.connect(prepare_threshold=None) as connection:
        source = Source(connection, chance, tables)
        for step in range(3) if seed > 1 else [1]:
            monkeypatch.setattr(work, "ONE_TASK_BYTES", -1 if (seed + step) % 2 else 1 << 26)
            start = rig.log.head().end.lsn
            for number in range(30):
                source.transaction()
                if chance.random() < 0.1:
                    edge = LSN(chance.randint(rig.log.head().end.lsn, rig.lsn()))
                    rig.capture(end_lsn=edge, max_changes=chance.choice([5, None]))
                if (step, number) == (1, 15):
                    assert not rig.snapshot(*tables).failures
            if step == 0:
                rig.apply(end=LSN(chance.randint(start, rig.log.head().end.lsn)))
            if step == 2:
                rig.configure(retention=timedelta(microseconds=1), compact_every=None)
                assert maintain.maintain(rig.bound).pruned_segments
            rig.sync()
            for table in tables:
                assert_soft(sinks, source, table)
                assert bag(sinks.rows("metadata", table), NAMES) == bag(
                    source.states[-1][1][table], NAMES
                )
            for table in keyed:
                assert_history(sinks, source, table)
            for variant, reader in readers.items():
                reader.assert_complete(sinks.rows(variant, "plain"))
    assert not verify.findings(verify.verify(rig.bound))
