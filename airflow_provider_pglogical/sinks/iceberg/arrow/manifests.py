"""From the files that a commit adds and removes to its snapshot."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pyiceberg import manifest as m
from pyiceberg.io import FileIO
from pyiceberg.table import snapshots
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Operation, Snapshot, Summary

from airflow_provider_pglogical.sinks.lake import leftovers

_Group = tuple[int, m.ManifestContent]  # a manifest holds one spec's data files, or its deletes


@dataclass
class FileChanges:
    """The data and delete files that a commit adds and removes."""

    added: list[m.DataFile] = field(default_factory=list)
    removed: list[m.DataFile] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Iterable["FileChanges"]) -> "FileChanges":
        whole = cls()
        for part in parts:
            whole.added += part.added
            whole.removed += part.removed
        return whole

    @property
    def operation(self) -> Operation:
        adds_rows = [file.content == m.DataFileContent.DATA for file in self.added]
        if all(adds_rows) and not self.removed:
            return Operation.APPEND
        return Operation.OVERWRITE if any(adds_rows) else Operation.DELETE


class _DeleteManifestWriter(m.ManifestWriterV2):
    """PyIceberg writes manifests of data files only."""

    def content(self) -> m.ManifestContent:
        return m.ManifestContent.DELETES

    @property
    def _meta(self) -> dict[str, str]:
        return super()._meta | {"content": "deletes"}


class SnapshotWriter:
    """Writes the manifests of one snapshot that follows a table's current one."""

    def __init__(self, metadata: TableMetadata, io: FileIO, tag: str) -> None:
        self._io, self._tag = io, tag
        self._metadata, self._parent = metadata, metadata.current_snapshot()
        self._id = metadata.new_snapshot_id()
        self._locations = load_location_provider(metadata.location, metadata.properties)

    def write(
        self, changes: FileChanges, operation: Operation, stamp: dict[str, str], *, emptied: bool
    ) -> Snapshot:
        """With `emptied`, none of the parent's files is kept."""
        parent, sequence = self._parent, self._metadata.next_sequence_number()
        parent_id, kept = parent.snapshot_id if parent else None, None if emptied else parent
        manifests = list(self._manifests(kept, changes, merge=operation == Operation.REPLACE))
        name = f"snap-{self._id}-1-{leftovers.new_name(self._tag)}.avro"
        path = self._locations.new_metadata_location(name)
        output = self._io.new_output(path)
        with m.write_manifest_list(2, output, self._id, parent_id, sequence, "deflate") as writer:
            writer.add_manifests(manifests)
        counts = _counts(changes, kept.summary if kept else None)
        return Snapshot.model_validate(
            {
                "snapshot-id": self._id,
                "parent-snapshot-id": parent_id,
                "sequence-number": sequence,
                "manifest-list": path,
                "summary": Summary(operation, **counts, **stamp),
                "schema-id": self._metadata.current_schema_id,
            }
        )

    def _manifests(
        self, parent: Snapshot | None, changes: FileChanges, *, merge: bool
    ) -> Iterator[m.ManifestFile]:
        """Manifests that lose a file are written again. So are small ones, once there are many."""
        properties, removed = self._metadata.properties, {f.file_path for f in changes.removed}
        old = parent.manifests(self._io) if parent else []
        merge |= len(old) >= int(properties.get("commit.manifest.min-count-to-merge", 100))
        full = int(properties.get("commit.manifest.target-size-bytes", 8 << 20)) // 2
        carried: dict[_Group, list[m.ManifestEntry]] = defaultdict(list)
        for manifest in (
            each for each in old if each.has_added_files() or each.has_existing_files()
        ):
            small = merge and manifest.manifest_length < full
            entries = manifest.fetch_manifest_entry(self._io) if small or removed else []
            if small or any(entry.data_file.file_path in removed for entry in entries):
                carried[manifest.partition_spec_id, manifest.content] += entries
            else:
                yield manifest
        added: dict[_Group, list[m.DataFile]] = defaultdict(list)
        for file in changes.added:
            added[file.spec_id, m.ManifestContent(min(file.content, 1))].append(file)
        for group in sorted(added.keys() | carried.keys()):
            with self._writer(*group) as writer:
                for file in added[group]:
                    writer.add(m.ManifestEntry.from_args(data_file=file))
                for entry in carried[group]:
                    (writer.delete if entry.data_file.file_path in removed else writer.existing)(
                        entry
                    )
            yield writer.to_manifest_file()

    def _writer(self, spec_id: int, content: m.ManifestContent) -> m.ManifestWriter:
        kind = m.ManifestWriterV2 if content == m.ManifestContent.DATA else _DeleteManifestWriter
        output = self._io.new_output(
            self._locations.new_metadata_location(f"{leftovers.new_name(self._tag)}-m0.avro")
        )
        spec, schema = self._metadata.specs()[spec_id], self._metadata.schema()
        return kind(spec, schema, output, self._id, "deflate")


def _counts(changes: FileChanges, previous: Summary | None) -> dict[str, str]:
    """What a summary says of this snapshot's files, and of the table's."""
    metrics = snapshots.UpdateMetrics()
    for file in changes.added:
        metrics.add_file(file)
    for file in changes.removed:
        metrics.remove_file(file)
    own = Summary(Operation.OVERWRITE, **metrics.to_dict())
    return snapshots.update_snapshot_summaries(own, previous).additional_properties
