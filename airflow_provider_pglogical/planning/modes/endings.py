"""What takes rows away from a table without naming them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime

from airflow_provider_pglogical.log import layers
from airflow_provider_pglogical.log.formats import Truncation
from airflow_provider_pglogical.log.history import History, Span
from airflow_provider_pglogical.planning.plan import Ending
from airflow_provider_pglogical.protocol.messages import to_datetime


def within(history: History, span: Span) -> list[Ending]:
    """Its truncations and its partitions' departures, oldest first. Those end no appended row."""
    truncated: dict[Truncation, set[int]] = defaultdict(set)
    removed: dict[tuple[int, datetime], set[int]] = defaultdict(set)
    for event in span.leaf_events:
        if event.truncation:
            truncated[event.truncation].add(event.leaf)
        elif event.kind == "removal" and not history.definition.append_only:
            removed[min(event.before, span.end).lsn - 1, event.time].add(event.leaf)
    endings = [
        *(_truncation(each, None) for each in span.truncations),
        *(_truncation(each, frozenset(leaves)) for each, leaves in truncated.items()),
        *(Ending("purge", *when, leaves=frozenset(leaves)) for when, leaves in removed.items()),
    ]
    return sorted(endings, key=lambda e: (e.lsn, e.ordinal is None, e.ordinal or 0))


def with_members(endings: Collection[Ending], history: History, span: Span) -> Iterator[Ending]:
    """Each with the stored rows that it is the first to end. A sink does not know their leaves."""
    assert history.base
    had_rows = layers.attached_before(history, span.leaf_events)
    leaves = layers.Leaves(history, max(span.start, history.base.position))
    for ending in endings:
        own = had_rows if ending.leaves is None else had_rows & ending.leaves
        yield ending._replace(members=tuple(leaves.layers(own))) if ending.leaves else ending
        had_rows = had_rows - own


def _truncation(truncation: Truncation, leaves: frozenset[int] | None) -> Ending:
    time = to_datetime(truncation.commit_time)
    return Ending("truncate", truncation.commit_lsn, time, truncation.ordinal, leaves)
