"""PostgreSQL's text to a lake's types. Snapshots and the stream both pass through here.

A value that its type cannot hold exactly is rescued: the nearest one takes its place, and its text
is returned beside that.
"""

import binascii
import contextlib
import decimal
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.values import money, nearest
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.protocol import arrays, binary, oids

_Parser = Callable[[pa.LargeBinaryArray], pa.Array]
_ARROW_TYPES = {
    "string": pa.string(),
    "binary": pa.binary(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    "timestamp_ntz": pa.timestamp("us"),
    "timestamp": pa.timestamp("us", "UTC"),
    "map<string,string>": pa.map_(pa.string(), pa.string()),
}
_TIMES = {
    oids.DATE: _ARROW_TYPES["date"],
    oids.TIMESTAMP: _ARROW_TYPES["timestamp_ntz"],
    oids.TIMESTAMPTZ: _ARROW_TYPES["timestamp"],
}
# Possessive, or the engine would keep a place to go back to for each character.
_ELEMENT = re.compile(rb'"((?:[^"\\]++|\\.)*+)"|([^,{}]+)', re.DOTALL)
_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_ARRAY = re.compile(rb"(?:[\[\]:\d-]+=)?\{(.*)\}", re.DOTALL)
_TEXTS = pa.list_(pa.large_binary())


class Converted(NamedTuple):
    values: pa.Array
    rescued: pa.StringArray | None = None


def arrow_type(kind: str) -> pa.DataType:
    if kind.startswith("array<"):
        return pa.list_(arrow_type(kind[6:-1]))
    if kind.startswith("decimal("):
        return pa.decimal128(*map(int, kind[8:-1].split(",")))
    return _ARROW_TYPES[kind]


def untyped(text: pa.LargeBinaryArray) -> Converted:
    """The bytes as they are, valid UTF-8 or not."""
    return Converted(text.cast(pa.binary()).view(pa.string()))


def typed(
    text: pa.LargeBinaryArray, kind: str, column: Column, *, rounded: bool = False
) -> Converted:
    """With `rounded`, a decimal that has only too many places does not count as rescued."""
    parsed, source_oid = text, column.base_oid
    if source_oid == oids.MONEY:
        as_number = re.search("decimal|int|float|double", kind)
        parsed = (money.amounts if as_number else money.printed)(text, column.currency)
        source_oid = oids.NUMERIC if as_number else source_oid
    values, unfit = _nearest(parsed, arrow_type(kind), source_oid, rounded)
    if unfit is None:
        return Converted(values)
    rescued = money.printed(pc.if_else(unfit, text, None), column.currency)
    return Converted(values, readable(rescued))


def _nearest(
    text: pa.LargeBinaryArray, kind: pa.DataType, source_oid: int, rounded: bool
) -> tuple[pa.Array, pa.BooleanArray | None]:
    """The values, and which of them are not exact, if any."""
    values = _leniently(_parser(kind, source_oid, rounded), text)
    if values.null_count == text.null_count:
        return values, None
    unfit = pc.and_(values.is_null(), text.is_valid())
    distinct = pc.if_else(unfit, text, None).dictionary_encode()
    if pa.types.is_list(kind):
        lists = pa.array(map(_unnested, distinct.dictionary.to_pylist()), _TEXTS)
        elements, _ = _nearest(lists.flatten(), kind.value_type, source_oid, rounded)
        near = pa.ListArray.from_arrays(lists.offsets, elements, mask=lists.is_null())
    else:
        near = nearest.values(distinct.dictionary, kind)
    return pc.coalesce(values, near.take(distinct.indices)), unfit


def readable(text: pa.LargeBinaryArray) -> pa.StringArray:
    """As strings; what is not UTF-8, in hexadecimal."""
    strings = _leniently(partial(pc.cast, target_type=pa.string()), text)
    if strings.null_count == text.null_count:
        return strings
    digits = pc.if_else(text.is_valid(), binary.hexadecimal(text).cast(pa.string()), None)
    return pc.coalesce(strings, digits)


def _parser(kind: pa.DataType, source_oid: int, rounded: bool) -> _Parser:
    if pa.types.is_list(kind):
        return partial(_lists, _parser(kind.value_type, source_oid, rounded))
    if pa.types.is_decimal(kind):
        return partial(_rounded_decimals if rounded else _decimals, kind)
    if source_oid in _TIMES and pa.types.is_temporal(kind) and kind != _TIMES[source_oid]:
        return partial(_other_times, _TIMES[source_oid], kind)
    if source_oid == oids.NUMERIC and pa.types.is_integer(kind):
        parse = _parser(kind, oids.INT8, rounded)
        return lambda text: parse(pc.replace_substring_regex(text, r"\.0+$", ""))
    if source_oid == oids.BOOL and pa.types.is_integer(kind):
        return lambda text: _booleans(text).cast(kind)
    if pa.types.is_boolean(kind):
        return _booleans
    if pa.types.is_binary(kind):
        return _unhexed if source_oid == oids.BYTEA else lambda text: text.cast(kind)
    if pa.types.is_string(kind):
        return lambda text: text.cast(kind)
    return lambda text: text.view(pa.large_string()).cast(kind)


def _leniently(parse: _Parser, text: pa.LargeBinaryArray) -> pa.Array:
    """Null for what does not parse. Arrow fails whole arrays, so halve them to find it."""

    def pieces(values: pa.LargeBinaryArray) -> Iterator[pa.Array]:
        try:
            yield parse(values)
        except ValueError:
            if len(values) == 1:
                yield parse(arrays.pack([None]))
            else:
                yield from pieces(values[: len(values) // 2])
                yield from pieces(values[len(values) // 2 :])

    try:
        return parse(text)
    except ValueError:
        distinct = text.dictionary_encode()
        return pa.concat_arrays(pieces(distinct.dictionary)).take(distinct.indices)


def _booleans(text: pa.LargeBinaryArray) -> pa.Array:
    return pa.array([False, True]).take(pc.index_in(text, arrays.pack([b"f", b"t"])))


def _other_times(own: pa.DataType, kind: pa.DataType, text: pa.LargeBinaryArray) -> pa.Array:
    """A time without a zone counts as UTC, and a date as its midnight."""
    times = text.view(pa.large_string()).cast(own).cast(pa.timestamp("us"))
    values = times.cast(kind, safe=False)
    return pc.if_else(pc.equal(values.cast(times.type), times), values, None)


def _decimals(kind: pa.Decimal128Type, text: pa.LargeBinaryArray) -> pa.Array:
    """Arrow notices neither too many digits for its integers, nor an exponent that makes them."""
    longest = pc.max(pc.binary_length(text)).as_py() or 0
    digits = longest + kind.scale
    if digits > 76:  # only the digits before the point add to the scale
        point = pc.find_substring(text, ".")
        whole = pc.max(pc.if_else(pc.less(point, 0), pc.binary_length(text), point)).as_py()
        digits = max(longest, whole + kind.scale)
    data, bounds = arrays.buffers(text)
    if digits > 76 or ((data[bounds[0] : bounds[-1]] | 0x20) == ord("e")).any():
        return _singly(kind, text, rounded=False)
    wide = kind if digits <= 38 else pa.decimal256(76, kind.scale)
    try:
        return text.view(pa.large_string()).cast(wide).cast(kind)
    except pa.ArrowInvalid:  # too common for `_leniently`: each quotient may have too many places
        room = kind.precision - kind.scale
        before = rf"\d{{1,{room}}}" if room else "0"
        fits = pc.match_substring_regex(text, rf"^-?{before}(\.\d{{0,{kind.scale}}})?$")
        plain = pc.if_else(fits, text, None).view(pa.large_string()).cast(kind)
        return pc.coalesce(plain, _singly(kind, pc.if_else(fits, None, text), rounded=False))


def _rounded_decimals(kind: pa.Decimal128Type, text: pa.LargeBinaryArray) -> pa.Array:
    if (exact := _decimals(kind, text)).null_count == text.null_count:
        return exact
    return _singly(kind, text, rounded=True)


def _singly(kind: pa.Decimal128Type, text: pa.LargeBinaryArray, *, rounded: bool) -> pa.Array:
    """One value at a time, with null for each that does not fit."""
    traps = [decimal.InvalidOperation] if rounded else [decimal.InvalidOperation, decimal.Inexact]
    context = decimal.Context(kind.precision, decimal.ROUND_HALF_EVEN, traps=traps)
    unit = decimal.Decimal(f"1e-{kind.scale}")

    def parse(value: bytes | None) -> decimal.Decimal | None:
        if value and nearest.NUMBER.fullmatch(value):
            with contextlib.suppress(decimal.DecimalException):
                return decimal.Decimal(value.decode()).quantize(unit, context=context)
        return None

    return pa.array(map(parse, text.to_pylist()), kind)


def _unhexed(text: pa.LargeBinaryArray) -> pa.Array:
    data, bounds = arrays.buffers(pc.binary_replace_slice(text, 0, 2, b""))
    values = arrays.from_offsets(binascii.unhexlify(data[: bounds[-1]].data), bounds // 2)
    return pc.if_else(text.is_valid(), values, None).cast(pa.binary())


def _lists(parse: _Parser, text: pa.LargeBinaryArray) -> pa.Array:
    """Lists have one dimension and start at 1. Any other array starts with `{{` or with bounds."""
    plain = pc.and_not(pc.starts_with(text, "{"), pc.starts_with(text, "{{"))
    inner = pc.binary_slice(pc.if_else(plain, text, None), 1, -1)
    if pc.any(pc.match_substring(inner, '"')).as_py():
        lists = pa.array(map(_elements, inner.to_pylist()), _TEXTS)
        elements = lists.flatten()
    else:
        lists = pc.split_pattern(pc.if_else(pc.equal(inner, b""), None, inner), ",")
        elements = pc.if_else(pc.equal(lists.flatten(), b"NULL"), None, lists.flatten())
    values = _leniently(parse, elements)
    unfit = arrays.mask(inner.is_null())
    lost = pc.and_(values.is_null(), elements.is_valid())
    unfit[pc.list_parent_indices(lists).filter(lost).to_numpy()] = True
    offsets = np.concatenate([[0], pc.list_value_length(lists).fill_null(0).to_numpy().cumsum()])
    whole = pa.ListArray.from_arrays(offsets.astype(np.int32), values)
    return whole.take(pa.array(np.arange(len(whole)), mask=unfit))


def _elements(inner: bytes | None) -> list[bytes | None]:
    return [
        None if bare == b"NULL" else bare or _ESCAPE.sub(rb"\1", quoted)
        for quoted, bare in _ELEMENT.findall(inner or b"")
    ]


def _unnested(text: bytes) -> list[bytes | None] | None:
    """The elements of an array of any bounds and dimensions, in the order of `unnest`."""
    array = _ARRAY.fullmatch(text)
    return _elements(array[1]) if array else None
