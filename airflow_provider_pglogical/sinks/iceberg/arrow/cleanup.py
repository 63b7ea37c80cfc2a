"""Delete the files that a table does not need any more."""

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator

from pyiceberg.manifest import ManifestFile
from pyiceberg.serializers import FromInputFile
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Snapshot

from airflow_provider_pglogical.config.locations import folder, local_path
from airflow_provider_pglogical.sinks.iceberg.arrow import avro, expiry
from airflow_provider_pglogical.sinks.iceberg.arrow.storage import Storage
from airflow_provider_pglogical.sinks.lake import disk, leftovers

logger = logging.getLogger(__name__)

ORPHAN_SECONDS = 3 * 86_400  # a younger file may belong to a commit that is under way


def is_allowed(metadata: TableMetadata, location: str) -> bool:
    """Not if it shares its files: it says so, or its folder is a copy of another table's."""
    is_own = folder(metadata.location) == folder(location)
    return is_own and metadata.properties.get("gc.enabled", "true").lower() == "true"


def stale_metadata(before: TableMetadata, after: TableMetadata) -> list[str]:
    """The metadata files that a commit has dropped from the table's log, if they are to go."""
    if after.properties.get("write.metadata.delete-after-commit.enabled", "").lower() != "true":
        return []
    listed = {entry.metadata_file for entry in after.metadata_log}
    return [each.metadata_file for each in before.metadata_log if each.metadata_file not in listed]


def delete_unused(
    io: Storage,
    before: TableMetadata,
    after: TableMetadata,
    orphans_before: float,
    thinned: Collection[int] = (),
) -> None:
    """Delete the files that an expiry has freed, and our orphans from before this time.

    Those of snapshots that were `thinned`, now or earlier, stay until no query can be reading them.
    Files go by their names, which are unique, since one folder's path has many spellings.
    """
    needed = {_name(path) for path in (*_files(io, after.snapshots), *_statistics(after))}
    ids = {s.snapshot_id for s in before.snapshots} - {s.snapshot_id for s in after.snapshots}
    gone = [s for s in before.snapshots if s.snapshot_id in ids and s.snapshot_id not in thinned]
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
    unused, unread = (
        {path for path in files if _name(path) not in needed},
        expiry.last_unread(metadata),
    )
    settled = {path for path in unused if leftovers.is_settled(path, metadata.table_uuid, unread)}
    orphans = [
        path
        for path in unused - settled
        if files[path].mtime.timestamp() < before
        and leftovers.is_ours(folder, path, leftovers.ICEBERG, lambda at: io.new_input(at).open())
    ]
    if orphans and _holds_another_table(io, metadata, files):
        logger.warning("Orphan files stay in %s, since it also holds another table", folder)
        orphans = []
    return [f"{folder}/{path}" for path in (*settled, *orphans)]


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
        manifests |= {e.manifest_path: e for e in avro.read_list(io, snapshot.manifest_list)}
    for path, manifest in manifests.items():
        yield path
        yield from (entry.data_file.file_path for entry in avro.read_manifest(io, manifest, {}))


def _name(path: str) -> str:
    return path.rpartition("/")[2]
