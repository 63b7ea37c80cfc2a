"""Truncations and departing partitions: what takes rows away without naming them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime

from airflow_provider_pglogical.log import replay
from airflow_provider_pglogical.log.formats import Truncation
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.plan.plan import Removal
from airflow_provider_pglogical.protocol.messages import to_datetime


def within(table_log: TableLog, span: Span) -> list[Removal]:
    """A span's removals, oldest first. An append-only table keeps a departed partition's rows."""
    truncated: dict[Truncation, set[int]] = defaultdict(set)
    removed: dict[tuple[int, datetime], set[int]] = defaultdict(set)
    for event in span.leaf_events:
        if event.truncation:
            truncated[event.truncation].add(event.leaf)
        elif event.kind == "removal" and not table_log.definition.append_only:
            removed[min(event.latest, span.end).lsn - 1, event.time].add(event.leaf)
    removals = [
        *(_truncation(each, None) for each in span.truncations),
        *(_truncation(each, frozenset(leaves)) for each, leaves in truncated.items()),
        *(Removal("purge", *when, leaves=frozenset(leaves)) for when, leaves in removed.items()),
    ]
    return sorted(removals, key=lambda e: (e.lsn, e.ordinal is None, e.ordinal or 0))


def with_members(
    removals: Collection[Removal], table_log: TableLog, span: Span
) -> Iterator[Removal]:
    """Give each the stored rows that it takes, since a sink does not know a row's partition."""
    assert table_log.base
    had_rows = replay.attached_before(table_log, span.leaf_events)
    leaves = replay.Leaves(table_log, max(span.start, table_log.base.position))
    for removal in removals:
        own = had_rows if removal.leaves is None else had_rows & removal.leaves
        yield removal._replace(members=tuple(leaves.replays(own))) if removal.leaves else removal
        had_rows = had_rows - own


def _truncation(truncation: Truncation, leaves: frozenset[int] | None) -> Removal:
    time = to_datetime(truncation.commit_time)
    return Removal("truncate", truncation.commit_lsn, time, truncation.ordinal, leaves)
