"""What follows from a table's schema for its files. It is worked out once, and not per commit."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
from pyiceberg.io import pyarrow as arrow_io
from pyiceberg.schema import Schema, sanitize_column_names
from pyiceberg.types import NestedField

_METRICS = "write.metadata.metrics."


class FileShape(NamedTuple):
    """The columns of a Parquet file. Readers go by their field ids."""

    named: pa.Schema  # under the table's names
    stored: pa.Schema  # under those that Avro allows, as Java writes them
    fields: Sequence[NestedField]
    metrics: Mapping[int, arrow_io.StatisticsCollector]  # which each field is to have
    ids: Mapping[str, int]  # by the path of a Parquet column


def shape_of(schema: Schema, properties: Mapping[str, str]) -> FileShape:
    wanted = tuple(each for each in properties.items() if each[0].startswith(_METRICS))
    return _shape_of(schema.model_dump_json(), wanted)


@lru_cache(maxsize=2048)
def parsed(schema: str | bytes) -> Schema:
    return Schema.model_validate_json(schema)


@lru_cache(maxsize=2048)
def _shape_of(text: str, properties: tuple[tuple[str, str], ...]) -> FileShape:
    stored = sanitize_column_names(schema := parsed(text))
    return FileShape(
        arrow_io.schema_to_pyarrow(schema),
        arrow_io.schema_to_pyarrow(stored),
        stored.fields,
        arrow_io.compute_statistics_plan(stored, dict(properties)),
        arrow_io.parquet_path_to_id_mapping(stored),
    )
