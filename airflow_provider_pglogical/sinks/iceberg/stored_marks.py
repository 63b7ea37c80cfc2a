"""Read Iceberg tables' watermarks from their metadata, without Spark."""

import contextlib
import gzip
import json
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from airflow_provider_pglogical.config.locations import local_path
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.sinks.iceberg import IcebergSink
from airflow_provider_pglogical.config.sinks.iceberg_properties import catalog_obstacle
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.sinks.iceberg import marks
from airflow_provider_pglogical.threads import side_by_side

_READS_AT_ONCE = 8
_Metadata = dict[str, Any] | None


class _RowsNeeded(Exception):
    """Only the table's rows can tell its watermark."""


def watermarks(
    sink: IcebergSink, properties: Mapping[str, str], targets: Collection[str]
) -> dict[str, Watermark | None]:
    """As `Sink.read_watermarks`. `properties` are the catalog's, with its secrets."""
    if sink.file_system:
        return _read(partial(_in_folder, local_path(sink.location or "") or ""), targets)
    if catalog_obstacle(properties):
        return {}
    from airflow_provider_pglogical.sinks.iceberg.arrow.catalog import ServedCatalog

    with contextlib.closing(ServedCatalog(sink, properties)) as catalog:

        def in_catalog(target: str) -> _Metadata:
            current = catalog.table(target).current()
            return current.as_json() if current else None

        return _read(in_catalog, targets)


def _read(
    load: Callable[[str], _Metadata], targets: Collection[str]
) -> dict[str, Watermark | None]:
    found: dict[str, Watermark | None] = {}

    def read(target: str) -> None:
        with contextlib.suppress(_RowsNeeded):
            metadata = load(target)
            found[target] = marks.from_metadata(target, metadata, _no_rows) if metadata else None

    list(side_by_side(read, targets, _READS_AT_ONCE))
    return found


def _no_rows(_: Watermark) -> NoReturn:
    raise _RowsNeeded


def _in_folder(warehouse: str, target: str) -> _Metadata:
    """Without PyIceberg, whose import would take longer than all the reading."""
    files = Path(warehouse, *TableName.parse(target), "metadata").glob("v[0-9]*.metadata.json*")
    if (newest := max(files, key=lambda f: int(f.name[1:].split(".")[0]), default=None)) is None:
        return None
    data = newest.read_bytes()
    return dict(json.loads(gzip.decompress(data) if ".gz" in newest.name else data))
