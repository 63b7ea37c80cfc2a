"""One commit to an Iceberg table, from the metadata that was planned to the next."""

# PyIceberg's models take their fields' names, but are typed by their aliases.
# mypy: disable-error-code="call-arg"

import contextlib
from collections.abc import Collection
from functools import cached_property
from typing import Any

from pyiceberg.table import update as u
from pyiceberg.table.metadata import TableMetadata, new_table_metadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER

from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.sinks.iceberg import marks
from airflow_provider_pglogical.sinks.iceberg.arrow import cleanup, evolution, expiry, updates
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import IcebergFiles
from airflow_provider_pglogical.sinks.iceberg.arrow.manifests import Listing, SnapshotWriter
from airflow_provider_pglogical.sinks.iceberg.arrow.tables import Version
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.lake import leftovers
from airflow_provider_pglogical.sinks.lake.files import FileChanges
from airflow_provider_pglogical.sinks.lake.watermarks import as_properties


class Transaction:
    """Columns, partitioning, rows, watermark and properties all change in one commit.

    Files are written by its `metadata`, and have its `tag` in their names. It ends with one of the
    `stage` methods, and nothing shows until their result is published.
    """

    def __init__(self, version: Version, tag: str = "", *, fenced: bool = True) -> None:
        """Unless it is `fenced`, its files may be committed by a later transaction."""
        self.base, self.io, self.tag = version.metadata(), version.io, tag or leftovers.new_tag()
        self.listing = Listing(self.base.current_snapshot() if self.base else None, self.io)
        self._version, self._unstamped = version, self.tag
        self._updates: list[Any] = []  # from the base to `metadata`
        if base := self.base:
            self.metadata: TableMetadata = base
            if fenced:
                self.tag = leftovers.stamped(self.tag, base.table_uuid, base.next_sequence_number())

    def evolve(self, commit: Commit) -> None:
        """Give the table the commit's layout and properties, creating it if need be."""
        if self.base is None:
            schema, spec, properties = evolution.new_table(commit)
            location = self._version.location
            self.metadata = new_table_metadata(
                schema, spec, UNSORTED_SORT_ORDER, location, properties
            )
            return
        if changes := list(evolution.updates_for(self.base, commit)):
            self.metadata = u.update_table_metadata(self.base, tuple(changes))
        self._updates = changes

    @cached_property
    def files(self) -> IcebergFiles:
        return IcebergFiles(self.metadata, self.io, self.tag)

    def discard(self) -> None:
        """Delete the files of a commit that was never published, as they may fill a disk."""
        with contextlib.suppress(Exception):
            cleanup.delete_tagged(self.io, self.metadata, self._unstamped)

    def stage(self, changes: FileChanges, watermark: Watermark, *, same_rows: bool = False) -> Any:
        """Write a snapshot."""
        writer = SnapshotWriter(self.metadata, self.listing, self.io, self.tag)
        snapshot = writer.write(changes, as_properties(watermark), same_rows=same_rows)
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

    def stage_watermark(self, watermark: Watermark, snapshot_id: int | None, *changes: Any) -> Any:
        """Copy a snapshot's watermark to the properties, and drop the SQL writer's old branches."""
        branches = marks.branch_commits(self.metadata.refs)
        done = (name for name, commit in branches.items() if commit <= watermark.commit)
        removals = [u.RemoveSnapshotRefUpdate(ref_name=name) for name in done]
        changes += (
            u.SetPropertiesUpdate(updates=marks.copy(watermark, snapshot_id)),
            *(each for each in removals if each not in changes),
        )
        return self._version.stage(self.metadata, self._updates, changes)

    def stage_expiry(
        self, watermark: Watermark, snapshot_ids: Collection[int], refs: Collection[str] = ()
    ) -> Any:
        """Remove these snapshots, and these tags and branches."""
        had = marks.kept_snapshots(self.metadata.refs)
        wanted = expiry.detached(self.metadata, set(snapshot_ids))
        dropped = {*refs, *(f"{marks.KEPT}{each}" for each in had - wanted)}
        tags = (
            u.SetSnapshotRefUpdate(
                ref_name=f"{marks.KEPT}{each}", type=SnapshotRefType.TAG, snapshot_id=each
            )
            for each in sorted(wanted - had)
        )
        return self.stage_watermark(
            watermark,
            self.metadata.current_snapshot_id,
            *(u.RemoveSnapshotRefUpdate(ref_name=name) for name in sorted(dropped)),
            *tags,
            updates.TrimSnapshotLog(list(snapshot_ids)),
            u.RemoveSnapshotsUpdate(snapshot_ids=list(snapshot_ids)),
        )
