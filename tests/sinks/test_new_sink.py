"""A sink is its declaration, its access and its writer: nothing else has to know of it."""

import logging
from dataclasses import dataclass, field, replace

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.layout import as_text
from airflow_provider_pglogical.sinks.access import SinkAccess
from airflow_provider_pglogical.sinks.interface import LostRaceError, SinkWriter
from airflow_provider_pglogical.steps.check import check

TABLES = {}  # each target's watermark and rows


class MemoryWriter(SinkWriter):
    """Enough of a writer for tables that have a key and no large values."""

    def watermark(self, target):
        return TABLES.get(target, (None, {}))[0]

    def write(self, write):
        edit, (mark, rows) = write.edit, TABLES.get(write.layout.target, (None, {}))
        if mark != write.previous:
            raise LostRaceError("Retry.")
        removed = {row.c1 for row in edit.remove.collect()} if edit.remove else set()
        kept = {} if edit.replace else {key: rows[key] for key in rows.keys() - removed}
        added = {row.c1: tuple(row) for row in edit.add.collect()} if edit.add else {}
        TABLES[write.layout.target] = write.watermark, kept | added

    def reading(self, target, first_keys=None):
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MemorySink(Sink):
    name: str = "memory"
    kind: str = field(default="memory", init=False)

    typed = needs_compaction = False
    address = "here"

    def table_name(self, wanted):
        return wanted

    def layout(self, target, definition, options):
        return replace(as_text(definition), target=target)


class MemoryAccess(SinkAccess, kind="memory"):
    def open_writer(self, spark, log):
        return MemoryWriter()


def test_a_sink_of_a_new_kind_is_filled_and_told_why(make_rig, caplog):
    caplog.set_level(logging.INFO)
    rig = make_rig(sinks=[MemorySink()], compact_every=1)
    rig.sync("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    assert "public.t was loaded whole, because the sink does not have it yet" in caplog.text
    rig.sync("UPDATE t SET id = 3 WHERE id = 1; UPDATE t SET v = 'c' WHERE id = 2")
    assert sorted(TABLES["public.t"][1].values()) == rig.query(
        "SELECT id::text, v FROM t ORDER BY id"
    )
    assert (rig.states(), check(rig.bound)) == ({"public.t": "current"}, [])
