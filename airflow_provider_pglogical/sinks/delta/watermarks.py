"""Where a Delta table keeps its watermark.

Each of our commits notes it in its entry. Entries are cleaned away in time, so a file beside them
has a copy, which says up to which version it is known to hold. Any later entry could be a RESTORE,
which brings back older rows and leaves the newer notes in place.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import NamedTuple

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.sinks.delta.log import DeltaLog, Fields, Snapshot, subject_of
from airflow_provider_pglogical.sinks.lake.watermarks import STATE, as_properties, from_state

APP_ID = "airflow-provider-pglogical"  # its transaction version is the watermark's commit number
_PREFIX, _COPY = "pglogical ", "_pglogical_watermark"
# Releases 1 and 2 kept the copy in the table's properties, and release 1 gave it no version.
_OLD_VERSION, _OLD_ROWS = "pglogical.version", "pglogical.rows"
OLD_PROPERTIES = (STATE, _OLD_VERSION, _OLD_ROWS, "pglogical.watermark")


class Doubt(NamedTuple):
    """The table may not have the rows of any of its watermarks."""

    stored: list[Watermark]
    went_back: bool  # or else it is at least as far as they are
    commit: int  # no commit of ours had a higher number


class _Copy(NamedTuple):
    watermark: Watermark
    version: int | None
    contents: str | None


def note(watermark: Watermark) -> Fields:
    """For a commit's `commitInfo`."""
    return {"userMetadata": _PREFIX + as_properties(watermark)[STATE]}


def notes(log: DeltaLog, table: Snapshot) -> list[Watermark]:
    """The watermarks of all the commits that the log still has."""
    return [mark for _, info in _history(log, table) if (mark := _noted(info, log))]


def find(log: DeltaLog, table: Snapshot) -> Watermark | Doubt | None:
    """The watermark of this version. The copy is brought up to it."""
    copy, number = _read_copy(log, table), table.get("txn", APP_ID).get("version")
    is_current = copy and number in (None, copy.watermark.commit)
    holds_at = copy.version if copy and is_current else None
    if copy and holds_at == table.version:
        return copy.watermark
    for version, info in _history(log, table):
        mark = _noted(info, log)
        if not mark and _replaces_rows(info):
            break
        if mark := mark or (copy.watermark if copy and holds_at == version - 1 else None):
            return keep(log, table, mark)
    else:  # the entries that would tell have been cleaned away
        if copy and is_current and copy.contents == _contents(table, copy.watermark):
            return keep(log, table, copy.watermark)
        if copy and is_current and copy.version is None:
            return Doubt([copy.watermark], went_back=False, commit=number or table.version + 1)
    if not (stored := notes(log, table) + ([copy.watermark] if copy else [])):
        return None
    # Each of our commits took a version, so the version bounds a number that has been lost.
    return Doubt(stored, went_back=True, commit=number or table.version + 1)


def keep(log: DeltaLog, table: Snapshot, watermark: Watermark) -> Watermark:
    """Write the copy. If that fails, the next look at the table does it."""
    copy = as_properties(watermark) | {
        "version": table.version,
        "contents": _contents(table, watermark),
    }
    with contextlib.suppress(TransientError):
        log.store.put(_COPY, json.dumps(copy).encode())
    return watermark


def _read_copy(log: DeltaLog, table: Snapshot) -> _Copy | None:
    with contextlib.suppress(ValueError, KeyError):
        copy = json.loads(log.store.get(_COPY) or b"")
        return _Copy(from_state(copy[STATE], log.table.uri), copy["version"], copy["contents"])
    if STATE not in (old := table.properties):
        return None
    version = int(old[_OLD_VERSION]) + 1 if _OLD_VERSION in old else None  # that of their change
    return _Copy(from_state(old[STATE], log.table.uri), version, old.get(_OLD_ROWS))


def _contents(table: Snapshot, watermark: Watermark) -> str:
    """Equal for two versions only if their rows are. A changelog only grows, so its size tells."""
    files = table.all("add")
    if watermark.layout.changelog and all("stats" in each for each in files):
        deleted = sum(each.get("deletionVector", {}).get("cardinality", 0) for each in files)
        return str(sum(json.loads(each["stats"])["numRecords"] for each in files) - deleted)
    names = sorted(str(subject_of("add", each)) for each in files)
    return hashlib.sha256("".join(names).encode()).hexdigest()


def _history(log: DeltaLog, table: Snapshot) -> Iterator[tuple[int, Fields]]:
    """Each version and its `commitInfo`, from the newest to the oldest that is left."""
    for version in range(table.version, -1, -1):
        if (entry := log.entry(version)) is None:
            return
        yield version, dict(entry).get("commitInfo", {})


def _noted(info: Fields, log: DeltaLog) -> Watermark | None:
    text = str(info.get("userMetadata"))
    return (
        from_state(text.removeprefix(_PREFIX), log.table.uri) if text.startswith(_PREFIX) else None
    )


def _replaces_rows(info: Fields) -> bool:
    """RESTORE, and the other ways to put an older version's rows in place."""
    operation, mode = info.get("operation", ""), info.get("operationParameters", {}).get("mode")
    return operation in ("RESTORE", "CLONE") or "REPLACE TABLE" in operation or mode == "Overwrite"
