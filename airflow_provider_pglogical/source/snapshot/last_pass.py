"""Make a base of rows that were read at any times since a start, by reading touched keys again."""

import logging
from collections.abc import Callable
from typing import Literal

from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.postgres.connection import Database
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.source.snapshot import lookup
from airflow_provider_pglogical.source.snapshot.copying import Copied
from airflow_provider_pglogical.source.snapshot.export import Export
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange
from airflow_provider_pglogical.source.snapshot.snapshotter import Need, Snapshotter
from airflow_provider_pglogical.source.snapshot.touched_keys import KeyFilter, TouchedKeys, batches
from airflow_provider_pglogical.threads import side_by_side
from airflow_provider_pglogical.wording import counted

logger = logging.getLogger(__name__)
Rows = dict[int, list[BasePart]]  # by leaf


def run(
    snapshotter: Snapshotter,
    earlier: TableLog,
    attempt: str,
    start: Position,
    rows_read: Callable[[TableLog, Export], Rows | None],
    *,
    partial: bool = False,
) -> Literal["published", "outdated", "failed"]:
    """Publish a base of the table, which has had no break since `start` as of `earlier`.

    `rows_read` is asked once the log has reached the base's position. It must have every row of its
    leaves that no change has touched since `start`, once; or else be None, if they are outdated.
    """
    name, touched = earlier.name, TouchedKeys(start)
    touched.read(earlier, earlier.head.end)  # so that the view is held for the rest only
    with snapshotter.exported([name]) as export:
        table, table_log = export.definitions.get(name), snapshotter.table_log(name)
        if not (table and table_log):
            return "failed"
        if (rows := rows_read(table_log, export)) is None:
            return "outdated"
        touched.read(table_log, export.position)
        need = Need(name, frozenset(rows), partial)
        keys = {leaf: touched.of(table, leaf) for leaf in need.among(table)}
        results = _read_again(snapshotter, export, table, attempt, keys)
    if not snapshotter.succeeded(name, results):
        return "failed"
    parts, at_once = list[BasePart](), snapshotter.host.pipeline.snapshot_connections
    for leaf in keys:
        untouched = KeyFilter(snapshotter.log.store, attempt, table, keys[leaf])
        parts += filter(None, side_by_side(untouched.of, rows[leaf], at_once))
    parts += [part for each in results for part in each.parts]
    snapshotter.publish(snapshotter.base(export, need, attempt, parts))
    return "published"


def _read_again(
    snapshotter: Snapshotter,
    export: Export,
    table: Definition,
    attempt: str,
    keys: dict[int, set[bytes]],
) -> list[Copied]:
    if count := sum(map(len, keys.values())):
        touched = counted(count, "key")
        logger.info("%s: reading %s again, which changed meanwhile", table.name, touched)
    if (how := lookup.prepare(snapshotter.connection, table)) is None:
        return [Copied(table.name, error="Its key was altered just now. Retry.", transient=True)]
    copying, store = snapshotter.copying({attempt: table}, export), snapshotter.log.store

    def read(source: Database, wanted: tuple[int, list[bytes]]) -> Copied:
        leaf, batch = wanted
        return copying.look_up(source, store, BlockRange(table.name, leaf, "true"), how, batch)

    wanted = [(leaf, batch) for leaf in keys for batch in batches(keys[leaf])]
    return list(snapshotter.in_threads(read, wanted))


def mend(snapshotter: Snapshotter, table_log: TableLog) -> None:
    """Make a new base from the old one, where changes since have only left a column out."""
    base, head = table_log.newest_base, table_log.head.end
    assert base

    def rows_read(now: TableLog, export: Export) -> Rows | None:
        return {base.definition.oid: list(base.parts)} if can_mend(now) else None

    attempt = Attempt(Attempt.new_id(), None, table_log.name, head, head)
    attempt.begin(snapshotter.log)
    if run(snapshotter, table_log, attempt.id, base.position, rows_read) != "published":
        attempt.discard(snapshotter.log)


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
