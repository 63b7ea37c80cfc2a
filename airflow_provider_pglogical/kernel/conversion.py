"""Give a table's stored rows a new layout.

A stored value is turned back into the text that the log had for it. From there it takes the same
way as a new value, so equal values end up equal, and get equal hashes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.decoder import Decoder, Part
from airflow_provider_pglogical.kernel.edit import UnfitError
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.kernel.values import lake_types, money, printing
from airflow_provider_pglogical.log.currency import Currency
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.postgres.type_shapes import Shape
from airflow_provider_pglogical.protocol import arrays, oids
from airflow_provider_pglogical.protocol.arrays import Mask

_ANY_NUMERIC = pa.decimal128(38, 18)  # for a numeric without a precision
_SAMPLE_BYTES, _PROBES = 32 << 20, 1000


@dataclass(frozen=True)
class Conversion:
    """Turns the records of an old layout into those of the decoder's. It can be pickled."""

    old: Layout  # under the new one's attnums
    decoder: Decoder
    samples: Sequence[Part]  # the log's files with the table's present rows

    def of(self, columns: Columns, size: int) -> Columns:
        decoder, before = self.decoder, {field.attnum: field for field in self.old.source_fields}
        converted = decoder.layout.converted_from(self.old)
        replaced = records.of(field.attnum for field in converted)
        result = {name: values for name, values in columns.items() if name not in replaced}
        unfit = frozenset[int]()
        for field in converted:
            was = before[field.attnum]
            text = self.as_logged(columns, size, was, field)
            if was.hashed:  # no type has a cast for a hash
                result |= decoder.converted(field, text)
                continue
            try:
                result |= decoder.retyped(field, text, was.base_oid, was.currency or _currency(was))
            except UnfitError as error:  # each try to write the table finds as many as it can
                unfit |= error.attnums
        if unfit:
            raise UnfitError(unfit)
        for field in decoder.layout.source_fields:
            if field.attnum not in before:
                result |= decoder.missing(field, size)
        return result

    def as_logged(self, columns: Columns, size: int, was: Field, field: Field) -> pa.Array:
        """The text that the log had for a field's stored values."""
        values = columns.get(records.value(was.attnum), pa.nulls(size, pa.string()))
        kind = values.type.value_type if pa.types.is_list(values.type) else values.type
        has_own_scale = pa.types.is_decimal(kind) and was.natural and kind != _ANY_NUMERIC
        text = printing.printed(values, was.base_oid, kind.scale if has_own_scale else 0)
        is_respelt = was.base_oid == oids.NUMERIC and not (has_own_scale or kind == pa.string())
        if is_respelt and field.type == "string":
            text = self._with_lost_zeros(text, field)
        if (rescued := columns.get(records.rescued(was.attnum))) is not None:
            text = pc.coalesce(_unrescued(rescued, was.base_oid), text)
        # A lake has money in the source's currency.
        return money.as_logged(text, was.currency) if was.base_oid == oids.MONEY else text

    def _with_lost_zeros(self, numbers: pa.LargeBinaryArray, field: Field) -> pa.LargeBinaryArray:
        """A lake has 1.5 for 1.50. Spell each number as the log's rows do, or their hashes.

        If all that are found there have as many places, so have the others.
        """

        def spelt(text: pa.LargeBinaryArray, scale: int) -> pa.LargeBinaryArray:
            return printing.each_element(text, lambda one: printing.numeric(Decimal(one), scale))

        def is_logged(text: pa.LargeBinaryArray) -> Mask:
            name = records.value(field.attnum)
            values = self.decoder.converted(field, text)[name]
            return arrays.mask(pc.is_in(values, self._logged[name].drop_null()))

        some = numbers.unique()[:_PROBES]
        found = np.stack([is_logged(spelt(some, s)) for s in range(_ANY_NUMERIC.scale + 1)])
        scales = np.flatnonzero(found.any(1)).tolist()
        if common := [scale for scale in scales if found[scale].sum() == found.any(0).sum()]:
            return spelt(numbers, common[-1])
        candidates = (spelt(numbers, scale) for scale in scales)
        return pc.coalesce(*(pc.if_else(is_logged(e), e, None) for e in candidates), numbers)

    @cached_property
    def _logged(self) -> pa.Table:
        """The converted fields' values in some of the log's rows."""
        batches: list[pa.Table] = []
        layout, size = self.decoder.layout, 0
        converted = [records.value(field.attnum) for field in layout.converted_from(self.old)]
        for part in self.samples:
            if (size := size + part.extent.size) > _SAMPLE_BYTES and batches:
                break
            rows = (each for each in self.decoder.decode(part) if each.keys() >= set(converted))
            batches += [pa.table({name: each[name] for name in converted}) for each in rows]
        nothing = pa.table(dict.fromkeys(converted, pa.nulls(0, pa.string())))
        return pa.concat_tables(batches) if batches else nothing


def with_nearest_values(columns: Columns, size: int, decoder: Decoder) -> Columns:
    """Put the nearest values where formats 1 and 2 left NULL for rescued ones."""
    result = dict(columns)
    for field in decoder.layout.source_fields:
        value, rescued = records.of([field.attnum])
        if rescued not in columns:
            continue
        dropped = Column(field.attnum, field.name, oids.TEXT, "text", oids.TEXT, -1)
        column = decoder.definition.by_attnum.get(field.attnum, dropped)
        text = _unrescued(columns[rescued], column.base_oid)
        column = replace(column, currency=field.currency)
        near, still = lake_types.typed(text, field.type, column, rounded=field.rounded)
        result[value] = pc.coalesce(near, columns.get(value, pa.nulls(size)).cast(near.type))
        result[rescued] = pa.nulls(size, pa.string()) if still is None else still
    return result


def _currency(field: Field) -> Currency | None:
    """Of money in a PostgreSQL sink, whose fields know only its places."""
    if field.base_oid != oids.MONEY or not field.shape:
        return None
    shape = Shape.parse(field.shape)
    while shape.parts:  # of an array or a domain
        (shape,) = shape.parts
    return Currency(places=int(shape.words[0]))


def _unrescued(rescued: pa.StringArray, oid: int) -> pa.LargeBinaryArray:
    """The text of rescued values as the log had it. What is not UTF-8 was put in hexadecimal."""

    def original(text: str) -> str | bytes:
        try:
            bytes.fromhex(text[2:] if text.startswith("\\x") else "").decode()
        except UnicodeDecodeError as error:
            return text if oid == oids.BYTEA else error.object
        except ValueError:
            pass
        return text

    return printing.each(rescued, original)
