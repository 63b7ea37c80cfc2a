"""Iceberg's file-system catalog: a table is at its highest `metadata/v<n>.metadata.json`.

A staged commit is the new metadata, under a name that nobody reads. Publishing renames it.
"""

import contextlib
import gzip
import json
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.table.update import TableUpdate, update_table_metadata

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log.disk import flush
from airflow_provider_pglogical.sinks.iceberg.arrow import cleanup
from airflow_provider_pglogical.sinks.iceberg.arrow.storage import Storage
from airflow_provider_pglogical.sinks.interface import Commit, lost_race
from airflow_provider_pglogical.sinks.lake import disk, folders, leftovers
from airflow_provider_pglogical.sinks.lake.locking import locked

_VERSION = re.compile(r"v(\d+)(\.gz)?\.metadata\.json(\.gz)?")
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

    def current(self) -> tuple["FolderVersion", dict[str, Any]] | None:
        version, data = self._latest()
        return (version, json.loads(version.decoded(data))) if version.number else None

    def first_version(self, commit: Commit) -> "FolderVersion":
        folders.require_own(self.location, folders.ICEBERG)
        return FolderVersion(self)

    def publish(self, staged: Staged) -> None:
        """The fence: nothing at all may have been committed since the staged metadata's base."""
        try:
            with locked(local_path(self.warehouse), self.target):
                if self._latest()[0] != staged.base:
                    raise lost_race(self.target)
                os.link(staged.file, self.folder / staged.name)
                flush(self.folder)
                self._hint(staged.base.number + 1)
        except FileExistsError:  # a writer that takes no lock
            raise lost_race(self.target) from None
        finally:
            staged.file.unlink(missing_ok=True)
        disk.delete(str(self.folder), (each.rpartition("/")[2] for each in staged.expired))

    @property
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

    def _latest(self) -> tuple["FolderVersion", bytes]:
        """The hint may lag, so this lists the folder."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []  # noqa: PTH208
        if not (versions := list(filter(None, map(_VERSION.fullmatch, names)))):
            return FolderVersion(self), b""
        newest = max(versions, key=lambda match: int(match[1]))
        data = (self.folder / newest[0]).read_bytes()
        return FolderVersion(self, int(newest[1]), newest[0], zlib.crc32(data)), data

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

    @property
    def io(self) -> Storage:
        return _LOCAL

    @property
    def location(self) -> str:
        return self.table.location

    def metadata(self) -> TableMetadata | None:
        if not self.number:
            return None
        with contextlib.suppress(FileNotFoundError):
            data = (self.table.folder / self.name).read_bytes()
            if zlib.crc32(data) == self.checksum:
                return TableMetadataUtil.parse_raw(self.decoded(data))
        raise lost_race(self.table.target)

    def decoded(self, data: bytes) -> str:
        return (gzip.decompress(data) if ".gz" in self.name else data).decode()

    def for_task(self) -> "FolderVersion":
        return self

    def stage(
        self, evolved: TableMetadata, applied: Sequence[TableUpdate], rest: Sequence[TableUpdate]
    ) -> Staged:
        previous = f"{self.location}/metadata/{self.name}" if self.number else None
        new = update_table_metadata(evolved, tuple(rest), metadata_location=previous)
        data, name = new.model_dump_json().encode(), f"v{self.number + 1}"
        if new.properties.get("write.metadata.compression-codec", "").lower() == "gzip":
            data, name = gzip.compress(data), f"{name}.gz"
        file, stale = self.table.write_staged(data), cleanup.stale_metadata(evolved, new)
        return Staged(self, file, f"{name}.metadata.json", stale)
