"""A Delta table's data files, as `sinks.lake` reads and writes them, and as its log lists them."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap64

from airflow_provider_pglogical.kernel.edit import StoredRows
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.delta import features, partitions, schema, statistics, vectors
from airflow_provider_pglogical.sinks.delta.log import Action, Fields, Snapshot
from airflow_provider_pglogical.sinks.lake import history, leftovers, parquet, scan
from airflow_provider_pglogical.sinks.lake.files import (
    DataFile,
    FileChanges,
    Statistics,
    TableFiles,
)

# Without this, Spark 3 cannot tell which calendar a file uses, and refuses to read its old dates.
_GREGORIAN = {"org.apache.spark.version": "3.5.0"}


@dataclass
class DeltaFiles(TableFiles):
    """New files lie right in the table's folder, and hold their partition columns too."""

    store: Store
    schema: pa.Schema
    partition_columns: Sequence[str]
    described: Sequence[str]  # the columns that get statistics
    copy_on_write: bool
    outdated: bool = False
    stored_names: Mapping[str, str | None] = field(default_factory=dict)  # where those differ
    tag: str = field(default_factory=leftovers.new_tag)  # how the names of new files begin

    @classmethod
    def of(cls, store: Store, table: Snapshot, layout: Layout) -> Self:
        columns, partitioning = schema.arrow_schema(table, layout), table.partition_columns
        chosen = statistics.chosen(columns, layout, table.properties)
        described = [name for name in chosen if name not in partitioning]
        return cls(store, columns, partitioning, described, not features.has_vectors(table))

    def is_hot(self, file: DataFile) -> bool:
        return self.copy_on_write and file.entry["modificationTime"] > history.oldest_reader()

    def open(self, path: str) -> Any:
        return self.store.open(path)

    def sources(self, file: DataFile, stored: pa.Schema) -> Mapping[str, str | pa.Scalar]:
        # Delta ignores the case of names.
        names, values = {name.lower(): name for name in stored.names}, file.entry["partitionValues"]
        found = {}
        for column in self.schema:
            name = self.stored_names.get(column.name, column.name)
            if name and name.lower() in names:
                found[column.name] = names[name.lower()]
            elif name in values:
                found[column.name] = partitions.from_text(values[name], column.type)
        return found

    def statistics(self, file: DataFile, name: str) -> Statistics:
        text = file.entry["partitionValues"].get(name)
        if text and parquet.is_text(self.schema.field(name).type):
            return Statistics(text, text, 0)
        stats = json.loads(file.entry.get("stats", "{}"))
        low, high, nulls = ((stats.get(kind) or {}).get(name) for kind in statistics.KINDS)
        # Spark has cut long text in ways that leave some values above the bound.
        is_cut = isinstance(high, str) and len(high) >= statistics.TEXT_LENGTH
        return Statistics(
            low, None if is_cut and not leftovers.is_tagged(file.path) else high, nulls
        )

    def stated(self, file: DataFile, name: str) -> Statistics:
        return statistics.stated(file.entry.get("stats"), self.schema.field(name))

    def deleted(self, file: DataFile) -> BitMap64:
        vector = file.entry.get("deletionVector")
        return vectors.read(self.store, vector) if vector else BitMap64()

    def partition_values(self, rows: pa.Table) -> Sequence[pa.ChunkedArray]:
        return [rows[name] for name in self.partition_columns]

    def write_file(self, rows: pa.Table, partition: Sequence[pa.Scalar]) -> Fields:
        path, stream = f"{leftovers.new_name(self.tag)}.parquet", io.BytesIO()
        parquet.write(rows.replace_schema_metadata(_GREGORIAN), stream, store_schema=True)
        self.store.put(path, data := stream.getvalue())
        values = map(partitions.to_text, partition)
        return {
            "path": path,
            "partitionValues": dict(zip(self.partition_columns, values, strict=True)),
            "size": len(data),
            "modificationTime": history.now(),
            "stats": statistics.of(rows, self.described),
        }

    def write_deletes(self, file: DataFile, positions: BitMap64) -> Fields:
        """The file's new `add` action."""
        vector = vectors.write(self.store, self.deleted(file) | positions)
        stats = statistics.loosened(file.entry.get("stats"), file.rows)
        return {**file.entry, "deletionVector": vector, "stats": stats}


def live_files(store: Store, table: Snapshot) -> Iterator[DataFile]:
    return (data_file(store, add) for add in table.all("add"))


def data_file(store: Store, add: Fields) -> DataFile:
    path = unquote(add["path"])
    if (rows := json.loads(add.get("stats", "{}")).get("numRecords")) is None:
        with store.open(path) as stream:
            rows = pq.read_metadata(stream).num_rows
    deleted = add.get("deletionVector", {}).get("cardinality", 0)
    return DataFile(
        path, add["size"], rows, deleted, frozenset(add["partitionValues"].items()), add
    )


def stored_rows(store: Store, table: Snapshot, layout: Layout) -> StoredRows:
    live = list(live_files(store, table))
    return StoredRows(
        scan.Scan(DeltaFiles.of(store, table, layout), live, layout),
        count=sum(file.rows - file.deleted for file in live),
        size=sum(file.size for file in live),
        addressed=True,
        other_columns=[column["name"] for column in schema.other_columns(table, layout)],
    )


def actions(changes: FileChanges, *, data_change: bool) -> Iterator[Action]:
    """A file that gets a new deletion vector is removed with its old one, and added again."""
    both = {"dataChange": data_change}
    removal = both | {"deletionTimestamp": history.now(), "extendedFileMetadata": True}
    for file in (*changes.removed, *(file for file, _ in changes.deletes)):
        kept = ("path", "partitionValues", "size", "deletionVector")
        yield "remove", {key: file.entry[key] for key in kept if key in file.entry} | removal
    for add in (*changes.added, *(add for _, add in changes.deletes)):
        yield "add", add | both
