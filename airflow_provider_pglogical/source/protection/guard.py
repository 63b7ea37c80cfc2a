"""All that the pipeline's and the sinks' protections come to, for one reading of the catalog."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.selection import EXCLUDE, Selection
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.protections import Protected, Protections
from airflow_provider_pglogical.postgres.connection import Connection
from airflow_provider_pglogical.source.catalog import Catalog
from airflow_provider_pglogical.source.protection import columns, former_partitions, memory
from airflow_provider_pglogical.source.protection.excluded_tables import ExcludedTables
from airflow_provider_pglogical.source.protection.near_misses import Selected


@dataclass(frozen=True)
class Protection:
    """What may be stored of one table."""

    options: Mapping[str, str]  # hash_columns or exclude_columns, by each column's present name
    excluded: dict[str, int]  # these four are as in `Definition`
    problem: str | None = None
    misfit: str | None = None
    sink_misfits: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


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
    tables = _selected(connection, catalog, earlier, generation)
    same_oids = record.generation == generation
    last = [table for table in earlier.values() if table.generation == record.generation]

    def recalled(old: Protected, entries: Selection) -> Protected:
        whole = memory.with_last_capture(old, entries, last, exclusions=entries is selection)
        return memory.located(connection, whole, same_oids=same_oids)

    kept_out = memory.located(connection, record.excluded_tables, same_oids=same_oids)
    excluded = ExcludedTables(connection, tables, selection, kept_out)
    verdicts, shared = columns.judge(
        tables, selection, recalled(record.pipeline, selection), "tables", excluded.names
    )
    misfits: dict[int, dict[str, str]] = {table.oid: {} for table in tables}
    by_sink = {
        n: memory.located(connection, e, same_oids=same_oids) for n, e in record.sinks.items()
    }
    for sink in sinks:
        own, by_sink[sink.name] = columns.judge(
            [table for table in tables if sink.takes(str(table.name), table.ancestors)],
            sink.picked,
            recalled(record.sinks.get(sink.name, Protected()), sink.picked),
            f"the tables of sink {sink.name}",
            excluded.names,
        )
        for oid in (oid for oid, verdict in own.items() if verdict.obstacles):
            misfits[oid][sink.name] = " ".join(own[oid].obstacles)

    def protection(table: Selected) -> Protection:
        verdict, obstacle = verdicts[table.oid], excluded.obstacles.get(table.oid)
        why = " ".join([*([obstacle.message] if obstacle else []), *verdict.obstacles])
        # Of a table that is followed already, the log goes on keeping what is known to be safe.
        keeps = table.before and not (obstacle and obstacle.certain)
        options, names = verdict.options, verdict.excluded
        if selection.hash_conn_id is None:  # a table that waits may have lost its key too
            names = {name: table.attnums[name] for name in options} | names
            options = dict.fromkeys(options, EXCLUDE)
        return Protection(
            options,
            names,
            why if why and not keeps else None,
            f"{why} Until then the log keeps its changes, and its sinks wait."
            if why and keeps
            else None,
            misfits[table.oid],
            tuple(verdict.warnings),
        )

    by_sink = {name: each for name, each in by_sink.items() if each != Protected()}
    away = {str(oid) for table in tables if str(table.name) in taken_out for oid in table.members}
    shared.relations.update({n: memory.away(e) for n, e in shared.relations.items() if n in away})
    protected = [
        (table.oid, table.attnums[name], option)
        for table in tables
        for name, option in verdicts[table.oid].options.items()
    ]
    waiting = [oid for oid, each in verdicts.items() if each.obstacles]
    declared = {entry.name: entry.protections for entry in selection.tables if entry.protections}
    digest = serialization.digest([protected, waiting, declared]) if protected or declared else ""
    new = Protections(generation, shared, excluded.record, by_sink, digest, record.changed_at)
    return {table.oid: protection(table) for table in tables}, new


def _selected(
    connection: Connection, catalog: Catalog, earlier: Mapping[str, Definition], generation: int
) -> list[Selected]:
    followed = {name: table for name, table in earlier.items() if not table.problem}
    numbered = [table for table in earlier.values() if table.generation == generation]
    by_oid = {table.oid: table for table in numbered if not table.problem}
    seen = {oid for table in numbered for oid in table.places.values()}
    last_oid = max(seen, default=None)
    detached = former_partitions.detached(connection, catalog.trees.keys() - seen)
    tables = []
    for oid, tree in catalog.trees.items():
        root = catalog.classes[oid]
        tables.append(
            Selected(
                oid,
                root.name,
                {member.oid: member.name for member in tree},
                root.kind == "p",
                catalog.inherits_from(root),
                {m.oid: {a.name: a.attnum for a in catalog.attributes[m.oid]} for m in tree},
                by_oid.get(oid),
                is_new=oid not in by_oid and str(root.name) not in followed,
                is_recent=last_oid is not None and oid > last_oid,
                was_partition=oid in detached,
            )
        )
    return tables
