"""What is stored in place of the values of `hash_columns`."""

import hmac

import pyarrow as pa

from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.protocol import arrays

KEY_ID_BYTES = 16


def key_id(key: str | None) -> str:
    """Tells one key from another, without giving it away. It is empty for no key."""
    no_value = b"\0key id"  # PostgreSQL's text has no NUL
    return hmac.digest(key.encode(), no_value, "sha256").hex()[:KEY_ID_BYTES] if key else ""


def digests(text: pa.LargeBinaryArray, key: str | None) -> pa.LargeBinaryArray:
    """The HMAC-SHA256 of each value, in hexadecimal. NULL stays NULL."""
    if text.null_count == len(text):
        return text
    if not key:
        raise ConfigurationError(
            "There are values to hash, and no key. If a job has a launcher, that must pass "
            "job.secrets on. Or else they are the last values of a hashed column or table "
            "that was dropped. Put hash_conn_id back for one run."
        )
    secret = key.encode()
    return arrays.pack(
        [
            None if value is None else hmac.digest(secret, value, "sha256").hex().encode()
            for value in text.to_pylist()
        ]
    )


def digest(text: str | None, key: str | None) -> str | None:
    hashed = digests(pa.array([text], pa.large_binary()), key)[0].as_py()
    return hashed.decode() if hashed else None
