"""Patterns in `tables` and `exclude_tables`."""

import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput, Table
from airflow_provider_pglogical.config.names import TableName, TablePattern
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.steps.check import check

PLUGINS = pytest.mark.parametrize("plugin", [PgOutput(), PgLogical()], ids=lambda each: each.kind)


@pytest.mark.parametrize(
    ("text", "matching", "others"),
    [
        ("Tenant_*.ORDERS", ["tenant_.orders", 'tenant_7.orders', '"tenant_.\n".orders'], ["tenant.orders", "tenant_7.orders2"]),
        ("*_tmp", ["a_tmp", "_tmp"], ["s.a_tmp", "a_tmp2", "atmp"]),
        ("public . *2024*", ["y2024", '"2024_01"'], ["y2025"]),
        ('"T "*."*"', ['"T 1"."*"'], ['"T 1".a', '"t 1"."*"']),
        ('s.*"a""*.b"', ['s."xa""*.b"'], ['s."xa""*xb"', 's."xa""x.b"']),
        ("*.*", ["a.b", "pgx.b"], ["pg_catalog.pg_class", "pg_temp_3.t", "information_schema.t", "pglogical.queue", "_cdc.t"]),
        ("pglogical.*", ["pglogical.queue"], []),
    ],
)  # fmt: skip
def test_what_a_pattern_matches(text, matching, others):
    pattern = TablePattern.parse(text)
    assert [n for n in matching + others if pattern.matches(TableName.parse(n))] == matching
    assert TablePattern.parse(str(pattern)) == pattern
    assert Table(text).is_pattern


@pytest.mark.parametrize(
    "text", ["", ".", "a.", ".a", "*", "a b", "1a", "a.1*", 'a"b"', '""', "t_%.a", "a.b_.*", "a.b?"]
)
def test_what_is_no_pattern(text):
    with pytest.raises(PglogicalError, match=r"not a table name.*with \* for any characters"):
        Table(text)


def test_the_narrowest_entry_wins_and_otherwise_the_first():
    def winner(name, *entries, excluded=()):
        options = Selection(tuple(map(Table, entries)), excluded).options(TableName.parse(name))
        return options and options.name

    assert winner("a_log", "*.*", "public.*", "*_log", "a_log") == "a_log"
    assert winner("a_log", "*.*", "public.*", "*_log", "*log") == "*_log"
    assert winner("a_log", "public.*", "*.a_log") == "public.*"
    assert winner("a_log", "*.a_log", "public.*") == "*.a_log"
    assert winner("a_log", "a_log", excluded=("*.*_log",)) is None
    assert not Table('public."*"').is_pattern


def test_renaming_by_a_pattern():
    def renamed(pattern, to, name):
        return str(Table(pattern, rename_to=to).target(TableName.parse(name)))

    assert renamed("billing.*", "raw.*", 'billing."A\\1"') == 'raw."A\\1"'
    assert renamed("tenant_*.*", "raw.*_*", "tenant_7.orders") == 'raw."7_orders"'
    assert renamed("*_*", "*.*", "a_b_c") == "a.b_c"
    with pytest.raises(PglogicalError, match="same number of"):
        Table("tenant_*.orders", rename_to="raw.orders")
    with pytest.raises(PglogicalError, match=r"leaves public\.orders without a name"):
        renamed("orders*", "raw.*", "orders")


@PLUGINS
def test_tables_join_by_pattern_and_keep_their_secrets(make_rig, plugin):
    def tables(*excluded):
        orders = Table("tenant_*.orders", rename_to="raw.orders_*")
        return [orders, Table("*.*", exclude_columns=excluded)]

    def tenant(n, more):
        return f"CREATE SCHEMA tenant_{n}; CREATE TABLE tenant_{n}.orders (id int PRIMARY KEY{more}); INSERT INTO tenant_{n}.orders VALUES ({n});"

    secret = ", card text DEFAULT 'secret'"
    rig = make_rig(sinks=["postgres"], plugin=plugin, tables=tables("card"))
    rig.configure(exclude_tables=["*.*_tmp"])
    rig.sync(tenant(1, secret) + tenant(2, "") + "CREATE TABLE a_tmp (keyless int)")
    rig.sync(tenant(3, secret) + "INSERT INTO tenant_1.orders VALUES (4)")
    copied = "TABLE raw.orders_1 UNION ALL TABLE raw.orders_2 UNION ALL TABLE raw.orders_3"
    assert sorted(rig.target(copied)) == [(1,), (2,), (3,), (4,)]

    with pytest.raises(PglogicalError, match="excluded column 'card' is now called 'pan'") as e:
        rig.sync(
            "ALTER TABLE tenant_1.orders RENAME card TO pan; INSERT INTO tenant_1.orders VALUES (5);"
            "ALTER TABLE tenant_3.orders RENAME card TO pan; ALTER SCHEMA tenant_3 RENAME TO tenant_6"
        )
    assert "tenant_1.orders" in str(e.value)
    assert "tenant_6.orders" in str(e.value)
    rig.configure(tables=tables("card", "pan"))
    rig.sync()
    assert not any(b"secret" in rig.log.store.get(path) for path in rig.files())
    rig.sync(
        f"ALTER TABLE tenant_2.orders ADD {secret[1:]}; INSERT INTO tenant_2.orders VALUES (7)"
    )
    assert sorted(rig.target(copied.replace("_3", "_6"))) == [(n,) for n in (1, 2, 3, 4, 5, 7)]


def test_check_names_the_patterns_that_do_nothing(make_rig):
    rig = make_rig(sinks=[])
    rig.sql("CREATE SCHEMA empty; CREATE TABLE t (id int PRIMARY KEY, email text)")
    rig.configure(
        tables=[Table("t*", exclude_columns=["emial"]), "empty.*", "tennant_*.orders", "no.a*"],
        exclude_tables=["*_tmp", "pubic.*_tmp", "*.secrets"],
    )
    schema, held, column, pattern, *exclusions = [p for p in check(rig.bound) if "Spark" not in p]
    assert held.startswith("public.t: ")
    assert schema.startswith("no.a*: There is no such schema")
    assert "'emial', which none of its tables has. The nearest that is copied is email." in column
    assert "tennant_*.orders, which selects no table" in pattern
    assert [each.split()[2] for each in exclusions] == ["pubic.*_tmp,", "*.secrets,"]
