"""Search a rig's lakes for a text."""

import io

import pyarrow.parquet as pq
from pyiceberg.avro.file import AvroFile
from pyiceberg.io.pyarrow import PyArrowFileIO


def decoded(file):
    """A file's bytes, with what it holds compressed."""
    data = file.read_bytes()
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return data + str(pq.ParquetFile(io.BytesIO(data)).read().to_pylist()).encode()
    if data.startswith(b"Obj\x01"):
        with AvroFile(PyArrowFileIO().new_input(str(file))) as records:
            return data + repr(list(records)).encode()
    return data


def files_with(rig, text):
    """The lakes' files and folders that have this text, in their names or their contents."""
    paths = (path for lake in ("lake", "delta") for path in (rig.folder / lake).rglob("*"))
    return [
        str(path.relative_to(rig.folder))
        for path in paths
        if text in path.name or (path.is_file() and text.encode() in decoded(path))
    ]
