"""Dataclasses as files of a store, each checked when it is read."""

import logging
from typing import TypeVar, cast

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log import envelope
from airflow_provider_pglogical.log.store import Store

logger = logging.getLogger(__name__)
T = TypeVar("T")


class DamagedError(PglogicalError):
    """A file of the log is not as it was written."""


def damaged(store: Store, path: str, how: str) -> DamagedError:
    way_out = (
        "run `airflow pglogical resnapshot FILE` to go on from fresh snapshots"
        if path.startswith("data/")
        else "run `airflow pglogical drop FILE`, after which the pipeline starts afresh"
    )
    return DamagedError(f"The log's file {store.uri}/{path} is {how}. Restore it, or {way_out}.")


class Documents:
    """Reads and writes documents by their paths. One that is absent is read as None."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._read_before: dict[tuple[str, object], object] = {}
        self._last: dict[str, tuple[bytes, object]] = {}

    def read(self, kind: type[T], path: str) -> T | None:
        opened = self.open(path)
        return serialization.restore(kind, opened.body) if opened else None

    def open(self, path: str) -> envelope.Opened | None:
        return None if (data := self.store.get(path)) is None else self._opened(path, data)

    def _opened(self, path: str, data: bytes) -> envelope.Opened:
        if opened := envelope.unseal(data, f"{self.store.uri}/{path}"):
            return opened
        raise damaged(self.store, path, "cut short or altered")

    def read_replaceable(self, kind: type[T], path: str) -> T | None:
        """For a document that the pipeline makes again if it is absent."""
        data = self.store.get(path)
        return None if data is None else self._replaceable(kind, path, data)

    def _replaceable(self, kind: type[T], path: str, data: bytes) -> T | None:
        try:
            return serialization.restore(kind, self._opened(path, data).body)
        except DamagedError:
            logger.warning("Ignoring %s/%s, which is damaged", self.store.uri, path)
            return None

    def read_once(self, kind: type[T], path: str, version: object = None) -> T | None:
        """`read_replaceable`, but from memory if this version has been asked for before."""
        if (path, version) not in self._read_before:
            self._read_before[path, version] = self.read_replaceable(kind, path)
        return cast(T | None, self._read_before[path, version])

    def read_often(self, kind: type[T], path: str) -> T | None:
        """`read_replaceable`, but the last document again if the file has not changed."""
        if (data := self.store.get(path)) is None:
            return None
        if (last := self._last.get(path)) is None or last[0] != data:
            last = self._last[path] = data, self._replaceable(kind, path, data)
        return cast(T | None, last[1])

    def put(self, path: str, document: object) -> None:
        self.store.put(path, data := envelope.seal(document))
        if path in self._last:
            self._last[path] = data, document

    def create(self, path: str, document: object) -> bool:
        return self.store.create(path, envelope.seal(document))

    def create_or_read(self, path: str, document: T) -> T:
        """Record a document unless there is one, and return the one that stands."""
        if self.create(path, document):
            return document
        return self.read_replaceable(type(document), path) or document
