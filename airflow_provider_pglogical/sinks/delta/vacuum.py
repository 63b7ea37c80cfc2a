"""Delete the files that a Delta table no longer needs, and the old entries of its log."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log.store import SCRATCH
from airflow_provider_pglogical.sinks.delta import change_feed, features, vectors
from airflow_provider_pglogical.sinks.delta.log import (
    VERSIONED,
    Action,
    DeltaLog,
    Fields,
    Snapshot,
    checkpoints,
)
from airflow_provider_pglogical.sinks.lake import disk, history, leftovers

_FILES_RETENTION, _LOG_RETENTION = (
    "delta.deletedFileRetentionDuration",
    "delta.logRetentionDuration",
)
_NEVER = datetime.fromtimestamp(0, UTC)
_ENTRY_BYTES = 4 << 10  # about what a removed file takes in the log and its checkpoints
_UNDER_WAY = timedelta(days=1)  # a younger file may be of a commit that is yet to be made
_OURS = re.compile(
    rf"({change_feed.FOLDER}/)?pglogical-[-0-9a-f]+\.parquet"
    rf"|(_delta_log/)?{SCRATCH}/pglogical-[0-9a-f]+"  # what a killed job was writing
)
_PERIOD = re.compile(r"(\d+) +((?:micro|milli)?second|minute|hour|day|week)s? *")


def expire(log: DeltaLog, named: int | None) -> Callable[[], None]:
    """Have the table forget the files whose time is up, and give the function that deletes them.

    That goes by its retention properties, or else by `history`. The `named` version stays readable.
    """
    table, now = log.latest(), datetime.now(UTC)
    retention, cut = _period(table, _FILES_RETENTION, "7 days"), _cut(table)
    since = max(now - retention, cut).timestamp() * 1000
    log_since = max(now - _period(table, _LOG_RETENTION, "30 days"), cut)
    named = table.version if named is None else named
    pinned = _paths(log.at(named).all("add")) if named < table.version else set()
    gone = {
        subject
        for subject, (kind, file) in table.actions.items()
        if kind == "remove" and _removed_at(file) <= since and pinned.isdisjoint(_paths_of(file))
    }
    remaining = replace(table, actions={k: v for k, v in table.actions.items() if k not in gone})
    if gone:
        log.write_checkpoint(remaining)

    def delete() -> None:
        written = log.table.list()
        old = {path for path, time in written.items() if time < now - max(retention, _UNDER_WAY)}
        needed = _paths(remaining.all("remove")) | pinned
        delete_unused(log, table, (old | _paths(table.all("remove"))) & written.keys() - needed)
        if table.properties.get("delta.enableExpiredLogCleanup", "true").lower() == "true":
            expired = checkpoints(name for name, at in log.store.list().items() if at < log_since)
            delete_log_before(log, max((at for at in expired if at <= named), default=0))

    return delete


def _cut(table: Snapshot) -> datetime:
    """The time up to which its history is too heavy or too dense to keep."""
    is_asked_for = table.properties.keys() & {_FILES_RETENTION, _LOG_RETENTION}
    if is_asked_for or features.is_on(table, features.CHANGE_FEED):
        return _NEVER
    live = {file["path"]: file["size"] for file in table.all("add")}
    room = history.room(table.properties.get(history.RATIO), sum(live.values()))
    commits = Counter[int]()
    for file in table.all("remove"):
        own = 0 if file["path"] in live else file.get("size", 0)
        commits[_removed_at(file)] += own + _ENTRY_BYTES
    now, oldest = history.now(), history.oldest_reader()
    for count, (time, size) in enumerate(sorted(commits.items(), reverse=True), 1):
        room -= size
        is_heavy = room < 0 and count >= history.ALWAYS_KEPT
        is_dense = count >= history.RECENT and history.is_dense(now - time, count)
        if time <= oldest and (is_heavy or is_dense):
            return datetime.fromtimestamp(time / 1000, UTC)
    return _NEVER


def _removed_at(file: Fields) -> int:
    return int(file.get("deletionTimestamp", 0))


def delete_unused(log: DeltaLog, table: Snapshot, paths: set[str]) -> None:
    """Those of these files that were written for the table, and that this version lacks."""
    location, removed = log.table.uri, _paths(table.all("remove"))
    for path in paths - _paths(table.all("add")):
        if (
            path in removed
            or _OURS.fullmatch(path)
            or leftovers.is_ours(location, path, leftovers.DELTA)
        ):
            folder, name = posixpath.split(path)
            checksum = posixpath.join(folder, f".{name}.crc")  # Hadoop keeps one on a local disk
            log.table.delete([path, checksum] if leftovers.DELTA.fullmatch(path) else [path])
    disk.delete_empty_partitions(location)


def delete_uncommitted(log: DeltaLog, table: Snapshot, actions: Iterable[Action]) -> None:
    """The new files of a commit that has lost a race to this version."""
    written = _paths(fields for kind, fields in actions if kind in ("add", "cdc"))
    log.table.delete(written - _paths([*table.all("add"), *table.all("remove")]))


def delete_log_before(log: DeltaLog, version: int) -> None:
    """That version has a checkpoint. Writers count on the oldest entries going first."""
    files = filter(None, map(VERSIONED.fullmatch, log.store.list() if version else ()))
    log.store.delete(name for at, name in sorted((int(m[1]), m[0]) for m in files) if at < version)


def _paths(files: Iterable[Fields]) -> set[str]:
    """Of these actions' data files and deletion vectors."""
    return {path for file in files for path in _paths_of(file)}


def _paths_of(file: Fields) -> Iterator[str]:
    yield unquote(file["path"])
    if "deletionVector" in file and (path := vectors.path_of(file["deletionVector"])):
        yield path


def _period(table: Snapshot, key: str, default: str) -> timedelta:
    value = table.properties.get(key, default)
    text = value.lower().strip().removeprefix("interval").strip()
    if not text or _PERIOD.sub("", text):
        raise ConfigurationError(f"{key} is {value!r}. Give a period such as 'interval {default}'.")
    parts = (timedelta(**{f"{unit}s": int(count)}) for count, unit in _PERIOD.findall(text))
    return sum(parts, timedelta())
