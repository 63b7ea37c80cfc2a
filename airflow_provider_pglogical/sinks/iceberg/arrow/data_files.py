"""An Iceberg table's Parquet files. PyIceberg's own reader gives no positions."""

import array
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import manifest as m
from pyiceberg import transforms, types
from pyiceberg.io import FileIO
from pyiceberg.partitioning import PartitionField
from pyiceberg.schema import Schema
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.sorting import NullOrder, SortDirection, SortField
from pyiceberg.typedef import Record
from pyiceberg.utils.decimal import decimal_to_unscaled
from pyroaring import BitMap64

from airflow_provider_pglogical.kernel.records import column_types
from airflow_provider_pglogical.kernel.values.lake_types import arrow_type
from airflow_provider_pglogical.log.cdc_columns import MEMBER
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.iceberg.arrow import metrics
from airflow_provider_pglogical.sinks.iceberg.arrow.shapes import FileShape, shape_of
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.lake import leftovers, parquet
from airflow_provider_pglogical.sinks.lake.files import (
    MAX_HELD_BYTES,
    ROW_GROUP_BYTES,
    DataFile,
    Statistics,
    TableFiles,
)

_PATH_ID = 2147483546
_DELETES = shape_of(
    Schema(
        types.NestedField(_PATH_ID, "file_path", types.StringType(), required=True),
        types.NestedField(2147483545, "pos", types.LongType(), required=True),
    ),
    {"write.metadata.metrics.default": "full"},  # so readers match deletes to one file
)
_BLOOM = "write.parquet.bloom-filter"


class Entry(NamedTuple):
    """A data file as manifests have it, with position delete files that apply to it."""

    data: m.DataFile
    deletes: frozenset[m.DataFile]


class NewDeletes(NamedTuple):
    """A new delete file, and those whose positions it has taken over."""

    file: m.DataFile
    merged: list[m.DataFile]


class IcebergFiles(TableFiles):
    """Goes by the schema, spec, sort order and properties of `metadata`."""

    def __init__(self, metadata: TableMetadata, io: FileIO, tag: str) -> None:
        self._io, self._tag, self._location = io, tag, metadata.location
        self._schema, self._spec = metadata.schema(), metadata.spec()
        self._order, self._properties = metadata.sort_order(), metadata.properties
        self.fields = {field.name: field for field in self._schema.fields}
        self.schema = self._shape.named
        whose = {f.field_id: name for name, f in self.fields.items() if name in MEMBER.values()}
        self._member_places = {
            (spec.spec_id, whose[field.source_id]): place
            for spec in metadata.partition_specs
            for place, field in enumerate(spec.fields)
            if field.source_id in whose and str(field.transform) == "identity"
        }
        # Iceberg's default applies to a table that someone else has made.
        mode = self._properties.get("write.merge.mode", "copy-on-write")
        self.copy_on_write = mode == "copy-on-write"
        target = self._number("write.target-file-size-bytes", MAX_HELD_BYTES)
        self.target_bytes = min(target, MAX_HELD_BYTES)
        self.group_bytes = self._number("write.parquet.row-group-size-bytes", ROW_GROUP_BYTES)

    @classmethod
    def named_as(cls, layout: Layout, metadata: TableMetadata, io: FileIO) -> "IcebergFiles":
        """For reading under a layout's names and types.

        A job of the SQL writer may have renamed columns since, and died before its commit.
        """
        files, ours = cls(metadata, io, ""), column_types(layout)
        schemas = (metadata.schema(), *reversed(metadata.schemas))
        named = ({field.name: field for field in schema.fields} for schema in schemas)
        then = next((each for each in named if each.keys() >= ours.keys()), {})
        present = {field.field_id for field in files.fields.values()}
        files.fields |= {name: field for name, field in then.items() if field.field_id in present}
        theirs = [field for field in files.schema if field.name not in ours]
        files.schema = pa.schema([*((n, arrow_type(kind)) for n, kind in ours.items()), *theirs])
        return files

    def open(self, path: str) -> Any:
        return self._io.new_input(path).open()

    def row_groups(self, file: DataFile) -> int:
        return len(file.entry.data.split_offsets or ())

    def sources(self, file: DataFile, stored: pa.Schema) -> Mapping[str, str]:
        names = {int((f.metadata or {}).get(b"PARQUET:field_id", 0)): f.name for f in stored}
        if 0 in names:
            raise UnsupportedError("one of its files was imported, and has no field ids")
        return {name: names[f.field_id] for name, f in self.fields.items() if f.field_id in names}

    def statistics(self, file: DataFile, name: str) -> Statistics:
        if (field := self.fields.get(name)) is None:
            return Statistics()
        if (place := self._member_places.get((file.entry.data.spec_id, name))) is not None:
            value = file.entry.data.partition[place]  # a bound may be cut short
            return Statistics(value, value, 0)
        # Earlier releases' bounds of text could hide rows.
        return metrics.of_column(file.entry.data, field, text=leftovers.is_tagged(file.path))

    def stated(self, file: DataFile, name: str) -> Statistics:
        field = self.fields.get(name)
        return metrics.stated(file.entry.data, field) if field else Statistics()

    def deleted(self, file: DataFile) -> BitMap64:
        return BitMap64().union(*(self._positions(each, file) for each in file.entry.deletes))

    def partition_values(self, rows: pa.Table) -> list[pa.Array]:
        return [self._transformed(rows, field) for field in self._spec.fields]

    def write_file(self, rows: pa.Table, partition: Sequence[pa.Scalar]) -> m.DataFile:
        shape = self._shape
        rows = pa.table(self._sorted(rows).columns, schema=shape.stored)
        return self._write(
            rows,
            shape,
            f"{leftovers.new_name(self._tag)}.parquet",
            self._bloom_filters(rows),
            self._spec.spec_id,
            content=m.DataFileContent.DATA,
            partition=Record(*(value.as_py() for value in partition)),
            **metrics.of_rows(rows, shape),
        )

    def write_deletes(self, file: DataFile, positions: BitMap64) -> NewDeletes:
        """It takes over the file's delete files of about its size, so that they stay few."""
        (data, deletes), merged = file.entry, []
        for each in sorted(filter(_is_for_one_file, deletes), key=lambda f: f.record_count):
            if each.record_count <= 2 * len(positions):
                positions = positions | self._positions(each, file)
                merged.append(each)
        # A path for each row would take far more memory than the positions.
        paths = pa.repeat(pa.scalar(file.path, pa.large_string()), min(len(positions), 1 << 16))
        count, numbers = len(positions), np.frombuffer(positions.to_array(), np.int64)
        column = pa.chunked_array([paths] * -(-count // len(paths)))[:count]
        rows = pa.table([column, numbers], schema=_DELETES.stored)
        written = self._write(
            rows,
            _DELETES,
            f"{leftovers.new_name(self._tag)}-deletes.parquet",
            {"use_dictionary": ["file_path"]},
            data.spec_id,
            content=m.DataFileContent.POSITION_DELETES,
            partition=data.partition,
            **metrics.of_rows(rows, _DELETES),
        )
        return NewDeletes(written, merged)

    @property
    def _shape(self) -> FileShape:
        return shape_of(self._schema, self._properties)

    def _positions(self, deletes: m.DataFile, file: DataFile) -> BitMap64:
        is_own = _is_for_one_file(deletes)
        with self.open(deletes.file_path) as stream:
            reader = pq.ParquetFile(stream, read_dictionary=["file_path"])
            rows = reader.read(["pos"] if is_own else ["file_path", "pos"], use_threads=False)
        own = rows if is_own else rows.filter(pc.equal(rows["file_path"], file.path))
        return BitMap64(array.array("Q", own["pos"].to_numpy().tobytes()))

    def _sorted(self, rows: pa.Table) -> pa.Table:
        columns, ascending = [], []
        for field in self._order.fields:
            values = self._transformed(rows, field)
            columns += [values.is_null(), values]
            ascending += [
                field.null_order == NullOrder.NULLS_LAST,
                field.direction == SortDirection.ASC,
            ]
        keys = [(str(n), "ascending" if up else "descending") for n, up in enumerate(ascending)]
        if not keys:
            return rows
        return rows.take(pc.sort_indices(pa.table(columns, [name for name, _ in keys]), keys))

    def _transformed(self, rows: pa.Table, field: PartitionField | SortField) -> pa.Array:
        """Each row's value of a field, as manifests hold it: times are integers."""
        if (source := self._schema.find_field(field.source_id)) not in self._schema.fields:
            raise UnsupportedError("it is partitioned or sorted by a nested field")
        column = parquet.as_numbers(rows[source.name]).combine_chunks()
        if str(field.transform) == "identity":
            return column
        distinct, kind = column.dictionary_encode(), source.field_type
        values = distinct.dictionary.to_pylist()
        is_bucket = isinstance(field.transform, transforms.BucketTransform)
        if is_bucket and isinstance(kind, types.DecimalType):
            values, kind = map(_shortest_bytes, values), types.BinaryType()
        return pa.array(map(field.transform.transform(kind), values)).take(distinct.indices)

    def _bloom_filters(self, rows: pa.Table) -> dict[str, Any]:
        filters = {
            stored: {
                "ndv": min(self._number(f"{_BLOOM}-ndv.column.{name}", len(rows)), len(rows)),
                "fpp": float(self._properties.get(f"{_BLOOM}-fpp.column.{name}", 0.01)),
            }
            for name, stored in zip(self.fields, rows.column_names, strict=True)
            if self._properties.get(f"{_BLOOM}-enabled.column.{name}", "").lower() == "true"
        }
        if filters and "bloom_filter_options" not in pq.write_table.__code__.co_varnames:
            raise UnsupportedError(f"PyArrow {pa.__version__} writes no Bloom filters")
        return {"bloom_filter_options": filters} if filters else {}

    def _write(
        self,
        rows: pa.Table,
        shape: FileShape,
        name: str,
        options: dict[str, Any],
        spec_id: int,
        **described: Any,
    ) -> m.DataFile:
        path = load_location_provider(self._location, self._properties).new_data_location(name)
        output = self._io.new_output(path)
        with output.create(overwrite=True) as stream:
            footer = parquet.write(
                rows, stream, self.group_bytes, **self._parquet_options(), **options
            )
        file = m.DataFile.from_args(
            file_path=path,
            file_format=m.FileFormat.PARQUET,
            file_size_in_bytes=len(output),
            **described,
            **metrics.of_footer(footer, shape),
        )
        file.spec_id = spec_id
        return file

    def _parquet_options(self) -> dict[str, Any]:
        codec = self._properties.get("write.parquet.compression-codec", "zstd").lower()
        level = codec in ("zstd", "gzip", "brotli") and self._number(
            "write.parquet.compression-level", 0
        )
        return {
            "compression": "none" if codec == "uncompressed" else codec,
            "compression_level": level or None,
            "data_page_size": self._number("write.parquet.page-size-bytes", 1 << 20),
            "dictionary_pagesize_limit": self._number("write.parquet.dict-size-bytes", 2 << 20),
        }

    def _number(self, key: str, default: int) -> int:
        return int(self._properties.get(key, default))


def _is_for_one_file(deletes: m.DataFile) -> bool:
    low, high = (
        (each or {}).get(_PATH_ID) for each in (deletes.lower_bounds, deletes.upper_bounds)
    )
    return low is not None and low == high


def _shortest_bytes(value: Decimal) -> bytes:
    """What Iceberg hashes for a decimal's bucket. PyIceberg 0.11 pads some negative ones."""
    unscaled = decimal_to_unscaled(value)
    return unscaled.to_bytes(max(unscaled, ~unscaled).bit_length() // 8 + 1, "big", signed=True)
