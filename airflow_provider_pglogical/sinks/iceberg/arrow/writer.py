"""The driver's side of the Arrow writer: read watermarks, and publish what executors stage."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.table.refs import MAIN_BRANCH
from pyiceberg.table.snapshots import Operation
from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.config.sinks.iceberg_properties import table_obstacle
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.sinks.iceberg import erasure, marks
from airflow_provider_pglogical.sinks.iceberg.arrow import cleanup, large, small
from airflow_provider_pglogical.sinks.iceberg.arrow.draft import Draft
from airflow_provider_pglogical.sinks.iceberg.arrow.manifests import FileChanges
from airflow_provider_pglogical.sinks.iceberg.arrow.tables import Catalog, Table, Version
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    LostRaceError,
    SinkWriter,
    SmallWrite,
    Write,
    foreign_rows,
    lost_race,
    never_written,
)
from airflow_provider_pglogical.sinks.lake import disk, folders, frames
from airflow_provider_pglogical.sinks.lake.watermarks import STATE, clear_names, stamp, unstamp

# One task reads the keys of so many rows in about the time that a Spark join takes to start.
MAX_SMALL_ROWS = 30_000_000
_COMPACTION_TRIES = 3


class _Opened(NamedTuple):
    """A table as the driver has read it. The driver parses no more than its JSON."""

    table: Table
    version: Version
    watermark: Watermark | None = None
    snapshot_id: int | None = None
    rows: int = 0  # deleted ones included
    is_tidy: bool = True  # its properties have the watermark, and no dead job's branch is left
    columns: int = 0


class ArrowWriter(SinkWriter):
    """Writes Iceberg tables with PyIceberg and Arrow: one snapshot, in one commit, per batch.

    A commit takes effect only if the table is still at the version that it was planned on.
    Positions mean nothing in any other, so a job that loses plans again.
    """

    def __init__(self, spark: SparkSession, catalog: Catalog) -> None:
        self._spark, self._catalog = spark, catalog

    def watermark(self, target: str) -> Watermark | None:
        opened = self._open(target)
        return opened.watermark if opened else None

    def small_write(self, commit: Commit) -> SmallWrite | None:
        opened = self._open_for(commit)
        # Only a join keeps the values of the columns that someone else has added.
        ours = len(frames.column_types((commit.previous or commit.watermark).layout))
        if opened.columns > ours or opened.rows > MAX_SMALL_ROWS:
            return None
        stage = partial(small.stage, opened.version.for_task(), commit)
        return SmallWrite(stage, opened.table.publish)

    def write(self, write: Write) -> None:
        opened = self._open_for(write)
        draft = Draft(opened.version)
        draft.evolve(write, emptied=write.edit.replace)
        with draft.staging():
            staged = draft.stage(large.changes(self._spark, draft, write), write.watermark)
        opened.table.publish(staged)

    @contextlib.contextmanager
    def reading(
        self, target: str, first_keys: pa.Array | None = None
    ) -> Iterator[tuple[Watermark, DataFrame]]:
        opened = self._open(target)
        if not (opened and opened.watermark):
            raise never_written(target)
        yield opened.watermark, self._rows(opened.version, opened.watermark, first_keys)

    def clean_up_commit(self, watermark: Watermark) -> None:
        """Our own commits leave nothing. The SQL writer's may, and so may other programs'."""
        opened = self._open(watermark.layout.target)
        if opened and opened.watermark and not opened.is_tidy:
            draft = Draft(opened.version)
            opened.table.publish(draft.stage_watermark(opened.watermark, opened.snapshot_id))

    def compact(self, target: str) -> None:
        self._rewrite(target, self._compaction)
        _with_retries(lambda: self._expire(target))

    def mend(self, target: str) -> None:
        self._rewrite(target, partial(large.mended, self._spark))

    def former_columns(self, target: str) -> set[str]:
        if not ((opened := self._open(target)) and (metadata := opened.version.metadata())):
            return set()
        states = (each.summary and each.summary[STATE] for each in metadata.snapshots)
        # The files may keep a dropped column long after its snapshots have expired.
        ever = {field.name for schema in metadata.schemas for field in schema.fields}
        dropped = ever - {field.name for field in metadata.schema().fields}
        return dropped | clear_names(unstamp(state, target) for state in states if state)

    def erase(self, watermark: Watermark) -> None:
        target = watermark.layout.target
        opened = self._open_at(watermark)
        draft, io = Draft(opened.version), opened.version.io
        if not cleanup.is_allowed(draft.metadata, opened.version.location):
            erasure.warn_of_kept_snapshots(target)
            return
        # An older orphan cannot belong to a commit that may still succeed.
        state, snapshots = stamp(watermark)[STATE], draft.metadata.snapshots
        own = [each for each in snapshots if each.summary and each.summary[STATE] == state]
        rewritten_at = min(io.written_at(each.manifest_list) for each in own or snapshots)
        # Manifests keep the bounds of the files that their snapshot removed, until the next one.
        opened.table.publish(draft.stage(FileChanges(), watermark, Operation.REPLACE))
        opened = self._open_at(watermark)
        draft = Draft(opened.version)
        before = draft.metadata
        earlier = [s.snapshot_id for s in before.snapshots if s.snapshot_id != opened.snapshot_id]
        refs = sorted(before.refs.keys() - {MAIN_BRANCH})
        opened.table.publish(draft.stage_expiry(watermark, earlier, refs))
        erasure.warn_of_dropped_refs(target, refs)
        after = Draft(self._open_at(watermark).version).metadata
        cleanup.delete_unused(io, before, after, rewritten_at)
        disk.delete_empty_partitions(after.location)

    def close(self) -> None:
        self._catalog.close()

    def _compaction(self, draft: Draft) -> FileChanges:
        folders.require_own(draft.metadata.location, folders.ICEBERG)
        rewritten = large.compaction(self._spark, draft)
        return FileChanges.joined([rewritten, large.merge_deletes(self._spark, draft, rewritten)])

    def _rewrite(self, target: str, rewritten: Callable[[Draft], FileChanges]) -> None:
        """Commit other files with the same rows."""

        def attempt() -> None:
            if not ((opened := self._open(target)) and opened.watermark):
                return
            draft = Draft(opened.version)
            with draft.staging():
                changes = rewritten(draft)
                if not (changes.added or changes.removed):
                    return
                staged = draft.stage(changes, opened.watermark, Operation.REPLACE)
            opened.table.publish(staged)

        _with_retries(attempt)

    def _expire(self, target: str) -> None:
        if not ((opened := self._open(target)) and opened.watermark):
            return
        draft = Draft(opened.version)
        if not cleanup.is_allowed(before := draft.metadata, opened.version.location):
            return
        if expired := cleanup.expired(before):
            opened.table.publish(draft.stage_expiry(opened.watermark, expired))
            opened = self._open(target) or opened
        after, long_ago = Draft(opened.version).metadata, time.time() - cleanup.ORPHAN_SECONDS
        cleanup.delete_unused(opened.version.io, before, after, long_ago)

    def _open_at(self, watermark: Watermark) -> _Opened:
        opened = self._open(watermark.layout.target)
        if not opened or opened.watermark != watermark:
            raise lost_race(watermark.layout.target)
        return opened

    def _open_for(self, commit: Commit) -> _Opened:
        _require_supported(commit.options.properties)
        target = commit.layout.target
        opened = self._open(target)
        if (opened.watermark if opened else None) != commit.previous:
            raise lost_race(target)
        if opened is None:
            table = self._catalog.table(target)
            return _Opened(table, table.first_version(commit))
        if opened.rows and not commit.previous:
            raise foreign_rows(target)
        return opened

    def _open(self, target: str) -> _Opened | None:
        table = self._catalog.table(target)
        if (current := table.current()) is None:
            return None
        version, metadata = current
        properties, snapshot_id = (
            metadata.get("properties", {}),
            metadata.get("current-snapshot-id"),
        )
        snapshots = {str(each["snapshot-id"]): each for each in metadata.get("snapshots", ())}
        summary = snapshots.get(str(snapshot_id), {}).get("summary")
        _require_supported(properties | {"format-version": str(metadata["format-version"])})
        _require_plain(metadata, summary)
        snapshot_id = snapshot_id if summary else None
        branches = marks.branch_commits(metadata.get("refs", ()))
        watermark = marks.from_metadata(target, metadata, partial(self._rows, version))
        is_tidy = marks.is_copied(properties, snapshot_id) and not (
            watermark and min(branches.values(), default=1 << 62) <= watermark.commit
        )
        rows = int(summary["total-records"]) if summary else 0
        schema = next(
            s for s in metadata["schemas"] if s["schema-id"] == metadata["current-schema-id"]
        )
        return _Opened(table, version, watermark, snapshot_id, rows, is_tidy, len(schema["fields"]))

    def _rows(
        self, version: Version, mark: Watermark, first_keys: pa.Array | None = None
    ) -> DataFrame:
        draft, layout = Draft(version), mark.layout
        files = draft.live_files
        if first_keys is not None and pa.types.is_integer(first_keys.type):
            files = large.within(draft, layout, tuple(pc.min_max(first_keys).as_py().values()))
        return large.read(self._spark, draft.rows.files, files, layout, first_keys=first_keys)


def _with_retries(work: Callable[[], None]) -> None:
    for _ in range(_COMPACTION_TRIES - 1):
        with contextlib.suppress(LostRaceError):
            return work()
    return work()


def _require_supported(properties: Mapping[str, str]) -> None:
    if obstacle := table_obstacle(properties):
        raise UnsupportedError(obstacle)


def _require_plain(metadata: dict[str, Any], summary: dict[str, str] | None) -> None:
    """Raise for what other programs may have added to a table."""
    if metadata.get("default-sort-order-id"):
        raise UnsupportedError("it has a sort order")
    if summary and (
        "total-records" not in summary or int(summary.get("total-equality-deletes", 0))
    ):
        raise UnsupportedError("it has, or may have, equality deletes")
