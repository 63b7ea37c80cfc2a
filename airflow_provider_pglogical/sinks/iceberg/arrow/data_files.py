"""An Iceberg table's Parquet files. PyIceberg's own reader gives no positions."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import transforms, types
from pyiceberg.io import FileIO
from pyiceberg.io import pyarrow as arrow_io
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionField
from pyiceberg.schema import Schema, sanitize_column_names
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.typedef import Record
from pyiceberg.utils.decimal import decimal_to_unscaled

from airflow_provider_pglogical.kernel.matching import row_ids
from airflow_provider_pglogical.protocol.arrays import Ints, Mask
from airflow_provider_pglogical.sinks.iceberg.arrow import metrics
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.lake import leftovers

_BATCH_BYTES = 16 << 20
_MAX_HELD_BYTES = 256 << 20  # of rows that wait in memory for their files
_DELETES = Schema(
    types.NestedField(2147483546, "file_path", types.StringType(), required=True),
    types.NestedField(2147483545, "pos", types.LongType(), required=True),
)
_WHOLE_PATHS = {"write.metadata.metrics.default": "full"}  # so readers match deletes to one file


class LiveFile(NamedTuple):
    """A data file of a snapshot, with the position delete files that apply to it."""

    data: DataFile
    deletes: tuple[DataFile, ...]

    def may_hold(self, field: types.NestedField, bounds: tuple[int, int]) -> bool:
        """Whether the file can have a row whose integer column lies within these bounds."""
        low, high = (
            (each or {}).get(field.field_id)
            for each in (self.data.lower_bounds, self.data.upper_bounds)
        )
        if low is None or high is None:
            return True
        least, most = (int.from_bytes(each, "little", signed=True) for each in (low, high))
        return least <= bounds[1] and most >= bounds[0]


class DataFiles:
    """Reads and writes the files of one table, by the schema, spec and properties of `metadata`."""

    def __init__(self, metadata: TableMetadata, io: FileIO, tag: str) -> None:
        self._io, self._tag = io, tag
        self.schema, self._spec = metadata.schema(), metadata.spec()
        self._location, self._properties = metadata.location, metadata.properties
        self.fields = {field.name: field for field in self.schema.fields}

    @cached_property
    def _arrow_schema(self) -> pa.Schema:
        return arrow_io.schema_to_pyarrow(self.schema)

    @property
    def target_bytes(self) -> int:
        """How much goes in one file, measured in memory."""
        return min(self._number("write.target-file-size-bytes", 512 << 20), _MAX_HELD_BYTES)

    def read(self, file: LiveFile, names: Sequence[str]) -> Iterator[tuple[Ints, pa.RecordBatch]]:
        """These columns of a file's live rows, a batch at a time, each with the rows' positions."""
        alive, start = self.alive(file), 0
        schema = pa.schema(self._arrow_schema.field(name) for name in names)
        with self._io.new_input(file.data.file_path).open() as stream:
            parquet = pq.ParquetFile(stream)
            stored = _names_by_id(parquet)
            wanted = [stored.get(self.fields[name].field_id) for name in names]
            present, size = list(filter(None, wanted)), _batch_rows(parquet.metadata)
            for batch in parquet.iter_batches(size, columns=present, use_threads=False):
                columns = [
                    batch[name].cast(field.type) if name else pa.nulls(len(batch), field.type)
                    for name, field in zip(wanted, schema, strict=True)
                ]
                keep, rows = alive[start : start + len(batch)], pa.record_batch(columns, schema)
                yield start + np.flatnonzero(keep), rows if keep.all() else rows.filter(keep)
                start += len(batch)

    def write(self, batches: Iterable[pa.RecordBatch]) -> Iterator[DataFile]:
        """Write rows that have the table's names. Columns that they lack are NULL."""
        held, size = [], 0
        for batch in filter(len, batches):
            held.append(self._conformed(batch))
            if (size := size + held[-1].nbytes) >= self.target_bytes:
                yield from self._write_partitions(pa.Table.from_batches(held))
                held, size = [], 0
        if held:
            yield from self._write_partitions(pa.Table.from_batches(held))

    def write_deletes(self, data: DataFile, positions: Ints) -> DataFile:
        path = pa.repeat(pa.scalar(data.file_path, pa.large_string()), len(positions))
        rows = pa.table([path, np.sort(positions)], schema=arrow_io.schema_to_pyarrow(_DELETES))
        content = DataFileContent.POSITION_DELETES
        return self._write_file(rows, _DELETES, content, data.spec_id, data.partition)

    def alive(self, file: LiveFile) -> Mask:
        """For each of a file's positions, whether no delete file names it."""
        alive = np.ones(file.data.record_count, np.bool_)
        for deletes in file.deletes:
            with self._io.new_input(deletes.file_path).open() as stream:
                rows = pq.ParquetFile(stream).read(["file_path", "pos"], use_threads=False)
            own = rows.filter(pc.equal(rows["file_path"], file.data.file_path))
            alive[own["pos"].to_numpy()] = False
        return alive

    def _conformed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        names = set(batch.schema.names)
        columns = [
            batch[field.name].cast(field.type)
            if field.name in names
            else pa.nulls(len(batch), field.type)
            for field in self._arrow_schema
        ]
        return pa.record_batch(columns, self._arrow_schema)

    def _write_partitions(self, rows: pa.Table) -> Iterator[DataFile]:
        """One file at a time, however many partitions the rows have."""
        schema = sanitize_column_names(self.schema)  # readers go by field ids
        rows = pa.table(rows.columns, schema=arrow_io.schema_to_pyarrow(schema))
        spec, content = self._spec, DataFileContent.DATA
        if not spec.fields:
            yield self._write_file(rows, schema, content, spec.spec_id, Record())
            return
        values = pa.table({str(f.field_id): self._transformed(rows, f) for f in spec.fields})
        ids = row_ids(values)
        order = np.argsort(ids, kind="stable")
        rows, starts = rows.take(order), np.flatnonzero(np.diff(ids[order], prepend=-1))
        partitions = values.take(order[starts]).to_pylist()
        for start, stop, partition in zip(
            starts, [*starts[1:], len(rows)], partitions, strict=True
        ):
            record = Record(*partition.values())
            yield self._write_file(rows[start:stop], schema, content, spec.spec_id, record)

    def _transformed(self, rows: pa.Table, field: PartitionField) -> pa.Array:
        """Each row's value of a partition field, as manifests hold it: times are integers."""
        source = self.schema.find_field(field.source_id)
        column = rows.column(self.schema.fields.index(source)).combine_chunks()
        if pa.types.is_temporal(column.type):
            column = column.view(pa.int32() if pa.types.is_date(column.type) else pa.int64())
        if str(field.transform) == "identity":
            return column
        distinct, kind = column.dictionary_encode(), source.field_type
        values = distinct.dictionary.to_pylist()
        is_bucket = isinstance(field.transform, transforms.BucketTransform)
        if is_bucket and isinstance(kind, types.DecimalType):
            values, kind = map(_shortest_bytes, values), types.BinaryType()
        return pa.array(map(field.transform.transform(kind), values)).take(distinct.indices)

    def _write_file(
        self,
        rows: pa.Table,
        schema: Schema,
        content: DataFileContent,
        spec_id: int,
        partition: Record,
    ) -> DataFile:
        is_data = content == DataFileContent.DATA
        name = f"{leftovers.new_name(self._tag)}{'' if is_data else '-deletes'}.parquet"
        path = load_location_provider(self._location, self._properties).new_data_location(name)
        output, footers = self._io.new_output(path), list[pq.FileMetaData]()
        options = self._parquet_options(rows)
        options["write_statistics"] = metrics.parquet_statistics(rows, schema)
        with output.create(overwrite=True) as stream:
            pq.write_table(rows, stream, metadata_collector=footers, **options)
        file = DataFile.from_args(
            content=content,
            file_path=path,
            file_format=FileFormat.PARQUET,
            partition=partition,
            file_size_in_bytes=len(output),
            **metrics.of_rows(rows, schema, self._properties if is_data else _WHOLE_PATHS),
            **metrics.of_footer(footers[0], schema),
        )
        file.spec_id = spec_id
        return file

    def _parquet_options(self, rows: pa.Table) -> dict[str, Any]:
        codec = self._properties.get("write.parquet.compression-codec", "zstd").lower()
        level = self._properties.get("write.parquet.compression-level")
        group_bytes = self._number("write.parquet.row-group-size-bytes", 128 << 20)
        return {
            "compression": "none" if codec == "uncompressed" else codec,
            "compression_level": int(level)
            if level and codec in ("zstd", "gzip", "brotli")
            else None,
            "row_group_size": max(1, len(rows) * group_bytes // max(rows.nbytes, group_bytes)),
            "data_page_size": self._number("write.parquet.page-size-bytes", 1 << 20),
            "dictionary_pagesize_limit": self._number("write.parquet.dict-size-bytes", 2 << 20),
            "store_decimal_as_integer": True,  # as Iceberg's specification has it
            "store_schema": False,
        }

    def _number(self, key: str, default: int) -> int:
        return int(self._properties.get(key, default))


def _shortest_bytes(value: Decimal) -> bytes:
    """What Iceberg hashes for a decimal's bucket. PyIceberg 0.11 pads some negative ones."""
    unscaled = decimal_to_unscaled(value)
    return unscaled.to_bytes(max(unscaled, ~unscaled).bit_length() // 8 + 1, "big", signed=True)


def _names_by_id(parquet: pq.ParquetFile) -> dict[int, str]:
    ids = {f.name: (f.metadata or {}).get(b"PARQUET:field_id") for f in parquet.schema_arrow}
    if None in ids.values():
        raise UnsupportedError("one of its files was imported, and has no field ids")
    return {int(field_id): name for name, field_id in ids.items() if field_id}


def _batch_rows(footer: pq.FileMetaData) -> int:
    size = sum(footer.row_group(index).total_byte_size for index in range(footer.num_row_groups))
    return int(np.clip(_BATCH_BYTES * footer.num_rows // max(size, 1), 1, 1 << 20))
