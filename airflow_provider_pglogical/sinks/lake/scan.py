"""Read a lake table's rows, and as little else as a lookup allows.

A row's address is its file's number, in the order of their paths, and its position in that file.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_provider_pglogical.kernel.edit import ADDRESS, BATCH_BYTES, Lookup, Reader, Within
from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.protocol.arrays import Ints, Mask
from airflow_provider_pglogical.sinks.lake import leftovers, parquet
from airflow_provider_pglogical.sinks.lake.files import TASK_BYTES, DataFile, Statistics, TableFiles

POSITION_BITS = 36
_MAX_BATCH_ROWS = 1 << 20
_SCHEMA = cdc_columns.MEMBER[cdc_columns.SCHEMA]
_Rows = Iterator[tuple[Ints, dict[str, pa.Array]]]  # some rows' positions, and their columns


def numbered(live: Iterable[DataFile]) -> list[tuple[int, DataFile]]:
    return list(enumerate(sorted(live, key=lambda file: file.path)))


@dataclass(frozen=True)
class Scan:
    """`StoredRows.scan` for these files, which are all that a table of this layout has."""

    files: TableFiles
    live: Iterable[DataFile]
    layout: Layout

    def __call__(self, lookup: Lookup) -> list[Reader]:
        files, skip = self.files, _Skip.of(lookup, self.layout, self.files.schema)
        listed = self._numbered
        if _SCHEMA in lookup.within:
            listed = [e for name in (None, *lookup.within[_SCHEMA]) for e in self._by_schema[name]]
        holding = (each for each in listed if each[1].deleted or not lookup.deleted)
        wanted = (each for each in holding if not skip(partial(files.statistics, each[1])))
        tasks = packed(wanted, lambda each: each[1].size, TASK_BYTES)
        return [partial(_addressed, files, task, lookup, skip) for task in tasks]

    def misleading(self, tasks: Tasks, within: Within) -> list[DataFile]:
        """The files whose statistics hide some of their rows."""

        def numbers(reader: Reader) -> set[int]:
            return {rows[ADDRESS][0].as_py() >> POSITION_BITS for rows in reader()}

        readers = self(Lookup(self.files.schema.names, within=within, hidden=True))
        found = set[int]().union(*tasks.each(readers, numbers))
        return [file for number, file in self._numbered if number in found]

    @cached_property
    def _numbered(self) -> list[tuple[int, DataFile]]:
        return numbered(self.live)

    @cached_property
    def _by_schema(self) -> dict[str | None, list[tuple[int, DataFile]]]:
        """A merged table's files. Under None are those that may have any member's rows."""
        found = defaultdict(list)
        for each in self._numbered:
            low, high, _ = self.files.statistics(each[1], _SCHEMA)
            found[low if low == high else None].append(each)
        return found


def read(files: TableFiles, file: DataFile, names: Sequence[str]) -> _Rows:
    """These columns of a file's live rows."""
    return _read(files, file, Lookup(names), _Skip())


@dataclass(frozen=True)
class _Skip:
    """Tells from statistics that a file or a row group has none of a lookup's rows."""

    null_column: str | None = None
    within: Sequence[tuple[str, Sequence[str]]] = ()
    key: str | None = None
    # The key's wanted values lie in these ranges, which are sorted.
    lows: Sequence[Any] = ()
    highs: Sequence[Any] = ()

    @classmethod
    def of(cls, lookup: Lookup, layout: Layout, schema: pa.Schema) -> "_Skip":
        key = layout.first_key.name if layout.first_key else ""
        skip = partial(cls, lookup.null_column, list(lookup.within.items()))
        kind = schema.field(key).type if key else pa.null()
        if pa.types.is_integer(kind) or parquet.is_text(kind):
            keys = lookup.keys
            if keys is not None and key in keys.column_names:
                values = keys[key].drop_null().unique().sort().to_numpy(zero_copy_only=False)
                return skip(key, values, values)
            if lookup.bounds and None not in lookup.bounds:
                return skip(key, lookup.bounds[:1], lookup.bounds[1:])
        return skip()

    def __call__(self, statistics: Callable[[str], Statistics]) -> bool:
        if self.null_column and statistics(self.null_column).nulls == 0:
            return True
        for name, values in self.within:
            low, high, _ = statistics(name)
            if None not in (low, high) and not any(low <= each <= high for each in values):
                return True
        low, high, nulls = statistics(self.key) if self.key else Statistics()
        if low is None or high is None or nulls != 0:  # a rescued key may be NULL
            return False
        first = bisect.bisect_left(self.highs, low)
        return first == len(self.lows) or bool(self.lows[first] > high)


def _addressed(
    files: TableFiles, task: list[tuple[int, DataFile]], lookup: Lookup, skip: _Skip
) -> Iterator[pa.RecordBatch]:
    for number, file in task:
        for positions, columns in _read(files, file, lookup, skip):
            yield pa.record_batch(columns | {ADDRESS: positions + (number << POSITION_BITS)})


def _read(files: TableFiles, file: DataFile, lookup: Lookup, skip: _Skip) -> _Rows:
    deleted, stop = np.frombuffer(files.deleted(file).to_array(), np.int64), 0
    with files.open(file.path) as stream:
        opened = _OpenFile(files, file, stream)
        for group in range(opened.footer.num_row_groups):
            start, stop = stop, stop + opened.footer.row_group(group).num_rows
            if skip(partial(opened.statistics, group)):
                continue
            gone = deleted[slice(*deleted.searchsorted([start, stop]))] - start
            wanted = gone if lookup.deleted else np.delete(np.arange(stop - start), gone)
            for at, columns in (_hidden if lookup.hidden else _matching)(
                opened, group, wanted, lookup
            ):
                yield start + at, columns


def _hidden(opened: "_OpenFile", group: int, wanted: Ints, lookup: Lookup) -> _Rows:
    for at, columns in opened.rows(group, wanted, lookup.columns):
        denied = [opened.denied(group, name, values) for name, values in columns.items()]
        if len(hits := np.flatnonzero(np.any(denied, axis=0))):
            yield at[hits], {name: _taken(values, hits) for name, values in columns.items()}


def _matching(opened: "_OpenFile", group: int, wanted: Ints, lookup: Lookup) -> _Rows:
    """The tested columns are read first, and the others only as far as a row matches."""
    if lookup.matches and lookup.tested:
        found = [wanted[:0]]
        for at, columns in opened.rows(group, wanted, lookup.tested):
            hits = np.flatnonzero(lookup.matches(pa.record_batch(columns)))
            if not columns.keys() >= set(lookup.columns):
                found.append(at[hits])
            elif len(hits):
                yield at[hits], {name: _taken(columns[name], hits) for name in lookup.columns}
        wanted = np.concatenate(found)
    yield from opened.rows(group, wanted, lookup.columns)


class _OpenFile:
    """A Parquet file, under the table's names and types. Positions count from a group's start."""

    def __init__(self, files: TableFiles, file: DataFile, stream: Any) -> None:
        self._files, self._file, self._stream = files, file, stream
        self._schema, self._is_ours = files.schema, leftovers.is_tagged(file.path)
        self._parquet = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
        self.footer = self._parquet.metadata
        self._sources = files.sources(file, self._parquet.schema_arrow)
        self._stored = {name: at for name, at in self._sources.items() if isinstance(at, str)}
        self._leaves = self._parquet.reader.column_paths

    def statistics(self, group: int, name: str) -> Statistics:
        """As the footer has them, with the bounds of numbers and text."""
        if (path := [self._stored.get(name)]) not in self._leaves:
            return Statistics()
        known = self.footer.row_group(group).column(self._leaves.index(path)).statistics
        if known is None:
            return Statistics()
        kind = self._schema.field(name).type
        is_plain = pa.types.is_integer(kind) or pa.types.is_floating(kind) or parquet.is_text(kind)
        low, high = (known.min, known.max) if known.has_min_max and is_plain else (None, None)
        return Statistics(low, high, known.null_count if known.has_null_count else None)

    def denied(self, group: int, name: str, values: pa.Array) -> Mask:
        """Which of a column's values the table's metadata, or the footer, hides from a reader."""
        if pa.types.is_nested(values.type):
            return np.zeros(len(values), bool)
        in_group = self.statistics(group, name), self.footer.row_group(group).num_rows
        in_file = self._files.stated(self._file, name), self._file.rows
        return parquet.denied(values, *in_group) | parquet.denied(values, *in_file)

    def rows(self, group: int, wanted: Ints, names: Sequence[str]) -> _Rows:
        """These columns of the rows at these positions, which are sorted."""
        batches, start = (
            self._batches(group, {self._stored[n] for n in names if n in self._stored}),
            0,
        )
        while len(wanted):
            batch = next(batches)
            at, wanted = np.split(wanted, [wanted.searchsorted(start + len(batch))])
            columns = {n: _taken(batch[n], at - start) for n in batch.schema.names}
            for low, high in pairwise(_cuts(columns.values(), len(at))):
                part = {name: column[low:high] for name, column in columns.items()}
                yield at[low:high], {name: self._column(part, name, high - low) for name in names}
            start += len(batch)

    def _batches(self, group: int, names: set[str]) -> Iterator[pa.RecordBatch]:
        described, source = self.footer.row_group(group), self._parquet
        chunks = [described.column(i) for i, path in enumerate(self._leaves) if path[0] in names]
        # Others limit a row group by its encoded size, and a dictionary can hide gigabytes in that.
        small = [
            chunk.path_in_schema
            for chunk in chunks
            if chunk.path_in_schema in names and chunk.total_uncompressed_size <= BATCH_BYTES
        ]
        if not self._is_ours:
            source = pq.ParquetFile(
                self._stream,
                metadata=self.footer,
                read_dictionary=small,
                coerce_int96_timestamp_unit="us",
            )
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        count = int(np.clip(BATCH_BYTES * described.num_rows // max(size, 1), 1, _MAX_BATCH_ROWS))
        yield from source.iter_batches(count, [group], sorted(names), use_threads=False)

    def _column(self, stored: dict[str, pa.Array], name: str, size: int) -> pa.Array:
        source, kind = self._sources.get(name), self._schema.field(name).type
        if source is None:
            return pa.nulls(size, kind)
        return (stored[source] if isinstance(source, str) else pa.repeat(source, size)).cast(kind)


def _taken(column: pa.Array, indexes: Ints) -> pa.Array:
    return column if len(indexes) == len(column) else column.take(indexes)


def _cuts(columns: Iterable[pa.Array], count: int) -> list[int]:
    """Where to cut rows, so that each batch has about `BATCH_BYTES` once it is decoded."""
    if not count:
        return []
    sizes = np.zeros(count, np.int64)
    for column in columns:
        if pa.types.is_dictionary(column.type):
            sizes += (
                pc.binary_length(column.dictionary).take(column.indices).fill_null(0).to_numpy()
            )
        elif parquet.has_lengths(column.type):
            sizes += pc.binary_length(column).fill_null(0).to_numpy()
        else:
            sizes += column.nbytes // count
    batches = sizes.cumsum() // BATCH_BYTES
    return [0, *(np.flatnonzero(np.diff(batches)) + 1).tolist(), count]
