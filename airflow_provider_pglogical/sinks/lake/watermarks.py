"""A watermark as the properties of a lake table. Reading one needs no Spark."""

import zlib
from collections.abc import Iterable

from airflow_provider_pglogical.log import envelope
from airflow_provider_pglogical.log.formats import Watermark

STATE = "pglogical.state"
_last: list[tuple[Watermark, str] | None] = [None]  # a commit stores its watermark twice


def as_properties(watermark: Watermark) -> dict[str, str]:
    if not (last := _last[0]) or last[0] is not watermark:
        # Hexadecimal, since Spark redacts a property that mentions a column such as "token".
        last = _last[0] = watermark, zlib.compress(envelope.seal_watermark(watermark)).hex()
    return {"pglogical.watermark": str(watermark.position), STATE: last[1]}


def from_state(state: str, table: str) -> Watermark:
    try:
        data = zlib.decompress(bytes.fromhex(state))
    except (ValueError, zlib.error):
        raise envelope.damaged_watermark(table) from None
    return envelope.unseal_watermark(data, table)


def clear_names(watermarks: Iterable[Watermark]) -> set[str]:
    """The source's columns that a table had in clear at any of these watermarks."""
    return {f.name for each in watermarks for f in each.layout.source_fields if not f.hashed}
