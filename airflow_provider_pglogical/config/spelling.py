"""Lake types and partition fields, in the spellings of Spark, Iceberg and PostgreSQL."""

import re
from typing import NamedTuple

from airflow_provider_pglogical.errors import ConfigurationError

_TYPES = {  # each with its other names
    "string": ("text", "varchar"),
    "binary": ("bytea",),
    "boolean": ("bool",),
    "int": ("integer", "int4"),
    "bigint": ("long", "int8"),
    "float": ("real", "float4"),
    "double": ("double precision", "float8"),
    "date": (),
    "timestamp": ("timestamptz", "timestamp_ltz", "timestamp with time zone"),
    "timestamp_ntz": ("timestamp without time zone",),
}
_DECIMAL = r"(?:decimal|numeric)\((\d+)(?:,(\d+))?\)"
_BY_TIME = r"(year|month|day|hour|identity)s?\s*\(\s*(?P<column>.+?)\s*\)"
_BY_BUCKET = (
    r"bucket\s*\(\s*(?P<count>\d+)\s*,\s*(?P<column>.+?)\s*\)",
    r"bucket\s*\(\s*(?P<column>.+?)\s*,\s*(?P<count>\d+)\s*\)",
    r"bucket\s*\[(?P<count>\d+)\]\s*\(\s*(?P<column>.+?)\s*\)",
)


class PartitionField(NamedTuple):
    """An item of `partition_by`."""

    transform: str | None
    buckets: int | None
    column: str


def tidy(type_name: str) -> str:
    """In lower case, and without the spaces that mean nothing."""
    return re.sub(r" ?([(,]) ?| (?=[)\[])", r"\1", " ".join(type_name.lower().split()))


def lake_type(text: str, what: str) -> str:
    """Spark's name for a type that a user has chosen for `what`."""
    typed = tidy(text)
    if match := re.fullmatch(r"array ?<([^<]+)>", typed):
        return f"array<{lake_type(match[1], what)}>"
    if name := next((name for name in _TYPES if typed in (name, *_TYPES[name])), None):
        return name
    if match := re.fullmatch(_DECIMAL, typed):
        precision, scale = int(match[1]), int(match[2] or 0)
        if max(scale, 1) <= precision <= 38:
            return f"decimal({precision},{scale})"
    raise ConfigurationError(
        f"{text!r} is not a type for {what}. Use {', '.join(_TYPES)}, or decimal(p,s) with p up "
        "to 38."
    )


def partition_field(text: str) -> PartitionField:
    """What is no transform is a column's name, which may have any characters."""
    if match := re.fullmatch(_BY_TIME, text.strip(), re.IGNORECASE):
        transform = None if match[1].lower() == "identity" else match[1].lower()
        return PartitionField(transform, None, _unquoted(match["column"]))
    for pattern in _BY_BUCKET:
        if match := re.fullmatch(pattern, text.strip(), re.IGNORECASE):
            if not int(match["count"]):
                raise ConfigurationError(f"{text!r} has no buckets. Give it one or more.")
            return PartitionField("bucket", int(match["count"]), _unquoted(match["column"]))
    return PartitionField(None, None, _unquoted(text))


def _unquoted(name: str) -> str:
    match = re.fullmatch(r'(["`])(.+)\1', name)
    return match[2].replace(2 * match[1], match[1]) if match else name
