"""A hash or an exclusion follows its table through DDL, and a misspelt one holds tables up."""

import pytest

from airflow_provider_pglogical import PgLogical, PglogicalError, PgOutput, PostgresSink, Table
from airflow_provider_pglogical.steps import setup
from airflow_provider_pglogical.steps.check import check
from tests.sinks.test_table_options import digest
from tests.support.leaks import files_with, tables_with
from tests.support.modes import Reconciled

OPTIONS = {"hash_columns": ["mail"], "exclude_columns": ["ssn"]}
COLUMNS = "(id int PRIMARY KEY, mail text DEFAULT 'SECRET', ssn text DEFAULT 'SECRET')"
PLUGINS = pytest.mark.parametrize("plugin", [PgOutput(), PgLogical()], ids=lambda each: each.kind)


def waiting(rig, script=""):
    """Run the source's steps, and return why each table waits."""
    rig.sql(script)
    setup.create(rig.bound)
    rig.capture()
    rig.snapshot()
    assert files_with(rig.folder, "SECRET") == []
    tables = rig.log.head().definitions.values()
    return {e.name.removeprefix("public."): why for e in tables if (why := e.problem or e.misfit)}


def columns(rig, name):
    table = rig.log.head().definitions[f"public.{name}"]
    return [column.name + "#" * column.hashed for column in table.mirrored]


@PLUGINS
def test_a_table_that_would_lose_a_protection_waits_for_an_entry(make_rig, plugin):
    entries = ["public.*", "taken", *(Table(n, **OPTIONS) for n in ("a", "b", "c", "p", "parent"))]
    rig = make_rig(sinks=[], plugin=plugin, tables=entries, hash_conn_id="key")
    rig.sql("".join(f"CREATE TABLE {name} {COLUMNS};" for name in ("a", "b", "c", "parent")))
    assert not waiting(rig, f"""
        CREATE SCHEMA away; CREATE TABLE taken (id int PRIMARY KEY);
        CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent);
        CREATE TABLE p {COLUMNS} PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
        INSERT INTO a VALUES (1); INSERT INTO b VALUES (1); INSERT INTO c VALUES (1);
        INSERT INTO p VALUES (1); INSERT INTO child VALUES (1);
    """)  # fmt: skip
    found = waiting(rig, """
        ALTER TABLE a RENAME TO a_old; INSERT INTO a_old VALUES (2);
        DROP TABLE taken CASCADE; ALTER TABLE b RENAME TO taken; ALTER TABLE taken RENAME mail TO m;
        ALTER TABLE c SET SCHEMA away; INSERT INTO away.c VALUES (2);
        ALTER TABLE p DETACH PARTITION p1; ALTER TABLE p1 RENAME ssn TO s;
        CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2); INSERT INTO p VALUES (2); ALTER TABLE p DETACH PARTITION p2;
        ALTER TABLE child NO INHERIT parent; INSERT INTO child VALUES (2);
    """)  # fmt: skip
    assert found.keys() == {"a_old", "taken", "p1", "p2", "child"}
    assert "Table('public.p1', exclude_columns=['s'], hash_columns=['mail'])" in found["p1"]
    assert "remove those options again after one run" in found["taken"]

    rig.configure(tables=["public.*", "taken", Table("p", **OPTIONS)])  # the old names are gone
    found = waiting(rig, "ALTER TABLE away.c SET SCHEMA public")
    assert found.keys() == {"a_old", "taken", "p1", "p2", "child", "c"}

    own = [Table(name, **OPTIONS) for name in ("p", "a_old", "p2", "child")]
    taken = Table("taken", hash_columns=["m"], exclude_columns=["ssn"])
    rig.configure(tables=["public.*", taken, *own], exclude_tables=["p1", "c", "parent"])
    assert not waiting(rig)
    assert columns(rig, "a_old") == ["id", "mail#"]

    rig.configure(tables=["public.*", "taken", *own], exclude_tables=["p1", "parent"])
    rig.sql("UPDATE taken SET m = '', ssn = ''")
    assert waiting(rig).keys() == {"c"}
    rig.configure(tables=[*rig.pipeline.tables, "c"])
    rig.sync()
    assert columns(rig, "c") == ["id", "mail", "ssn"]


def test_a_protected_table_that_becomes_a_partition_holds_its_root_up(make_rig):
    rig = make_rig(sinks=[], tables=["p", Table("t", **OPTIONS)], hash_conn_id="key")
    waiting(
        rig,
        f"CREATE TABLE p {COLUMNS} PARTITION BY LIST (id); CREATE TABLE t {COLUMNS}; INSERT INTO t VALUES (1)",
    )
    found = waiting(rig, "ALTER TABLE p ATTACH PARTITION t DEFAULT; INSERT INTO p VALUES (2)")
    assert "It may hold the rows of public.t" in found["p"]


def test_partitions_that_no_capture_saw_are_recognised(make_rig):
    def detached(name, number):
        return f"""
            CREATE TABLE {name} PARTITION OF p FOR VALUES IN ({number}); INSERT INTO p VALUES ({number});
            ALTER TABLE p DETACH PARTITION {name};
        """

    rig = make_rig(sinks=[], tables=["public.*", Table("p", **OPTIONS)], hash_conn_id="key")
    rig.sql(
        f"CREATE TABLE p {COLUMNS} PARTITION BY LIST (id); CREATE TABLE alike {COLUMNS}; {detached('old', 1)}"
    )
    with pytest.raises(PglogicalError, match=r"^public\.old: It may hold the rows of public\.p"):
        rig.sync()
    rig.configure(exclude_tables=["old"])
    assert not waiting(rig)
    renames = "ALTER TABLE new RENAME ssn TO a; ALTER TABLE new RENAME mail TO b;"
    found = waiting(
        rig, f"{detached('new', 2)} {renames} CREATE TABLE staged (LIKE p INCLUDING ALL)"
    )
    assert found.keys() == {"new", "staged"}
    assert found == waiting(rig, """
        CREATE TABLE q (id int PRIMARY KEY, n int) PARTITION BY LIST (id);
        CREATE TABLE q1 PARTITION OF q DEFAULT; ALTER TABLE q DETACH PARTITION q1;
    """)  # fmt: skip
    assert "exclude_columns=['a'], hash_columns=['b']" in found["new"]


def test_a_table_that_is_rotated_twice_and_an_excluded_tables_partition(make_rig):
    tables = ["public.*", "sales.*", Table("t", **OPTIONS)]
    rig = make_rig(sinks=[], tables=tables, exclude_tables=["p", "sales_2.*"], hash_conn_id="key")
    assert not waiting(rig, f"""
        CREATE TABLE t {COLUMNS}; CREATE TABLE p (id int PRIMARY KEY, pay text) PARTITION BY LIST (id);
        CREATE SCHEMA sales; CREATE SCHEMA sales_2; CREATE TABLE sales.u (id int PRIMARY KEY);
    """)  # fmt: skip
    rotate = "INSERT INTO t VALUES (1); ALTER TABLE t RENAME TO {}; CREATE TABLE t " + COLUMNS + ";"
    detach = "CREATE TABLE p1 PARTITION OF p DEFAULT; INSERT INTO p VALUES (1, 'SECRET'); ALTER TABLE p DETACH PARTITION p1"
    assert waiting(rig, rotate.format("t1") + rotate.format("t2") + detach).keys() == {
        "t1",
        "t2",
        "p1",
    }


def test_an_older_declaration_that_is_restored_after_renames_gives_nothing_up(make_rig):
    def declare(table, column, excluded):
        entries = [Table(table, **OPTIONS), Table("public.*", exclude_columns=column)]
        rig.configure(tables=entries, exclude_tables=[excluded])

    rig = make_rig(sinks=[], hash_conn_id="key")
    declare("a", ["pin"], "c")
    waiting(rig, f"""
        CREATE TABLE a {COLUMNS}; CREATE TABLE b (id int PRIMARY KEY, pin text DEFAULT 'SECRET'); CREATE TABLE c {COLUMNS};
        INSERT INTO a VALUES (1); INSERT INTO b VALUES (1); INSERT INTO c VALUES (1);
    """)  # fmt: skip
    declare("x", ["pin", "code"], "z")
    assert not waiting(
        rig,
        "ALTER TABLE a RENAME TO x; ALTER TABLE b RENAME pin TO code; ALTER TABLE c RENAME TO z",
    )
    declare("a", ["pin"], "c")
    assert waiting(rig).keys() == {"x", "b", "z"}


def test_two_protected_columns_swap_their_names(make_rig):
    rig = make_rig(sinks=[], tables=[Table("t", **OPTIONS)], hash_conn_id="key")
    waiting(rig, f"CREATE TABLE t {COLUMNS}; INSERT INTO t VALUES (1)")
    swap = "ALTER TABLE t RENAME ssn TO x; ALTER TABLE t RENAME mail TO ssn; ALTER TABLE t RENAME x TO mail"
    assert "'ssn' is now called 'mail'" in waiting(rig, swap)["t"]
    rig.configure(tables=[Table("t", hash_columns=["ssn"], exclude_columns=["mail"])])
    assert not waiting(rig)
    assert columns(rig, "t") == ["id", "ssn#"]


def test_under_pglogical_changes_go_by_their_table_and_not_its_name(make_rig):
    rig = make_rig(sinks=[], plugin=PgLogical(), tables=[Table("a", **OPTIONS)], hash_conn_id="key")
    waiting(rig, f"CREATE TABLE a {COLUMNS}")
    rig.configure(tables=["a", Table("b", **OPTIONS)])
    assert not waiting(
        rig,
        "INSERT INTO a VALUES (1); ALTER TABLE a RENAME TO b; CREATE TABLE a (id int PRIMARY KEY)",
    )


def test_a_name_that_only_the_stream_shows_protects_its_column(make_rig):
    rig = make_rig(sinks=[], tables=[Table("public.*", exclude_columns=["ssn"])])
    waiting(
        rig, "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id int PRIMARY KEY, ssn text)"
    )
    found = waiting(
        rig,
        "ALTER TABLE t ADD ssn text; INSERT INTO t VALUES (1, 'SECRET'); ALTER TABLE t RENAME ssn TO s",
    )
    assert "The excluded column 'ssn' is now called 's'" in found["t"]


def test_a_sink_keeps_its_own_protection_through_a_rename(make_rig):
    def sink(*names):
        own = [Table(name, **OPTIONS) for name in names]
        return PostgresSink(conn_id="target", tables=["public.*", *own])

    rig = make_rig(sinks=["postgres"], hash_conn_id="key")
    rig.configure(sinks=[sink("t")])
    rig.sync(f"CREATE TABLE t {COLUMNS}; INSERT INTO t VALUES (1)")
    with pytest.raises(PglogicalError, match=r"rows of public\.t.*in the tables of sink postgres"):
        rig.sync("ALTER TABLE t RENAME TO u")
    rig.configure(sinks=[sink("u")])
    rig.sync()
    assert rig.target("TABLE u") == [(1, digest("SECRET"))]
    with rig.server.connect(f"{rig.name}_target") as target:
        assert tables_with(target, "SECRET") == []


@pytest.mark.parametrize(
    ("entry", "held"),
    [
        (Table("public.*", exclude_columns=["SSN"]), {"people"}),
        (Table("public.*", hash_columns=["mial"]), {"people"}),
        (Table("public.*", exclude_columns=["social_security"]), {"people", "other"}),
        (Table("people", exclude_columns=["social_security"]), {"people"}),
        (Table("peple", exclude_columns=["ssn"]), {"people"}),
        (Table("humans", exclude_columns=["ssn"]), {"people"}),
        (Table('"Peop"*', hash_columns=["ssn"]), {"people"}),
    ],
    ids=lambda each: f"{each.name} {each.protections}" if isinstance(each, Table) else "",
)
def test_new_tables_that_a_misspelt_protection_may_mean_wait(make_rig, entry, held):
    rig = make_rig(sinks=[], hash_conn_id="key")
    waiting(rig, "CREATE TABLE old (id int PRIMARY KEY)")
    rig.configure(tables=[entry] if entry.name == "public.*" else ["public.*", entry])
    tables = f"CREATE TABLE people {COLUMNS}; INSERT INTO people VALUES (1); CREATE TABLE other (id int PRIMARY KEY)"
    assert waiting(rig, tables).keys() == held
    assert any("public.people: " in problem for problem in check(rig.bound))
    rig.configure(tables=["public.*", Table("people", **OPTIONS)])
    assert not waiting(rig)


def test_a_column_that_differs_only_in_spelling_waits_though_other_tables_match(make_rig):
    rig = make_rig(sinks=[], tables=[Table("public.*", exclude_columns=["card_no"])])
    waiting(
        rig,
        "CREATE TABLE a (id int PRIMARY KEY, card_no text); CREATE TABLE b (id int PRIMARY KEY, cart_no text)",
    )
    found = waiting(
        rig, """ALTER TABLE b ADD "cardNo" text DEFAULT 'SECRET'; INSERT INTO b VALUES (1)"""
    )
    assert "names 'card_no', and this table has 'cardNo'. Add that spelling." in found["b"]
    rig.configure(tables=[Table("public.*", exclude_columns=["card_no", "cardNo"])])
    assert not waiting(rig)


def test_a_misspelt_or_outrun_entry_of_exclude_tables_keeps_its_table_out(make_rig):
    rig = make_rig(sinks=[], tables=["*.*"], exclude_tables=["public.Salaries"])
    rig.sql(f"""
        CREATE TABLE "Salaries" {COLUMNS}; INSERT INTO "Salaries" VALUES (1); CREATE TABLE t (id int PRIMARY KEY);
        CREATE SCHEMA hr; CREATE TABLE t_tmp (id int PRIMARY KEY); CREATE TABLE t_old (id int PRIMARY KEY);
    """)
    with pytest.raises(
        PglogicalError, match=r'^public\."Salaries": exclude_tables has public\.Salaries'
    ):
        setup.create(rig.bound)
    right = ['"Salaries"', "*_tmp", "t_old"]
    rig.configure(exclude_tables=right)
    assert not waiting(rig)

    for typo in ("salary", "wages", "pubic.salaries"):
        rig.configure(exclude_tables=[typo, *right[1:]])
        assert waiting(rig).keys() == {'"Salaries"'}
    rig.configure(exclude_tables=right)
    found = waiting(
        rig, 'ALTER TABLE "Salaries" RENAME TO pay; ALTER TABLE t_tmp RENAME TO u; DROP TABLE t_old'
    )
    assert found.keys() == {"pay"}
    assert 'It holds the rows of public."Salaries"' in found["pay"]
    rig.configure(tables=["*.*", "pay"])
    rig.sync()
    assert columns(rig, "pay") == ["id", "mail", "ssn"]


def test_a_typo_costs_a_history_no_version_and_shows_no_value(make_rig):
    right = Table("t", **OPTIONS)
    sinks = Reconciled(make_rig, "postgres", "history", tables=[right], hash_conn_id="key")
    rig = sinks.rig
    rig.sync(
        f"CREATE TABLE t {COLUMNS}; ALTER TABLE t ADD n int, REPLICA IDENTITY FULL; INSERT INTO t (id, n) VALUES (1, 0)"
    )
    typos = [
        [Table("t", hash_columns=["mail"], exclude_columns=["snn"])],
        [Table("t", hash_columns=["address"], exclude_columns=["ssn"])],
        [Table("t", hash_columns=["mail"], exclude_columns=["ssn", "whatever"])],
        ["public.*", Table("tt", **OPTIONS)],
    ]
    for tables in typos:
        rig.configure(tables=tables)
        with pytest.raises(PglogicalError, match="the log keeps its changes, and its sinks wait"):
            rig.sync("UPDATE t SET n = n + 1")
    rig.configure(tables=[right])
    assert rig.sync("UPDATE t SET n = n + 1")["public.t"].reason is None
    assert sinks.show("history", "t", "n", "mail") == [f"{n} {digest('SECRET')}" for n in range(6)]
    assert files_with(rig.folder, "SECRET") == []
