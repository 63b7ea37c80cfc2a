"""`money` is worth what the source's `lc_monetary` says, and is printed as the source prints it."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pytest

from airflow_provider_pglogical import IcebergSink, PgLogical, PgOutput, Table
from airflow_provider_pglogical.kernel.values import money
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.source import catalog
from airflow_provider_pglogical.steps import verify
from dev import tools
from dev.postgres import Server
from tests.support.modes import Reconciled

pytestmark = pytest.mark.slow

LOCALES = ["ja_JP", "de_DE", "ar_KW", "fr_CA", "de_CH"]


@pytest.fixture(scope="module")
def abroad():
    """A server that has these locales."""
    tools.ensure_locale_sources()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        Path(folder).chmod(0o755)  # the server may run as another user
        for name in LOCALES:
            command = ["localedef", "-i", name, "-f", "UTF-8", f"{folder}/{name}.UTF-8"]
            subprocess.run(command, check=True, timeout=120)
        patch.setenv("LOCPATH", f"{folder}:/usr/lib/locale")
        with Server(tools.pglogical_bin(), shared_preload_libraries="pglogical") as server:
            patch.undo()
            yield server


def set_locale(rig, name):
    rig.sql(f"ALTER DATABASE {rig.name} SET lc_monetary = '{name}.UTF-8'")


def printed(rig, query):
    with rig.connect() as connection:
        connection.execute("RESET lc_monetary")
        return connection.execute(query).fetchall()


@pytest.mark.parametrize("name", LOCALES)
def test_amounts_and_texts_are_the_sources(make_rig, abroad, name):
    rig = make_rig(abroad)
    set_locale(rig, name)
    rig.sql("""
        SET lc_monetary = 'C';
        CREATE TABLE t AS SELECT n::money m, ARRAY[[n::money, NULL], [0::money, '-1234.56']] a
        FROM unnest('{0,0.05,-0.05,12.34,-1234567.89,92233720368547758.07,-92233720368547758.08}'::numeric[]) n
    """)
    with rig.bound.source.connect() as connection:
        currency = catalog.currency(connection)
        rows = connection.execute("SELECT m::text, a::text FROM public.t").fetchall()
    for index, (value, kind) in enumerate([("m", "numeric"), ("a", "numeric[]")]):
        logged = arrays.pack([row[index].encode() for row in rows])
        for convert, cast in [(money.printed, "text"), (money.amounts, f"{kind}::text")]:
            texts = convert(logged, currency)
            wanted = printed(rig, f"SELECT {value}::{cast} FROM t")
            assert [(text.decode(),) for text in texts.to_pylist()] == wanted
            assert money.as_logged(texts, currency) == logged


@pytest.mark.parametrize(
    "plugin", [PgOutput(binary=True), PgLogical(binary=True)], ids=["pgoutput", "pglogical"]
)
def test_yen_by_snapshot_and_by_stream(make_rig, abroad, plugin):
    types = {"n": "decimal(19,2)", "list": "array<bigint>"}
    rig = make_rig(abroad, plugin=plugin, tables=[Table("t", column_types=types)])
    (lake,) = rig.pipeline.sinks
    rig.configure(sinks=[IcebergSink(warehouse=lake.warehouse, name="log", mode="changelog"), lake])
    set_locale(rig, "ja_JP")
    insert = "RESET lc_monetary; INSERT INTO t VALUES ({}, 1234, -1234, ARRAY[1234::money]);"
    rig.sync(
        "CREATE TABLE t (id int PRIMARY KEY, m money, n money, list money[]);" + insert.format(1)
    )
    rig.sync(insert.format(2))
    row = {"m": "￥1,234", "n": -1234, "list": [1234], "_cdc_rescued": None}
    assert rig.rows("t").drop_columns("id").to_pylist() == [row, row]
    (change,) = rig.rows("t_changes")["_cdc_new"].to_pylist()
    assert dict(change)["m"] == "￥1,234"


def test_stored_rows_follow_another_currency_without_a_version(make_rig, abroad):
    tables = [Table("t", column_types={"n": "decimal(20,4)"})]
    sinks = Reconciled(partial(make_rig, abroad), "iceberg", "history", "mirror", tables=tables)
    rig = sinks.rig
    rig.sync("""
        CREATE TABLE t (id int PRIMARY KEY, m money, n money);
        INSERT INTO t VALUES (1, 12.34, 12.34), (2, -0.05, -0.05);
    """)
    rig.sync("DELETE FROM t WHERE id = 2")
    set_locale(rig, "ja_JP")
    rig.sync()
    ((minus_five,),) = printed(rig, "SELECT (-5)::money::text")
    rows = ["1 ￥1,234 1234.0000", f"2 {minus_five} -5.0000"]
    assert sinks.show("history", "t", "id", "m", "n") == rows
    assert sinks.show("mirror", "t", "id", "m", "n") == rows[:1]
    assert not verify.findings(verify.verify(rig.bound))
