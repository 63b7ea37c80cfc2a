"""Make a base of rows that were read at any times since a start, by reading touched keys again."""

import logging
from collections.abc import Callable, Iterator

from airflow_provider_pglogical.decoding import touched_keys
from airflow_provider_pglogical.decoding.touched_keys import Sieve, TouchedKeys
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.log.history import History
from airflow_provider_pglogical.postgres.connection import Database
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.schema.definition import Definition
from airflow_provider_pglogical.source import lookup
from airflow_provider_pglogical.source.ranges import BlockRange
from airflow_provider_pglogical.source.snapshot import Copied, Export
from airflow_provider_pglogical.steps.copier import Copier, Need
from airflow_provider_pglogical.steps.wording import counted
from airflow_provider_pglogical.threads import side_by_side

logger = logging.getLogger(__name__)
Rows = dict[int, list[BasePart]]  # by leaf
KEYS_PER_QUERY = 50_000


def run(
    copier: Copier,
    attempt: Attempt,
    start: Position,
    rows_read: Callable[[History, Export], Rows | None],
    *,
    partial: bool = False,
) -> bool:
    """Publish the base, and say whether that was done.

    `rows_read` is asked once the log has reached the base's position. It must have every row of its
    leaves that no change has touched since `start`, once; or else be None.
    """
    assert attempt.table
    name, touched = attempt.table, TouchedKeys(start)
    if history := copier.history(name):  # so that the source's view is held for the rest only
        touched.read(history, history.head.end)
    with copier.exported([name]) as (export, _):
        table, history = export.definitions.get(name), copier.history(name)
        if not (table and history) or (rows := rows_read(history, export)) is None:
            return False
        at = history.head.end.at(export.lsn)
        touched.read(history, at)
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
    how, store = lookup.prepare(copier.connection, table), copier.runtime.log.store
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
    sieve, store = Sieve(table, keys), copier.runtime.log.store
    at_once = copier.runtime.pipeline.snapshot_connections
    return filter(
        None, side_by_side(lambda part: sieve.sift(store, attempt.id, part), parts, at_once)
    )


def mend(copier: Copier, history: History) -> None:
    """A new base from the old one, where changes since have only left a column out."""
    base, log = history.newest_base, copier.runtime.log
    assert base

    def rows_read(now: History, export: Export) -> Rows | None:
        return {base.definition.oid: list(base.parts)} if can_mend(now) else None

    attempt = Attempt(Attempt.new_id(), None, history.name, history.head.end, history.head.end)
    attempt.begin(log)
    if not run(copier, attempt, base.position, rows_read):
        attempt.discard(log)


def can_mend(history: History) -> bool:
    """Whether the log names every row that has changed since the base, and those are few."""
    base, table = history.newest_base, history.definition
    if not (
        base
        and not table.partitioned
        and history.unbroken_since(base.snapshot_position, base.snapshot_digest)
        and history.kept_since(base.position)
    ):
        return False
    span = history.span(base.position, history.head.end)
    hidden = any(logged.dialect.local_only for logged in span.chunks)
    changes = sum(logged.chunk.extent.rows for logged in span.chunks)
    return not (span.truncations or hidden) and changes <= base.rows // 2
