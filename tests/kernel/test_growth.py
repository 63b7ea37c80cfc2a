"""A task holds a bounded part of the values, however many rows have them."""

from collections import Counter

import pyarrow as pa
import pytest

from airflow_provider_pglogical.kernel.edit import StoredRows
from airflow_provider_pglogical.kernel.inputs import Role, Stream
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.log.store import Store
from tests.kernel.source import UNCHANGED, Source
from tests.kernel.test_model import Table

LARGE, UPDATES = "x" * 100_000, 4000


@pytest.mark.parametrize(("mode", "rows"), [("mirror", 1), ("soft", 1), ("history", UPDATES + 1)])
def test_a_large_unchanged_value_is_fetched_only_for_the_rows_that_are_written(
    tmp_path, mode, rows
):
    source = Source(0, Store(str(tmp_path)), keyed=True)
    source.chunk_sizes = [1000]
    table = Table(source, mode, typed=True)
    source.send(b"I", None, ("1", LARGE, None, None))
    table.apply([Stream(Role.CHANGES, source.window()[0])], [])
    for number in range(UPDATES):
        source.lsn += 1
        source.send(b"U", None, ("1", UNCHANGED, f"{1000 + number}-01-01", None))
    seen, before = Counter(), pa.total_allocated_bytes()

    def stage(edits):
        for edit in (each for each in edits if each.add):
            assert edit.add[1].unique().to_pylist() == [LARGE]
            seen["rows"] += len(edit.add)
            seen["bytes"] = max(seen["bytes"], pa.total_allocated_bytes() - before)

    merge = table.merge([Stream(Role.CHANGES, source.window()[0])], [])
    merge.run(table.sink.stored_rows(), stage, InProcess(), spread=False)
    assert seen["rows"] == rows
    assert seen["bytes"] < min(3 * rows * len(LARGE) + (4 << 20), 64 << 20)


def test_the_stored_values_of_many_keys_pass_through_one_task_a_batch_at_a_time(tmp_path):
    source = Source(0, Store(str(tmp_path)), keyed=True)
    source.chunk_sizes = [1000]
    table, keys = Table(source, "mirror", typed=True), range(3000)
    for key in keys:
        source.send(b"U", None, (str(key), UNCHANGED, None, None))
    seen, before = Counter(), pa.total_allocated_bytes()

    def stored_rows():
        for start in keys[::100]:
            own = pa.array(keys[start : start + 100], pa.int32())
            yield pa.record_batch({"c1": own, "b": pa.repeat(LARGE, len(own))})

    def stage(edits):
        for edit in (each for each in edits if each.add):
            seen["rows"] += edit.add[1].to_pylist().count(LARGE)
            seen["bytes"] = max(seen["bytes"], pa.total_allocated_bytes() - before)

    merge = table.merge([Stream(Role.CHANGES, source.window()[0])], [])
    merge.run(StoredRows(lambda _: [stored_rows], 0, 0), stage, InProcess(), spread=False)
    assert seen["rows"] == len(keys)
    assert seen["bytes"] < len(keys) * len(LARGE) // 4
