"""The statistics in a file's `add` action, by which readers skip the file."""

import contextlib
import json
import math
import re
from collections.abc import Collection, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.lake import parquet
from airflow_provider_pglogical.sinks.lake.files import Statistics

TEXT_LENGTH = 32  # as Delta's own default
KINDS = ("minValues", "maxValues", "nullCount")


def chosen(schema: pa.Schema, layout: Layout, properties: Mapping[str, str]) -> list[str]:
    """The columns that the properties name. By default, the first 32 and those that we look up."""
    if (listed := properties.get("delta.dataSkippingStatsColumns")) is not None:
        wanted = {name.strip().strip("`").lower() for name in listed.split(",")}
        return [name for name in schema.names if name.lower() in wanted]
    if (count := properties.get("delta.dataSkippingNumIndexedCols", "")).isdigit():
        return list(schema.names[: int(count)])
    keys = [field.name for field in layout.key_fields]
    first = schema.names if count == "-1" else schema.names[:32]
    return [n for n in schema.names if n in first or n in keys or n.startswith("_cdc_")]


def of(rows: pa.Table, names: Collection[str]) -> str:
    """As JSON, which is put together here because `json` cannot write a decimal exactly."""
    parts: dict[str, list[str]] = {kind: [] for kind in KINDS}
    for field in rows.schema:
        if field.name in names and not pa.types.is_nested(field.type):
            low, high, nulls = parquet.statistics(rows[field.name], TEXT_LENGTH)
            texts = (*(_bounds(low, high, field.type) or (None, None)), nulls)
            for entries, text in zip(parts.values(), texts, strict=True):
                entries += [f"{json.dumps(field.name)}:{text}"] * (text is not None)
    objects = ",".join(f'"{key}":{{{",".join(entries)}}}' for key, entries in parts.items())
    return f'{{"numRecords":{len(rows)},{objects}}}'


def stated(stats: str | None, field: pa.Field) -> Statistics:
    """What a file's statistics say of a column, in the terms of `parquet.statistics`."""
    parts = json.loads(stats or "{}", parse_float=str)
    low, high, nulls = ((parts.get(kind) or {}).get(field.name) for kind in KINDS)
    bounds = pa.array([None if each is None else str(each) for each in (low, high)], pa.string())
    low, high = parquet.as_numbers(bounds.cast(field.type)).to_pylist()
    if high is not None and pa.types.is_timestamp(field.type):
        high += 999  # Spark cuts it to milliseconds, and the protocol has readers allow for that
    return Statistics(low, high, nulls)


def loosened(stats: str | None, rows: int) -> str:
    """For a file that has lost rows, so that its bounds may no longer be among its values."""
    if not stats or "numRecords" not in json.loads(stats):
        stats = json.dumps({"numRecords": rows})
    if "tightBounds" in json.loads(stats):
        return re.sub(r'("tightBounds":\s*)true', r"\1false", stats)
    return stats.rstrip().removesuffix("}") + ',"tightBounds":false}'


def _bounds(low: Any, high: Any, kind: pa.DataType) -> tuple[str, str] | None:
    """Both as JSON, if every reader can read them."""
    if low is None or high is None or isinstance(low, bytes | bool):
        return None
    if isinstance(low, Decimal):
        return f"{low:f}", f"{high:f}"
    if isinstance(low, float) and (math.isinf(low) or math.isinf(high)):
        return None
    if not pa.types.is_temporal(kind):
        return json.dumps(low), json.dumps(high)
    with contextlib.suppress(OverflowError):  # beyond the years 1 to 9999
        if pa.types.is_date(kind):
            return _day(low), _day(high)
        # Delta's times end at milliseconds, and not every reader allows for that.
        return _time(low // 1000, kind), _time(-(-high // 1000), kind)
    return None


def _day(days: int) -> str:
    return f'"{date(1970, 1, 1) + timedelta(days)}"'


def _time(milliseconds: int, kind: pa.DataType) -> str:
    time = datetime(1970, 1, 1) + timedelta(milliseconds=milliseconds)
    return f'"{time.isoformat(timespec="milliseconds")}{"Z" if kind.tz else ""}"'
