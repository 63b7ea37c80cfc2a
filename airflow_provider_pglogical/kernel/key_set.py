"""The keys that some events have, in bounded memory."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.matching import Hashes, row_ids
from airflow_provider_pglogical.protocol.arrays import Mask

_KEYS_PER_WORD, _FEWEST_WORDS, _MOST_WORDS = 4, 1 << 13, 1 << 22
_EXACT_BYTES = 8 << 20


class KeySet:
    """A Bloom filter, so a few other keys count as members too. That costs only time.

    It also has the bounds of the first key column, and the keys themselves while they are few.
    """

    def __init__(self, capacity: int) -> None:
        words = min(max(capacity // _KEYS_PER_WORD, _FEWEST_WORDS), _MOST_WORDS)
        self._words = np.zeros(words, np.uint64)
        self._keys: list[pa.Table] = []
        self._key_bytes = self.count = 0
        self.bounds: tuple[Any, Any] | None = None

    def add(self, hashes: Hashes, keys: pa.Table, ordered: pa.Array | None) -> None:
        """`ordered` is the first key column, in a type that sorts as the sink's does."""
        np.bitwise_or.at(self._words, *self._bits(hashes))
        bounds = tuple(pc.min_max(ordered).as_py().values()) if ordered else None
        self._note(len(hashes), [keys], keys.nbytes, bounds)

    def update(self, other: "KeySet") -> None:
        self._words |= other._words
        self._note(other.count, other._keys, other._key_bytes, other.bounds)

    def contains(self, hashes: Hashes) -> Mask:
        words, bits = self._bits(hashes)
        return np.asarray(self._words[words] & bits == bits)

    @property
    def keys(self) -> pa.Table | None:
        """Each key once, unless they are too many."""
        if not self._keys:
            return None
        table = pa.concat_tables(self._keys)
        return table.take(np.unique(row_ids(table), return_index=True)[1])

    def _note(self, count: int, keys: list[pa.Table], size: int, bounds: Any) -> None:
        self.count, self._key_bytes = self.count + count, self._key_bytes + size
        self._keys += filter(len, keys)
        if self._key_bytes > _EXACT_BYTES:
            self._keys.clear()
        if edges := [*(self.bounds or ()), *(bounds or ())]:
            self.bounds = min(edges), max(edges)

    def _bits(self, hashes: Hashes) -> tuple[Any, Any]:
        """A word for each hash, and three of its bits."""
        first, second, third = (np.uint64(1) << (hashes >> shift & 63) for shift in (40, 46, 52))
        return (hashes & 0xFFFFFFFF) % len(self._words), first | second | third
