"""List a snapshot's files, and write the snapshot that follows it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

from pyiceberg import manifest as m
from pyiceberg.io import FileIO
from pyiceberg.table import snapshots
from pyiceberg.table.delete_file_index import DeleteFileIndex
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Operation, Snapshot, Summary
from pyiceberg.utils.concurrent import ExecutorFactory

from airflow_provider_pglogical.sinks.iceberg.arrow import avro, expiry
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import Entry
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.lake import history, leftovers
from airflow_provider_pglogical.sinks.lake.files import DataFile, FileChanges

_Group = tuple[int, m.ManifestContent]  # a manifest holds one spec's data files, or its deletes
_FEW = 2  # manifests, which are read sooner than threads start
_TINY = 32 << 10  # bytes of a manifest, whose entries cost less to carry on than it costs to open


class Listing:
    """A snapshot's files. Its manifests are read only once their entries are needed."""

    def __init__(self, snapshot: Snapshot | None, io: FileIO) -> None:
        self.snapshot, self._io = snapshot, io
        self.encoded: avro.Encoded = {}  # of the entries that have been read

    def __iter__(self) -> Iterator[DataFile]:
        return iter(self._files)

    @cached_property
    def manifests(self) -> list[m.ManifestFile]:
        listed = avro.read_list(self._io, self.snapshot.manifest_list) if self.snapshot else []
        return [each for each in listed if each.has_added_files() or each.has_existing_files()]

    @cached_property
    def entries(self) -> dict[m.ManifestFile, list[m.ManifestEntry]]:
        read = partial(avro.read_manifest, self._io, known=self.encoded)
        each = ExecutorFactory.get_or_create().map if len(self.manifests) > _FEW else map
        return dict(zip(self.manifests, each(read, self.manifests), strict=True))

    @cached_property
    def _files(self) -> list[DataFile]:
        index, data, files = DeleteFileIndex(), [], []
        for entry in (entry for entries in self.entries.values() for entry in entries):
            if entry.data_file.file_format != m.FileFormat.PARQUET:
                raise UnsupportedError("some of its files are not Parquet")
            if entry.data_file.content == m.DataFileContent.DATA:
                data.append((entry.sequence_number or 0, entry.data_file))
            else:
                index.add_delete_file(entry, entry.data_file.partition)
        for sequence, file in data:
            deletes = frozenset(index.for_data_file(sequence, file, file.partition))
            sizes = file.file_size_in_bytes, file.record_count, sum(f.record_count for f in deletes)
            partition = file.spec_id, repr(file.partition)
            files.append(DataFile(file.file_path, *sizes, partition, Entry(file, deletes)))
        return files

    def removed_by(self, changes: FileChanges) -> set[m.DataFile]:
        """The data files that go, and the delete files that then apply to nothing or are merged."""
        merged = {file for _, new in changes.deletes for file in new.merged}
        if not (gone := {file.path for file in changes.removed}):
            return merged
        staying = (file.entry for file in self if file.path not in gone)
        needed = {file for data, deletes in staying for file in (data, *deletes)}
        return merged | {e.data_file for each in self.entries.values() for e in each} - needed


class _ManifestWriter(m.ManifestWriterV2):
    """PyIceberg's counts and summaries, around our own Avro. It writes no manifests of deletes."""

    def __init__(self, content: m.ManifestContent, known: avro.Encoded, *arguments: Any) -> None:
        super().__init__(*arguments, "deflate")  # type: ignore[call-arg]
        self._content, self._known, self._records = content, known, list[bytes]()
        self._form = avro.manifest_form(self._spec.partition_type(self._schema))
        self._writer: Any = self

    def content(self) -> m.ManifestContent:
        return self._content

    def write_block(self, entries: list[m.ManifestEntry]) -> None:
        self._records += (self._form.encode_entry(each, self._known) for each in entries)

    def finish(self) -> m.ManifestFile:
        meta = self._meta | {"content": self._content.name.lower()}
        self.output_file = self._form.file(meta, self._records)  # PyIceberg asks for its length
        with self._output_file.create(overwrite=True) as stream:
            stream.write(self.output_file)
        return self.to_manifest_file()


class SnapshotWriter:
    """Writes the manifests of one snapshot that follows a table's current one, the `parent`."""

    def __init__(self, metadata: TableMetadata, parent: Listing, io: FileIO, tag: str) -> None:
        self._metadata, self._parent, self._io, self._tag = metadata, parent, io, tag
        self._id = metadata.new_snapshot_id()
        self._locations = load_location_provider(metadata.location, metadata.properties)

    def write(self, changes: FileChanges, state: dict[str, str], *, same_rows: bool) -> Snapshot:
        """`state` goes into the summary."""
        parent, sequence = self._parent.snapshot, self._metadata.next_sequence_number()
        parent_id = parent.snapshot_id if parent else None
        added = changes.added + [new.file for _, new in changes.deletes]
        removed = self._parent.removed_by(changes)
        manifests = list(self._manifests(added, removed, merge=same_rows))
        name = f"snap-{self._id}-1-{leftovers.new_name(self._tag)}.avro"
        path = self._locations.new_metadata_location(name)
        output = self._io.new_output(path)
        lister = m.write_manifest_list(2, output, self._id, parent_id, sequence, "deflate")
        records = [avro.LIST.encode(lister.prepare_manifest(each)) for each in manifests]
        with output.create(overwrite=True) as stream:
            stream.write(avro.LIST.file(lister._meta, records))
        counts = _counts(added, removed, parent.summary if parent else None)
        so_far = expiry.size(parent, expiry.REMOVED_SO_FAR)
        counts[expiry.REMOVED_SO_FAR] = str(so_far + sum(f.file_size_in_bytes for f in removed))
        operation = Operation.REPLACE if same_rows else _operation(changes)
        return Snapshot.model_validate(
            {
                "snapshot-id": self._id,
                "parent-snapshot-id": parent_id,
                "sequence-number": sequence,
                "timestamp-ms": date_after(self._metadata),
                "manifest-list": path,
                "summary": Summary(operation, **counts, **state),
                "schema-id": self._metadata.current_schema_id,
            }
        )

    def _manifests(
        self, added: list[m.DataFile], removed: set[m.DataFile], *, merge: bool
    ) -> Iterator[m.ManifestFile]:
        """Manifests that lose a file are written again. So are small ones, once there are many.

        A new manifest also takes over the tiny ones of its kind, so a small table has two.
        """
        properties, old = self._metadata.properties, self._parent.manifests
        merge |= len(old) >= int(properties.get("commit.manifest.min-count-to-merge", 100))
        full = int(properties.get("commit.manifest.target-size-bytes", 8 << 20)) // 2
        new: dict[_Group, list[m.DataFile]] = defaultdict(list)
        for file in added:
            new[file.spec_id, m.ManifestContent(min(file.content, 1))].append(file)
        carried: dict[_Group, list[m.ManifestEntry]] = defaultdict(list)
        for manifest in old:
            # An entry of a deleted file has its bounds, which may be values that were erased.
            small = merge and (manifest.manifest_length < full or manifest.deleted_files_count)
            group = manifest.partition_spec_id, manifest.content
            small = small or (group in new and manifest.manifest_length < _TINY)
            entries = self._parent.entries[manifest] if small or removed else []
            if not (small or any(entry.data_file in removed for entry in entries)):
                yield manifest
            elif self._has_columns(manifest) or any(e.data_file not in removed for e in entries):
                carried[group] += entries
        for group in sorted(new.keys() | carried.keys()):
            writer = self._writer(*group)
            for file in new[group]:
                writer.add(m.ManifestEntry.from_args(data_file=file))
            for entry in carried[group]:
                (writer.delete if entry.data_file in removed else writer.existing)(entry)
            yield writer.finish()

    def _has_columns(self, manifest: m.ManifestFile) -> bool:
        """Whether the table still has those of its spec. If not, no reader could bind it."""
        spec = self._metadata.specs()[manifest.partition_spec_id]
        return {field.source_id for field in spec.fields} <= self._metadata.schema().field_ids

    def _writer(self, spec_id: int, content: m.ManifestContent) -> _ManifestWriter:
        output = self._io.new_output(
            self._locations.new_metadata_location(f"{leftovers.new_name(self._tag)}-m0.avro")
        )
        spec, schema = self._metadata.specs()[spec_id], self._metadata.schema()
        return _ManifestWriter(content, self._parent.encoded, spec, schema, output, self._id)


def date_after(metadata: TableMetadata) -> int:
    """The time of the next snapshot. Java refuses a table whose times go back."""
    return max(history.now(), metadata.last_updated_ms + 1)


def _operation(changes: FileChanges) -> Operation:
    if not (changes.removed or changes.deletes):
        return Operation.APPEND
    return Operation.OVERWRITE if changes.added else Operation.DELETE


def _counts(
    added: list[m.DataFile], removed: set[m.DataFile], previous: Summary | None
) -> dict[str, str]:
    """What a summary says of this snapshot's files, and of the table's."""
    metrics = snapshots.UpdateMetrics()
    for file in added:
        metrics.add_file(file)
    for file in removed:
        metrics.remove_file(file)
    own = Summary(Operation.OVERWRITE, **metrics.to_dict())
    return snapshots.update_snapshot_summaries(own, previous).additional_properties
