"""Write one window's data files while it is being read."""

import contextlib
from collections.abc import Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.formats import Chunk, Extent
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.framer import Described, FramedChunk
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import DELETE, INSERT, UPDATE, Relation
from airflow_provider_pglogical.threads import in_background

RELATION = b"relation"  # the key in a chunk's metadata


class Written(NamedTuple):
    """A stored chunk, with the Relation message of its rows."""

    described: Described | None
    chunk: Chunk


def described(chunk: pa.RecordBatch, dialect: Dialect) -> Described | None:
    """The Relation message that a stored chunk carries."""
    if (data := (chunk.schema.metadata or {}).get(RELATION)) is None:
        return None
    relation = dialect.parse(data)
    assert isinstance(relation, Relation)
    return Described(data, relation)


class SegmentWriter:
    """The writer of one segment's data files. It stores one on a thread while the next fills."""

    def __init__(self, log: Log, number: int) -> None:
        self._log = log
        self._attempt = data_files.Attempt(data_files.Attempt.new_id(), segment=number)
        self._begun = False
        self._waiting: dict[Described | None, list[pa.RecordBatch]] = {}
        self._size = 0
        self._writing: Future[list[Written]] | None = None
        self._written: list[Written] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if isinstance(error, Exception):  # an interrupt waits for nothing
            wait([self._writing] if self._writing else [])
            with contextlib.suppress(TransientError):  # what is left is swept later
                self.discard()

    @property
    def attempt(self) -> str | None:
        return self._attempt.id if self._begun else None

    def add(self, chunk: FramedChunk) -> None:
        self._waiting.setdefault(chunk.described, []).append(chunk.changes)
        self._size += chunk.changes.nbytes
        if self._size >= data_files.FILE_BYTES:
            self._flush()

    def add_prepared(self, batches: Iterable[pa.LargeBinaryArray]) -> tuple[Extent, ...]:
        tables = (pa.table([pa.chunked_array(g)], ["message"]) for g in data_files.grouped(batches))
        return tuple(
            data_files.write(self._log.store, self._begin(), [table])[0] for table in tables
        )

    def finish(self) -> list[Written]:
        """Wait until every file is durable."""
        self._flush()
        self._wait()
        return self._written

    def keep(self) -> None:
        if self._begun:
            self._attempt.keep(self._log)

    def discard(self) -> None:
        if self._begun:
            self._attempt.discard(self._log)

    def _begin(self) -> str:
        if not self._begun:
            self._attempt.begin(self._log)
            self._begun = True
        return self._attempt.id

    def _flush(self) -> None:
        self._wait()
        if self._waiting:
            waiting, self._waiting, self._size = self._waiting, {}, 0
            self._writing = in_background(partial(_write, self._log.store, self._begin(), waiting))

    def _wait(self) -> None:
        if self._writing:
            self._written += self._writing.result()
            self._writing = None


def _write(
    store: Store, attempt: str, waiting: dict[Described | None, list[pa.RecordBatch]]
) -> list[Written]:
    tables = [
        pa.Table.from_batches(batches)
        .combine_chunks()
        .replace_schema_metadata({RELATION: described.data} if described else {})
        for described, batches in waiting.items()
    ]
    written = []
    extents = data_files.write(store, attempt, tables)
    for described, table, extent in zip(waiting, tables, extents, strict=True):
        kinds = np.bincount(arrays.first_bytes(table["message"].chunk(0)), minlength=256)
        first, last = (LSN(table["commit_lsn"][index].as_py()) for index in (0, -1))
        inserts, updates, deletes = kinds[[INSERT, UPDATE, DELETE]].tolist()
        written.append(Written(described, Chunk(extent, first, last, inserts, updates, deletes)))
    return written
