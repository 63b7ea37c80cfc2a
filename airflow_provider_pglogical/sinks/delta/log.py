"""A Delta table's log: its entries, its checkpoints, and the state that they add up to.

All of it goes through a `Store`. `deltalake` would reach the storage by credentials of its own,
cannot run in a forked process, and does not give the removed files or an `add` action as it is.
"""

import json
import logging
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log.store import Store

logger = logging.getLogger(__name__)

Fields = dict[str, Any]
Action = tuple[str, Fields]  # its kind, such as "add", and its fields

VERSIONED = re.compile(r"\.?(\d{20})\..+")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_LAST_CHECKPOINT = "_last_checkpoint"
_MAPS = ("partitionValues", "tags", "configuration", "options")


@dataclass(frozen=True)
class Snapshot:
    """A table at one version. Version -1 is a table that does not exist."""

    version: int = -1
    entry: bytes | None = None  # this version's, by which a table that was made anew is noticed
    checkpoint: int = 0  # the version of the newest that is known
    # The newest action for each thing: a file, an application, a domain, the metadata.
    actions: dict[tuple[str, ...], Action] = field(default_factory=dict)

    def after(self, actions: Iterable[Action], **place: Any) -> "Snapshot":
        """With these actions done. `place` gives its version and entry, if it has any yet."""
        newer = {subject: action for action in actions if (subject := subject_of(*action))}
        return replace(self, actions=self.actions | newer, **place)

    def only(self, *kinds: str) -> "Snapshot":
        kept = {subject: action for subject, action in self.actions.items() if action[0] in kinds}
        return replace(self, actions=kept)

    def all(self, kind: str) -> list[Fields]:
        return [fields for each, fields in self.actions.values() if each == kind]

    def get(self, *subject: str) -> Fields:
        return self.actions[subject][1] if subject in self.actions else {}

    @property
    def properties(self) -> dict[str, str]:
        return dict(self.get("metaData").get("configuration", {}))

    @property
    def partition_columns(self) -> list[str]:
        return list(self.get("metaData").get("partitionColumns", ()))

    @property
    def columns(self) -> list[Fields]:
        schema = self.get("metaData").get("schemaString")
        return list(json.loads(schema)["fields"]) if schema else []


class DeltaLog:
    """The `_delta_log` of one of a warehouse's tables."""

    def __init__(self, warehouse: Store, target: str) -> None:
        self.table = warehouse.below("/".join(TableName.parse(target)))
        self.store = self.table.below("_delta_log")
        self._known = Snapshot()

    def latest(self) -> Snapshot:
        """The table as it is now. Only the entries since the last call are read."""
        known = self._known
        latest = self._advanced(known) if known.entry else None
        # Asked last: cleaning goes from old to new, so it had not taken any entry after this one.
        if not latest or self.store.get(_name(known.version)) != known.entry:
            latest = self._advanced(self._newest_checkpoint())
        self._known = latest
        return latest

    def at(self, version: int) -> Snapshot:
        """The table as it was. It has no files if its log has been cleaned away."""
        earlier = {
            at: parts for at, parts in checkpoints(self.store.list()).items() if at <= version
        }
        start = self._checkpoint(max(earlier), earlier[max(earlier)]) if earlier else None
        return self._advanced(start or Snapshot(), version)

    def entry(self, version: int) -> list[Action] | None:
        """None if it has been cleaned away, or is yet to come."""
        entry = self.store.get(_name(version))
        return None if entry is None else self._parse(entry, version)

    def append(self, base: Snapshot, actions: list[Action]) -> Snapshot | None:
        """Make the version after `base`, or return None if another writer has."""
        version, entry = base.version + 1, _encode(actions)
        if not self.store.create(_name(version), entry):
            return None
        # The name is also free once that version has been made and cleaned away again.
        if base.entry and self.store.get(_name(base.version)) != base.entry:
            return None
        self._known = base.after(actions, version=version, entry=entry)
        return self._known

    def write_checkpoint_if_due(self, snapshot: Snapshot) -> None:
        """A checkpoint only saves time, so a failure is no more than a warning."""
        try:
            interval = int(snapshot.properties.get("delta.checkpointInterval", 10))
            if snapshot.version >= snapshot.checkpoint + interval:
                self.write_checkpoint(snapshot)
        except Exception as error:
            logger.warning("Could not write a checkpoint of %s: %s", self.table.uri, error)

    def write_checkpoint(self, snapshot: Snapshot) -> None:
        """`deltalake` makes it, from a local table whose only entry holds the whole state."""
        from deltalake import DeltaTable

        with tempfile.TemporaryDirectory() as table:
            (log := Path(table, "_delta_log")).mkdir()
            (log / _name(0)).write_bytes(_encode(snapshot.actions.values()))
            DeltaTable(table).create_checkpoint()
            checkpoint = (log / _name(0, "checkpoint.parquet")).read_bytes()
            summary = json.loads((log / _LAST_CHECKPOINT).read_bytes())
        self.store.put(_name(snapshot.version, "checkpoint.parquet"), checkpoint)
        pointer = summary | {"version": snapshot.version}
        self.store.put(_LAST_CHECKPOINT, json.dumps(pointer).encode())
        self._known = replace(snapshot, checkpoint=snapshot.version)

    def _advanced(self, start: Snapshot, stop: int | None = None) -> Snapshot:
        version, entry = start.version, start.entry
        actions: list[Action] = []
        while version != stop and (following := self.store.get(_name(version + 1))) is not None:
            version, entry = version + 1, following
            actions += self._parse(entry, version)
        return (
            start
            if version == start.version
            else start.after(actions, version=version, entry=entry)
        )

    def _newest_checkpoint(self) -> Snapshot:
        """A month's log has thousands of files, so it is listed only if its pointer is no help."""
        pointer = re.search(rb'"version": ?(\d+)', self.store.get(_LAST_CHECKPOINT) or b"")
        version = int(pointer[1]) if pointer else -1
        found = pointer and self._checkpoint(version, [_name(version, "checkpoint.parquet")])
        if found and found.entry:  # or else the entries after it may be gone too
            return found
        names = self.store.list()
        for version, parts in sorted(checkpoints(names).items(), reverse=True):
            if found := self._checkpoint(version, parts):
                return found
        if _name(0) not in names and any(map(VERSIONED.fullmatch, names)):
            raise PglogicalError(
                f"{self.store.uri} has neither its first entry nor a classic checkpoint. If the "
                "table has the feature v2Checkpoint, drop that. Or else delete the table's folder."
            )
        return Snapshot()

    def _checkpoint(self, version: int, parts: list[str]) -> Snapshot | None:
        files = [file for part in parts if (file := self.store.get(part))]
        if len(files) < len(parts):
            return None
        actions = (action for file in files for action in _checkpointed(file))
        return Snapshot(version, self.store.get(_name(version)), checkpoint=version).after(actions)

    def _parse(self, entry: bytes, version: int) -> list[Action]:
        try:
            lines = [json.loads(line) for line in entry.splitlines() if line.strip()]
        except ValueError:
            raise PglogicalError(
                f"{self.store.uri}/{_name(version)} is damaged. Restore it from a backup, or "
                "delete the table's folder to have it loaded again."
            ) from None
        return [(kind, _plain(each)) for line in lines for kind, each in line.items() if each]


def checkpoints(names: Iterable[str]) -> dict[int, list[str]]:
    """The files of each complete checkpoint among these files of a log, by its version."""
    parts: dict[tuple[int, int], list[str]] = {}
    for match in filter(None, map(_CHECKPOINT.fullmatch, names)):
        parts.setdefault((int(match[1]), int(match[2] or 1)), []).append(match[0])
    return {version: files for (version, count), files in parts.items() if len(files) == count}


def _name(version: int, suffix: str = "json") -> str:
    return f"{version:020}.{suffix}"


def _encode(actions: Iterable[Action]) -> bytes:
    lines = (json.dumps({kind: fields}, separators=(",", ":")) for kind, fields in actions)
    return "".join(f"{line}\n" for line in lines).encode()


def subject_of(kind: str, fields: Fields) -> tuple[str, ...] | None:
    """What an action is about. It takes the place of any earlier one about the same thing."""
    match kind:
        case "add" | "remove":
            vector = fields.get("deletionVector", {})
            place = f"{vector.get('pathOrInlineDv')}@{vector.get('offset')}"
            return "file", unquote(fields["path"]), place
        case "txn":
            return kind, fields["appId"]
        case "domainMetadata":
            return kind, fields["domain"]
    return (kind,) if kind in ("metaData", "protocol") else None


def _checkpointed(file: bytes) -> Iterator[Action]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = pq.ParquetFile(pa.BufferReader(file)).read(use_threads=False)
    for kind in rows.column_names:
        yield from ((kind, _plain(fields)) for fields in rows[kind].drop_null().to_pylist())


def _plain(fields: Fields) -> Fields:
    """An action's fields in one spelling, whether they come from an entry or a checkpoint."""
    return {
        name: dict(value) if name in _MAPS else _plain(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if value is not None and not name.endswith("_parsed")
    }
