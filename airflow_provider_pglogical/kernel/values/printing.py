"""A lake's values as PostgreSQL prints them: the inverse of `lake_types.typed`."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.protocol import arrays, binary, oids
from airflow_provider_pglogical.protocol.messages import UNIX_OFFSET

_FLOATS = {oids.FLOAT4: pa.float32(), oids.FLOAT8: pa.float64()}
_DAY = 86_400_000_000
_NEEDS_QUOTES = r'^$|^[Nn][Uu][Ll][Ll]$|["\\{}, \t\n\r\v\f]'
# Possessive, or the engine would keep a place to go back to for each character.
_ELEMENT = re.compile(r'(?<=[{,])(?!NULL[,}])(?:"((?:[^"\\]++|\\.)*+)"|([^{},"]+))', re.DOTALL)


def printed(values: pa.Array, oid: int, scale: int = 0) -> pa.LargeBinaryArray:
    """`oid` is the source's type, or its elements'. A numeric gets at least `scale` places."""
    kind = values.type
    if pa.types.is_list(kind):
        return _array_literals(values, printed(values.flatten(), oid, scale))
    if pa.types.is_string(kind) or (pa.types.is_binary(kind) and oid != oids.BYTEA):
        return values.cast(pa.large_binary())
    if pa.types.is_binary(kind):
        return binary.to_text(values.cast(pa.large_binary()), oids.BYTEA)
    if pa.types.is_boolean(kind) or oid == oids.BOOL:
        return pc.if_else(values.cast(pa.bool_()), b"t", b"f").cast(pa.large_binary())
    if pa.types.is_temporal(kind):
        return _times(values, oid)
    digits = values.cast(pa.string())
    if oid in _FLOATS:
        return _sent(digits.cast(_FLOATS[oid]), oid)
    if pa.types.is_integer(kind) and not scale:
        return digits.cast(pa.large_binary())
    return each(digits, lambda text: numeric(Decimal(text), scale))


def numeric(number: Decimal, scale: int = 0) -> str:
    """With as few places as it takes, but at least `scale`."""
    if not number.is_finite():
        return str(number)
    whole, _, places = f"{number if number else number.copy_abs():f}".partition(".")
    return f"{whole}.{places.rstrip('0'):0<{scale}}".rstrip(".")


def _array_literals(lists: pa.ListArray, elements: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """`elements` is the text of `lists.flatten()`."""
    escaped = pc.replace_substring(pc.replace_substring(elements, "\\", "\\\\"), '"', '\\"')
    needs_quotes = pc.match_substring_regex(elements, _NEEDS_QUOTES)
    shown = pc.if_else(needs_quotes, enclosed('"', escaped, '"'), elements).fill_null(b"NULL")
    return enclosed("{", joined(lists, shown), "}")


def joined(lists: pa.ListArray, elements: pa.Array) -> pa.Array:
    """Each list's elements with commas between them. `elements` stand for `lists.flatten()`."""
    offsets = np.concatenate([[0], pc.list_value_length(lists).fill_null(0).to_numpy().cumsum()])
    texts = pa.LargeListArray.from_arrays(offsets, elements, mask=lists.is_null())
    return pc.binary_join(texts, pa.scalar(",", elements.type))


def enclosed(before: str, text: pa.Array, after: str) -> pa.Array:
    first, last, nothing = (pa.scalar(each, text.type) for each in (before, after, ""))
    return pc.binary_join_element_wise(first, text, last, nothing)


def each(values: pa.Array, show: Callable[[Any], str | bytes | None]) -> pa.LargeBinaryArray:
    """Call `show` once for each distinct value. NULL stays NULL."""
    distinct = values.dictionary_encode()
    texts = pa.array(map(show, distinct.dictionary.to_pylist()), pa.large_binary())
    return texts.take(distinct.indices)


def each_element(
    texts: pa.LargeBinaryArray, change: Callable[[str], str], *, of_arrays: bool = True
) -> pa.LargeBinaryArray:
    """Change the text of each value; or where that is an array's, the text of each element."""

    def element(match: re.Match[str]) -> str:
        text = change(match[2] or re.sub(r"(?s)\\(.)", r"\1", match[1]))
        escaped = text.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if re.search(_NEEDS_QUOTES, text) else text

    def value(data: bytes) -> bytes:
        text = data.decode(errors="surrogateescape")
        changed = _ELEMENT.sub(element, text) if of_arrays and text.endswith("}") else change(text)
        return changed.encode(errors="surrogateescape")

    return each(texts, value)


def _times(values: pa.Array, oid: int) -> pa.LargeBinaryArray:
    if oid not in (oids.DATE, oids.TIMESTAMP, oids.TIMESTAMPTZ):
        own = {pa.date32(): oids.DATE, pa.timestamp("us"): oids.TIMESTAMP}
        oid = own.get(values.type, oids.TIMESTAMPTZ)
    since_2000 = pc.subtract(values.cast(pa.timestamp("us")).cast(pa.int64()), UNIX_OFFSET)
    if oid == oids.DATE:
        return _sent(pc.divide(since_2000, _DAY).cast(pa.int32()), oid)
    return _sent(since_2000, oid)


def _sent(numbers: pa.Array, oid: int) -> pa.LargeBinaryArray:
    """The text of the values that PostgreSQL sends as these numbers."""
    data = numbers.fill_null(0).to_numpy().byteswap()
    values = arrays.from_offsets(data, np.arange(len(data) + 1) * data.itemsize)
    return binary.to_text(pc.if_else(numbers.is_valid(), values, None), oid)
