"""Delete the files that a Delta table no longer needs, and the old entries of its log."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.log.store import SCRATCH
from airflow_provider_pglogical.sinks.delta import change_feed, vectors
from airflow_provider_pglogical.sinks.delta.log import (
    VERSIONED,
    Action,
    DeltaLog,
    Fields,
    Snapshot,
    checkpoints,
)
from airflow_provider_pglogical.sinks.lake import disk, leftovers

_UNDER_WAY = timedelta(days=1)  # a younger file may be of a commit that is yet to be made
_OURS = re.compile(
    rf"({change_feed.FOLDER}/)?pglogical-[-0-9a-f]+\.parquet"
    rf"|(_delta_log/)?{SCRATCH}/pglogical-[0-9a-f]+"  # what a killed job was writing
)
_PERIOD = re.compile(r"(\d+) +((?:micro|milli)?second|minute|hour|day|week)s? *")


def delete_expired(log: DeltaLog, named: int | None) -> None:
    """As the table's retention properties say. The version that is `named` stays readable."""
    written, table, now = log.table.list(), log.latest(), datetime.now(UTC)
    retention = _period(table, "delta.deletedFileRetentionDuration", "7 days")
    since = (now - retention).timestamp() * 1000
    recent = _paths(
        each for each in table.all("remove") if each.get("deletionTimestamp", 0) > since
    )
    named = table.version if named is None else named
    if named < table.version:
        recent |= _paths(log.at(named).all("add"))
    old = {path for path, time in written.items() if time < now - max(retention, _UNDER_WAY)}
    delete_unused(log, table, (old | _paths(table.all("remove"))) & written.keys() - recent)
    if table.properties.get("delta.enableExpiredLogCleanup", "true").lower() == "true":
        oldest = now - _period(table, "delta.logRetentionDuration", "30 days")
        expired = checkpoints(name for name, time in log.store.list().items() if time < oldest)
        delete_log_before(log, max((at for at in expired if at <= named), default=0))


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
