"""Search every byte of some files, compressed or not. Nothing here uses the product's code."""

import base64
import io
import re
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.avro.file import AvroFile
from pyiceberg.io.pyarrow import PyArrowFileIO

_ZSTD_FRAME = re.compile(rb"\x28\xb5\x2f\xfd")
_ZLIB_BODY = re.compile(rb'"zlib":"([^"]*)"')


def contents(file):
    """A file's bytes, and all that it holds compressed, whether anything refers to it or not."""
    data = file.read_bytes()
    yield data
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        yield str(pq.ParquetFile(io.BytesIO(data)).read().to_pylist()).encode()
    elif data.startswith(b"Obj\x01"):
        with AvroFile(PyArrowFileIO().new_input(str(file))) as records:
            yield repr(list(records)).encode()
    else:
        yield from (zlib.decompress(base64.b64decode(each)) for each in _ZLIB_BODY.findall(data))
        yield from (_frame(data, found.start()) for found in _ZSTD_FRAME.finditer(data))


def _frame(data, start):
    """Arrow puts a buffer's size before its frame, which ends at a block with the lowest bit set."""
    size, flags = int.from_bytes(data[start - 8 : start], "little"), data[start + 4]
    single = bool(flags & 0x20)
    end = start + 5 + (not single) + [single, 2, 4, 8][flags >> 6]
    header = 0
    while not header & 1:
        header = int.from_bytes(data[end : end + 3], "little")
        end += 3 + (1 if header & 6 == 2 else header >> 3)
    return pa.decompress(data[start : end + (flags & 4)], size, "zstd", asbytes=True)


def files_with(folder, text):
    """The files and folders below this one that have the text, in their names or their contents."""
    return [
        str(path.relative_to(folder))
        for path in sorted(folder.rglob("*"))
        if text in path.name
        or (path.is_file() and any(text.encode() in each for each in contents(path)))
    ]


def tables_with(connection, text):
    """The tables of a database that have a row with this text."""
    tables = "SELECT relid::regclass::text FROM pg_stat_user_tables"
    query = "SELECT FROM {} t WHERE strpos(t::text, %s) > 0 LIMIT 1"
    return [
        name
        for (name,) in connection.execute(tables).fetchall()
        if connection.execute(query.format(name.replace("%", "%%")), [text]).rowcount
    ]


def relations_with(connection, text):
    """The tables, indexes and TOAST tables whose files have this text, in dead rows or live ones."""
    connection.execute("CHECKPOINT")
    query = """
        SELECT oid::regclass::text FROM pg_class WHERE oid >= 16384
        AND position(%s::bytea IN pg_read_binary_file(pg_relation_filepath(oid))) > 0
    """
    return [name for (name,) in connection.execute(query, [text.encode()]).fetchall()]
