"""A checksum of rows that does not depend on their order, as the server and as Arrow compute it.

Each row is printed as PostgreSQL prints a record, which tells every two rows apart, and hashed with
SHA-256. The checksum is the sum of 128 bits of each hash, so equal rows count as often as they
occur. Every record begins with a random salt, so nobody can make up rows that have another's sum.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.postgres.connection import Connection, literal, raw_encoding
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.identifiers import quote

_NEEDS_QUOTES = r'^$|["\\(),\s\v]'


@dataclass(frozen=True)
class Checksum:
    """How many rows there are, and the sums of both halves of their hashes, modulo 2**64."""

    rows: int = 0
    high: int = 0
    low: int = 0

    def __add__(self, other: "Checksum") -> "Checksum":
        high, low = self.high + other.high, self.low + other.low
        return Checksum(self.rows + other.rows, high % 2**64, low % 2**64)


def hash_sql(connection: Connection, names: Iterable[str], salt: str) -> str:
    """SQL for the hash of these columns of a row, in hexadecimal."""
    record = f"ROW({', '.join([f'{literal(salt)}::text', *map(quote, names)])})::text"
    printed = f"convert_to({record}, {literal(raw_encoding(connection))})"
    return f"encode(substr(sha256({printed}), 1, 16), 'hex')"


def in_server(connection: Connection, query: str) -> Checksum:
    """Of a query whose one column is `hash_sql`."""
    high, low = (
        f"coalesce(sum(('x' || {side}(hash, 16))::bit(64)::bigint), 0)"
        for side in ("left", "right")
    )
    # OFFSET keeps the planner from computing each hash twice.
    sums = f"SELECT count(*), {high} AS high, {low} AS low FROM ({query} OFFSET 0) hashes (hash)"
    return Checksum() + Checksum(*map(int, connection.execute(sums).fetchall()[0]))


def hashes(columns: Sequence[pa.Array], size: int, salt: str) -> pa.LargeBinaryArray:
    """Like `hash_sql`, for columns of PostgreSQL's text."""
    return arrays.pack([each.hex().encode() for each in _hashes(columns, size, salt)])


def of_columns(columns: Sequence[pa.Array], size: int, salt: str) -> Checksum:
    """Like `in_server`, for columns of PostgreSQL's text."""
    halves = np.frombuffer(b"".join(_hashes(columns, size, salt)), ">u8").reshape(-1, 2)
    return Checksum(size, *map(int, halves.sum(axis=0, dtype=np.uint64)))


def _hashes(columns: Sequence[pa.Array], size: int, salt: str) -> list[bytes]:
    first = pa.repeat(_bytes(f"({salt}"), size)
    records = pc.binary_join_element_wise(first, *map(_as_field, columns), _bytes(","))
    return [hashlib.sha256(record + b")").digest()[:16] for record in records.to_pylist()]


def _as_field(column: pa.Array) -> pa.Array:
    """Values as a record has them. Only NULL is nothing."""
    text, mark = column.cast(pa.large_binary()), _bytes('"')
    if (special := pc.match_substring_regex(text, _NEEDS_QUOTES)).true_count:
        escaped = pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), '"', '""')
        text = pc.if_else(special, pc.binary_join_element_wise(mark, mark, escaped), text)
    return text.fill_null(_bytes(""))


def _bytes(text: str) -> pa.Scalar:
    return pa.scalar(text.encode(), pa.large_binary())
