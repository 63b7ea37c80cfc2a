"""Compare the soak's sinks with its source. Nothing here uses the product."""

import hashlib
import tempfile
from collections import defaultdict
from itertools import pairwise, zip_longest
from pathlib import Path

import pyarrow.compute as pc

from tests.soak import lakes
from tests.support import leaks, modes, oracle, tenants

# One of each shape: large values, partitions, erasures, a small one, and no key.
IN_DELTA = ["documents", "events", "people", "pgbench_tellers", "pgbench_history"]
WITH_HISTORY = ["documents", "events", "people"]


def assert_equal(rig, tables):
    with rig.connect() as source, rig.server.connect(f"{rig.name}_target") as target:
        for table in tables:
            oracle.assert_postgres_equal(source, target, ("public", table))
            for lake in lakes.among(rig, "arrow", "sql", *["delta"] * (table in IN_DELTA)):
                for where in [None, *_filters(source, table)]:
                    rows = lakes.rows(rig, lake, f"public/{table}", where=where)
                    oracle.assert_lake_equal(source, rows, ("public", table), where=where or "true")
        for table in WITH_HISTORY:
            names = [*oracle.columns(source, ("public", table)), "_cdc_rescued"]
            oracle.assert_lake_equal(
                source, _current(rig, f"public/{table}").select(names), ("public", table)
            )
        history = lakes.rows(rig, "history", "public/documents_history")
        _assert_every_state_is_a_version(source, history)
        _assert_merged(rig, source, target)
        assert not target.execute("SELECT FROM pg_tables WHERE tablename ~ '^staging'").fetchall()


def assert_erased(rig, addresses):
    """No byte of them is in the bucket, in a lake's files of that table, or in the target's files."""
    with tempfile.TemporaryDirectory() as copy, rig.server.connect(f"{rig.name}_target") as target:
        for prefix in ("log", "delta/public/people") if addresses else ():
            lakes.download(rig, prefix, Path(copy))
        for address in addresses:
            assert leaks.relations_with(target, address) == [], address
            for folder in [Path(copy), *rig.folder.glob("*/public/people*")]:
                assert leaks.files_with(folder, address) == [], (address, folder)


def _filters(source, table):
    """On the first and the last integer column, at the values of some row."""
    found = source.execute(f"SELECT * FROM {table} ORDER BY random() LIMIT 1")
    for row in found.fetchall():
        cells = zip(found.description, row, strict=True)
        numbers = [(column.name, value) for column, value in cells if isinstance(value, int)]
        yield "{} = {}".format(*numbers[0])
        yield "{} > {}".format(*numbers[-1])


def _current(rig, table):
    versions = lakes.rows(rig, "history", f"{table}_history")
    return versions.filter(pc.field("_cdc_valid_to").is_null())


def _assert_merged(rig, source, target):
    def bag(rows):
        texts = ({k: None if v is None else str(v) for k, v in row.items()} for row in rows)
        return tenants.bag(texts)

    own = {
        name: bag(
            {"_cdc_pipeline": rig.name, "_cdc_schema": name} | row
            for row in modes.text_rows(source, name, "orders")
        )
        for (name,) in source.execute("SELECT name FROM tenants").fetchall()
    }
    union = sum(own.values(), bag([]))
    assert bag(modes.text_rows(target, "saas", "orders")) == union
    assert bag(_current(rig, "saas/orders").to_pylist()) == union
    for lake in lakes.among(rig, "arrow", "sql", "delta"):
        assert bag(lakes.rows(rig, lake, "saas/orders").to_pylist()) == union, lake
        for name, wanted in own.items():
            rows = lakes.rows(rig, lake, "saas/orders", where=f"_cdc_schema = '{name}'")
            assert bag(rows.to_pylist()) == wanted, (lake, name)


def _assert_every_state_is_a_version(source, history):
    states, versions = defaultdict(list), defaultdict(list)
    for key, *state in source.execute("SELECT id, n, body FROM document_states ORDER BY number"):
        states[key].append(state)
    for version in history.sort_by("_cdc_commit_lsn").to_pylist():
        versions[version["id"]].append(version)
    assert versions.keys() == states.keys()
    for key, own in versions.items():
        changed = [
            own[0],
            *(new for old, new in pairwise(own) if not _only_extra_differs(old, new)),
        ]
        found = [[each["n"], hashlib.md5(each["body"].encode()).hexdigest()] for each in changed]
        for number, (version, state) in enumerate(zip_longest(found, states[key]), 1):
            assert version == state, f"Version {number} of document {key} is {version}, not {state}"
        assert all(
            one["_cdc_valid_to"] == next_one["_cdc_valid_from"] for one, next_one in pairwise(own)
        ), key


def _only_extra_differs(old, new):
    """A column that was dropped and added again changes the rows, and no state records that."""
    differing = {name for name in new if not name.startswith("_cdc") and old[name] != new[name]}
    return new["_cdc_operation"] == "snapshot" and {n.split("_")[0] for n in differing} == {"extra"}
