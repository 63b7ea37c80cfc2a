"""One commit to an Iceberg table, from the metadata that was planned to the next."""

# PyIceberg's models take their fields' names, but are typed by their aliases.
# mypy: disable-error-code="call-arg"

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.table import DataScan
from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata, new_table_metadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Operation
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER

from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import RESCUED
from airflow_provider_pglogical.protocol.arrays import Ints
from airflow_provider_pglogical.sinks.iceberg import marks
from airflow_provider_pglogical.sinks.iceberg.arrow import cleanup, evolution
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import DataFiles, LiveFile
from airflow_provider_pglogical.sinks.iceberg.arrow.manifests import FileChanges, SnapshotWriter
from airflow_provider_pglogical.sinks.iceberg.arrow.tables import Version
from airflow_provider_pglogical.sinks.iceberg.column_metrics import metrics_of_others
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.lake import frames, leftovers
from airflow_provider_pglogical.sinks.lake.watermarks import stamp

_UNPARSED = ("format-version",)  # given as a property, but stored apart from them


@dataclass(frozen=True)
class RowFiles:
    """What a task needs to read and change a table's rows. It is small, and can be pickled."""

    files: DataFiles
    copy_on_write: bool
    rescued_names: dict[str, str] | None  # the keys of `_cdc_rescued` that stay, if any changes

    def read(self, file: LiveFile, names: Sequence[str]) -> Iterator[tuple[Ints, pa.RecordBatch]]:
        """As `DataFiles.read`, with rescued values under their columns' new names."""
        for positions, batch in self.files.read(file, names):
            if self.rescued_names is not None and RESCUED in names:
                rekeyed = _rekeyed(batch[RESCUED], self.rescued_names)
                batch = batch.set_column(list(names).index(RESCUED), RESCUED, rekeyed)
            yield positions, batch

    def add(self, batches: Iterable[pa.RecordBatch]) -> FileChanges:
        return FileChanges(list(self.files.write(batches)))

    def delete(self, file: LiveFile, positions: Ints) -> FileChanges:
        """Delete a file's rows at these positions. Its other rows get their new rescued names."""
        if self._has_old_names(file) or (self.copy_on_write and len(positions)):
            return self.rewrite([file], lambda at: ~np.isin(at, positions))
        if len(positions) == file.data.record_count:
            return FileChanges(removed=[file.data])
        return FileChanges(
            [self.files.write_deletes(file.data, positions)] if len(positions) else []
        )

    def rewrite(
        self, files: Sequence[LiveFile], keep: Callable[[Ints], object] | None = None
    ) -> FileChanges:
        """Replace files by new ones with their live rows, or those at the positions to keep."""
        batches = (
            batch.filter(keep(positions)) if keep else batch
            for file in files
            for positions, batch in self.read(file, list(self.files.fields))
        )
        return FileChanges(list(self.files.write(batches)), [file.data for file in files])

    def _has_old_names(self, file: LiveFile) -> bool:
        batches = () if self.rescued_names is None else self.files.read(file, [RESCUED])
        return any(batch[RESCUED].null_count < len(batch) for _, batch in batches)


class Draft:
    """A commit in the making. Files are written by its `metadata`, and `stage` ends it.

    Columns, partitioning, rows, watermark and properties all change in that one commit.
    """

    def __init__(self, version: Version) -> None:
        self._version, self._base = version, version.metadata()
        self._updates: list[u.TableUpdate] = []  # from the base to `metadata`
        self._emptied, self.tag = False, leftovers.new_tag()
        self._rescued_names: dict[str, str] | None = None
        if self._base:
            self.metadata: TableMetadata = self._base

    @contextlib.contextmanager
    def staging(self) -> Iterator[None]:
        """Write the files within this. If that fails, they are deleted, as they may fill a disk."""
        try:
            yield
        except Exception:
            with contextlib.suppress(Exception):
                cleanup.delete_tagged(self._version.io, self.metadata, self.tag)
            raise

    def evolve(self, commit: Commit, *, emptied: bool) -> None:
        """Give the table the commit's layout and properties, creating it if need be."""
        base, layout, options = self._base, commit.layout, commit.options
        old, self._emptied = commit.previous.layout if commit.previous else None, emptied
        schema = evolution.schema_for(base, old, layout, emptied=emptied)
        properties = {k: v for k, v in options.properties.items() if k not in _UNPARSED}
        if "" in (comments := layout.changed_comments(old)):
            properties = {"comment": comments[""] or ""} | properties
        if base is None:
            spec = evolution.spec_for(None, schema, layout, options)
            self.metadata = new_table_metadata(
                schema,
                spec,
                UNSORTED_SORT_ORDER,
                self._version.location,
                marks.DEFAULTS | properties,
            )
            return
        updates = self._updates
        if schema.fields != base.schema().fields:
            # A REST catalog gives a schema that it already has its earlier id.
            if (same := next((each for each in base.schemas if each == schema), None)) is None:
                next_id = max(each.schema_id for each in base.schemas) + 1
                same = schema.model_copy(update={"schema_id": next_id})
                updates.append(u.AddSchemaUpdate(schema=same))
            updates.append(u.SetCurrentSchemaUpdate(schema_id=same.schema_id))
        if emptied and (not old or old.partition_by or layout.partition_by):
            spec = evolution.spec_for(base, schema, layout, options)
            if spec.spec_id not in base.specs():
                updates.append(u.AddPartitionSpecUpdate(spec=spec))
            updates.append(u.SetDefaultSpecUpdate(spec_id=spec.spec_id))
        if not properties.items() <= base.properties.items():
            updates.append(u.SetPropertiesUpdate(updates=properties))
        if stale := metrics_of_others(base.properties, schema.column_names):
            updates.append(u.RemovePropertiesUpdate(removals=stale))
        if updates:
            self.metadata = u.update_table_metadata(base, tuple(updates))
        if old and not emptied:
            self._rescued_names = frames.rescued_names(old, layout)

    @cached_property
    def rows(self) -> RowFiles:
        # Iceberg's default, which applies to a table that someone else has made.
        mode = self.metadata.properties.get("write.merge.mode", "copy-on-write")
        files = DataFiles(self.metadata, self._version.io, self.tag)
        return RowFiles(files, mode == "copy-on-write", self._rescued_names)

    @cached_property
    def live_files(self) -> list[LiveFile]:
        """The table's files when it was planned."""
        if self._base is None:
            return []
        tasks = DataScan(self._base, self._version.io).plan_files()
        files = [LiveFile(task.file, tuple(task.delete_files)) for task in tasks]
        if any(
            each.file_format != FileFormat.PARQUET for f in files for each in (f.data, *f.deletes)
        ):
            raise UnsupportedError("some of its files are not Parquet")
        return sorted(files, key=lambda file: file.data.file_path)

    def stage(
        self, changes: FileChanges, watermark: Watermark, operation: Operation | None = None
    ) -> Any:
        """Write the snapshot and the metadata. Nothing shows until that is published."""
        changes.removed += self._dangling_deletes(changes)
        operation = operation or changes.operation
        if self._emptied and self.metadata.current_snapshot_id is not None:
            operation = Operation.OVERWRITE
        snapshot = SnapshotWriter(self.metadata, self._version.io, self.tag).write(
            changes, operation, stamp(watermark), emptied=self._emptied
        )
        main = self.metadata.refs.get(MAIN_BRANCH)
        retention = main.model_dump(exclude={"snapshot_id", "snapshot_ref_type"}) if main else {}
        move = u.SetSnapshotRefUpdate(
            ref_name=MAIN_BRANCH,
            type=SnapshotRefType.BRANCH,
            snapshot_id=snapshot.snapshot_id,
            **retention,
        )
        add = u.AddSnapshotUpdate(snapshot=snapshot)
        return self.stage_watermark(watermark, snapshot.snapshot_id, add, move)

    def stage_watermark(
        self, watermark: Watermark, snapshot_id: int | None, *updates: u.TableUpdate
    ) -> Any:
        """Copy a snapshot's watermark to the properties, and drop the SQL writer's old branches."""
        branches = marks.branch_commits(self.metadata.refs)
        done = (name for name, commit in branches.items() if commit <= watermark.commit)
        removals = [u.RemoveSnapshotRefUpdate(ref_name=name) for name in done]
        updates += (
            u.SetPropertiesUpdate(updates=marks.copy(watermark, snapshot_id)),
            *(each for each in removals if each not in updates),
        )
        return self._version.stage(self.metadata, self._updates, updates)

    def stage_expiry(
        self, watermark: Watermark, snapshot_ids: list[int], refs: Iterable[str] = ()
    ) -> Any:
        """Remove these snapshots, and these tags and branches."""
        return self.stage_watermark(
            watermark,
            self.metadata.current_snapshot_id,
            *(u.RemoveSnapshotRefUpdate(ref_name=name) for name in refs),
            u.RemoveSnapshotsUpdate(snapshot_ids=snapshot_ids),
        )

    def _dangling_deletes(self, changes: FileChanges) -> list[DataFile]:
        """The delete files that apply to nothing once these data files are gone."""
        gone = {file.file_path for file in changes.removed if file.content == DataFileContent.DATA}
        files = self.live_files if gone else []
        needed = {
            each for file in files if file.data.file_path not in gone for each in file.deletes
        }
        return list({each for file in files for each in file.deletes} - needed - {*changes.removed})


def _rekeyed(rescued: pa.MapArray, names: dict[str, str]) -> pa.MapArray:
    if rescued.null_count == len(rescued):
        return rescued
    maps = ([(names[k], v) for k, v in pairs or () if k in names] for pairs in rescued.to_pylist())
    return pa.array([pairs or None for pairs in maps], rescued.type)
