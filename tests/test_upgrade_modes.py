"""An earlier release fills every sink in every mode that it has, and dies within a snapshot."""

import contextlib
import hmac
from collections import Counter
from dataclasses import replace

import pytest

from airflow_provider_pglogical import Table
from airflow_provider_pglogical.steps import verify
from tests.support import leaks
from tests.support.modes import Reconciled
from tests.test_upgrade import EVERY_RELEASE, Upgrade

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
VARIANTS = {
    "0.1.0": ["mirror", "changelog"],
    "0.2.0": ["mirror", "changelog", "metadata", "soft", "history"],
}
PEOPLE = """
    CREATE TABLE people (id int PRIMARY KEY, email text, city text);
    INSERT INTO people VALUES (1, 'secret1', 'Graz'), (2, 'secret2', 'Oslo'), (3, 'secret3', 'Bern');
"""
APPLIED = "UPDATE people SET city = 'Linz' WHERE id = 1; DELETE FROM people WHERE id = 2"
UNAPPLIED = "UPDATE people SET city = 'Wien' WHERE id = 1; DELETE FROM people WHERE id = 3"
IN_THE_SLOT = "INSERT INTO people VALUES (4, 'secret4', 'Rome')"
LARGE_ROWS = 20_000
LARGE = f"""
    CREATE TABLE large (id int PRIMARY KEY, email text);
    INSERT INTO large SELECT n, 'secret' || n FROM generate_series(1, {LARGE_ROWS}) n; ANALYZE large;
"""
# In the pipeline's file. Release 1 records no block ranges, so it dies at the data file that
# follows its capture's.
DYING = """
import itertools, os, sys
files = itertools.count(1)

def die(event, arguments):
    if event in ("os.rename", "os.link") and "/log/{}/" in str(arguments[1]) and next(files) > {}:
        os._exit(9)
sys.addaudithook(die)
"""
SMALL_RANGES = "from airflow_provider_pglogical.postgres import copy; copy.RANGE_BYTES = 64 << 10"
DEATHS = {"0.1.0": DYING.format("data", 1), "0.2.0": DYING.format("snapshots", 8) + SMALL_RANGES}


def declared(sink):
    """With no argument that the release lacks."""
    plain = type(sink)(**{key: getattr(sink, key) for key in _place(sink)})
    keys = [*_place(sink), "name", "mode", "metadata", "deletes", "namespace"]
    own = (k for k in keys if k in _place(sink) or getattr(sink, k) != getattr(plain, k))
    return f"{type(sink).__name__}({', '.join(f'{k}={getattr(sink, k)!r}' for k in own)})"


def _place(sink):
    return ["warehouse"] if hasattr(sink, "warehouse") else ["conn_id"]


def rows_read(rig):
    rig.rows_read()
    query = "SELECT relname, seq_tup_read + coalesce(idx_tup_fetch, 0) FROM pg_stat_user_tables"
    return Counter(dict(rig.query(query)))


@EVERY_RELEASE
@pytest.mark.parametrize("kind", ["iceberg", "delta", "postgres"])
def test_every_row_and_version_carries_on(make_rig, kind, release, tmp_path):
    hashes = release != "0.1.0"
    tables, variants = Reconciled(make_rig, kind, "mirror"), VARIANTS[release]
    rig, own = tables.rig, {"changelog": {"mode": "changelog"}}
    sinks = [tables.sink(each, **own.get(each, {})) for each in variants]
    if kind != "postgres":
        sinks = [replace(sink, warehouse=f"file://{sink.warehouse}") for sink in sinks]
    protection = {"tables": [Table("public.*", hash_columns=["email"])], "hash_conn_id": "key"}
    rig.configure(log_uri=f"file://{rig.folder}/log", sinks=sinks, **protection if hashes else {})

    selection = 'Table("public.*", hash_columns=["email"])' if hashes else '"public.*"'
    upgrade, more = Upgrade(rig, release, selection), 'hash_conn_id="key"' * hashes
    upgrade.old["AIRFLOW_HOME"] = str(tmp_path / "airflow")  # apart from what is searched
    upgrade.old["AIRFLOW_CONN_KEY"] = '{"conn_type": "generic", "password": "a key"}'
    with contextlib.chdir(rig.folder):
        for script in (PEOPLE, APPLIED):
            rig.sql(script)
            upgrade.run(upgrade.old, sinks=", ".join(map(declared, sinks)), more=more)
        rig.sql(f"{UNAPPLIED}; {LARGE}")
        upgrade.run(upgrade.old, sinks="", more=more, after=DEATHS[release], status=9)
    rig.sql(IN_THE_SLOT)

    before = rows_read(rig)
    rig.sync()
    read = rows_read(rig) - before
    assert read.keys() == {"large"}
    assert read["large"] < LARGE_ROWS if hashes else read["large"] == LARGE_ROWS
    assert not verify.findings(verify.verify(rig.bound))

    def stored(email):
        return hmac.new(b"a key", email.encode(), "sha256").hexdigest() if hashes else email

    present = [f"1 Wien {stored('secret1')}", f"4 Rome {stored('secret4')}"]
    assert tables.show("mirror", "people", "id", "city", "email") == present
    large = {row["email"] for row in tables.rows("mirror", "large")}
    assert large == {stored(f"secret{n}") for n in range(1, LARGE_ROWS + 1)}
    changes = Counter(row["_cdc_operation"] for row in tables.read("public", "people_changes"))
    assert changes == {"update": 2, "delete": 2, "insert": 1}
    if hashes:
        assert tables.show("metadata", "people", "id", "_cdc_operation") == ["1 update", "4 insert"]
        deleted = ["1 Wien false", "2 Oslo true", "3 Bern true", "4 Rome false"]
        assert tables.show("soft", "people", "id", "city", "_cdc_deleted") == deleted
        versions = ["1 Graz update", "1 Linz update", "1 Wien -", "2 Oslo delete", "3 Bern delete"]
        assert tables.show("history", "people", "id", "city", "_cdc_ended_by") == [
            *versions,
            "4 Rome -",
        ]
        assert leaks.files_with(rig.folder, "secret") == []
