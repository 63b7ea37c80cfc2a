"""The Avro files of a snapshot: its manifests, and the list of those.

PyIceberg works out a file's schema and codecs anew each time, which takes far longer than a small
commit's entries do. Here each is worked out once, and an entry that is carried from one manifest to
the next keeps its bytes.
"""

import io
import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pyiceberg import manifest as m
from pyiceberg.avro.decoder import new_decoder
from pyiceberg.avro.encoder import BinaryEncoder
from pyiceberg.avro.file import MAGIC, META_SCHEMA, SYNC_SIZE, AvroFileHeader
from pyiceberg.avro.reader import Reader
from pyiceberg.avro.resolver import construct_reader, construct_writer, resolve_reader
from pyiceberg.avro.writer import Writer
from pyiceberg.io import FileIO
from pyiceberg.schema import Schema
from pyiceberg.types import StructType
from pyiceberg.utils.schema_conversion import AvroSchemaConversion

_SCHEMA = "avro.schema"
_HEADER_READER = construct_reader(META_SCHEMA, {-1: AvroFileHeader})
_HEADER_WRITER = construct_writer(META_SCHEMA)
# The bytes of files' descriptions, by the schema that they are in and by the file's path.
Encoded = dict[tuple[str, str], bytes]


class _Encoder(BinaryEncoder):
    """PyIceberg's writes a number byte by byte. Most are the same few ids and counts."""

    def write_int(self, integer: int) -> None:
        self._output_stream.write(_varint(integer))


@lru_cache(maxsize=4096)
def _varint(integer: int) -> bytes:
    BinaryEncoder(stream := io.BytesIO()).write_int(integer)
    return stream.getvalue()


class Form(NamedTuple):
    """The schema of one kind of file, as its header has it, and what writes its records."""

    text: str
    writer: Writer

    @classmethod
    def of(cls, schema: Schema, name: str) -> "Form":
        text = json.dumps(AvroSchemaConversion().iceberg_to_avro(schema, schema_name=name))
        return cls(text, construct_writer(schema))

    def encode(self, record: Any) -> bytes:
        self.writer.write(_Encoder(stream := io.BytesIO()), record)
        return stream.getvalue()

    def encode_entry(self, entry: m.ManifestEntry, known: Encoded) -> bytes:
        file = known.get((self.text, entry.data_file.file_path))
        return _before_file(entry) + file if file else self.encode(entry)

    def file(self, meta: Mapping[str, str], records: Sequence[bytes]) -> bytes:
        encoder, sync = _Encoder(stream := io.BytesIO()), os.urandom(SYNC_SIZE)
        meta = {**meta, _SCHEMA: self.text, "avro.codec": "deflate"}
        _HEADER_WRITER.write(encoder, AvroFileHeader(MAGIC, meta, sync))
        encoder.write_int(len(records))
        encoder.write_bytes(zlib.compress(b"".join(records), 1, -zlib.MAX_WBITS))
        return stream.getvalue() + sync


LIST = Form.of(m.MANIFEST_LIST_FILE_SCHEMAS[2], "manifest_file")


def manifest_form(partition: StructType) -> Form:
    return _manifest_form(partition.model_dump_json())


@lru_cache(maxsize=256)
def _manifest_form(partition: str) -> Form:
    file = m.data_file_with_partition(StructType.model_validate_json(partition), 2)
    return Form.of(m.manifest_entry_schema_with_data_file(2, file), "manifest_entry")


def read_list(files: FileIO, path: str) -> list[m.ManifestFile]:
    return [record for record, _, _ in _records(files, path, is_list=True)]


def read_manifest(files: FileIO, manifest: m.ManifestFile, known: Encoded) -> list[m.ManifestEntry]:
    """The entries of its live files, whose bytes it adds to `known`."""
    entries = []
    for entry, schema, data in _records(files, manifest.manifest_path, is_list=False):
        if entry.status != m.ManifestEntryStatus.DELETED:
            known[schema, entry.data_file.file_path] = data[len(_before_file(entry)) :]
            entries.append(m._inherit_from_manifest(entry, manifest))
    return entries


def _records(files: FileIO, path: str, *, is_list: bool) -> Iterator[tuple[Any, str, bytes]]:
    """Each with the file's schema, and its own bytes."""
    with files.new_input(path).open() as stream:
        decoder = new_decoder(data := stream.read())
    header = _HEADER_READER.read(decoder)
    schema, codec = header.meta[_SCHEMA], header.compression_codec()
    reader = _reader(schema, is_list)
    while decoder.tell() < len(data):
        count, block = decoder.read_int(), decoder.read_bytes()
        if decoder.read(SYNC_SIZE) != header.sync:
            raise ValueError(f"{path} is damaged")
        within = new_decoder(block := codec.decompress(block) if codec else block)
        for _ in range(count):
            start = within.tell()
            yield reader.read(within), schema, block[start : within.tell()]


@lru_cache(maxsize=256)
def _reader(schema: str, is_list: bool) -> Reader:
    stored = AvroSchemaConversion().avro_to_iceberg(json.loads(schema))
    if is_list:
        kinds: Any = {-1: m.ManifestFile, 508: m.PartitionFieldSummary}
        return resolve_reader(
            stored, m.MANIFEST_LIST_FILE_SCHEMAS[2], kinds, {517: m.ManifestContent}
        )
    kinds = {-1: m.ManifestEntry, 2: m.DataFile}
    enums: Any = {0: m.ManifestEntryStatus, 101: m.FileFormat, 134: m.DataFileContent}
    return resolve_reader(stored, m.MANIFEST_ENTRY_SCHEMAS[2], kinds, enums)


def _before_file(entry: m.ManifestEntry) -> bytes:
    """An entry's first fields: its status, and three numbers that may be null."""
    numbers = (entry.snapshot_id, entry.sequence_number, entry.file_sequence_number)
    unions = (_varint(0) if each is None else _varint(1) + _varint(each) for each in numbers)
    return _varint(int(entry.status)) + b"".join(unions)
