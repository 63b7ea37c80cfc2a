"""Give a table's stored rows a new layout.

A stored value is turned back into the text that the log had for it. From there it takes the same
way as a new value, so equal values end up equal, and get equal hashes.
"""

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import money, printing, records
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.log.layout import Field, Layout, numeric_digits
from airflow_provider_pglogical.plan.modes import reshaping
from airflow_provider_pglogical.protocol import oids


def reshaped(columns: Columns, size: int, old: Layout, decoder: Decoder) -> Columns:
    """Records of the layout `old`, which has the new one's attnums, in the decoder's layout."""
    new, before = decoder.layout, {field.attnum: field for field in old.source_fields}
    converted = [field for field in reshaping.converted(new, old) if field.attnum in before]
    replaced = records.of(field.attnum for field in converted)
    result = {name: values for name, values in columns.items() if name not in replaced}
    for field in converted:
        was, column = before[field.attnum], decoder.definition.by_attnum[field.attnum]
        _, scale = (was.base_oid == oids.NUMERIC and numeric_digits(column)) or (0, 0)
        text = _text(columns, size, was, max(scale, 0))
        result |= decoder.converted(field, _as_logged(text, was, field) if new.typed else text)
    for field in new.source_fields:
        if field.attnum not in before:
            result |= decoder.missing(field, size)
    return result


def unrescued(rescued: pa.StringArray, field: Field) -> pa.LargeBinaryArray:
    """The text of rescued values as the log had it. What is not UTF-8 was put in hexadecimal."""

    def original(text: str) -> str | bytes:
        try:
            bytes.fromhex(text[2:] if text.startswith("\\x") else "").decode()
        except UnicodeDecodeError as error:
            return text if field.base_oid == oids.BYTEA else error.object
        except ValueError:
            pass
        return text

    return printing.each(rescued, original)


def _text(columns: Columns, size: int, field: Field, scale: int) -> pa.LargeBinaryArray:
    values = columns.get(records.value(field.attnum), pa.nulls(size, pa.string()))
    text = printing.printed(values, field.base_oid, scale)
    rescued = columns.get(records.rescued(field.attnum))
    return text if rescued is None else pc.coalesce(unrescued(rescued, field), text)


def _as_logged(text: pa.LargeBinaryArray, was: Field, field: Field) -> pa.LargeBinaryArray:
    """A lake has money in the source's currency, and the log does not."""
    if field.base_oid == oids.MONEY or (field.hashed and was.base_oid == oids.MONEY):
        return money.as_logged(text, (was if was.base_oid == oids.MONEY else field).currency)
    if (was.base_oid, field.base_oid) == (oids.MONEY, oids.NUMERIC):
        return money.amounts(money.as_logged(text, was.currency), was.currency)
    return text
