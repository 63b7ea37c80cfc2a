"""After a gap, prove that the log still has a table's rows, so that they need not be copied.

The server sums hashes of each leaf's rows under an export. A job writes the rows that the log had
at the gap as parts of a new base, and sums them alike. Where the sums agree, those parts are what a
copy would have made. Tables, partitions and columns meet by name. Whatever is in doubt is copied.
"""

import logging
import secrets
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import hashing, snapshot_progress
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base, Verdict
from airflow_provider_pglogical.log.snapshot_progress import SnapshotPlan
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.postgres import checksums, copy
from airflow_provider_pglogical.postgres.checksums import Checksum
from airflow_provider_pglogical.postgres.connection import Database, raw_encoding
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.source.snapshot import ranges
from airflow_provider_pglogical.source.snapshot.copying import Copying
from airflow_provider_pglogical.source.snapshot.export import Export
from airflow_provider_pglogical.source.snapshot.logged_rows import LoggedRows, column_names
from airflow_provider_pglogical.source.snapshot.ranges import BlockRange
from airflow_provider_pglogical.source.snapshot.snapshotter import Need, Snapshotter
from airflow_provider_pglogical.wording import counted

logger = logging.getLogger(__name__)

Sums = dict[int, Checksum | None]  # by leaf; None for one that could not be read


def run(snapshotter: Snapshotter, tables: Sequence[TableLog], named: Container[str]) -> None:
    """Publish a base of each of these tables that has leaves which a gap has left as they were.

    Those that a user has `named` are left to be copied.
    """
    salt = secrets.token_hex(8)
    snapshotter.prepare()
    with snapshotter.exported({each.name for each in tables if each.name not in named}) as export:
        logger.warning("Writes may resume: the new slot keeps every change from here on.")
        names = [each.name for each in tables if _is_comparable(snapshotter, export, each)]
        plans = snapshotter.plans(export, map(Need, names))
        sums = _in_server(snapshotter, export, plans, salt)
    for plan in plans:
        snapshot_progress.attempt_of(plan).begin(snapshotter.log)
    logged, now = _in_log(snapshotter, plans, salt), table_logs(snapshotter.log)
    for plan in plans:
        name = plan.definition.name
        if name in now and (base := _base(snapshotter, export, plan, sums, logged[name])):
            _publish(snapshotter, base, now[name])
        else:
            logger.warning("%s: it is not known to equal the log's rows, so it is copied", name)
            snapshot_progress.attempt_of(plan).discard(snapshotter.log)


def _is_comparable(snapshotter: Snapshotter, export: Export, table_log: TableLog) -> bool:
    """Whether the log has all that a base of the table needs."""
    before, table = table_log.before_gap, export.definitions.get(table_log.name)
    if not (before and before.base and table):
        return False
    old = before.definition
    return (column_names(old), old.hash_key_id) == (column_names(table), table.hash_key_id) and (
        before.base.leaves is not None or not snapshotter.tracks_leaves(table)
    )


def _in_server(
    snapshotter: Snapshotter, export: Export, plans: list[SnapshotPlan], salt: str
) -> Sums:
    copying = snapshotter.copying({plan.attempt: plan.definition for plan in plans}, export)
    parts = [part for plan in plans for part in ranges.of(plan)]
    sums: Sums = defaultdict(Checksum)
    logger.info("Comparing %s with the log, by checksums", counted(len(plans), "table"))
    results = snapshotter.in_threads(partial(_of_range, copying, salt), parts)
    for part, own in zip(parts, results, strict=True):
        others = sums[part.leaf]
        sums[part.leaf] = own and others and own + others
        snapshotter.keep_slot_moving()
    return sums


def _of_range(copying: Copying, salt: str, database: Database, part: BlockRange) -> Checksum | None:
    """The key for hashed columns never goes to the server, so their values come here."""
    clear, hashed = column_names(copying.definitions[part.table])
    try:
        with database.connect() as connection:
            rows = f"({copying.begin(connection, part)} AND {part.blocks}) published"
            wanted = ", ".join([checksums.hash_sql(connection, clear, salt), *map(quote, hashed)])
            query, total = f"SELECT {wanted} FROM {rows}", Checksum()
            if not hashed:
                return checksums.in_server(connection, query)
            connection.execute("SET LOCAL client_encoding = %s", [raw_encoding(connection)])
            for batch in copy.text_rows(connection, query, [*map(str, range(1 + len(hashed)))]):
                digests = (hashing.digests(each, copying.hash_key) for each in batch.columns[1:])
                total += checksums.of_columns([batch[0], *digests], len(batch), salt)
            return total
    except PglogicalError as error:
        logger.warning("%s could not be summed. %s", part.table, error)
        return None


def _in_log(
    snapshotter: Snapshotter, plans: list[SnapshotPlan], salt: str
) -> dict[str, list[LoggedRows]]:
    by_table = defaultdict(list)
    try:
        for each in snapshotter.host.sum_log(plans, salt) if plans else ():
            by_table[each.table].append(each)
    except PglogicalError as error:
        logger.warning("The log's rows could not be summed. %s", error)
    return by_table


def _base(
    snapshotter: Snapshotter,
    export: Export,
    plan: SnapshotPlan,
    sums: Sums,
    logged: list[LoggedRows],
) -> Base | None:
    """Of the leaves that are equal. It lacks the others, which are then copied beside it."""
    table = plan.definition

    def is_equal(rows: LoggedRows) -> bool:
        own = [sums[leaf] for leaf in rows.leaves]
        return None not in own and sum(filter(None, own), Checksum()) == rows.checksum

    equal = list(filter(is_equal, logged))
    leaves = frozenset(leaf for each in equal for leaf in each.leaves)
    if not equal or (len(leaves) < len(table.leaves) and not snapshotter.tracks_leaves(table)):
        return None
    parts = (part for each in equal for part in each.parts)
    return snapshotter.base(export, Need(table.name, leaves), plan.attempt, parts)


def _publish(snapshotter: Snapshotter, base: Base, table_log: TableLog) -> None:
    before, table = table_log.before_gap, base.definition
    if before and before.base and _outline(before.definition) == _outline(table):
        verdict = _verdict(before, table_log, base)
        base = replace(base, continues=before.base.snapshot_position, verdict=verdict)
    snapshotter.publish(base, is_copied=False)
    if base.lacks:
        differ = counted(len(base.lacks), "partition")
        logger.warning("%s: it equals the log's rows, but for %s to copy", table.name, differ)
    else:
        logger.info("%s: it equals the log's rows, so nothing is copied", table.name)


def _verdict(before: TableLog, table_log: TableLog, base: Base) -> Verdict:
    """Only with no change in between does a base's snapshot show the table as the gap left it."""
    then, now = ({leaf.name for leaf in each.definition.leaves} for each in (before, base))
    if base.lacks or then - now or table_log.next_span(before.head.end, base.position):
        return "partly equal"
    return "untouched" if _is_untouched(before, base) else "equal"


def _is_untouched(before: TableLog, base: Base) -> bool:
    """Changes that undo one another include an update, a delete or a truncation.

    The server counts the first two, from 0 on after a move or a restore. The third gives a leaf
    a new file.
    """
    old, new = before.definition, base.definition
    if old.relation != new.relation:
        return base.replaced_rows == 0
    then, now = ({(leaf.oid, leaf.filenode) for leaf in e.leaves} for e in (old, new))
    expected = before.replaced_rows(before.head.end)
    return then == now and expected is not None and base.replaced_rows == expected


def _outline(table: Definition) -> object:
    """What must be as it was, beside the text of its rows, for sinks to go on with theirs."""
    columns = {column.name: (column.type_sql, column.currency) for column in table.mirrored}
    return columns, [table.by_attnum[attnum].name for attnum in table.key], table.append_only
