"""Telling which rows are equal, exactly, whatever their types."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Ints


def row_ids(table: pa.Table) -> Ints:
    """A number per row, from 0 up, which equal rows share. NULL equals NULL, and NaN equals NaN."""
    ids = np.zeros(len(table), np.int64)
    for index, column in enumerate(table.columns):
        codes, count = _codes(_comparable(column))
        ids = _codes(pa.array(ids * count + codes))[0] if index else codes
    return ids


class Matcher:
    """Finds a few wanted rows among many, a batch at a time."""

    def __init__(self, wanted: pa.Table) -> None:
        """The wanted rows are distinct."""
        self._wanted = pa.table(list(map(_comparable, wanted.columns)), wanted.column_names)
        self._first = self._wanted.column(0).combine_chunks()

    def find(self, columns: Sequence[pa.Array]) -> tuple[Ints, Ints]:
        """The indexes of the rows that are wanted, and for each, which wanted row it equals."""
        places = pc.index_in(_comparable(columns[0]), self._first)
        rows = np.flatnonzero(arrays.mask(places.is_valid()))
        if len(columns) == 1 or not len(rows):
            return rows, places.drop_null().to_numpy().astype(np.int64)
        candidates = [_comparable(column.take(rows)) for column in columns]
        both = pa.concat_tables([self._wanted, pa.table(candidates, self._wanted.column_names)])
        ids, count = row_ids(both), len(self._wanted)
        wanted_by_id = np.full(len(both), -1)
        wanted_by_id[ids[:count]] = np.arange(count)
        equals = wanted_by_id[ids[count:]]
        return rows[equals >= 0], equals[equals >= 0]


def _comparable(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """In a type that Arrow can hash, and whose equality is that of the values' texts."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    kind = column.type
    if pa.types.is_floating(kind):  # NaN has many bit patterns, and -0.0 is not 0.0
        plain = pc.if_else(pc.is_nan(column), float("nan"), column.cast(pa.float64()))
        return plain.view(pa.int64())
    if pa.types.is_nested(kind):
        texts = [None if value is None else repr(value) for value in column.to_pylist()]
        return pa.array(texts, pa.large_binary())
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_binary(kind):
        return column.cast(pa.large_binary())
    return column


def _codes(column: pa.Array) -> tuple[Ints, int]:
    encoded = column.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)
