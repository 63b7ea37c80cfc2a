"""Deletion vectors: the positions of a data file's deleted rows, as Delta stores them."""

import base64
import struct
import uuid
import zlib

from pyroaring import BitMap64

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.sinks.delta.log import Fields

_FILE_VERSION, _MAGIC = b"\x01", struct.pack("<i", 1681511377)
# Z85 is Python's base 85 in another alphabet.
_BASE85 = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
_Z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
_ID_LENGTH = 20


def path_of(vector: Fields) -> str | None:
    """The file that holds a vector, unless the log itself does."""
    text: str = vector["pathOrInlineDv"]
    if vector["storageType"] != "u":
        return text if vector["storageType"] == "p" else None
    folder, identity = text[:-_ID_LENGTH], uuid.UUID(bytes=_from_z85(text[-_ID_LENGTH:]))
    return f"{folder}/deletion_vector_{identity}.bin".lstrip("/")


def read(table: Store, vector: Fields) -> BitMap64:
    size = vector["sizeInBytes"]
    if (path := path_of(vector)) is None:
        data = _from_z85(vector["pathOrInlineDv"])[:size]
    else:
        framed = table.get(path, vector.get("offset", 0), size + 8) or b""
        if framed != _framed(data := framed[4:-4]):
            raise PglogicalError(
                f"The deletion vector in {table.uri}/{path} is missing or damaged. Restore it, or "
                "have the table loaded again."
            )
    return BitMap64.deserialize(data.removeprefix(_MAGIC))


def write(table: Store, positions: BitMap64) -> Fields:
    """Store a vector in a file of its own, and describe it as an `add` action does."""
    identity, data = uuid.uuid4(), _MAGIC + positions.serialize()
    table.put(f"deletion_vector_{identity}.bin", _FILE_VERSION + _framed(data))
    name = base64.b85encode(identity.bytes).decode().translate(str.maketrans(_BASE85, _Z85))
    return {
        "storageType": "u",
        "pathOrInlineDv": name,
        "offset": len(_FILE_VERSION),
        "sizeInBytes": len(data),
        "cardinality": len(positions),
    }


def _framed(data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(str.maketrans(_Z85, _BASE85)))
