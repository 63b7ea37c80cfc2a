"""All that the pipeline's and the sinks' protections come to, for one reading of the catalog."""

from collections.abc import Container, Mapping, Sequence

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.selection import EXCLUDE, Selection
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.protections import Protected, Protections
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.source import matching
from airflow_provider_pglogical.source.catalog import Catalog
from airflow_provider_pglogical.source.protection import (
    columns,
    excluded_tables,
    memory,
    provenance,
)
from airflow_provider_pglogical.source.protection.columns import Protection


def protect(
    connection: Connection,
    selection: Selection,
    sinks: Sequence[Sink],
    catalog: Catalog,
    earlier: Mapping[str, Definition],
    record: Protections,
    generation: int,
    taken_out: Container[str],
) -> tuple[dict[int, Protection], Protections]:
    """Each of the catalog's tables' protection by its OID, and the record for capture to store."""
    tables = list(provenance.selected(connection, catalog, earlier, generation))
    last = [table for table in earlier.values() if table.generation == record.generation]
    exclusions = matching.exclusions(connection, selection)
    left_out = [name for each in exclusions for name in each.tables.values()]

    def located(old: Protected) -> Protected:
        return memory.located(connection, old, same_oids=record.generation == generation)

    known = located(memory.with_last_capture(record.pipeline, selection, last, exclusions=True))
    found, shared = columns.protect(tables, selection, known, "tables", left_out)
    away = {str(oid) for table in tables if str(table.name) in taken_out for oid in table.members}
    shared.relations.update({n: memory.away(e) for n, e in shared.relations.items() if n in away})
    protected = [(t.oid, t.attnums[n], e) for t in tables for n, e in found[t.oid].options.items()]
    waiting = [oid for oid, each in found.items() if each.obstacles]
    declared = {entry.name: entry.protections for entry in selection.tables if entry.protections}
    digest = serialization.digest([protected, waiting, declared]) if protected or declared else ""

    known = located(memory.with_last_exclusions(record.excluded_tables, selection, last))
    obstacles, kept_out = excluded_tables.protect(connection, tables, selection, exclusions, known)
    for oid, obstacle in obstacles.items():
        found[oid].obstacles.insert(0, obstacle.message)
        found[oid].is_followed &= not obstacle.is_certain
    for table in tables if selection.hash_conn_id is None else ():
        each = found[table.oid]  # one that waits may have lost the key for its hashes too
        each.excluded = {name: table.attnums[name] for name in each.options} | each.excluded
        each.options = dict.fromkeys(each.options, EXCLUDE)

    by_sink = {name: located(each) for name, each in record.sinks.items()}
    for sink in sinks:
        known = record.sinks.get(sink.name, Protected())
        known = located(memory.with_last_capture(known, sink.picked, last, exclusions=False))
        taken = [table for table in tables if sink.takes(str(table.name), table.ancestors)]
        title = f"the tables of sink {sink.name}"
        own, by_sink[sink.name] = columns.protect(taken, sink.picked, known, title, left_out)
        for oid in (oid for oid, each in own.items() if each.obstacles):
            found[oid].sink_misfits[sink.name] = " ".join(own[oid].obstacles)
    by_sink = {name: each for name, each in by_sink.items() if each != Protected()}
    return found, Protections(generation, shared, kept_out, by_sink, digest, record.changed_at)
