"""Files under one URI. A write is durable when it returns."""

import contextlib
import io
import os
import time
import uuid
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import obstore
import tenacity
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.log import clients, disk

SCRATCH = "tmp"
RENEWAL_SECONDS = 600  # temporary keys last a quarter of an hour at the least


class _ConflictError(TransientError):
    """A write has collided with one that cannot be read yet."""


@dataclass(frozen=True)
class Store:
    """The files under one URI, on a local disk or in object storage."""

    uri: str
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # obstore's; may be secret
    # Gives newer options. It stays in this process.
    renewed: Callable[[], dict[str, Any]] | None = field(default=None, repr=False, compare=False)
    # A store further up, whose client it uses.
    top: "Store | None" = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return {"uri": self.uri, "options": self.options, "top": self.top}

    def renew(self, options: dict[str, Any]) -> None:
        """Use these options from now on, here and in the copies that are sent to executors."""
        if options != self.options:
            object.__setattr__(self, "options", options)
            vars(self).pop("_clients", None)

    def below(self, folder: str) -> "Store":
        """A folder's files. They share this store's connections, which are slow to make."""
        top = None if self._folder else self.top or self
        return Store(f"{self.uri}/{folder}", self.options, top=top)

    def _key(self, path: str) -> str:
        """The client's name for a file."""
        return f"{self.uri}/{path}".removeprefix(f"{(self.top or self).uri}/")

    @cached_property
    def _folder(self) -> Path | None:
        return Path(path) if (path := local_path(self.uri)) else None

    @property
    def _client(self) -> Any:
        if self.top:
            return self.top._client
        began, client_of_period = self._clients
        age = time.monotonic() - began if self.renewed else 0
        return client_of_period(age // RENEWAL_SECONDS)

    @cached_property
    def _clients(self) -> tuple[float, Callable[[float], Any]]:
        return time.monotonic(), lru_cache(maxsize=1)(self._new_client)

    def _new_client(self, period: float) -> Any:
        if self._folder:
            return LocalStore(self._folder, automatic_cleanup=False)
        return clients.connect(
            self.uri, self.renewed() if self.renewed and period else self.options
        )

    def get(self, path: str, offset: int = 0, length: int | None = None) -> bytes | None:
        with self._trying("read", path), contextlib.suppress(FileNotFoundError):
            if self._folder:
                with (self._folder / path).open("rb") as file:
                    file.seek(offset)
                    return file.read(length)
            if length is None:
                return bytes(obstore.get(self._client, self._key(path)).bytes())
            key = self._key(path)
            return bytes(obstore.get_range(self._client, key, start=offset, length=length))
        return None

    def open(self, path: str) -> Any:
        """A seekable stream, for a file of which only parts are needed."""
        trying = partial(self._trying, "read", path)
        with trying():
            if self._folder:
                return (self._folder / path).open("rb")
            return _Stream(obstore.open_reader(self._client, self._key(path)), trying)

    def put(self, path: str, data: bytes) -> None:
        self._write(path, data, replace=True)

    def create(self, path: str, data: bytes) -> bool:
        """Write unless the file exists. Of several racers, exactly one is told True."""
        return self._write(path, data, replace=False)

    def list(self, folder: str = "") -> dict[str, datetime]:
        """Every file below a folder, with the time it was written."""
        if self._folder and not self._folder.exists():
            return {}
        with self._trying("list", folder):
            start = self._key("")
            entries = obstore.list(self._client, self._key(folder) or None).collect()
            return {each["path"].removeprefix(start): each["last_modified"] for each in entries}

    def delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            with self._trying("delete", path), contextlib.suppress(FileNotFoundError):
                obstore.delete(self._client, self._key(path))

    def delete_folder(self, folder: str, keep: Container[str] = ()) -> None:
        """For a folder that we made under a name of our own, and so all that is in it."""
        self.delete(path for path in self.list(folder) if path not in keep)
        self.delete_if_empty(folder)

    def delete_if_empty(self, folder: str) -> None:
        if self._folder:
            with contextlib.suppress(OSError):
                (self._folder / folder).rmdir()

    def require_create_if_absent(self) -> None:
        """Some S3 look-alikes ignore the condition, and two captures would then both win."""
        probe = _scratch_path()
        self.put(probe, b"first")
        try:
            overwritten = self.create(probe, b"second")
        finally:
            self.delete([probe])
        if overwritten:
            raise PglogicalError(
                f"The store at {self.uri} overwrote a file in spite of If-None-Match. The log "
                "and Delta tables need create-if-absent. Upgrade the store, or choose another."
            )

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(_ConflictError),
        wait=tenacity.wait_exponential(multiplier=0.1, exp_base=5),
        stop=tenacity.stop_after_attempt(4),
        reraise=True,
    )
    def _write(self, path: str, data: bytes, *, replace: bool) -> bool:
        """False only once another writer's file has been read at this path.

        A request that is sent again after a lost answer collides with itself. S3 then reports a
        conflict, possibly before the first request has landed, so a conflict alone proves nothing.
        """
        with self._trying("write", path), contextlib.suppress(FileExistsError, AlreadyExistsError):
            if self._folder:
                _write_durably(self._folder, path, data, replace=replace)
            else:
                key = self._key(path)
                obstore.put(self._client, key, data, mode="overwrite" if replace else "create")
            return True
        stored = self.get(path)
        if stored == data or (stored is not None and not replace):
            return stored == data
        raise _ConflictError(
            f"Could not write {self.uri}/{path}: the store keeps reporting a conflict with a "
            "write that has not landed. Retry."
        )

    @contextlib.contextmanager
    def _trying(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except (OSError, BaseError) as error:
            cause = str(error).split("\n\nDebug source")[0]
            raise TransientError(
                f"Could not {verb} {self.uri}/{path}: {cause}. Check that this storage is "
                "reachable, writable and not full, then retry."
            ) from None


class _Stream(io.RawIOBase):
    """obstore's reader, as the kind of file that Arrow takes."""

    def __init__(self, reader: Any, trying: Callable[[], AbstractContextManager[None]]) -> None:
        self._reader, self._trying = reader, trying

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        with self._trying():
            return bytes(self._reader.read(None if size < 0 else size))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._reader.seek(offset, whence))


def _scratch_path() -> str:
    return f"{SCRATCH}/pglogical-{uuid.uuid4().hex}"


def _write_durably(root: Path, path: str, data: bytes, *, replace: bool) -> None:
    """obstore does not fsync local files, and the slot must not outrun the disk."""
    target, draft = root / path, root / _scratch_path()
    disk.make_folder(target.parent)
    disk.make_folder(draft.parent)
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    disk.flush(target.parent)
