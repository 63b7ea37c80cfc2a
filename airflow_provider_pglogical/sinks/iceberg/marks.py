"""Where both Iceberg writers keep a table's watermark, and how they find it again.

It is committed in a snapshot's summary. A copy in the table's properties outlives snapshot expiry.
The Arrow writer makes both in one commit. The SQL writer makes the copy afterwards, and keeps the
branch on which it made the snapshot until then.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from airflow_provider_pglogical.kernel.edit import StoredRows
from airflow_provider_pglogical.log.formats import UNKNOWN, Watermark
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.sinks.lake import history, rollback
from airflow_provider_pglogical.sinks.lake.watermarks import STATE, as_properties, from_state

DEFAULTS = {  # the properties of a new table
    "format-version": "2",
    "write.merge.mode": "merge-on-read",
    "write.update.mode": "merge-on-read",
    "write.spark.fanout.enabled": "false",  # or a task keeps a file open for each partition
    "write.metadata.delete-after-commit.enabled": "true",
    "write.metadata.previous-versions-max": "10",  # each repeats every snapshot
    history.RATIO: "1",
}
_SNAPSHOT, _COPIED_AT = "pglogical.snapshot-id", "pglogical.copied-at-ms"
_BRANCH = re.compile(r"pglogical_(\d+)_\w+")
KEPT = "pglogical_kept_"  # with a snapshot's id, the tag of one that expiry has passed over


class Ancestor(NamedTuple):
    """A snapshot, as far as the search for a watermark needs it."""

    parent_id: int | None
    operation: str | None
    millis: int
    state: str | None  # its own watermark, as it is stored


def copy(watermark: Watermark, snapshot_id: int | None) -> dict[str, str]:
    """The properties that say that this snapshot has this watermark."""
    return as_properties(watermark) | {_SNAPSHOT: str(snapshot_id), _COPIED_AT: str(history.now())}


def copied(properties: Mapping[str, str], table: str) -> Watermark | None:
    """The watermark in a table's properties."""
    return from_state(properties[STATE], table) if STATE in properties else None


def is_copied(properties: Mapping[str, str], snapshot_id: int | None) -> bool:
    """Whether the properties speak of this snapshot."""
    return properties.get(_SNAPSHOT) == str(snapshot_id)


def branch_commits(refs: Iterable[str]) -> dict[str, int]:
    """The SQL writer's branches, each with the number of the commit that it was made for."""
    return {name: int(match[1]) for name in refs if (match := _BRANCH.fullmatch(name))}


def kept_snapshots(refs: Iterable[str]) -> set[int]:
    """The snapshots that have our own tag."""
    ids = (name.removeprefix(KEPT) for name in refs if name.startswith(KEPT))
    return {int(each) for each in ids if each.isdigit()}


def from_metadata(
    table: str, metadata: Mapping[str, Any], rows: Callable[[Watermark], StoredRows]
) -> Watermark | None:
    """The watermark of the current snapshot, by the table's metadata as JSON."""
    properties, current = metadata.get("properties", {}), metadata.get("current-snapshot-id")
    listed = metadata.get("snapshots", ())
    snapshot_id = current if any(each["snapshot-id"] == current for each in listed) else None
    if is_copied(properties, snapshot_id):
        return copied(properties, table)
    snapshots = {str(each["snapshot-id"]): _ancestor(each) for each in listed}
    branches = branch_commits(metadata.get("refs", ()))
    return from_history(table, snapshot_id, properties, snapshots, branches, rows)


def _ancestor(snapshot: Mapping[str, Any]) -> Ancestor:
    summary = snapshot.get("summary", {})
    return Ancestor(
        snapshot.get("parent-snapshot-id"),
        summary.get("operation"),
        snapshot["timestamp-ms"],
        summary.get(STATE),
    )


def from_history(
    table: str,
    snapshot_id: int | None,
    properties: Mapping[str, str],
    snapshots: Mapping[str, Ancestor],
    branches: Mapping[str, int],
    rows: Callable[[Watermark], StoredRows],
) -> Watermark | None:
    """The watermark of a snapshot that the properties do not speak of.

    This follows its ancestors back to one whose watermark is known. `rows` reads the snapshot.
    """
    last_copy, copy_of = copied(properties, table), properties.get(_SNAPSHOT, "")
    at, later = str(snapshot_id), []
    while at != copy_of and at in snapshots and not snapshots[at].state:
        later.append(snapshots[at])
        at = str(snapshots[at].parent_id)
    own_state = snapshots[at].state if at != copy_of and at in snapshots else None
    watermark = from_state(own_state, table) if own_state else last_copy
    if not last_copy or not watermark:
        return watermark
    # Such a branch may have been published.
    pending = any(commit > last_copy.commit for commit in branches.values())
    if at in snapshots:
        # The SQL writer deletes in one snapshot and appends in the next. Between is no watermark.
        edited = any(each.operation != "replace" for each in later)
        if (
            edited
            and (pending or watermark != last_copy)
            and not mode_of(watermark.layout).only_grows
        ):
            return replace(watermark, unbroken_since=UNKNOWN)
        return watermark
    # The ancestors have expired. What is older than the copy's snapshot cannot come from it.
    since = snapshots[copy_of].millis if copy_of in snapshots else properties.get(_COPIED_AT)
    descends = bool(later) and (at == copy_of or (since and later[-1].millis > int(since)))
    if descends and not pending:
        return last_copy
    return rollback.inferred([last_copy], lambda: rows(last_copy), went_back=not descends)
