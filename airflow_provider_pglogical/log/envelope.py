"""The format version and the checksum of each document of the log, and of each watermark.

The checksum is checked first, so that a damaged version is not taken for a newer one. Every later
format must therefore keep both as they are here.
"""

import base64
import json
import zlib
from typing import Any, NamedTuple

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log.formats import FORMAT, Watermark

_PLAIN_BYTES = 8 << 10  # a larger body is compressed
_UNCHECKED_VERSIONS = (1, 2)  # no checksum covers their number, or their watermarks


class Opened(NamedTuple):
    """A document's format version, and its body as JSON has it."""

    format: int
    body: Any


def seal(document: object) -> bytes:
    """The result is JSON in any case, so that every release can read its version."""
    body = serialization.plain(document)
    text = json.dumps(body).encode()
    envelope: dict[str, Any] = {"format": FORMAT, "crc32": _checksum(text, FORMAT)}
    if len(text) > _PLAIN_BYTES:
        envelope["zlib"] = base64.b64encode(zlib.compress(text, level=3)).decode()
    else:
        envelope["body"] = body
    return json.dumps(envelope, separators=(",", ":")).encode()


def unseal(data: bytes, what: str) -> Opened | None:
    """None if it is not as it was written."""
    try:
        envelope = serialization.parse(data)
        if "zlib" in envelope:
            text = zlib.decompress(base64.b64decode(envelope["zlib"]))
            body = serialization.parse(text)
        else:
            body = envelope["body"]
            text = json.dumps(body).encode()
        if _checksum(text, envelope["format"]) != envelope["crc32"]:
            return None
    except (ValueError, KeyError, TypeError, zlib.error):
        return None
    _require_format(envelope["format"], what)
    return Opened(envelope["format"], body)


def seal_watermark(watermark: Watermark) -> bytes:
    """Its fields as JSON, with their checksum among them."""
    fields = serialization.plain(watermark)
    return serialization.dumps(fields | {"crc32": _fields_checksum(fields)})


def unseal_watermark(data: bytes | str, table: str) -> Watermark:
    """Raises if it is not as it was written."""
    try:
        fields = {**serialization.parse(data)}
        if "crc32" in fields or fields["format"] not in _UNCHECKED_VERSIONS:
            stored = fields.pop("crc32")
            if stored != _fields_checksum(fields):
                raise damaged_watermark(table)
        _require_format(fields["format"], f"The watermark of {table}")
        return serialization.restore(Watermark, fields)
    except (ValueError, KeyError, TypeError):
        raise damaged_watermark(table) from None


def damaged_watermark(table: str) -> PglogicalError:
    return PglogicalError(
        f"The watermark of {table} is cut short or altered. Restore that table of the sink; or "
        "drop it, after which it is loaded again with what the log has."
    )


def _checksum(text: bytes, version: int) -> int:
    if version < 1:
        raise ValueError(version)
    return zlib.crc32(text, 0 if version in _UNCHECKED_VERSIONS else version)


def _fields_checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())  # jsonb keeps no order


def _require_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise PglogicalError(
            f"{what} has format version {version}, and this release reads up to {FORMAT}. "
            "Upgrade airflow-provider-pglogical."
        )
