"""Arrays of text: a column as one, or the columns of a wide table, several to an array.

A staged row has more columns than its table, and text takes more room than most types do. So it
could exceed the 1,600 columns of a table, or the size of a page.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.postgres.connection import literal

_MAX_COLUMNS = 300  # so many fit a page even if each has 24 bytes, which is too few for TOAST
_PER_ARRAY = 20  # each access reads the whole array


@dataclass(frozen=True)
class Packing:
    """The columns that each array of a staging table holds. Most tables have no arrays."""

    arrays: Mapping[str, list[str]]

    @classmethod
    def of(cls, names: Collection[str], apart: Collection[str]) -> "Packing":
        """`apart` are columns that stay by themselves in any case."""
        packed = [name for name in names if name not in apart] if len(names) > _MAX_COLUMNS else []
        starts = range(0, len(packed), _PER_ARRAY)
        return cls({f"a{start}": packed[start : start + _PER_ARRAY] for start in starts})

    @cached_property
    def _elements(self) -> dict[str, str]:
        return {
            name: f"{array}[{index}]"
            for array, names in self.arrays.items()
            for index, name in enumerate(names, 1)
        }

    def column(self, name: str) -> str:
        """SQL for one of the columns, as text if it is packed."""
        return self._elements.get(name, name)

    def types(self, types: Mapping[str, str]) -> dict[str, str]:
        apart = {name: kind for name, kind in types.items() if name not in self._elements}
        return apart | dict.fromkeys(self.arrays, "text[]")

    def pack(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The batch need not have every column."""
        given = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = {name: values for name, values in given.items() if name not in self._elements}
        for array, names in self.arrays.items():
            if not given.keys().isdisjoint(names):
                elements = (_element(given.get(name, pa.nulls(len(batch)))) for name in names)
                columns[array] = _enclosed("{", _joined(*elements, separator=","), "}")
        return pa.record_batch(columns)


def array(values: pa.Array) -> str:
    """SQL for a `text[]` of these values."""
    elements = pa.LargeListArray.from_arrays([0, len(values)], _element(values))
    joined = pc.binary_join(elements, pa.scalar(",", pa.large_string()))
    text = joined.view(pa.large_binary())[0].as_py().decode(errors="replace")
    return f"{literal(f'{{{text}}}')}::text[]"


def _element(values: pa.Array) -> pa.Array:
    text = values.cast(pa.large_string())
    escaped = pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), '"', '\\"')
    return _enclosed('"', escaped, '"').fill_null("NULL")


def _enclosed(before: str, texts: pa.Array, after: str) -> pa.Array:
    first, last = (pa.scalar(each, pa.large_string()) for each in (before, after))
    return _joined(first, texts, last, separator="")


def _joined(*texts: pa.Array | pa.Scalar, separator: str) -> pa.Array:
    return pc.binary_join_element_wise(*texts, pa.scalar(separator, pa.large_string()))
