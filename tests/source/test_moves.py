"""After an upgrade, a restore or a lost slot, only what differs from the log is copied."""

import contextlib
import itertools
import logging
from datetime import timedelta

import pytest

from airflow_provider_pglogical import PgLogical, PgOutput, Table
from airflow_provider_pglogical.log import bases
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.source.snapshot import proof
from airflow_provider_pglogical.steps import maintain, setup, sync, verify
from airflow_provider_pglogical.steps.check import check
from dev import moves, tools
from dev.postgres import Server
from tests.sinks.test_types import BINARY_TOO, TEXT_ONLY, USER_TYPES, fill
from tests.support.dying import dying_at
from tests.support.leaks import files_with
from tests.support.logs import assert_base_equal
from tests.support.modes import Reconciled, kinds

VARIANTS = ("mirror", "metadata", "soft", "history")
# `same` has numbers that a restore gives to other columns, and a default that it writes out.
TABLES = """
    CREATE TABLE same (id int PRIMARY KEY, gone int, a int, b int); INSERT INTO same VALUES (1, 0, 2, 3), (2, 0, 4, 5);
    CREATE TABLE late (id int PRIMARY KEY, gone int, v text); ALTER TABLE late DROP gone;
    CREATE TABLE updated (id int PRIMARY KEY, gone int, v text); ALTER TABLE updated DROP gone;
    CREATE TABLE deleted (id int PRIMARY KEY, v text);
    INSERT INTO late VALUES (1, 'a'), (2, 'b'); INSERT INTO updated TABLE late; INSERT INTO deleted TABLE late;
    CREATE TABLE parted (id int PRIMARY KEY, v text) PARTITION BY LIST (id);
    CREATE TABLE parted_1 PARTITION OF parted FOR VALUES IN (1); CREATE TABLE parted_2 PARTITION OF parted DEFAULT;
    INSERT INTO parted VALUES (1, 'a'), (2, 'b'), (3, 'c');
"""
BEFORE = "ALTER TABLE same DROP gone, ADD c int DEFAULT 7; UPDATE same SET a = 6 WHERE id = 2"
UNAPPLIED = (
    "TRUNCATE late; INSERT INTO late VALUES (1, 'c'), (3, 'd'); UPDATE late SET id = 4 WHERE id = 3"
)
BEHIND_OUR_BACK = """
    UPDATE updated SET v = 'x' WHERE id = 1; DELETE FROM deleted WHERE id = 2; UPDATE parted SET v = 'x' WHERE id = 1;
"""
AFTER = "UPDATE same SET b = 8 WHERE id = 1; DELETE FROM late WHERE id = 1; DELETE FROM parted WHERE id = 3"
NAMES = ("same", "late", "updated", "deleted", "parted")


@pytest.fixture(scope="module")
def elsewhere():
    with Server(tools.pglogical_bin(), shared_preload_libraries="pglogical") as server:
        yield server


def switch(rig, server):
    rig.server = server
    rig.uris = {"source": server.uri(rig.name), "target": server.uri(f"{rig.name}_target")}


def restore(rig, server):
    lose_slot(rig)
    for (database,) in rig.query(
        "SELECT datname FROM pg_database WHERE datname IN (%s, %s)", rig.name, f"{rig.name}_target"
    ):
        moves.restore(rig.server, server, database)
    switch(rig, server)


def lose_slot(rig):
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}')")


def recover(rig):
    """As the trigger form does. Return the rows that were copied of each table."""
    setup.recover(rig.bound)
    report = rig.snapshot("*")
    assert not report.failures
    return {name.removeprefix("public."): rows for name, rows in report.rows.items()}


class Sinks(Reconciled):
    """Every mode."""

    def __init__(self, make_rig, kind, **options):
        super().__init__(make_rig, kind, **options)
        changelog = self.sink("changelog", mode="changelog")
        self.rig.configure(sinks=[changelog, *map(self.sink, VARIANTS)])

    def stored(self, table):
        """Its rows in each mode, and where they lie."""
        rows = [
            sorted(str(sorted(row.items())) for row in self.rows(variant, table))
            for variant in VARIANTS
        ]
        if self.kind == "postgres":
            names = [table, f"metadata.{table}", f"soft.{table}", f"{table}_history"]
            return rows, [self.rig.target(f"SELECT xmin, ctid FROM {name}") for name in names]
        return rows, sorted(self.rig.folder.glob(f"*/*/{table}*/**/*.parquet"))

    def with_gaps(self, *tables):
        changelogs = {name: self.read("public", f"{name}_changes") for name in tables}
        return {
            n for n, rows in changelogs.items() if any(r["_cdc_operation"] == "gap" for r in rows)
        }

    def assert_equal(self):
        """By the oracle for the mirror, and by `verify` for the other modes."""
        sinks = self.rig.pipeline.sinks
        assert verify.findings(verify.verify(self.rig.bound)) == {}
        self.rig.configure(sinks=[self.sink("mirror")])
        self.rig.assert_equal()
        self.rig.configure(sinks=sinks)


def move_with_changes_behind_our_back(sinks, move, caplog):
    rig = sinks.rig
    rig.sync(TABLES)
    rig.sync(BEFORE)
    rig.capture(UNAPPLIED)
    rig.sql(BEHIND_OUR_BACK)
    move()
    same = sinks.stored("same")
    assert recover(rig) == {"same": 0, "late": 0, "updated": 2, "deleted": 1, "parted": 1}
    assert "Writes may resume" in caplog.text
    applied = sync.sync(rig.bound)

    assert sinks.stored("same") == same
    for variant in VARIANTS:
        for table in (applied[variant].tables[f"public.{name}"] for name in ("same", "late")):
            assert (table.reason, table.gaps) == (None, [])
        parted = applied[variant].tables["public.parted"]
        assert (parted.loaded, parted.rewritten) == (False, 1 + (variant == "history"))
    assert sinks.with_gaps(*NAMES) == {"updated", "deleted", "parted"}
    rig.sync(AFTER)
    sinks.assert_equal()
    assert sinks.show("history", "same", "id", "gone", "a", "b") == [
        "1 0 2 3",
        "1 - 2 8",
        "2 0 4 5",
        "2 - 6 5",
    ]
    assert sinks.show("history", "late", "id", "v") == ["1 a", "1 c", "2 b", "3 d", "4 d"]
    assert sinks.show("soft", "deleted", "id", "_cdc_deleted") == ["1 false", "2 true"]


@kinds("delta", "iceberg", "postgres", "iceberg-sql")
def test_a_dump_and_a_restore(make_rig, elsewhere, kind, caplog):
    sinks = Sinks(make_rig, kind)
    move_with_changes_behind_our_back(sinks, lambda: restore(sinks.rig, elsewhere), caplog)


@pytest.mark.slow
def test_a_lost_slot(make_rig, caplog):
    sinks = Sinks(make_rig, "postgres", plugin=PgLogical())
    move_with_changes_behind_our_back(sinks, lambda: lose_slot(sinks.rig), caplog)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["iceberg", "postgres"])
def test_pg_upgrade_from_17_to_18(make_rig, kind, caplog):
    with Server(tools.postgres_bin(17)) as old, contextlib.ExitStack() as later:
        sinks = Sinks(make_rig, kind, server=old)

        def upgrade():
            moves.upgrade(old, new := Server(tools.postgres_bin(18)))
            switch(sinks.rig, later.enter_context(new))

        move_with_changes_behind_our_back(sinks, upgrade, caplog)
        assert check(sinks.rig.bound) == []


@pytest.mark.parametrize(
    "plugin",
    [
        PgOutput(),
        PgOutput(binary=True),
        pytest.param(PgLogical(binary=True), marks=pytest.mark.slow),
    ],
    ids=["text", "binary", "pglogical"],
)
def test_an_unchanged_table_is_equal_in_every_type(make_rig, elsewhere, plugin):
    rig, types = (
        make_rig(sinks=[], plugin=plugin),
        BINARY_TOO | ({} if plugin.binary else TEXT_ONLY),
    )
    columns = ", ".join(f"c{index} {kind}" for index, kind in enumerate(types))
    rig.sql(f"{USER_TYPES} CREATE TABLE t (id serial PRIMARY KEY, {columns});")
    fill(rig, types)
    rig.sync("""CREATE TABLE "A ""%s"" b" ("é %" text PRIMARY KEY, hash text, published text)""")
    fill(rig, types)
    rig.sync(
        """INSERT INTO "A ""%s"" b" SELECT chr(n), 'a' || chr(n) FROM generate_series(1, 300) n"""
    )
    assert rig.log.head().agreement.binary == plugin.binary
    restore(rig, elsewhere)
    assert set(recover(rig).values()) == {0}


@pytest.mark.parametrize("encoding", ["WIN1252", pytest.param("SQL_ASCII", marks=pytest.mark.slow)])
def test_an_unchanged_table_is_equal_in_other_encodings(make_rig, encoding):
    rig, insert = make_rig(sinks=[], encoding=encoding), "INSERT INTO t VALUES (chr({}), chr(160));"
    rig.sync(f"CREATE TABLE t (k text PRIMARY KEY, v text); {insert.format(128)}")
    rig.sync(insert.format(233))
    lose_slot(rig)
    assert recover(rig) == {"t": 0}


ALIKE = {  # a table's rows before the gap, and after it
    "null_or_empty": ("(NULL, 'a')", "('', 'a')"),
    "boundary": ("('a,b', 'c')", "('a', 'b,c')"),
    "quotes": ("""('a","b', 'c')""", """('a', 'b","c')"""),
    "swapped_columns": ("('a', 'b')", "('b', 'a')"),
    "swapped_values": ("('a', 'b'), ('c', 'd')", "('a', 'd'), ('c', 'b')"),
    "pairs": ("('a', 'a'), ('a', 'a')", "('b', 'b'), ('b', 'b')"),
    "copies": ("('a', 'a'), ('a', 'a'), ('b', 'b')", "('a', 'a'), ('b', 'b'), ('b', 'b')"),
    "spaces": ("('a', 'b')", "('a ', 'b')"),
}


def test_rows_that_only_look_alike_are_copied(make_rig):
    rig = make_rig(sinks=[])
    create = "CREATE TABLE {0} (a text, b text); ALTER TABLE {0} REPLICA IDENTITY FULL; INSERT INTO {0} VALUES {1};"
    rig.sync(
        "".join(create.format(name, rows) for name, (rows, _) in ALIKE.items())
        + "".join(create.format(name, ALIKE["copies"][0]) for name in ("same", "renamed", "wider"))
    )
    lose_slot(rig)
    rig.sql(
        "".join(
            f"DELETE FROM {n}; INSERT INTO {n} VALUES {rows};" for n, (_, rows) in ALIKE.items()
        )
    )
    rig.sql("ALTER TABLE renamed RENAME a TO c; ALTER TABLE wider ADD c text")
    assert [name for name, rows in recover(rig).items() if not rows] == ["same"]
    for name in ("same", *ALIKE):
        assert_base_equal(rig, name)


def test_options_are_honoured_and_the_hash_key_stays_away_from_the_server(make_rig, elsewhere):
    tables = [
        Table("hashed", hash_columns=["mail", "id"]),
        Table("rehashed", hash_columns=["mail"]),
        Table("excluded", exclude_columns=["mail"]),
        Table("filtered", where="id > 1"),
        Table("events", append_only=True),
        Table("archived", append_only=True),
    ]
    rig = make_rig(sinks=["delta"], tables=tables, hash_conn_id="key")
    rig.hash_key = "THE KEY"
    create = "CREATE TABLE {0} (gone int, id int PRIMARY KEY, mail text, n int); ALTER TABLE {0} DROP gone;"
    insert = "INSERT INTO {0} VALUES ({1}, '{2}', 0);"
    names = [each.name for each in tables]
    mail = {name: "SECRET" if name in names[:3] else "open" for name in names}
    rig.sync("".join(create.format(n) + insert.format(n, 1, mail[n]) for n in names))
    rig.sync("".join(insert.format(n, 2, mail[n]) for n in names))
    restore(rig, elsewhere)
    rig.sql(f"""
        ALTER DATABASE {rig.name} SET log_statement = 'all';
        UPDATE rehashed SET mail = 'SECRET 2' WHERE id = 1; UPDATE excluded SET mail = 'SECRET 2';
        UPDATE filtered SET n = 1 WHERE id = 1; DELETE FROM archived WHERE id = 1;
    """)
    assert {name for name, rows in recover(rig).items() if rows} == {"rehashed", "archived"}
    report = rig.sync("INSERT INTO events VALUES (3)")
    assert {name for name, each in report.items() if each.reason} == {
        "public.rehashed",
        "public.archived",
    }
    assert [len(rig.rows(name)) for name in names] == [2, 2, 2, 1, 3, 2]
    assert verify.findings(verify.verify(rig.bound)) == {}
    said = (elsewhere.folder / "log").read_text(errors="replace")
    assert "sha256(" in said and "THE KEY" not in said and b"THE KEY".hex() not in said
    assert files_with(rig.folder, "SECRET") == []


def test_a_changelog_gets_a_gap_where_changes_may_have_undone_one_another(make_rig):
    names = ("quiet", "outbox", "emptied", "reverted")
    sinks = Reconciled(make_rig, "postgres", retention=timedelta(microseconds=1))
    rig = sinks.rig
    rig.configure(sinks=[sinks.sink("history"), sinks.sink("changelog", mode="changelog")])
    rig.sync("".join(f"CREATE TABLE {name} (id int PRIMARY KEY, n int);" for name in names))
    rig.sync(
        "INSERT INTO quiet VALUES (1, 1); UPDATE quiet SET n = 2; INSERT INTO reverted TABLE quiet"
    )
    assert rig.log.floor()
    rig.configure(retention=timedelta(days=1))
    rig.sync("UPDATE quiet SET n = 3")
    lose_slot(rig)
    rig.sql("""
        INSERT INTO outbox VALUES (1); DELETE FROM outbox; INSERT INTO emptied VALUES (1); TRUNCATE emptied;
        UPDATE reverted SET n = 0; UPDATE reverted SET n = 2;
    """)
    setup.recover(rig.bound)
    rig.capture()
    assert len(rig.apply().waiting) == 4  # for the verdict
    applied = sync.resnapshot(rig.bound)
    assert Sinks.with_gaps(sinks, *names) == set(names[1:])
    assert {n for n in names if applied["history"].tables[f"public.{n}"].gaps} == set(names[1:])
    assert not any(each.reason for each in applied["history"].tables.values())


def test_a_table_that_is_named_is_made_right_with_or_without_a_gap(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.sync(TABLES)
    for gap in (True, False):
        rig.tamper("UPDATE same SET a = -1")
        if gap:
            lose_slot(rig)
        tables = sync.resnapshot(rig.bound, ["same"])["postgres"].tables
        assert [name for name, each in tables.items() if each.loaded] == ["public.same"]
        rig.assert_equal()
    rig.tamper("UPDATE late SET v = 'damaged'")
    sync.resnapshot(rig.bound)
    rig.assert_equal()


def test_writes_may_resume_as_soon_as_that_is_said(make_rig, elsewhere, monkeypatch):
    rig = make_rig(sinks=["postgres"])
    rig.sync(TABLES + BEFORE)
    rig.target("ALTER TABLE same ADD note text; UPDATE same SET note = id")
    restore(rig, elsewhere)
    resume = AFTER + "; UPDATE same SET id = 9 WHERE id = 2"

    def said(record):
        return record.msg.startswith("Writes may resume") and rig.sql(resume)

    monkeypatch.setattr(logging.getLogger(proof.__name__), "filters", [said])
    tables = sync.resnapshot(rig.bound)["postgres"].tables
    assert (tables["public.same"].updates, {each.reason for each in tables.values()}) == (2, {None})
    assert rig.target("SELECT id, note FROM same ORDER BY id") == [(1, "1"), (9, "2")]
    rig.target("ALTER TABLE same DROP note")
    rig.assert_equal()


def test_what_the_log_cannot_give_is_copied_and_a_sink_that_is_late_goes_on(make_rig):
    rig = make_rig(sinks=["postgres"])
    rig.sync(TABLES)
    rig.capture(BEFORE + "; ALTER TABLE parted DETACH PARTITION parted_1; DROP TABLE parted_1")
    rig.log.store.delete(bases.newest(rig.log)["public.deleted"].files)
    lose_slot(rig)
    assert {name for name, rows in recover(rig).items() if rows} == {"deleted"}
    rig.capture(AFTER)
    lose_slot(rig)  # again, before the sink has crossed the first gap
    assert set(recover(rig).values()) == {0}
    maintain.maintain(rig.bound)
    rig.check()


@kinds("postgres", "iceberg", "delta")
def test_of_a_mirror_only_the_rows_that_differ_in_some_partitions_are_written(make_rig, kind):
    rig = make_rig(sinks=[kind])
    rig.sync("""
        CREATE TABLE t (day int, v text) PARTITION BY LIST (day);
        CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2);
        CREATE TABLE t3 PARTITION OF t FOR VALUES IN (3);
        ALTER TABLE t1 REPLICA IDENTITY FULL; ALTER TABLE t2 REPLICA IDENTITY FULL; ALTER TABLE t3 REPLICA IDENTITY FULL;
        INSERT INTO t SELECT day, 'twice' FROM generate_series(1, 3) day, generate_series(1, 2);
    """)
    for script, copied, written in [
        ("INSERT INTO t VALUES (3, 'twice')", 3, 1),
        ("DROP TABLE t1", 0, 2),
    ]:
        lose_slot(rig)
        rig.sql(script)
        assert recover(rig) == {"t": copied}
        report = rig.check()["public.t"]
        assert (report.loaded, report.rewritten) == (False, written)


@pytest.mark.slow
def test_a_kill_at_any_point(make_rig):
    """From the point on, nothing more is written to the log, as if the process were gone."""
    sinks = Sinks(make_rig, "postgres")
    rig = sinks.rig
    rig.configure(sinks=rig.pipeline.sinks[:2], tables=["same", "updated"])
    rig.sync(TABLES)
    for point in itertools.count():
        rig.capture(f"UPDATE same SET a = {point} WHERE id = 1")
        lose_slot(rig)
        rig.sql(f"UPDATE updated SET v = {point}")
        kept = rig.target("SELECT xmin, ctid FROM same WHERE id = 2")
        with dying_at(point, (Store, "_write"), (Store, "delete")):
            sync.resnapshot(rig.bound)
            break
        sync.resnapshot(rig.bound)
        assert rig.target("SELECT xmin, ctid FROM same WHERE id = 2") == kept, point
        assert sinks.with_gaps("same") == set(), point
        for table in ("same", "updated"):
            assert sorted(rig.target(f"TABLE {table}")) == sorted(rig.query(f"TABLE {table}"))
    assert point > 20
