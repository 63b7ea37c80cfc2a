"""Commits to Delta tables, and their upkeep.

A commit is the creation of the log's next entry, which succeeds for one writer only.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.kernel.edit import StoredRows, Within
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks import interface
from airflow_provider_pglogical.sinks.delta import features, files, vacuum, watermarks
from airflow_provider_pglogical.sinks.delta.draft import DeltaDraft
from airflow_provider_pglogical.sinks.delta.log import (
    VERSIONED,
    Action,
    DeltaLog,
    Fields,
    Snapshot,
    subject_of,
)
from airflow_provider_pglogical.sinks.interface import Commit, LostRaceError, SinkWriter, lost_race
from airflow_provider_pglogical.sinks.lake import compaction, folders, rollback, upkeep
from airflow_provider_pglogical.sinks.lake.files import DataFile, FileChanges
from airflow_provider_pglogical.sinks.lake.scan import Scan
from airflow_provider_pglogical.sinks.lake.watermarks import clear_names

logger = logging.getLogger(__name__)

_ERASURES = f"{watermarks.APP_ID}.erasures"  # an application, whose commits end all drafts
_Choice = Callable[[files.DeltaFiles, Iterable[DataFile]], Sequence[Sequence[DataFile]]]


class DeltaWriter(SinkWriter):
    """Writes the tables below one folder."""

    def __init__(self, tasks: Tasks, warehouse: Store) -> None:
        self._tasks, self._warehouse = tasks, warehouse
        self._is_fenced = local_path(warehouse.uri) is not None
        self._logs: dict[str, DeltaLog] = {}
        self._seen: dict[str, tuple[Snapshot, Watermark | None]] = {}
        self._bases: dict[str, Snapshot] = {}  # the version that each draft began with
        self._sweeps = upkeep.Sweeps()

    def watermark(self, target: str) -> Watermark | None:
        return self._latest(target)[1]

    def begin(self, commit: Commit) -> DeltaDraft:
        log = self._log(target := commit.layout.target)
        base, stored = self._seen.get(target) or self._latest(target)
        if stored != commit.previous:
            base = self._at(target, commit.previous)
        if not base.actions:
            folders.require_own(log.table.uri, folders.DELTA)
        elif not stored and base.all("add"):
            raise interface.foreign_rows(log.table.uri)
        if not self._is_fenced:
            log.store.require_create_if_absent()
            self._is_fenced = True
        self._bases[target] = base
        return DeltaDraft(log.table, base, commit)

    def publish(self, commit: Commit, finished: list[Action]) -> None:
        target, mark = commit.layout.target, commit.watermark
        removes = any(kind == "remove" for kind, _ in finished)
        mode = "Overwrite" if commit.replace else "Append"
        info = _info("MERGE") if removes and not commit.replace else _info("WRITE", mode=mode)
        table = self._commit(target, self._bases.pop(target), info, finished, commit)
        kept = table.partition_columns
        for name in (n for n in mark.layout.partition_columns if commit.replace and n not in kept):
            logger.warning(
                "%s is not partitioned by %r: Delta cannot keep one of its values in a partition "
                "column, such as an empty, a very long or a binary one",
                target,
                name,
            )
        with upkeep.attempting(target):
            if upkeep.is_due(commit, upkeep.MERGE_EVERY):
                with contextlib.suppress(LostRaceError):
                    self._rewrite(target, compaction.pressing)
            if upkeep.is_due(commit, upkeep.EXPIRE_EVERY) and self._sweeps.is_due(target):
                self._sweeps.start(target, vacuum.expire(self._log(target), commit.named))

    @contextlib.contextmanager
    def reading(self, target: str) -> Iterator[tuple[Watermark, StoredRows]]:
        table, watermark = self._latest(target)
        if watermark is None:
            raise interface.never_written(target)
        yield watermark, files.stored_rows(self._log(target).table, table, watermark.layout)

    def version(self, target: str) -> interface.Version | None:
        table, watermark = self._latest(target)
        return interface.Version(table.version, watermark) if watermark else None

    def compact(self, target: str, named: int | None = None) -> None:
        if self.watermark(target):
            folders.require_own(self._log(target).table.uri, folders.DELTA)
            with contextlib.suppress(LostRaceError):  # it is left to the next compaction
                self._rewrite(target, compaction.groups)
            vacuum.expire(self._log(target), named)()

    def mend(self, target: str, within: Within) -> None:
        def misleading(own: files.DeltaFiles, live: Iterable[DataFile]) -> list[list[DataFile]]:
            assert mark
            return [[file] for file in Scan(own, live, mark.layout).misleading(self._tasks, within)]

        mark = self.watermark(target)
        self._rewrite(target, misleading)

    def former_columns(self, target: str) -> set[str]:
        return clear_names(watermarks.notes(log := self._log(target), log.latest()))

    def earlier_versions(self, target: str) -> interface.EarlierVersions:
        log = self._log(target).store.list().items()
        entries = (at for name, at in log if VERSIONED.fullmatch(name) and name.endswith(".json"))
        return interface.EarlierVersions(list(entries))

    def erase(self, watermark: Watermark) -> None:
        log = self._log(target := watermark.layout.target)
        written, base = set(log.table.list()), self._at(target, watermark)
        # Some of those files may be of a draft, which must not be published once they are gone.
        same = Commit(watermark, watermark, Table(watermark.layout.target))
        fence = [_transaction(_ERASURES, base.version + 1)]
        table = self._commit(target, base, _info("ERASE"), fence, same)
        vacuum.delete_unused(log, table, written)
        # Old entries and removed files tell of bounds and partitions, which are values too.
        log.write_checkpoint(table.only("protocol", "metaData", "txn", "domainMetadata", "add"))
        vacuum.delete_log_before(log, table.version)

    def close(self) -> None:
        self._sweeps.finish()

    def _log(self, target: str) -> DeltaLog:
        if target not in self._logs:
            self._logs[target] = DeltaLog(self._warehouse, target)
        return self._logs[target]

    def _latest(self, target: str) -> tuple[Snapshot, Watermark | None]:
        log = self._log(target)
        table = log.latest()
        if target not in self._seen or self._seen[target][0] is not table:
            found = watermarks.find(log, table)
            if isinstance(found, watermarks.Doubt):
                latest = max(found.stored, key=lambda each: each.commit)
                rows = files.stored_rows(log.table, table, latest.layout)
                mark = rollback.inferred(found.stored, lambda: rows, went_back=found.went_back)
                found = replace(mark, commit=max(mark.commit, found.commit))
            self._seen[target] = table, found
        return self._seen[target]

    def _at(self, target: str, watermark: Watermark | None) -> Snapshot:
        table, stored = self._latest(target)
        if stored != watermark:
            raise lost_race(target)
        return table

    def _rewrite(self, target: str, choose: _Choice) -> None:
        store, (base, mark) = self._log(target).table, self._latest(target)
        if mark is None or mark.is_unknown:
            return
        features.require_honoured(base, store.uri)
        own = files.DeltaFiles.of(store, base, mark.layout)
        if groups := choose(own, files.live_files(store, base)):
            changes = FileChanges.joined(compaction.rewritten(own, groups, self._tasks))
            actions = list(files.actions(changes, data_change=False))
            self._commit(target, base, _info("OPTIMIZE"), actions)
            self._latest(target)  # brings the copy of the watermark up to that version

    def _commit(
        self,
        target: str,
        base: Snapshot,
        info: Fields,
        actions: list[Action],
        commit: Commit | None = None,
    ) -> Snapshot:
        """Commit actions that were made for `base`, unless a commit since then is in their way.

        Without a `commit`, the table may be at any watermark, and keeps that.
        """
        log, table = self._log(target), None
        relied_on: list[tuple[str, ...]] = [("metaData",), ("protocol",), ("txn", _ERASURES)]
        relied_on += filter(None, (subject_of(*each) for each in actions if each[0] == "remove"))
        while table is None:
            latest, stored = self._latest(target)
            try:
                if any(latest.get(*each) != base.get(*each) for each in relied_on):
                    raise lost_race(target)
                mark = commit.onto(stored).watermark if commit else None
            except LostRaceError:
                vacuum.delete_uncommitted(log, latest, actions)
                raise
            noted = ("commitInfo", info | (watermarks.note(mark) if mark else {}))
            counted = [_transaction(watermarks.APP_ID, mark.commit)] if mark else []
            table = log.append(latest, [noted, *counted, *actions])
        if mark:
            self._seen[target] = table, watermarks.keep(log, table, mark)
        log.write_checkpoint_if_due(table)
        return table


def _info(operation: str, **parameters: str) -> Fields:
    return {
        "timestamp": int(time.time() * 1000),
        "operation": operation,
        "operationParameters": parameters,
        "isBlindAppend": False,
        "engineInfo": watermarks.APP_ID,
    }


def _transaction(application: str, version: int) -> Action:
    return "txn", {"appId": application, "version": version, "lastUpdated": int(time.time() * 1000)}
