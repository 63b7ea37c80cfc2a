"""PyIceberg's access to files, for the storage that the Arrow writer supports."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pyarrow.fs import FileInfo, FileSelector
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.sinks.iceberg_properties import storage_obstacle
from airflow_provider_pglogical.log.disk import flush, make_folder
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.lake import disk

# A REST catalog may ask for these, and PyArrow would not obey.
_DEFAULTS = {"s3.remote-signing-enabled": "false", "s3.sse.type": "none"}


class Storage(PyArrowFileIO):
    """Takes Java's properties, and keeps only those of storage, which tasks are sent."""

    def __init__(self, properties: Mapping[str, Any]) -> None:
        own = {k: str(v) for k, v in properties.items() if k.startswith(("s3.", "client.", "gcs."))}
        for key, usual in _DEFAULTS.items():
            if own.get(key, usual).lower() != usual:
                raise UnsupportedError(f"its catalog asks for {key}={own[key]}")
        if own.get("s3.path-style-access", "").lower() == "false":
            own["s3.force-virtual-addressing"] = "true"
        if "s3.access-key-id" in own:  # PyIceberg would add the other keys' token to these
            own.pop("client.session-token", None)
        if "s3.endpoint" in own:
            own.setdefault("client.region", "us-east-1")  # or PyIceberg would ask AWS for it
        super().__init__(own)

    @staticmethod
    def parse_location(location: str, *more: Any) -> tuple[str, str, str]:
        if obstacle := storage_obstacle(location):
            raise UnsupportedError(obstacle)
        return PyArrowFileIO.parse_location(location, *more)

    def new_output(self, location: str) -> PyArrowFile:
        if path := local_path(location):
            return _LocalFile(location, path, self.fs_by_scheme("file", None))
        return super().new_output(location)

    def written_at(self, location: str) -> float:
        """A file's time, by the storage's own clock."""
        scheme, host, path = self.parse_location(location)
        return float(self.fs_by_scheme(scheme, host).get_file_info(path).mtime.timestamp())

    def files_below(self, location: str) -> dict[str, FileInfo]:
        """Every file below a folder, by its path from there."""
        scheme, host, path = self.parse_location(location.rstrip("/"))
        entries = self.fs_by_scheme(scheme, host).get_file_info(FileSelector(path, recursive=True))
        return {each.path.removeprefix(f"{path}/"): each for each in entries if each.is_file}


class _LocalFile(PyArrowFile):
    def create(self, overwrite: bool = False) -> Any:
        path = Path(local_path(self.location) or "")
        with _explained(path):
            make_folder(path.parent)
            return _DurableStream(io.FileIO(path, "w" if overwrite else "x"))


class _DurableStream(io.BufferedWriter):
    """Its file is on the disk once it is closed, and so before any commit names it."""

    def write(self, data: Any) -> int:
        with _explained(self.name):
            return super().write(data)

    def close(self) -> None:
        if not self.closed:
            with _explained(self.name), contextlib.closing(self.raw):
                self.flush()
                os.fsync(self.fileno())
                flush(Path(self.name).parent)


@contextlib.contextmanager
def _explained(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise disk.write_error(str(path), error) from None
