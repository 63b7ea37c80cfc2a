"""Temporary files of rows in the log's store, between the kernel's tasks and Spark's queries.

The rows may have values that the log must not keep, so they are encrypted with a key that only the
job has. The files are among those of jobs, which maintenance sweeps after a kill.
"""

import os
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import pyarrow as pa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.kernel.edit import BATCH_BYTES
from airflow_provider_pglogical.kernel.tasks import packed
from airflow_provider_pglogical.log.store import Store

_NONCE_BYTES = 12
_TASK_BYTES = 256 << 20


class SpoolFile(NamedTuple):
    path: str
    size: int  # of its rows in memory


@dataclass(frozen=True)
class SharedSpool:
    """One folder of such files, and their key. It can be pickled."""

    store: Store
    folder: str = field(default_factory=lambda: f"jobs/{uuid.uuid4().hex}")
    key: bytes = field(default_factory=partial(AESGCM.generate_key, 256), repr=False)

    def write(self, batches: list[pa.RecordBatch]) -> SpoolFile:
        buffer, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="lz4")
        with pa.ipc.new_stream(buffer, batches[0].schema, options=options) as stream:
            stream.write_table(pa.Table.from_batches(batches))
        path, nonce = f"{self.folder}/{uuid.uuid4().hex}.rows", os.urandom(_NONCE_BYTES)
        encrypted = AESGCM(self.key).encrypt(nonce, buffer.getvalue().to_pybytes(), path.encode())
        self.store.put(path, nonce + encrypted)
        return SpoolFile(path, sum(batch.nbytes for batch in batches))

    def read(self, files: Iterable[SpoolFile]) -> Iterator[pa.RecordBatch]:
        for path, _ in files:
            if (data := self.store.get(path)) is None:
                raise TransientError(f"The job's own file {self.store.uri}/{path} is gone. Retry.")
            nonce, encrypted = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
            yield from pa.ipc.open_stream(AESGCM(self.key).decrypt(nonce, encrypted, path.encode()))

    def close(self) -> None:
        """Delete its files."""
        self.store.delete_folder(self.folder)


class SpoolWriter:
    """Gathers batches into files of about `BATCH_BYTES`."""

    def __init__(self, spool: SharedSpool) -> None:
        self._spool, self._size = spool, 0
        self._held: list[pa.RecordBatch] = []
        self._files: list[SpoolFile] = []

    def add(self, batch: pa.RecordBatch) -> None:
        if self._held and (self._size >= BATCH_BYTES or batch.schema != self._held[0].schema):
            self.flush()
        self._held.append(batch)
        self._size += batch.nbytes

    def flush(self) -> list[SpoolFile]:
        """Return all the files that it has written."""
        if self._held:
            self._files.append(self._spool.write(self._held))
        self._held, self._size = [], 0
        return self._files


def shares(files: Iterable[SpoolFile]) -> list[list[SpoolFile]]:
    """The files, divided among tasks."""
    return packed(files, lambda file: file.size, _TASK_BYTES)
