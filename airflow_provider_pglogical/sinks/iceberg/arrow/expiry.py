"""Which of a table's snapshots expire."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import SnapshotRefType
from pyiceberg.table.snapshots import Snapshot

from airflow_provider_pglogical.sinks.iceberg import marks
from airflow_provider_pglogical.sinks.lake import history

REMOVED_SO_FAR = "pglogical.total-removed-files-size"  # in a snapshot's summary
_MAX_AGE = "history.expire.max-snapshot-age-ms"
_DEFAULT_AGE = 5 * 86_400_000


class Expiry(NamedTuple):
    """The ids of the snapshots that go."""

    ended: set[int]  # they are too old or too heavy, and their files go with them
    thinned: set[int]  # they are too close to others. A query may still be reading their files.


def expired(metadata: TableMetadata, named: int | None) -> Expiry:
    """The snapshots that no tag, branch, property or set of versions keeps.

    A table without an age of its own is thinned, and may also limit its history by size.
    """
    line, has_age = _in_order(metadata), _MAX_AGE in metadata.properties
    since = history.now() - int(metadata.properties.get(_MAX_AGE, _DEFAULT_AGE))
    if not has_age and (heavy := _first_too_heavy(metadata, line)):
        since = max(since, heavy.timestamp_ms + 1)
    kept = {named, *_held_by_refs(metadata)}
    ended = {each.snapshot_id for each in line if each.timestamp_ms < since} - kept
    rest = [each for each in line if each.snapshot_id not in ended]
    return Expiry(ended, set() if has_age else set(_crowded(rest)) - kept)


def detached(metadata: TableMetadata, going: set[int]) -> set[int]:
    """The snapshots that stay, and that the current one descends from only through some that go.

    They need a tag. Without any, Java's expiry takes such a snapshot for one that was rolled back,
    and deletes the files that it added, though the table still has them.
    """
    heads = marks.kept_snapshots(metadata.refs) | {metadata.current_snapshot_id}
    ancestors = {each.snapshot_id for head in heads for each in _ancestors(metadata, head)}
    connected = _ancestors(metadata, metadata.current_snapshot_id, going)
    return ancestors - going - {each.snapshot_id for each in connected}


def last_unread(metadata: TableMetadata) -> int:
    """The sequence number of a snapshot that is no newer than any that a query may be reading.

    That goes by the table's own time too, so a writer can tell from a version what may be deleted.
    """
    oldest = min(history.oldest_reader(), metadata.last_updated_ms - history.READER_SECONDS * 1000)
    return max((_number(s) for s in metadata.snapshots if s.timestamp_ms <= oldest), default=0)


def size(snapshot: Snapshot | None, key: str) -> int:
    return int((snapshot and snapshot.summary and snapshot.summary[key]) or 0)


def _held_by_refs(metadata: TableMetadata) -> Iterator[int]:
    min_count = int(metadata.properties.get("history.expire.min-snapshots-to-keep", 1))
    for name, ref in metadata.refs.items():
        if not marks.kept_snapshots([name]):
            yield ref.snapshot_id
        if ref.snapshot_ref_type == SnapshotRefType.BRANCH:
            since = history.now() - (ref.max_snapshot_age_ms or 0)
            for count, each in enumerate(_ancestors(metadata, ref.snapshot_id), 1):
                if count <= (ref.min_snapshots_to_keep or min_count) or each.timestamp_ms > since:
                    yield each.snapshot_id


def _first_too_heavy(metadata: TableMetadata, line: Sequence[Snapshot]) -> Snapshot | None:
    """The newest snapshot that would make the table's history too large a multiple of its size."""
    ratio, oldest = metadata.properties.get(history.RATIO), history.oldest_reader()
    room = history.room(ratio, size(metadata.current_snapshot(), "total-files-size"))
    for count, (later, snapshot) in enumerate(pairwise(reversed(line)), 1):
        room -= _own_bytes(snapshot, later)
        if room < 0 and count >= history.ALWAYS_KEPT and later.timestamp_ms <= oldest:
            return snapshot
    return None


def _own_bytes(snapshot: Snapshot, later: Snapshot) -> int:
    """At most, of the files that it needs and the next one that is left does not."""
    if later.parent_snapshot_id == snapshot.snapshot_id:
        return size(later, "removed-files-size")
    whole = size(snapshot, "total-files-size")
    removed = size(later, REMOVED_SO_FAR) - size(snapshot, REMOVED_SO_FAR)
    return removed if 0 < removed < whole else whole


def _crowded(line: Sequence[Snapshot]) -> Iterator[int]:
    """Of dense commits before the recent ones, the older stay ever further apart."""
    now, last = history.now(), line[0] if line else None
    for snapshot, later in pairwise(line[1 : 1 - history.RECENT]):
        assert last
        commits, time = _number(later) - _number(snapshot), snapshot.timestamp_ms
        apart = max(history.READER_SECONDS * 1000 / 4, (now - time) / 4)
        if time - last.timestamp_ms < apart and history.is_dense(
            later.timestamp_ms - time, commits
        ):
            yield snapshot.snapshot_id
        else:
            last = snapshot


def _ancestors(
    metadata: TableMetadata, at: int | None, without: set[int] | None = None
) -> Iterator[Snapshot]:
    """A snapshot itself first. PyIceberg's own function searches all snapshots for each."""
    by_id = {s.snapshot_id: s for s in metadata.snapshots if s.snapshot_id not in (without or ())}
    while at is not None and (snapshot := by_id.get(at)):
        yield snapshot
        at = snapshot.parent_snapshot_id


def _in_order(metadata: TableMetadata) -> list[Snapshot]:
    return sorted(metadata.snapshots, key=lambda each: (_number(each), each.timestamp_ms))


def _number(snapshot: Snapshot) -> int:
    return snapshot.sequence_number or 0
