"""Iceberg's file-system catalog: a table is at its highest `metadata/v<n>.metadata.json`.

A staged commit is the new metadata, under a name that nobody reads. Publishing renames it.
"""

import contextlib
import gzip
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic_core import from_json, to_json
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.table.update import TableUpdate

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log.disk import flush
from airflow_provider_pglogical.sinks.iceberg import marks
from airflow_provider_pglogical.sinks.iceberg.arrow import cleanup, shapes, updates
from airflow_provider_pglogical.sinks.iceberg.arrow.storage import Storage
from airflow_provider_pglogical.sinks.interface import Commit, lost_race
from airflow_provider_pglogical.sinks.lake import disk, folders, leftovers
from airflow_provider_pglogical.sinks.lake.locking import locked

_VERSION = re.compile(r"v(\d+)(\.gz)?\.metadata\.json(\.gz)?")
_ENDINGS = (".metadata.json", ".gz.metadata.json", ".metadata.json.gz")
_LOCAL = Storage({})


class Staged(NamedTuple):
    """Metadata that is written, and waits to follow `base`."""

    base: "FolderVersion"
    file: Path
    name: str  # that it gets
    expired: list[str]  # older metadata files that it no longer lists


@dataclass(frozen=True)
class FolderCatalog:
    """A local warehouse."""

    warehouse: str

    def table(self, target: str) -> "FolderTable":
        return FolderTable(self.warehouse, target)

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class FolderTable:
    """A table's place in a local warehouse. The table need not exist."""

    warehouse: str
    target: str

    @property
    def location(self) -> str:
        return "/".join([self.warehouse.rstrip("/"), *TableName.parse(self.target)])

    def current(self) -> "FolderVersion | None":
        version = self._hinted() or self._listed()
        return version if version.number else None

    def first_version(self, commit: Commit) -> "FolderVersion":
        folders.require_own(self.location, folders.ICEBERG)
        return FolderVersion(self)

    def publish(self, staged: Staged) -> None:
        """The fence: nothing at all may have been committed since the staged metadata's base."""
        try:
            with locked(local_path(self.warehouse), self.target):
                if (latest := self._listed()) != staged.base:
                    if self._hinted() not in (None, latest):
                        self._hint(latest.number)
                    raise lost_race(self.target)
                os.link(staged.file, self.folder / staged.name)
                flush(self.folder)
                self._hint(staged.base.number + 1)
        except FileExistsError:  # a writer that takes no lock
            raise lost_race(self.target) from None
        finally:
            staged.file.unlink(missing_ok=True)
        disk.delete(str(self.folder), (each.rpartition("/")[2] for each in staged.expired))

    @cached_property
    def folder(self) -> Path:
        return Path(local_path(self.location) or "", "metadata")

    def write_staged(self, data: bytes) -> Path:
        file = self.folder / f"{leftovers.new_name(leftovers.new_tag())}.staged"
        try:
            with _LOCAL.new_output(str(file)).create() as stream:
                stream.write(data)
        except TransientError:
            file.unlink(missing_ok=True)
            raise
        return file

    def _hinted(self) -> "FolderVersion | None":
        """The newest version, if the hint names it. A busy table's folder is slow to list."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            number = int((self.folder / "version-hint.text").read_bytes())
            later = (self.folder / f"v{number + 1}{end}" for end in _ENDINGS)
            if not any(file.exists() for file in later):
                return self._read(number, f"v{number}{_ENDINGS[0]}")
        return None

    def _listed(self) -> "FolderVersion":
        names = os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208
        matches = (_VERSION.fullmatch(name) for name in names if name[0] == "v")
        newest = max(((int(each[1]), each[0]) for each in matches if each), default=None)
        return self._read(*newest) if newest else FolderVersion(self)

    def _read(self, number: int, name: str) -> "FolderVersion":
        return FolderVersion(self, number, name, zlib.crc32((self.folder / name).read_bytes()))

    def _hint(self, number: int) -> None:
        draft = self.write_staged(b"%d" % number)
        (self.folder / ".version-hint.text.crc").unlink(missing_ok=True)
        draft.replace(self.folder / "version-hint.text")


@dataclass(frozen=True)
class FolderVersion:
    """One state of such a table. The checksum tells it from that of a table made again."""

    table: FolderTable
    number: int = 0  # before the table exists
    name: str = ""  # of its metadata file
    checksum: int = 0
    has_history: bool = field(default=True, compare=False)  # in its `metadata`

    is_light: ClassVar[bool] = True

    @property
    def io(self) -> Storage:
        return _LOCAL

    @property
    def location(self) -> str:
        return self.table.location

    def as_json(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError):
            data = (self.table.folder / self.name).read_bytes()
            if zlib.crc32(data) == self.checksum:
                return dict(from_json(gzip.decompress(data) if ".gz" in self.name else data))
        raise lost_race(self.table.target)

    def metadata(self) -> TableMetadata | None:
        if not self.number:
            return None
        stored = self.as_json()
        stored["schemas"] = [shapes.parsed(to_json(each)) for each in stored["schemas"]]
        if not self.has_history:
            heads = {ref["snapshot-id"] for ref in stored.get("refs", {}).values()}
            heads -= marks.kept_snapshots(stored.get("refs", ()))
            heads |= {stored.get("current-snapshot-id")}
            snapshots = [s for s in stored.get("snapshots", ()) if s["snapshot-id"] in heads]
            stored |= {"snapshots": snapshots, "snapshot-log": []}
        return TableMetadataUtil.parse_obj(stored)

    def for_task(self) -> "FolderVersion":
        return replace(self, has_history=False)

    def stage(
        self, evolved: TableMetadata, applied: Sequence[TableUpdate], rest: Sequence[TableUpdate]
    ) -> Staged:
        previous = f"{self.location}/metadata/{self.name}" if self.number else None
        new, name = updates.applied(evolved, rest, previous), f"v{self.number + 1}"
        data = new.model_dump_json().encode()
        if not self.has_history:
            data = to_json(_with_history(from_json(data), self.as_json()))
        if new.properties.get("write.metadata.compression-codec", "").lower() == "gzip":
            data, name = gzip.compress(data), f"{name}.gz"
        file, stale = self.table.write_staged(data), cleanup.stale_metadata(evolved, new)
        return Staged(self, file, f"{name}.metadata.json", stale)


def _with_history(new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """Metadata that was made without the earlier snapshots, and so removes none, with them."""
    snapshots = old.get("snapshots", [])
    known = {each["snapshot-id"] for each in snapshots}
    return new | {
        "snapshots": snapshots + [s for s in new["snapshots"] if s["snapshot-id"] not in known],
        "snapshot-log": old.get("snapshot-log", []) + new["snapshot-log"],
    }
