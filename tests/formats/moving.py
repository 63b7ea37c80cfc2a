"""Make stored files fit another folder. Only paths change, and what is derived from them."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.avro.file import AvroFile, AvroOutputFile
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.typedef import Record

from airflow_provider_pglogical.log import receipts

_SIZE_FIELDS = {"manifest_path": "manifest_length", "file_path": "file_size_in_bytes"}


def iceberg_location(table):
    """Where the table in this folder was written."""
    return json.loads(next(table.glob("metadata/*.metadata.json")).read_text())["location"]


def move_iceberg_table(table, old, new):
    """Its files name each other by absolute path and size, so the named ones go first."""
    for file in table.glob("data/*.parquet"):
        rows = pq.read_table(file)
        if rows.column_names == ["file_path", "pos"]:
            paths = pc.replace_substring(rows["file_path"], old, new)
            pq.write_table(rows.set_column(0, rows.field(0), paths), file)
    for file in sorted(table.glob("metadata/*.avro"), key=lambda f: f.name.startswith("snap-")):
        _move_manifest(str(file), old, new)
    for file in table.glob("metadata/*.metadata.json"):
        file.write_text(file.read_text().replace(old, new))


def move_receipt(log, old_sink, new_sink):
    """A receipt holds a digest of its sink's address. It keeps the format that it was stored in."""
    path = f"receipts/{old_sink.name}.json"
    envelope = json.loads(log.store.get(path))
    assert envelope["body"]["destination"] == receipts.read(log, old_sink).destination
    envelope["body"]["destination"] = receipts.read(log, new_sink).destination
    start = envelope["format"] if envelope["format"] >= 3 else 0
    envelope["crc32"] = zlib.crc32(json.dumps(envelope["body"]).encode(), start)
    log.store.put(path, json.dumps(envelope, separators=(",", ":")).encode())


def _move_manifest(path, old, new):
    io = PyArrowFileIO()
    with AvroFile(io.new_input(path)) as reader:
        schema, header = reader.schema, reader.header.meta
        records = [_moved(record, schema, old, new) for record in reader]
    Path(path).unlink()
    name = json.loads(header["avro.schema"])["name"]
    metadata = {key: value for key, value in header.items() if not key.startswith("avro.")}
    with AvroOutputFile(io.new_output(path), schema, name, metadata=metadata) as writer:
        writer.write_block(records)


def _moved(value, kind, old, new):
    if isinstance(value, Record):
        fields = {
            field.name: _moved(value[place], field.field_type, old, new)
            for place, field in enumerate(kind.fields)
        }
        for path in _SIZE_FIELDS.keys() & fields.keys():
            fields[_SIZE_FIELDS[path]] = Path(fields[path]).stat().st_size
        return Record(*fields.values())
    if isinstance(value, Mapping):  # the bounds of a delete file's columns are paths too
        return {key: _moved(each, None, old, new) for key, each in value.items()}
    if isinstance(value, bytes):
        return value.replace(old.encode(), new.encode())
    return value.replace(old, new) if isinstance(value, str) else value
