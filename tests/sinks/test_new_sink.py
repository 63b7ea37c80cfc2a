"""A sink is its declaration, its access and its writer: nothing else has to know of it."""

import logging
from dataclasses import dataclass, field

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.kernel.edit import StoredRows
from airflow_provider_pglogical.sinks.access import SinkAccess
from airflow_provider_pglogical.sinks.interface import Draft, LostRaceError, SinkWriter
from airflow_provider_pglogical.steps.check import check

TABLES = {}  # each target's watermark and rows


class MemoryDraft(Draft):
    """Enough of a draft for small tables that have a key and no large values."""

    def stored_rows(self):
        return StoredRows(scan=None, count=0, size=0)

    def stage(self, edits):
        return list(edits)


class MemoryWriter(SinkWriter):
    def watermark(self, target):
        return TABLES.get(target, (None, {}))[0]

    def begin(self, commit):
        return MemoryDraft()

    def publish(self, commit, finished):
        mark, rows = TABLES.get(commit.layout.target, (None, {}))
        if mark != commit.previous:
            raise LostRaceError("Retry.")
        edits = [edit for task in finished for edit in task]
        removed = {row["id"] for edit in edits if edit.remove for row in edit.remove.to_pylist()}
        added = {row["id"]: row for edit in edits if edit.add for row in edit.add.to_pylist()}
        kept = {} if commit.replace else {key: rows[key] for key in rows.keys() - removed}
        TABLES[commit.layout.target] = commit.watermark, kept | added

    def reading(self, target):
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MemorySink(Sink):
    name: str = "memory"
    kind: str = field(default="memory", init=False)

    typed = needs_compaction = False
    address = "here"

    def table_name(self, wanted):
        return wanted


class MemoryAccess(SinkAccess, kind="memory"):
    def open_writer(self, tasks, log):
        return MemoryWriter()


def test_a_sink_of_a_new_kind_is_filled_and_told_why(make_rig, caplog):
    caplog.set_level(logging.INFO)
    rig = make_rig(sinks=[MemorySink()], compact_every=1)
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    assert "public.t was loaded whole, because the sink does not have it yet" in caplog.text
    rig.sync("UPDATE t SET id = 3 WHERE id = 1; UPDATE t SET v = 'c' WHERE id = 2")
    assert sorted(tuple(row.values()) for row in TABLES["public.t"][1].values()) == rig.query(
        "SELECT id::text, v FROM t ORDER BY id"
    )
    assert (rig.states(), check(rig.bound)) == ({"public.t": "current"}, [])
