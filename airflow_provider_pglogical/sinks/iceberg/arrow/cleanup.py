"""Expire a table's old snapshots, and delete the files that nothing needs any more."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator

from pyiceberg.manifest import ManifestFile
from pyiceberg.serializers import FromInputFile
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import SnapshotRefType
from pyiceberg.table.snapshots import Snapshot, ancestors_of

from airflow_provider_pglogical.config.locations import folder, local_path
from airflow_provider_pglogical.sinks.iceberg import marks
from airflow_provider_pglogical.sinks.iceberg.arrow.storage import Storage
from airflow_provider_pglogical.sinks.lake import disk, leftovers

logger = logging.getLogger(__name__)

_DAY_MILLIS = 86_400_000
_MAX_AGE = "history.expire.max-snapshot-age-ms"
_ALWAYS_KEPT = 24  # snapshots, whatever they weigh, since queries may still be reading them
_MIN_HISTORY_BYTES = 4 << 20
ORPHAN_SECONDS = 3 * 86_400  # a younger file may belong to a commit that is under way


def is_allowed(metadata: TableMetadata, location: str) -> bool:
    """Not if it shares its files: it says so, or its folder is a copy of another table's."""
    is_own = folder(metadata.location) == folder(location)
    return is_own and metadata.properties.get("gc.enabled", "true").lower() == "true"


def expired(metadata: TableMetadata) -> list[int]:
    """The snapshots that no tag, branch or `history.expire.*` property keeps.

    A table without an age of its own may also limit its history by size.
    """
    properties, now = metadata.properties, time.time_ns() // 1_000_000
    max_age = int(properties.get(_MAX_AGE, 5 * _DAY_MILLIS))
    if _MAX_AGE not in properties and (heavy := _first_too_heavy(metadata)):
        max_age = min(max_age, now - heavy.timestamp_ms - 1)
    min_count = int(properties.get("history.expire.min-snapshots-to-keep", 1))
    kept = {each.snapshot_id for each in metadata.snapshots if now - each.timestamp_ms <= max_age}
    for ref in metadata.refs.values():
        kept.add(ref.snapshot_id)
        if ref.snapshot_ref_type == SnapshotRefType.BRANCH:
            line = ancestors_of(metadata.snapshot_by_id(ref.snapshot_id), metadata)
            kept.update(
                each.snapshot_id
                for count, each in enumerate(line, 1)
                if count <= (ref.min_snapshots_to_keep or min_count)
                or now - each.timestamp_ms <= (ref.max_snapshot_age_ms or max_age)
            )
    return [each.snapshot_id for each in metadata.snapshots if each.snapshot_id not in kept]


def _first_too_heavy(metadata: TableMetadata) -> Snapshot | None:
    """The newest snapshot that would make the table's history too large a multiple of its size."""
    ratio, current = metadata.properties.get(marks.HISTORY_RATIO), metadata.current_snapshot()
    if not (ratio and current):
        return None
    room = max(float(ratio) * _bytes(current, "total-files-size"), _MIN_HISTORY_BYTES)
    for count, snapshot in enumerate(ancestors_of(current, metadata)):
        if room < 0 and count >= _ALWAYS_KEPT:
            return snapshot
        room -= _bytes(snapshot, "removed-files-size")  # which only earlier snapshots need
    return None


def _bytes(snapshot: Snapshot, key: str) -> int:
    return int((snapshot.summary and snapshot.summary[key]) or 0)


def stale_metadata(before: TableMetadata, after: TableMetadata) -> list[str]:
    """The metadata files that a commit has dropped from the table's log, if they are to go."""
    if after.properties.get("write.metadata.delete-after-commit.enabled", "").lower() != "true":
        return []
    listed = {entry.metadata_file for entry in after.metadata_log}
    return [each.metadata_file for each in before.metadata_log if each.metadata_file not in listed]


def delete_unused(
    io: Storage, before: TableMetadata, after: TableMetadata, orphans_before: float
) -> None:
    """Delete the files that an expiry has freed, and our orphans from before this time.

    Files go by their names, which are unique, since one folder's path has many spellings.
    """
    needed = {_name(path) for path in (*_files(io, after.snapshots), *_statistics(after))}
    gone = [each for each in before.snapshots if not after.snapshot_by_id(each.snapshot_id)]
    ids = {each.snapshot_id for each in gone}
    freed = (p for p in (*_files(io, gone), *_statistics(before, ids)) if _name(p) not in needed)
    delete(io, [*freed, *_orphans(io, after, needed, orphans_before)])


def delete_tagged(io: Storage, metadata: TableMetadata, tag: str) -> None:
    """Delete the files of a commit that was never published."""
    places = load_location_provider(metadata.location, metadata.properties)
    for place in (places.data_path, places.metadata_path):
        with contextlib.suppress(OSError):
            delete(io, [f"{place}/{path}" for path in io.files_below(place) if tag in path])


def delete(io: Storage, paths: Iterable[str]) -> None:
    for path in paths:
        if local_path(path):
            disk.delete(path.rpartition("/")[0], [_name(path)])
        else:
            with contextlib.suppress(FileNotFoundError):
                io.delete(path)


def _orphans(io: Storage, metadata: TableMetadata, needed: set[str], before: float) -> list[str]:
    folder = metadata.location.rstrip("/")
    try:
        files = io.files_below(folder)
    except OSError as error:  # storage that a catalog manages may not be listed
        logger.warning("Orphan files stay in %s, which cannot be listed: %s", folder, error)
        return []
    orphans = [
        f"{folder}/{path}"
        for path, file in files.items()
        if _name(path) not in needed
        and file.mtime.timestamp() < before
        and leftovers.is_ours(folder, path, leftovers.ICEBERG, lambda at: io.new_input(at).open())
    ]
    if orphans and _holds_another_table(io, metadata, files):
        logger.warning("Orphan files stay in %s, since it also holds another table", folder)
        return []
    return orphans


def _holds_another_table(io: Storage, metadata: TableMetadata, paths: Iterable[str]) -> bool:
    """A catalog does not keep two tables from sharing a folder."""
    own = {_name(entry.metadata_file) for entry in metadata.metadata_log}
    others = (path for path in paths if path.endswith(".metadata.json") and _name(path) not in own)
    files = (io.new_input(f"{metadata.location.rstrip('/')}/{path}") for path in others)
    return any(FromInputFile.table_metadata(f).table_uuid != metadata.table_uuid for f in files)


def _statistics(metadata: TableMetadata, of_snapshots: set[int] | None = None) -> list[str]:
    files = [*metadata.statistics, *metadata.partition_statistics]
    return [
        each.statistics_path
        for each in files
        if of_snapshots is None or each.snapshot_id in of_snapshots
    ]


def _files(io: Storage, snapshots: Iterable[Snapshot]) -> Iterator[str]:
    manifests: dict[str, ManifestFile] = {}
    for snapshot in snapshots:
        yield snapshot.manifest_list
        manifests |= {each.manifest_path: each for each in snapshot.manifests(io)}
    for path, manifest in manifests.items():
        yield path
        yield from (entry.data_file.file_path for entry in manifest.fetch_manifest_entry(io))


def _name(path: str) -> str:
    return path.rpartition("/")[2]
