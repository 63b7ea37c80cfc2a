"""Make a base of rows that were read at any times since a start, by reading touched keys again."""

import logging
from collections.abc import Callable, Iterator

from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.postgres.connection import Database
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.source.snapshot import lookup, touched_keys
from airflow_provider_pglogical.source.snapshot.copier import Copier, Need
from airflow_provider_pglogical.source.snapshot.copying import Copied, Export
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange
from airflow_provider_pglogical.source.snapshot.touched_keys import Sieve, TouchedKeys
from airflow_provider_pglogical.steps.wording import counted
from airflow_provider_pglogical.threads import side_by_side

logger = logging.getLogger(__name__)
Rows = dict[int, list[BasePart]]  # by leaf
KEYS_PER_QUERY = 50_000


def run(
    copier: Copier,
    attempt: Attempt,
    start: Position,
    rows_read: Callable[[TableLog, Export], Rows | None],
    *,
    partial: bool = False,
) -> bool:
    """Publish the base, and say whether that was done.

    `rows_read` is asked once the log has reached the base's position. It must have every row of its
    leaves that no change has touched since `start`, once; or else be None.
    """
    assert attempt.table
    name, touched = attempt.table, TouchedKeys(start)
    if table_log := copier.table_log(name):  # so that the source's view is held for the rest only
        touched.read(table_log, table_log.head.end)
    with copier.exported([name]) as (export, _):
        table, table_log = export.definitions.get(name), copier.table_log(name)
        if not (table and table_log) or (rows := rows_read(table_log, export)) is None:
            return False
        at = table_log.head.end.at(export.lsn)
        touched.read(table_log, at)
        need = Need(name, frozenset(rows), partial)
        keys = {leaf: touched.of(table, leaf) for leaf in need.among(table)}
        if count := sum(map(len, keys.values())):
            logger.info(
                "%s: reading %s again, which changed meanwhile", name, counted(count, "key")
            )
        results = _read_again(copier, export, table, attempt, keys)
    if not copier.succeeded(name, results):
        return False
    parts = [
        part for leaf in keys for part in _sifted(copier, table, attempt, rows[leaf], keys[leaf])
    ]
    parts += [part for each in results for part in each.parts]
    copier.publish(copier.base(need, table, attempt.id, at, parts), attempt)
    return True


def _read_again(
    copier: Copier, export: Export, table: Definition, attempt: Attempt, keys: dict[int, set[bytes]]
) -> list[Copied]:
    how, store = lookup.prepare(copier.connection, table), copier.bound.log.store
    if how is None:
        return [Copied(table.name, error="Its key was altered just now. Retry.", transient=True)]
    copying = copier.copying({table.name: table}, {table.name: attempt.id}, export)

    def read(source: Database, wanted: tuple[int, list[bytes]]) -> Copied:
        leaf, batch = wanted
        return copying.look_up(source, store, BlockRange(table.name, leaf, "true"), how, batch)

    batches = [(e, batch) for e in keys for batch in touched_keys.batches(keys[e], KEYS_PER_QUERY)]
    return list(copier.in_threads(read, batches))


def _sifted(
    copier: Copier, table: Definition, attempt: Attempt, parts: list[BasePart], keys: set[bytes]
) -> Iterator[BasePart]:
    sieve, store = Sieve(table, keys), copier.bound.log.store
    at_once = copier.bound.pipeline.snapshot_connections
    return filter(
        None, side_by_side(lambda part: sieve.sift(store, attempt.id, part), parts, at_once)
    )


def mend(copier: Copier, table_log: TableLog) -> None:
    """A new base from the old one, where changes since have only left a column out."""
    base, log = table_log.newest_base, copier.bound.log
    assert base

    def rows_read(now: TableLog, export: Export) -> Rows | None:
        return {base.definition.oid: list(base.parts)} if can_mend(now) else None

    attempt = Attempt(
        Attempt.new_id(), None, table_log.name, table_log.head.end, table_log.head.end
    )
    attempt.begin(log)
    if not run(copier, attempt, base.position, rows_read):
        attempt.discard(log)


def can_mend(table_log: TableLog) -> bool:
    """Whether the log names every row that has changed since the base, and those are few."""
    base, table = table_log.newest_base, table_log.definition
    if not (
        base
        and not table.partitioned
        and table_log.unbroken_since(base.snapshot_position, base.snapshot_digest)
        and table_log.kept_since(base.position)
    ):
        return False
    span = table_log.span(base.position, table_log.head.end)
    hidden = any(logged.dialect.local_only for logged in span.chunks)
    changes = sum(logged.chunk.extent.rows for logged in span.chunks)
    return not (span.truncations or hidden) and changes <= base.rows // 2
