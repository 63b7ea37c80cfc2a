"""PyIceberg's access to files, for the storage that the Arrow writer supports."""

import contextlib
import io
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pyarrow import fs
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.sinks.iceberg_properties import storage_obstacle
from airflow_provider_pglogical.log.disk import flush, make_folder
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.lake import disk

# A REST catalog may ask for these, and PyArrow would not obey.
_DEFAULTS = {"s3.remote-signing-enabled": "false", "s3.sse.type": "none"}
_PREFIXES = ("s3.", "client.", "gcs.", "adls.")
_EXPIRY = re.compile(r"(s3\.session|adls\.sas)-token-expires-at-ms.*|gcs\.oauth2\.token-expires-at")


class Storage(PyArrowFileIO):
    """Takes Java's properties, and keeps only those of storage, which tasks are sent.

    If they have keys that expire, it gets new ones from `vend` when half their time is up.
    """

    def __init__(
        self, properties: Mapping[str, Any], vend: Callable[[], Mapping[str, Any]] | None = None
    ) -> None:
        self._configure(properties, vend)

    def _configure(
        self, properties: Mapping[str, Any], vend: Callable[[], Mapping[str, Any]] | None
    ) -> None:
        own = {k: str(v) for k, v in properties.items() if k.startswith(_PREFIXES)}
        expiries = [int(value) / 1000 for key, value in own.items() if _EXPIRY.fullmatch(key)]
        self._vend = vend if expiries else None  # it has the catalog's secrets
        self._renew_at = (time.time() + min(expiries, default=0)) / 2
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
        scheme, host, path = PyArrowFileIO.parse_location(location, *more)
        if scheme.startswith("abfs"):  # its host is container@account
            path = host.partition("@")[0] + path.removeprefix(host)
        return scheme, host, path

    def new_input(self, location: str) -> PyArrowFile:
        self._renew()
        return super().new_input(location)

    def new_output(self, location: str) -> PyArrowFile:
        self._renew()
        if path := local_path(location):
            return _LocalFile(location, path, self.fs_by_scheme("file", None))
        return super().new_output(location)

    def written_at(self, location: str) -> float:
        """A file's time, by the storage's own clock."""
        scheme, host, path = self.parse_location(location)
        return float(self.fs_by_scheme(scheme, host).get_file_info(path).mtime.timestamp())

    def files_below(self, location: str) -> dict[str, fs.FileInfo]:
        """Every file below a folder, by its path from there."""
        scheme, host, path = self.parse_location(location.rstrip("/"))
        entries = self.fs_by_scheme(scheme, host).get_file_info(
            fs.FileSelector(path, recursive=True)
        )
        return {each.path.removeprefix(f"{path}/"): each for each in entries if each.is_file}

    def _renew(self) -> None:
        if self._vend and time.time() > self._renew_at:
            self._configure(self._vend(), self._vend)

    def _initialize_fs(self, scheme: str, netloc: str | None = None) -> Any:
        if scheme.startswith("abfs"):
            return _azure(self.properties, (netloc or "").rpartition("@")[2])
        return super()._initialize_fs(scheme, netloc)


def _azure(properties: Mapping[str, str], host: str) -> Any:
    """Java keeps a token and an endpoint for each account, under its host or its name."""
    account = host.partition(".")[0]
    token, endpoint = (
        properties.get(f"adls.{key}.{host}") or properties.get(f"adls.{key}.{account}")
        for key in ("sas-token", "connection-string")
    )
    if token:
        login = {"sas_token": f"?{token.lstrip('?')}"}
    elif key := properties.get("adls.auth.shared-key.account.key"):
        login = {"account_key": key}
    else:
        raise UnsupportedError(f"its properties have neither a key nor a SAS token for {host}")
    url = urlsplit(endpoint or f"https://{host}")
    authority = re.sub(rf"^{re.escape(account)}(?=\.)", "", url.netloc)
    return fs.AzureFileSystem(
        account,
        blob_storage_authority=authority.replace(".dfs.", ".blob."),
        dfs_storage_authority=authority.replace(".blob.", ".dfs."),
        blob_storage_scheme=url.scheme,
        dfs_storage_scheme=url.scheme,
        **login,
    )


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
