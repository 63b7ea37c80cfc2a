"""Data files: compressed Arrow IPC streams end to end, each readable and checked on its own."""

import struct
import uuid
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

import pyarrow as pa

from airflow_provider_pglogical.config.serialization import stored_as
from airflow_provider_pglogical.log.documents import DamagedError, damaged
from airflow_provider_pglogical.log.formats import Extent
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.protocol.lsn import Position

FILE_BYTES = 16 << 20  # uncompressed
Change = Callable[[pa.RecordBatch], pa.RecordBatch]  # returns its argument to leave it as it is
# A mark, the checksum of the stream that was here, and the new one's offset, length and checksum.
_POINTER, _MOVED = struct.Struct(">8sIQQI"), b"PGLMOVED"


@dataclass(frozen=True)
class Attempt:
    """One try at writing a segment's or a base's data files, into a folder of its own.

    It is recorded until a manifest or a base refers to them, so that a dead task's can be found.
    """

    id: str
    segment: int | None = None
    table: str | None = None
    snapshot_position: Position | None = field(default=None, metadata=stored_as("origin"))
    position: Position | None = None
    merges: bool = False  # the segment is one of a `MergedBlock`

    @staticmethod
    def new_id() -> str:
        return uuid.uuid4().hex

    @property
    def path(self) -> str:
        return f"attempts/{self.id}.json"

    @property
    def is_snapshot(self) -> bool:
        """Whether it is read from the source. It then needs the changes from `position` on."""
        return self.position is not None and self.position == self.snapshot_position

    def begin(self, log: Log) -> None:
        log.put(self.path, self)

    def keep(self, log: Log, only: Container[str] | None = None) -> None:
        """Something refers to its files now, or to `only` these."""
        if only is not None:
            log.store.delete_folder(folder(self.id), keep=only)
        log.store.delete([self.path])

    def discard(self, log: Log) -> None:
        log.store.delete_folder(folder(self.id))
        log.store.delete([self.path])


def attempts(log: Log) -> dict[Attempt, datetime]:
    """Those that are running or dead, each with the time it began."""
    found = {log.read_replaceable(Attempt, path): at for path, at in log.list("attempts").items()}
    return {attempt: at for attempt, at in found.items() if attempt}


def folder(attempt: str) -> str:
    return f"data/{attempt}"


def grouped(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Gather Arrow batches or arrays into about a file's worth each."""
    group, size = [], 0
    for batch in filter(len, batches):
        group.append(batch)
        size += batch.nbytes
        if size >= FILE_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def write(store: Store, attempt: str, tables: Sequence[pa.Table]) -> list[Extent]:
    path = f"{folder(attempt)}/{uuid.uuid4().hex[:16]}.arrows"
    extents, streams, offset = [], [], 0
    for table in tables:
        stream = _stream(table)
        checksum = zlib.crc32(stream)
        extents.append(Extent(path, offset, len(stream), checksum, len(table), table.nbytes))
        streams.append(stream)
        offset += len(stream)
    store.put(path, b"".join(streams))
    return extents


def read(store: Store, extent: Extent, columns: Sequence[int] | None = None) -> pa.RecordBatch:
    _, data = _follow(store, extent, partial(store.get, extent.file))
    return _batch(data, columns)


def read_all(store: Store, extents: Sequence[Extent]) -> list[pa.RecordBatch]:
    """With one request for each file, which is read whole."""
    files = {path: store.get(path) for path in {extent.file for extent in extents}}

    def part(path: str, offset: int, length: int) -> bytes | None:
        return None if (data := files[path]) is None else data[offset : offset + length]

    return [_batch(_follow(store, each, partial(part, each.file))[1]) for each in extents]


def rewrite(store: Store, changes: Mapping[Extent, Change]) -> bool:
    """Change some streams of one file in one write, and say whether any was changed.

    Manifests never change, and other tasks may be reading. So a new stream goes to the file's end,
    and the old one's bytes are overwritten with a pointer to it, which `read` follows.
    """
    (path,) = {extent.file for extent in changes}
    if (stored := store.get(path)) is None:
        return False
    data = bytearray(stored)
    for extent, change in changes.items():
        try:
            old, stream = _follow(store, extent, lambda at, length: stored[at : at + length])
        except DamagedError:
            continue  # its readers report that, with the way out
        if (changed := change(batch := _batch(stream))) is not batch:
            new = _stream(pa.table(changed))
            pointer = _POINTER.pack(_MOVED, old.crc32, len(data), len(new), zlib.crc32(new))
            data[old.offset : old.offset + old.length] = pointer.ljust(old.length, b"\0")
            data += new
    if rewritten := len(data) > len(stored):
        store.put(path, bytes(data))
    return rewritten


def _follow(
    store: Store, extent: Extent, get: Callable[[int, int], bytes | None]
) -> tuple[Extent, bytes]:
    """Where an extent's stream lies now, and its bytes."""
    if (data := get(extent.offset, extent.length)) is None:
        raise damaged(store, extent.file, "missing")
    if len(data) == extent.length and zlib.crc32(data) == extent.crc32:
        return extent, data
    mark, replaces, offset, length, crc32 = _POINTER.unpack_from(data.ljust(_POINTER.size))
    if (mark, replaces) != (_MOVED, extent.crc32) or offset <= extent.offset:
        raise damaged(store, extent.file, "cut short or altered")
    return _follow(store, replace(extent, offset=offset, length=length, crc32=crc32), get)


def _stream(table: pa.Table) -> pa.Buffer:
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table.combine_chunks())
    return sink.getvalue()


def _batch(stream: bytes, columns: Sequence[int] | None = None) -> pa.RecordBatch:
    options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
    reader = pa.ipc.open_stream(stream, options=options)
    return next(iter(reader), None) or pa.RecordBatch.from_pylist([], reader.schema)  # all erased
