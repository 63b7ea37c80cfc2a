"""The log stores a hashed or excluded column in clear nowhere."""

from datetime import timedelta

import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput, Table
from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.steps import inspect, maintain, verify
from tests.sinks.test_table_options import digest
from tests.support.leaks import files_with
from tests.support.modes import Reconciled

PROTECTED = Table("public.*", hash_columns=["mail", "pin"], exclude_columns=["ssn"])
COLUMNS = "(id int PRIMARY KEY, mail text, note text, ssn text, pin bigint)"
TABLES = f"""
    CREATE TABLE listed {COLUMNS};
    CREATE TABLE whole {COLUMNS}; ALTER TABLE whole REPLICA IDENTITY FULL;
    ALTER TABLE whole ALTER mail SET STORAGE EXTERNAL;
    CREATE TABLE parted {COLUMNS} PARTITION BY LIST (id);
    CREATE TABLE leaf (pin bigint, ssn text, note text, mail text, id int NOT NULL);
    ALTER TABLE parted ATTACH PARTITION leaf DEFAULT;
"""
NAMES = ("listed", "whole", "parted")
ROWS = "INSERT INTO {} VALUES (1, 'SECRET-é', 'plain', 'SECRET-1', 7007007007), (2, NULL, '', '', NULL);"
CHANGES = """
    INSERT INTO {0} VALUES (3, repeat('SECRET', 900), NULL, 'SECRET-3', 7007007007);
    UPDATE {0} SET note = 'changed' WHERE id = 3; UPDATE {0} SET id = 4 WHERE id = 1;
    DELETE FROM {0} WHERE id = 2;
"""


def each(script):
    return "".join(script.format(name) for name in NAMES)


def assert_protected(rig):
    assert files_with(rig.folder, "SECRET") == files_with(rig.folder, "7007007007") == []
    assert files_with(rig.folder, "plain")
    assert "SECRET" not in str(rig.changes())


def assert_mirrored(rig, key="a key"):
    for name in NAMES:
        rows = rig.query(f"SELECT id, mail, note, pin::text FROM {name} ORDER BY id")
        wanted = [(n, m and digest(m, key), note, p and digest(p, key)) for n, m, note, p in rows]
        assert rig.target(f"SELECT id, mail, note, pin FROM {name} ORDER BY id") == wanted


@pytest.mark.parametrize(
    ("plugin", "encoding"),
    [
        (PgOutput(binary=True), "UTF8"),
        (PgLogical(), "LATIN1"),
        pytest.param(PgOutput(), "LATIN1", marks=pytest.mark.slow),
        pytest.param(PgLogical(binary=True), "UTF8", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_bases_and_changes_are_masked_before_they_are_stored(make_rig, plugin, encoding):
    options = {"tables": [PROTECTED], "hash_conn_id": "key", "plugin": plugin}
    rig = make_rig(sinks=["postgres"], encoding=encoding, **options)
    identity = "FULL" if isinstance(plugin, PgOutput) else "DEFAULT"
    rig.start(TABLES.replace("FULL", identity) + each(ROWS))
    rig.sql(each(CHANGES))
    if isinstance(plugin, PgOutput):
        waiting = str(list(inspect.in_slot(rig.bound)))
        assert "SECRET" not in waiting and digest("7007007007") in waiting
    rig.capture()
    assert_protected(rig)
    rig.sync()
    assert_mirrored(rig)


def test_what_the_log_has_is_rewritten_when_a_column_is_protected(make_rig, caplog, monkeypatch):
    rig = make_rig(sinks=["postgres"], hash_conn_id="key")
    rig.start(TABLES + each(ROWS) + "CREATE TABLE gone (LIKE listed INCLUDING ALL)")
    rig.capture(
        each(CHANGES) + ROWS.format("gone") + "ALTER TABLE listed ADD tel text DEFAULT 'SECRET'"
    )
    rig.capture("DROP TABLE gone; ALTER TABLE whole RENAME ssn TO tax_id")
    assert files_with(rig.folder, "SECRET")
    chunk = rig.log.segment(rig.log.head().number - 1).tables["public.whole"].chunks[0]
    read_before = rig.rows_read()

    hashed = ["mail", "pin", "tel"]
    rig.configure(
        tables=[Table("public.*", hash_columns=hashed, exclude_columns=["ssn", "tax_id"])]
    )
    rig.capture()
    with monkeypatch.context() as patch:  # a task dies after one file
        put, written = Store.put, []

        def dying(store, path, data):
            written.extend([path] * path.startswith("data/"))
            assert len(written) < 2
            put(store, path, data)

        patch.setattr(Store, "put", dying)
        with pytest.raises(AssertionError):
            rig.snapshot()
    rig.snapshot()
    assert "of its files have been rewritten" in caplog.text
    assert len(data_files.read(rig.log.store, chunk.extent)) == chunk.extent.rows
    assert rig.rows_read() == read_before
    rig.sync()
    assert_protected(rig)
    assert_mirrored(rig)
    assert rig.target("SELECT DISTINCT tel FROM listed") == [(digest("SECRET"),)]

    rig.configure(retention=timedelta(microseconds=1))
    assert maintain.maintain(rig.bound).pruned_segments
    rig.apply(repair=True)
    assert_mirrored(rig)


def test_so_it_is_when_another_column_takes_a_protected_name(make_rig):
    rig = make_rig(sinks=[], tables=[Table("t", hash_columns=["mail"])], hash_conn_id="key")
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, mail text); INSERT INTO t VALUES (1, 'SECRET')")
    rig.sync("ALTER TABLE t ADD copy text; UPDATE t SET copy = mail")
    assert files_with(rig.folder, "SECRET")
    rig.sync("ALTER TABLE t DROP mail; ALTER TABLE t RENAME copy TO mail")
    assert files_with(rig.folder, "SECRET") == []


def test_a_prepared_transaction_waits_masked(make_rig):
    options = {"tables": [PROTECTED], "hash_conn_id": "key", "plugin": PgOutput(two_phase=True)}
    rig = make_rig(sinks=["postgres"], **options)
    rig.start(TABLES + each(ROWS))
    rig.capture(f"BEGIN; {each(CHANGES)} PREPARE TRANSACTION '{rig.name}'")
    assert rig.log.head().prepared
    assert_protected(rig)
    rig.capture(f"COMMIT PREPARED '{rig.name}'")
    assert rig.snapshot().rows == {}

    rig.capture(f"""
        BEGIN; CREATE TABLE new PARTITION OF parted FOR VALUES IN (9);
        INSERT INTO parted VALUES (9, 'SECRET', 'kept', 'SECRET'); PREPARE TRANSACTION '{rig.name}'
    """)
    assert_protected(rig)
    rig.sync(f"COMMIT PREPARED '{rig.name}'")
    assert_mirrored(rig)


def test_so_does_that_of_a_table_that_has_lost_its_entry(make_rig):
    options = {"tables": [Table("t", exclude_columns=["ssn"])], "plugin": PgOutput(two_phase=True)}
    rig = make_rig(sinks=[], **options)
    rig.start(f"CREATE TABLE t {COLUMNS}; CREATE PUBLICATION {rig.name} FOR ALL TABLES")
    rig.configure(tables=["public.*"])
    rig.capture("ALTER TABLE t RENAME TO u; ALTER TABLE u DROP CONSTRAINT t_pkey")
    rig.capture(
        f"BEGIN; INSERT INTO u (id, ssn) VALUES (1, 'SECRET'); PREPARE TRANSACTION '{rig.name}'"
    )
    assert rig.log.head().prepared
    assert files_with(rig.folder, "SECRET") == []


@pytest.mark.parametrize("plugin", [PgOutput(), PgLogical()], ids=lambda each: each.kind)
def test_a_look_into_the_slot_shows_no_excluded_table(make_rig, plugin):
    rig = make_rig(sinks=[], plugin=plugin)
    rig.start(f"CREATE TABLE t {COLUMNS}; CREATE TABLE pay {COLUMNS}")
    rig.configure(exclude_tables=["pay"])
    looks = [inspect.in_slot] + [inspect.in_plugin_json] * isinstance(plugin, PgLogical)
    scripts = [ROWS.format("pay"), "ALTER TABLE pay RENAME TO wages;" + CHANGES.format("wages")]
    for number, script in enumerate(scripts):
        rig.sql(f"INSERT INTO t VALUES ({number}, 'plain'); {script}")
        for shown in (str(list(look(rig.bound))) for look in looks):
            assert "plain" in shown and "SECRET" not in shown
        rig.capture()


def test_another_key_or_an_end_to_hashing_takes_a_new_base(make_rig, caplog):
    sinks = Reconciled(make_rig, "postgres", "history", hash_conn_id="key")
    rig = sinks.rig
    rig.configure(
        tables=[Table("t", hash_columns=["mail"])],
        sinks=[sinks.sink("mirror"), *rig.pipeline.sinks],
    )
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, mail text); INSERT INTO t VALUES (1, 'a')")
    rig.hash_key = "another"
    with pytest.raises(PglogicalError, match=r"t_history was hashed with another key"):
        rig.sync("UPDATE t SET mail = 'b'")
    assert "It needs a new base, since the key for hash_columns changed" in caplog.text
    assert rig.target("TABLE t") == [(1, digest("b", "another"))]

    rig.hash_key = "a key"
    rig.sync("UPDATE t SET mail = 'c'")
    assert sinks.show("history", "t", "id", "mail") == [f"1 {digest(v)}" for v in "ac"]

    rig.configure(tables=["t"], sinks=rig.pipeline.sinks[:1])
    rig.sync()
    assert "since column 'mail' was hashed before" in caplog.text
    rig.assert_equal()


@pytest.mark.parametrize("on_executors", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_large_tables_with_a_hashed_key_or_another_hashed_column(
    make_rig, monkeypatch, on_executors
):
    monkeypatch.setattr(copy, "RANGE_BYTES", 32 << 10)
    rig = make_rig(sinks=["postgres"], hash_conn_id="key")
    rig.configure(
        tables=[Table("public.*", hash_columns=["pin"])], log_uri=f"file://{rig.folder}/log"
    )
    rig.launcher.remote = on_executors
    rig.start("""
        CREATE TABLE t (pin bigint PRIMARY KEY); INSERT INTO t SELECT generate_series(7007007000, 7007009000);
        CREATE TABLE u (id serial PRIMARY KEY, pin bigint); INSERT INTO u (pin) TABLE t;
    """)
    assert bool(rig.launcher.jobs) == on_executors
    rig.sync("DELETE FROM t WHERE pin % 2 = 0")
    assert files_with(rig.folder, "700700") == []
    for query in ("SELECT pin::text FROM t", "SELECT pin::text FROM u"):
        assert {pin for (pin,) in rig.target(query)} == {digest(pin) for (pin,) in rig.query(query)}
    assert not verify.findings(verify.verify(rig.bound))
