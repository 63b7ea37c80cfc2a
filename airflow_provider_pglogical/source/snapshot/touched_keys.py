"""The keys that a table's changes name, and a base's parts without the rows that have them."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.log import bases, data_files, masks
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import BasePart
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.log.table_log import LoggedChunk, TableLog
from airflow_provider_pglogical.protocol import columnar
from airflow_provider_pglogical.protocol.lsn import LSN, Position
from airflow_provider_pglogical.protocol.messages import DELETE


class TouchedKeys:
    """Old and new keys of all changes since a start. A key is its columns' texts, joined by NUL."""

    def __init__(self, start: Position) -> None:
        self._end = start
        self._by_relation: dict[int | None, set[bytes]] = defaultdict(set)

    def read(self, table_log: TableLog, end: Position) -> None:
        """Go on up to here."""
        for logged in table_log.span(self._end, end).chunks:
            if logged.chunk.attnums:  # or else its leaf has a break, and is copied again
                keys = _keys(table_log, logged, self._end.lsn, end.lsn)
                self._by_relation[logged.chunk.leaf].update(keys)
        self._end = max(self._end, end)

    def of(self, table: Definition, leaf: int) -> set[bytes]:
        if table.partitioned and not table.via_root:
            return self._by_relation[leaf]
        first, *others = self._by_relation.values() or [set()]
        return first.union(*others) if others else first


class Sieve:
    """Takes the rows with certain keys out of parts."""

    def __init__(self, table: Definition, keys: set[bytes]) -> None:
        self._columns, self._keys = [str(attnum) for attnum in table.key], keys
        integers = bases.integer_key(table) is not None
        self._firsts = sorted(int(key.partition(b"\0")[0]) for key in keys) if integers else []

    def sift(self, store: Store, attempt: str, part: BasePart) -> BasePart | None:
        """The part as a file of this attempt. It is itself if it was one, and has no such row."""
        own = part.extent.file.startswith(f"{data_files.folder(attempt)}/")
        if own and not self._may_have(part):
            return part
        batch = data_files.read(store, part.extent)
        keys = _joined([batch[name] for name in self._columns])
        if own and self._keys.isdisjoint(keys):
            return part
        if not len(kept := batch.filter(pa.array([key not in self._keys for key in keys]))):
            return None
        (extent,) = data_files.write(store, attempt, [pa.table(kept)])
        return replace(part, extent=extent)

    def _may_have(self, part: BasePart) -> bool:
        if part.low is None or part.high is None:
            return bool(self._keys)
        firsts = self._firsts
        return bisect.bisect_left(firsts, part.low) < bisect.bisect_right(firsts, part.high)


def batches(keys: Iterable[bytes], size: int) -> list[list[bytes]]:
    """Neighbours stay together, so that a batch reads few pages and its part has narrow bounds."""
    ordered = sorted(keys, key=lambda key: (len(key), key))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def _keys(table_log: TableLog, logged: LoggedChunk, start: LSN, end: LSN) -> Iterator[bytes]:
    """The old and the new keys of a chunk's changes that committed in this range."""
    table, attnums, dialect = table_log.definition, logged.chunk.attnums or (), logged.dialect
    batch = data_files.read(table_log.log.store, logged.chunk.extent)
    first, stop = batch["commit_lsn"].to_numpy().searchsorted([start, end])
    batch = batch[first:stop]
    lsns = batch["commit_lsn"].to_numpy()
    rows = columnar.decode(batch["message"], len(attnums), dialect, lsns)
    old = dict(zip(attnums, rows.old, strict=True))
    new = {n: cells.completed_by(old[n]) for n, cells in zip(attnums, rows.new, strict=True)}
    for tuples, present in ((old, rows.has_old), (new, rows.operations != DELETE)):
        chosen, texts = np.flatnonzero(present), []
        for column in map(table.by_attnum.__getitem__, table.key):
            cells = tuples[column.attnum].pick(chosen)
            if masks.unusable(rows, cells, None).any():
                raise masks.MaskedError(column.name)
            if not cells.sent.all():
                row = chosen[cells.sent.argmin()]
                problem = f"column {column.name!r} identifies the row, but was not sent"
                raise ProtocolError(problem, bytes([rows.operations[row]]), 0, LSN(lsns[row]))
            texts.append(masks.text_of(rows, cells, column, dialect.encoding, None, hashed=False))
        yield from _joined(texts)


def _joined(columns: Sequence[pa.Array]) -> list[bytes]:
    texts = (column.cast(pa.large_binary()) for column in columns)
    joined = pc.binary_join_element_wise(*texts, pa.scalar(b"\0", pa.large_binary()))
    return list(joined.to_pylist())
