"""The driver's side of the Arrow writer: read watermarks, and publish what tasks stage."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import tenacity
from pyiceberg.table.refs import MAIN_BRANCH

from airflow_provider_pglogical.config.sinks.iceberg_properties import table_obstacle
from airflow_provider_pglogical.kernel.edit import Lookup, StoredRows, Within
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.sinks import interface
from airflow_provider_pglogical.sinks.iceberg import erasure, marks
from airflow_provider_pglogical.sinks.iceberg.arrow import cleanup, draft, expiry, mending
from airflow_provider_pglogical.sinks.iceberg.arrow.tables import Catalog, Table, Version
from airflow_provider_pglogical.sinks.iceberg.arrow.transaction import Transaction
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    LostRaceError,
    SinkWriter,
    foreign_rows,
    lost_race,
    never_written,
)
from airflow_provider_pglogical.sinks.lake import compaction, disk, folders, upkeep
from airflow_provider_pglogical.sinks.lake.files import DataFile, FileChanges
from airflow_provider_pglogical.sinks.lake.watermarks import (
    STATE,
    as_properties,
    clear_names,
    from_state,
)

_MOST_REBASES = 100
_again_after_lost_race = tenacity.retry(
    retry=tenacity.retry_if_exception_type(LostRaceError),
    stop=tenacity.stop_after_attempt(10),
    wait=tenacity.wait_random(0, 0.2),
    reraise=True,
)


class _Opened(NamedTuple):
    """A table as the driver has read it. The driver parses no more than its JSON."""

    table: Table
    version: Version
    outline: draft.Outline
    watermark: Watermark | None
    snapshot_id: int | None
    is_tidy: bool  # its properties have the watermark, and no dead job's branch is left


class ArrowWriter(SinkWriter):
    """Writes Iceberg tables with PyIceberg and Arrow: one snapshot, in one commit, per batch.

    A commit takes effect only if the table is still at the version that it was planned on.
    Positions mean nothing in any other, so a job that loses plans again.
    """

    def __init__(self, tasks: Tasks, catalog: Catalog) -> None:
        self._tasks, self._catalog = tasks, catalog
        self._seen: dict[str, _Opened] = {}
        self._overtaken: set[str] = set()  # the tables whose last commit has lost a race
        self._sweeps = upkeep.Sweeps()

    def watermark(self, target: str) -> Watermark | None:
        opened = self._open(target)
        return opened.watermark if opened else None

    def begin(self, commit: Commit) -> draft.IcebergDraft:
        _require_supported(commit.options.properties)
        opened = self._open(target := commit.layout.target)
        if (opened.watermark if opened else None) != commit.previous:
            raise lost_race(target)
        if opened is None:
            version = self._catalog.table(target).first_version(commit)
            return draft.IcebergDraft(version, draft.Outline(), commit)
        if opened.outline.rows and not commit.previous:
            raise foreign_rows(target)
        is_patient = commit.layout.is_merged and target in self._overtaken
        return draft.IcebergDraft(opened.version.for_task(), opened.outline, commit, is_patient)

    def publish(self, commit: Commit, finished: draft.Finished) -> None:
        try:
            self._publish(target := commit.layout.target, commit, finished)
        except LostRaceError:
            finished.discard()  # its files may have rows that the winner has erased
            self._overtaken.add(target)
            raise
        self._overtaken.discard(target)
        with upkeep.attempting(target):
            if upkeep.is_due(commit, upkeep.MERGE_EVERY):
                self._merge_pressing(target)
            if upkeep.is_due(commit, upkeep.EXPIRE_EVERY):
                sweep = partial(self._sweeps.start, target) if self._sweeps.is_due(target) else None
                self._expire(target, commit.named, sweep)

    def _publish(self, target: str, commit: Commit, finished: draft.Finished) -> None:
        """A commit to a merged table follows those of other pipelines, however many come first."""
        table, staged = self._catalog.table(target), finished.staged
        for attempt in itertools.count(1):
            try:
                table.publish(staged)
                return
            except LostRaceError:
                if not (commit.rebase and finished.restage) or attempt == _MOST_REBASES:
                    raise
            if (opened := self._open(target)) is None:
                raise lost_race(target)
            mark = commit.onto(opened.watermark).watermark
            table, staged = opened.table, finished.restage(opened.version, mark)

    @contextlib.contextmanager
    def reading(self, target: str) -> Iterator[tuple[Watermark, StoredRows]]:
        opened = self._open(target)
        if not (opened and opened.watermark):
            raise never_written(target)
        rows = _rows(opened.version, opened.outline, opened.watermark)
        rows.scan(Lookup([]))  # raises while another writer can still be chosen
        yield opened.watermark, rows

    def clean_up_commit(self, watermark: Watermark) -> None:
        """Our own commits leave nothing. The SQL writer's may, and so may other programs'."""
        opened = self._open(watermark.layout.target)
        if opened and opened.watermark and not opened.is_tidy:
            staged = Transaction(opened.version).stage_watermark(
                opened.watermark, opened.snapshot_id
            )
            opened.table.publish(staged)

    def version(self, target: str) -> interface.Version | None:
        if not ((opened := self._open(target)) and opened.snapshot_id and opened.watermark):
            return None
        return interface.Version(opened.snapshot_id, opened.watermark)

    def compact(self, target: str, named: int | None = None) -> None:
        if opened := self._open(target):
            folders.require_own(opened.version.location, folders.ICEBERG)
        try:
            self._merge_files(target)
        finally:
            self._expire(target, named, lambda delete: delete())

    @_again_after_lost_race
    def mend(self, target: str, within: Within) -> None:
        if (opened := self._open(target)) and opened.watermark:
            transaction = Transaction(opened.version, fenced=False)
            faulty = mending.faulty_files(transaction, opened.watermark.layout, within, self._tasks)
            if not self._rewrite(opened.watermark, transaction, [[file] for file in faulty]):
                raise lost_race(target)

    def former_columns(self, target: str) -> set[str]:
        if not ((opened := self._open(target)) and (metadata := opened.version.metadata())):
            return set()
        states = (each.summary and each.summary[STATE] for each in metadata.snapshots)
        # The files may keep a dropped column long after its snapshots have expired.
        ever = {field.name for schema in metadata.schemas for field in schema.fields}
        dropped = ever - {field.name for field in metadata.schema().fields}
        return dropped | clear_names(from_state(state, target) for state in states if state)

    def earlier_versions(self, target: str) -> interface.EarlierVersions:
        if not ((opened := self._open(target)) and (metadata := opened.version.metadata())):
            return interface.EarlierVersions(())
        return interface.EarlierVersions(
            [datetime.fromtimestamp(each.timestamp_ms / 1000, UTC) for each in metadata.snapshots],
            erasure.of_users(metadata.refs.keys() - {MAIN_BRANCH}),
            are_shared=not cleanup.is_allowed(metadata, opened.version.location),
        )

    def erase(self, watermark: Watermark) -> None:
        target = watermark.layout.target
        opened = self._open_at(watermark)
        transaction, io = Transaction(opened.version), opened.version.io
        if not cleanup.is_allowed(transaction.metadata, opened.version.location):
            erasure.warn_of_kept_snapshots(target)
            return
        # An older orphan cannot belong to a commit that may still succeed.
        state, snapshots = as_properties(watermark)[STATE], transaction.metadata.snapshots
        own = [each for each in snapshots if each.summary and each.summary[STATE] == state]
        rewritten_at = min(io.written_at(each.manifest_list) for each in own or snapshots)
        # Manifests keep the bounds of the files that their snapshot removed, until the next one.
        opened.table.publish(transaction.stage(FileChanges(), watermark, same_rows=True))
        opened = self._open_at(watermark)
        transaction = Transaction(opened.version)
        before = transaction.metadata
        earlier = [s.snapshot_id for s in before.snapshots if s.snapshot_id != opened.snapshot_id]
        refs = sorted(before.refs.keys() - {MAIN_BRANCH})
        opened.table.publish(transaction.stage_expiry(watermark, earlier, refs))
        erasure.warn_of_dropped_refs(target, refs)
        after = Transaction(self._open_at(watermark).version).metadata
        cleanup.delete_unused(io, before, after, rewritten_at)
        disk.delete_empty_partitions(after.location)

    def close(self) -> None:
        self._sweeps.finish()
        self._catalog.close()

    def _merge_pressing(self, target: str) -> None:
        """Unlike `compact`, this gives up if another job commits meanwhile."""
        if (opened := self._open(target)) and opened.watermark:
            transaction = Transaction(opened.version.for_task())
            if groups := compaction.pressing(transaction.files, transaction.listing):
                results = compaction.rewritten(transaction.files, groups, self._tasks)
                changes = FileChanges.joined(results)
                try:
                    opened.table.publish(
                        transaction.stage(changes, opened.watermark, same_rows=True)
                    )
                except LostRaceError:
                    transaction.discard()

    def _merge_files(self, target: str) -> None:
        """Files that a writer changes meanwhile are left to it, or to the next compaction."""
        if (opened := self._open(target)) and opened.watermark:
            transaction = Transaction(opened.version, fenced=False)
            groups = compaction.groups(transaction.files, transaction.listing)
            self._rewrite(opened.watermark, transaction, groups)

    def _rewrite(
        self, mark: Watermark, planned: Transaction, groups: Sequence[Sequence[DataFile]]
    ) -> bool:
        """Commit other files with the same rows. Return whether every group was replaced."""
        if not groups:
            return True
        try:
            results = compaction.rewritten(planned.files, groups, self._tasks)
        except Exception:
            planned.discard()
            raise
        return self._commit_unchanged(mark, results)

    @_again_after_lost_race
    def _commit_unchanged(self, mark: Watermark, results: list[FileChanges]) -> bool:
        """Commit, on the newest version, the results whose old files have lost no more rows."""
        if not ((opened := self._open(mark.layout.target)) and opened.watermark):
            return True
        transaction = Transaction(opened.version)
        live = {file.path: file for file in transaction.listing}
        valid = [each for each in results if all(live.get(f.path) == f for f in each.removed)]
        if _erasures(opened.watermark) != _erasures(mark):  # which take unlisted files for orphans
            valid = []
        if changes := FileChanges.joined(valid):
            opened.table.publish(transaction.stage(changes, opened.watermark, same_rows=True))
        unused = set(FileChanges.joined(results).added) - set(changes.added)
        cleanup.delete(transaction.io, {file.file_path for file in unused} - live.keys())
        return len(valid) == len(results)

    @_again_after_lost_race
    def _expire(
        self, target: str, named: int | None, sweep: Callable[[Callable[[], None]], None] | None
    ) -> None:
        """`sweep` runs the deletion of files. Without it, snapshots are only thinned."""
        if not ((opened := self._open(target)) and opened.watermark):
            return
        transaction = Transaction(opened.version)
        if not cleanup.is_allowed(before := transaction.metadata, opened.version.location):
            return
        ended, thinned = expiry.expired(before, named)
        if going := ended | thinned if sweep else thinned:
            opened.table.publish(transaction.stage_expiry(opened.watermark, going))
            opened = self._open(target) or opened
        if sweep:
            after, io = Transaction(opened.version).metadata, opened.version.io
            long_ago = time.time() - cleanup.ORPHAN_SECONDS
            spared = {each.snapshot_id for each in before.snapshots} - ended
            sweep(partial(cleanup.delete_unused, io, before, after, long_ago, spared))

    def _open_at(self, watermark: Watermark) -> _Opened:
        opened = self._open(watermark.layout.target)
        if not opened or opened.watermark != watermark:
            raise lost_race(watermark.layout.target)
        return opened

    def _open(self, target: str) -> _Opened | None:
        table = self._catalog.table(target)
        if (version := table.current()) is None:
            return None
        if (seen := self._seen.get(target)) and seen.version == version:
            return seen
        metadata = version.as_json()
        properties = metadata.get("properties", {})
        _require_supported(properties | {"format-version": str(metadata["format-version"])})
        summaries = {each["snapshot-id"]: each["summary"] for each in metadata.get("snapshots", ())}
        summary = summaries.get(metadata.get("current-snapshot-id"))
        snapshot_id = metadata["current-snapshot-id"] if summary else None
        outline = _outline(metadata, summary or {"total-records": "0"})
        watermark = marks.from_metadata(target, metadata, partial(_rows, version, outline))
        branches = marks.branch_commits(metadata.get("refs", ()))
        is_tidy = marks.is_copied(properties, snapshot_id) and not (
            watermark and any(commit <= watermark.commit for commit in branches.values())
        )
        opened = _Opened(table, version, outline, watermark, snapshot_id, is_tidy)
        if version.is_light:
            self._seen[target] = opened
        return opened


def _rows(version: Version, outline: draft.Outline, watermark: Watermark) -> StoredRows:
    scan = draft.scanner(Transaction(version), watermark.layout)
    return StoredRows(scan, outline.rows, outline.size, addressed=True)


def _outline(metadata: dict[str, Any], summary: dict[str, str]) -> draft.Outline:
    if "total-records" not in summary or int(summary.get("total-equality-deletes", 0)):
        raise UnsupportedError("it has, or may have, equality deletes")
    schema = next(s for s in metadata["schemas"] if s["schema-id"] == metadata["current-schema-id"])
    columns = [field["name"] for field in schema["fields"]]
    return draft.Outline(
        int(summary["total-records"]), int(summary.get("total-files-size", 0)), columns
    )


def _erasures(mark: Watermark) -> object:
    return mark.last_erasure, mark.merged and mark.merged.erasures


def _require_supported(properties: Mapping[str, str]) -> None:
    if obstacle := table_obstacle(properties):
        raise UnsupportedError(obstacle)
