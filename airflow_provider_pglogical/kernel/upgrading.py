"""Put the nearest values where formats 1 and 2 left NULL for rescued ones."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import lake_types, records
from airflow_provider_pglogical.kernel.conversion import unrescued
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.records import Columns
from airflow_provider_pglogical.log.definition import Column
from airflow_provider_pglogical.protocol import oids


def with_nearest_values(columns: Columns, size: int, decoder: Decoder) -> Columns:
    """Records of the decoder's layout, with each rescued value converted again."""
    result = dict(columns)
    for field in decoder.layout.source_fields:
        value, rescued = records.of([field.attnum])
        if rescued not in columns:
            continue
        dropped = Column(field.attnum, field.name, oids.TEXT, "text", oids.TEXT, -1)
        column = decoder.definition.by_attnum.get(field.attnum, dropped)
        near, still = lake_types.typed(
            unrescued(columns[rescued], replace(field, base_oid=column.base_oid)),
            field.type,
            replace(column, currency=field.currency),
            rounded=field.rounded,
        )
        result[value] = pc.coalesce(near, columns.get(value, pa.nulls(size)).cast(near.type))
        result[rescued] = pa.nulls(size, pa.string()) if still is None else still
    return result
