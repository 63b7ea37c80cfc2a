"""Where an update's "unchanged" may not mean the value that the log or the sink had before.

The server leaves out a large value that an update did not change. If something else changed it
without a message, the last one that is known is stale, and must not be taken for it.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Manifest, Segment
from airflow_provider_pglogical.log.table_log import Span, TableLog
from airflow_provider_pglogical.protocol.lsn import Position


class Doubt(NamedTuple):
    """A change from `earliest` on cannot rely on a value from before the LSN `latest`."""

    earliest: int
    latest: int
    leaf: int | None = None  # whose changes it is about; None for all
    attnums: frozenset[int] | None = None  # likewise
    altered: frozenset[int] = frozenset()  # the attnums that may have had any type meanwhile


def of_stored_rows(span: Span) -> Doubt:
    return Doubt(0, span.start.lsn)


def of_leaves(span: Span) -> Iterator[Doubt]:
    return (Doubt(e.earliest.lsn, e.latest.lsn, e.leaf) for e in span.leaf_events if e.needs_copy)


def of_breaks(table_log: TableLog, start: Position, span: Span) -> Iterator[Doubt]:
    """For a span: the breaks from `start` on. Each entry has only the last one so far."""
    log, name, floor = table_log.log, table_log.name, table_log.floor.number
    manifest = table_log.head
    while (entry := manifest.entry(name)) and (last := entry.last_break).latest > start:
        manifest = log.search(manifest, partial(_reaches, last.earliest), floor)
        while manifest.number > floor and (e := manifest.entry(name)) and e.last_break == last:
            manifest = log.segment(manifest.number - 1)
        before = _definitions_at_end(manifest, name)
        if manifest.end < span.end and last.latest.epoch == span.end.epoch:
            earliest = max(manifest.end, span.start).lsn if manifest.number > floor else 0
            altered = frozenset[int]().union(*(_altered(old, entry.definition) for old in before))
            is_all = not (altered and all(_is_followed(old, entry.definition) for old in before))
            if last.kind != "departure":
                yield Doubt(earliest, last.latest.lsn, None, None if is_all else altered, altered)
        if manifest.number <= floor:
            return


def _reaches(position: Position, segment: Segment) -> bool:
    return segment.end >= position


def _definitions_at_end(manifest: Manifest, name: str) -> list[Definition]:
    """Those that the table may have had, since the catalog is read later than a window ends."""
    if not (entry := manifest.entry(name)):
        return []
    former = (each.definition for each in entry.former if each.until > manifest.end.lsn)
    return [*former, entry.definition]


def _altered(old: Definition, new: Definition) -> frozenset[int]:
    def versions(table: Definition) -> set[tuple[int, str, tuple[str, ...], bool]]:
        return {(c.attnum, c.version, c.type_versions, c.hashed) for c in table.mirrored}

    added = range(old.last_attnum + 1, new.last_attnum + 1)  # even if they are gone again
    return frozenset(attnum for attnum, *_ in versions(new) - versions(old)).union(added)


def _is_followed(old: Definition, new: Definition) -> bool:
    """Whether it is the same table, whose changes were all sent from the one to the other."""

    def sending(table: Definition) -> object:
        leaves = {leaf.membership or leaf.publishing for leaf in table.leaves}
        return table.relation, table.append_only, table.via_root, table.hash_key_id, leaves

    return sending(old) == sending(new) and not (old.problem or new.problem)
