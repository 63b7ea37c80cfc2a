"""Read the selected tables from one snapshot of the catalog, with their protections."""

from dataclasses import dataclass, replace
from functools import cached_property

from airflow_provider_pglogical.config.pipeline import PgOutput, Pipeline
from airflow_provider_pglogical.config.selection import Selection
from airflow_provider_pglogical.log import protections
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import TakenOut
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.protections import Protections
from airflow_provider_pglogical.postgres.connection import Connection, one_snapshot, scalar
from airflow_provider_pglogical.protocol.window import Visibility
from airflow_provider_pglogical.source import matching, taken_out
from airflow_provider_pglogical.source.catalog import Catalog
from airflow_provider_pglogical.source.definitions import Context, TableDefiner
from airflow_provider_pglogical.source.protection import guard
from airflow_provider_pglogical.source.publishing.publication import Publication
from airflow_provider_pglogical.source.publishing.publisher import Cover, Publisher, Wanted
from airflow_provider_pglogical.source.publishing.replication_set import ReplicationSet


@dataclass(frozen=True)
class Tables:
    """The selected tables, as one snapshot of the catalog shows them."""

    wanted: list[Wanted]
    refused: dict[str, str]
    visibility: Visibility
    warnings: list[str]
    selection: Selection  # the pipeline's, with the tables that are `still_followed`
    protections: Protections  # for capture to record
    taken_out: dict[str, TakenOut]
    still_wanted: list[Wanted]  # of those
    relations: frozenset[int]  # whose columns were read
    types: frozenset[int]

    @cached_property
    def still_followed(self) -> dict[str, Definition]:
        return {each.definition.name: each.definition for each in self.still_wanted}

    @cached_property
    def definitions(self) -> dict[str, Definition]:
        return {each.definition.name: each.definition for each in self.wanted}


def publisher(connection: Connection, pipeline: Pipeline, log: Log) -> Publisher:
    if isinstance(pipeline.plugin, PgOutput):
        return Publication(connection, pipeline, pipeline.plugin.publications, log)
    return ReplicationSet(connection, pipeline, pipeline.plugin.replication_sets, log)


def published(
    connection: Connection,
    pipeline: Pipeline,
    log: Log,
    hash_key: str | None = None,
    *,
    replayed: bool = False,
) -> Tables:
    """The tables as the server sends them now."""
    with one_snapshot(connection):
        cover = publisher(connection, pipeline, log).cover()
        return read(connection, pipeline, log, cover, hash_key, replayed=replayed)


def read(
    connection: Connection,
    pipeline: Pipeline,
    log: Log,
    cover: Cover,
    hash_key: str | None = None,
    *,
    replayed: bool = False,
    moved: bool = False,
) -> Tables:
    """Call this within `one_snapshot`. Definitions that are to be stored need the `hash_key`.

    `replayed` says that the catalog's changes since the last capture may have come from the replay
    of WAL, and `moved` that the connection leads to another server or database than that one's.
    """
    head, record = log.find_head(), protections.read(log)
    out = taken_out.find(pipeline, log, head) if head else {}
    earlier = taken_out.last_definitions(head) if head else {}
    selection = taken_out.with_followed(pipeline.selection, earlier, out)
    generation = (head.generation if head else 0) + moved
    roots, refused = matching.find_tables(connection, selection)
    catalog = Catalog(connection, roots.values())
    protected, record = guard.protect(
        connection, selection, pipeline.sinks, catalog, earlier, record, generation, out
    )
    context = Context(catalog, cover, selection, generation, replayed, hash_key)
    by_oid = {e.oid: e for e in earlier.values() if e.generation == generation}  # names can change
    wanted, warnings, followed = [], [], {}
    for name, oid in roots.items():
        table = TableDefiner(context, oid, protected[oid], by_oid.get(oid))
        if name not in out:
            new = table.wanted()
            # Each window compares them, which is quick if they are one object.
            same = new.definition == earlier.get(name)
            wanted.append(new._replace(definition=earlier[name]) if same else new)
            warnings += [f"{name}: {text}" for text in table.warnings()]
        elif not (still_wanted := table.wanted()).definition.problem:
            followed[name] = still_wanted
    return Tables(
        wanted,
        {name: why for name, why in refused.items() if name not in out},
        Visibility.parse(scalar(connection, "SELECT pg_current_snapshot()::text")),
        warnings,
        selection,
        record,
        {name: replace(each, followed=name in followed) for name, each in out.items()},
        list(followed.values()),
        catalog.relations,
        catalog.types,
    )
