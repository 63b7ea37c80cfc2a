"""Bases: whole tables in the log, and partial bases, which hold later copies of some partitions."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base, BasePart
from airflow_provider_pglogical.log.log import BASE_INDEX, BASES_CHANGED, Log
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.threads import side_by_side

KEY_IDS = b"hashed"  # in a part's metadata: the id of the key of each hashed column, by attnum


@dataclass(frozen=True)
class BaseCopy:
    """A base, and when its own file was written."""

    written_at: datetime
    base: Base


@dataclass(frozen=True)
class BaseIndex:
    """Copies of the newest bases, which spare a reader one request for each table."""

    by_path: dict[str, BaseCopy] = field(default_factory=dict)


class _Listing(NamedTuple):
    token: bytes | None  # what `BASES_CHANGED` held before it
    at: float
    copies: dict[str, BaseCopy]


_LISTING_SECONDS = 60  # in case a task died before it could say that it had added a base
_listings: WeakKeyDictionary[Log, _Listing] = WeakKeyDictionary()


def path_of(base: Base) -> str:
    """Names sort by age. A partial base has a folder of its own, as no newer one replaces it."""
    name, (epoch, lsn) = base.definition.name, base.snapshot_position
    folder = serialization.digest(f"{name} {base.snapshot_position}" if base.partial else name)
    return f"bases/{folder}/{epoch:06}-{lsn:016X}-{base.position.lsn:016X}.json"


def add(log: Log, base: Base, attempt: data_files.Attempt) -> None:
    """Publish a base whose files this attempt has written."""
    if log.store.get(attempt.path) is None:
        attempt.discard(log)
        raise TransientError(
            f"The files of a new base of {base.definition.name} were deleted as those of a dead "
            "task, or by an erasure, before it was done. Retry."
        )
    is_new = log.create(path_of(base), base)
    note_change(log)
    if is_new:
        attempt.keep(log, only=base.files)
    else:
        attempt.discard(log)


def amend(log: Log, base: Base) -> None:
    """Replace the document of a base whose files have been rewritten."""
    log.put(path_of(base), base)
    note_change(log)


def remove(log: Log, base: Base) -> None:
    log.store.delete([path_of(base)])
    note_change(log)
    log.store.delete_folder(data_files.folder(base.attempt))


def note_change(log: Log) -> None:
    """Have every reader list the bases again. Listing thousands for each question is too slow."""
    log.store.put(BASES_CHANGED, uuid.uuid4().hex.encode())


def forget_listing(log: Log) -> None:
    """For a reader that is about to delete whatever no base needs."""
    _listings.pop(log, None)


def newest(log: Log) -> dict[str, Base]:
    """Each table's newest base that is not partial."""
    return {base.definition.name: base for base in current(log) if not base.partial}


def current(log: Log) -> list[Base]:
    """The newest bases, and all partial ones."""
    return [copy.base for copy in _newest(log).values()]


def update_index(log: Log) -> None:
    """Copy the newest bases into one file. It may lag, or be lost: the listing says what is so."""
    index = BaseIndex(_newest(log))
    if index != _index(log):
        log.put(BASE_INDEX, index)


def _index(log: Log) -> BaseIndex:
    return log.read_once(BaseIndex, BASE_INDEX) or BaseIndex()


def _newest(log: Log) -> dict[str, BaseCopy]:
    token, now, last = log.store.get(BASES_CHANGED), time.monotonic(), _listings.get(log)
    if not (last and last.token == token and now - last.at < _LISTING_SECONDS):
        last = _listings[log] = _Listing(token, now, _listed(log))
    return last.copies


def _listed(log: Log) -> dict[str, BaseCopy]:
    written, indexed = log.list("bases"), _index(log).by_path
    files = {file.rpartition("/")[0]: file for file in sorted(written)}.values()
    copies = {f: indexed[f] for f in files if f in indexed and indexed[f].written_at == written[f]}
    others = [file for file in files if file not in copies]
    read = side_by_side(lambda file: log.read_once(Base, file, written[file]), others, at_once=16)
    for file, base in zip(others, read, strict=True):
        if base:
            copies[file] = BaseCopy(written[file], base)
    return copies


def integer_key(definition: Definition) -> int | None:
    """The attnum of the first key column, if it is one whose bounds are worth keeping."""
    first = definition.by_attnum[definition.key[0]] if definition.key else None
    if first is None or first.is_array or first.hashed:
        return None
    return first.attnum if first.base_oid in (oids.INT2, oids.INT4, oids.INT8) else None


def write_parts(
    store: Store,
    attempt: str,
    definition: Definition,
    batches: Iterable[pa.RecordBatch],
    leaf: int | None = None,
) -> Iterator[BasePart]:
    """Store batches that hold the text of the mirrored columns, or its hash where that is due."""
    key = integer_key(definition)
    schema = pa.schema([(str(c.attnum), pa.large_binary()) for c in definition.mirrored])
    clear = tuple(column.attnum for column in definition.mirrored if not column.hashed)
    key_ids = {str(c.attnum): definition.hash_key_id for c in definition.mirrored if c.hashed}
    if key_ids:
        schema = schema.with_metadata({KEY_IDS: json.dumps(key_ids)})
    protected = key_ids or any(definition.excluded.values())
    for group in data_files.grouped(batches):
        table = pa.Table.from_batches(group).rename_columns(schema.names).cast(schema)
        (extent,) = data_files.write(store, attempt, [table])
        low = high = None
        if key is not None:
            numbers = table[str(key)].cast(pa.large_string()).cast(pa.int64())
            low, high = pc.min(numbers).as_py(), pc.max(numbers).as_py()
        yield BasePart(extent, low, high, leaf, clear if protected else None)
