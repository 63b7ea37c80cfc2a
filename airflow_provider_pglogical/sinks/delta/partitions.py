"""Partition values, which Delta's log keeps as text."""

import re
from collections.abc import Iterable

import pyarrow as pa

from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.delta.log import Fields

_READ_AS_NULL = ("", "__HIVE_DEFAULT_PARTITION__")
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:=?\\{\[\]^]""")  # three bytes in a folder's name
_NAME_MAX = 255
_FLOATS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def possible(layout: Layout) -> list[str]:
    """Those of the layout's partition columns whose types have a text."""
    kinds = {field.name: field.type for field in layout.fields}
    return [n for n in layout.partition_columns if not kinds[n].startswith(("binary", "array"))]


def unfit(files: Iterable[Fields]) -> set[str]:
    """The columns in which other engines would misread a value, or could not name its folder."""
    return {
        name
        for file in files
        for name, text in file["partitionValues"].items()
        if text in _READ_AS_NULL
        or len(_ESCAPED.sub("%00", name + (text or "")).encode()) >= _NAME_MAX
    }


def to_text(value: pa.Scalar) -> str | None:
    if not value.is_valid:
        return None
    if pa.types.is_decimal(value.type):
        return f"{value.as_py():f}"
    text: str = value.cast(pa.string()).as_py()
    if pa.types.is_timestamp(value.type) and value.type.tz:
        return text.replace(" ", "T")
    return _FLOATS.get(text, text) if pa.types.is_floating(value.type) else text


def from_text(text: str | None, kind: pa.DataType) -> pa.Scalar:
    if not text:
        return pa.scalar(None, kind)
    if pa.types.is_timestamp(kind):  # one without a zone was written in UTC
        return pa.scalar(text.removesuffix("Z")).cast(pa.timestamp("us")).cast(kind)
    return pa.scalar(text).cast(kind)
