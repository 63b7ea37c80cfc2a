"""Cases that random histories seldom or never draw."""

from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pytest

from airflow_provider_pglogical.kernel.edit import DivergedError
from airflow_provider_pglogical.kernel.inputs import Role, Stream
from airflow_provider_pglogical.kernel.key_set import KeySet
from airflow_provider_pglogical.kernel.tasks import InProcess
from airflow_provider_pglogical.log import cdc_columns as cdc
from airflow_provider_pglogical.log.store import Store
from tests.kernel.source import UNCHANGED, Source
from tests.kernel.test_model import Table

ROW = ("2", "a", None, "large")
LACKING = ("2", "b", None, UNCHANGED)


@pytest.fixture
def table_of(tmp_path):
    def make(mode, *, keyed=True):
        return Table(Source(0, Store(str(tmp_path)), keyed=keyed), mode, typed=True)

    return make


def changes(table, *messages):
    table.source.lsn += 1
    for message in messages:
        table.source.send(*message)
    return [Stream(Role.CHANGES, table.source.window()[0])]


def test_a_leafs_truncation_takes_all_equal_rows_that_came_before_it(table_of):
    table = table_of("soft", keyed=False)
    streams = changes(table, *[(b"I", None, ROW)] * 5)
    table.source.lsn += 1
    table.apply(streams, [table.source.removal("truncate", 99, frozenset([0]))], spread=True)
    assert [gone for _, gone in table.rows(cdc.DELETED)] == [True] * 5


def test_each_delete_takes_one_of_the_equal_rows_that_are_left(table_of):
    table = table_of("soft", keyed=False)
    table.apply(changes(table, *[(b"I", None, ROW)] * 3), [])
    for deleted in (1, 2, 3):
        table.apply(changes(table, (b"D", ROW, None)), [])
        assert sum(gone for _, gone in table.rows(cdc.DELETED)) == deleted


def test_a_row_that_the_table_lacks_matters_only_if_its_value_is_written(table_of):
    table = table_of("mirror")
    table.apply(changes(table, (b"U", None, LACKING), (b"U", None, ROW)), [])
    assert table.rows() == [((*ROW, None),)]
    # An origin filter has hidden the insert between these two.
    with pytest.raises(DivergedError, match="lacks a row"):
        table.apply(changes(table, (b"D", ROW, None), (b"U", None, LACKING)), [])


@pytest.mark.parametrize("addressed", [True, False])
def test_a_changed_row_keeps_the_values_of_other_peoples_columns(table_of, addressed):
    table = table_of("mirror")
    table.apply(changes(table, (b"I", None, ROW)), [])
    table.sink.addressed = addressed
    table.sink.table = table.sink.table.append_column("note", pa.array(["theirs"]))
    stored = replace(table.sink.stored_rows(), other_columns=["note"])
    merge = table.merge(changes(table, (b"U", None, ("2", "b", None, "other"))), [])
    (edits,) = merge.run(stored, list, InProcess(), spread=False).staged
    assert [edit.add["note"].to_pylist() for edit in edits if edit.add] == [["theirs"]]


@pytest.mark.parametrize("mode", ["mirror", "soft", "history"])
def test_a_key_that_a_table_has_twice_loses_no_value(table_of, mode, monkeypatch):
    table, other = table_of(mode), ("4", "c", None, "large")
    table.apply(changes(table, (b"I", None, ROW), (b"I", None, other)), [])
    table.sink.table = pa.concat_tables([table.sink.table] * 2)
    # A Bloom filter may take any key for one of its own.
    monkeypatch.setattr(KeySet, "contains", lambda _, hashes: hashes == hashes)
    monkeypatch.setattr(KeySet, "add", lambda keys, *_: setattr(keys, "count", 1))
    table.apply(changes(table, (b"U", None, LACKING)), [])
    rows = Counter(row[:4] for (row,) in table.rows())
    assert rows.pop(("2", "b", None, "large")) == 1
    assert rows.keys() - {ROW} == {other}
