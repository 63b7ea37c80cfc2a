"""Compare the soak's sinks with its source. Nothing here uses the product."""

import hashlib
from collections import defaultdict
from itertools import pairwise

import pyarrow.compute as pc
from deltalake import DeltaTable

from dev.lake import iceberg_table
from tests.support import oracle

# One of each shape: large values, partitions, a small one, and no key.
IN_DELTA = ["documents", "events", "pgbench_tellers", "pgbench_history"]
WITH_HISTORY = ["documents", "events"]


def lakes(rig, *names):
    """Those that the pipeline has. Without Spark, there is no SQL writer."""
    return [sink.name for sink in rig.pipeline.sinks if sink.name in names]


def assert_equal(rig, tables):
    def iceberg(sink, table):
        return iceberg_table(rig.folder / sink / "public" / table).scan().to_arrow()

    with rig.connect() as source, rig.server.connect(f"{rig.name}_target") as target:
        for table in tables:
            oracle.assert_postgres_equal(source, target, ("public", table))
            for sink in lakes(rig, "arrow", "sql"):
                oracle.assert_lake_equal(source, iceberg(sink, table), ("public", table))
        for table in IN_DELTA:
            rows = DeltaTable(rig.folder / "delta/public" / table).to_pyarrow_table(
                engine="datafusion"
            )
            oracle.assert_lake_equal(source, rows, ("public", table))
        for table in WITH_HISTORY:
            current = iceberg("history", f"{table}_history").filter(
                pc.field("_cdc_valid_to").is_null()
            )
            names = [*oracle.columns(source, ("public", table)), "_cdc_rescued"]
            oracle.assert_lake_equal(source, current.select(names), ("public", table))
        _assert_every_state_is_a_version(source, iceberg("history", "documents_history"))
        assert not target.execute("SELECT FROM pg_tables WHERE tablename ~ '^staging'").fetchall()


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
        assert found == states[key], (
            f"Document {key} has the versions {found}, and had the states {states[key]}"
        )
        assert all(
            one["_cdc_valid_to"] == next_one["_cdc_valid_from"] for one, next_one in pairwise(own)
        ), key


def _only_extra_differs(old, new):
    """A column that was dropped and added again changes the rows, and no state records that."""
    differing = {name for name in new if not name.startswith("_cdc") and old[name] != new[name]}
    return new["_cdc_operation"] == "snapshot" and {n.split("_")[0] for n in differing} == {"extra"}
