"""COPY out of the server, with as little work per row as Python allows."""

import io
import math
import re
import selectors
from collections.abc import Iterator
from typing import Any

import numpy as np
import psycopg
import pyarrow as pa
from psycopg.pq import ExecStatus
from pyarrow import csv

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.postgres.connection import Connection, major
from airflow_provider_pglogical.protocol import arrays

BATCH_BYTES = 4 << 20
MAX_ROW_BYTES = 256 << 20
_HEADER_BYTES = 64  # more than any transport puts before a message
_BYTEA = re.compile(rb"\\x[0-9a-f]{64,}+")  # as text; a short one makes no difference


def start(connection: Connection, command: str) -> None:
    connection.pgconn.send_query(command.encode())
    while connection.pgconn.flush():
        _wait(connection, None, selectors.EVENT_WRITE)
    _result(connection)


def batches(
    connection: Connection, patience: float | None = None, *, clip: bool = False
) -> Iterator[pa.LargeBinaryArray]:
    """The rows of a started COPY. After `patience` silent seconds, yield what there is so far.

    With `clip`, a row that is too large is no error. Its end is cut off, but it is still too large.
    """
    pgconn = connection.pgconn
    receive: Any = pgconn.get_copy_data
    size = 0
    while size >= 0:
        data, offsets, total = bytearray(), [0], 0
        note = offsets.append
        while total < BATCH_BYTES:
            size, row = receive(1)
            if size == 0:
                pgconn.consume_input()
                size, row = receive(1)
            if size > 0:
                data += row
                note(total := total + size)
            elif size < 0 or not _wait(connection, patience):
                break
        if clip and (excess := size - 2 * MAX_ROW_BYTES - _HEADER_BYTES) > 0:
            del data[-excess:]
            offsets[-1] -= excess
        elif not clip and size > MAX_ROW_BYTES and (size := _row_bytes(row)) > MAX_ROW_BYTES:
            raise PglogicalError(
                f"A row of {size:,} bytes exceeds the limit of {MAX_ROW_BYTES:,}. Leave its column "
                "out with Table(exclude_columns=...), or its table with exclude_tables."
            )
        if size < 0:
            while _result(connection):
                pass
        yield arrays.from_offsets(data, offsets)


def too_large(rows: pa.LargeBinaryArray) -> arrays.Mask:
    """Which of these rows or messages exceed the limit."""
    data, bounds = arrays.buffers(rows)
    large = np.diff(bounds) > MAX_ROW_BYTES
    for index in np.flatnonzero(large):
        large[index] = _row_bytes(data.data[bounds[index] : bounds[index + 1]]) > MAX_ROW_BYTES
    return large


def _row_bytes(row: memoryview) -> int:
    """A row's size for the limit, in which a bytea counts by its bytes and not its hex digits."""
    return len(row) - sum((each.end() - each.start()) // 2 for each in _BYTEA.finditer(row))


def text_rows(connection: Connection, query: str, names: list[str]) -> Iterator[pa.RecordBatch]:
    """A query's rows, each value as PostgreSQL prints it."""
    parse = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
    convert = csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.large_binary()),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    start(connection, f"COPY ({query}) TO STDOUT (FORMAT csv)")
    for lines in filter(len, batches(connection)):
        # Arrow strips one byte-order mark, so give it one that is not the first value's.
        data = b"\xef\xbb\xbf" + arrays.buffers(lines)[0].data
        read = csv.ReadOptions(column_names=names, block_size=len(data) + 1, use_threads=False)
        table = csv.read_csv(pa.BufferReader(data), read, parse, convert)
        assert len(table) == len(lines)
        yield from table.to_batches()


def csv_bytes(batch: pa.RecordBatch) -> memoryview:
    """Rows for `COPY FROM ... (FORMAT csv)`, where only NULL is unquoted and empty."""
    out = io.BytesIO()
    csv.write_csv(batch, out, csv.WriteOptions(include_header=False, quoting_style="all_valid"))
    return out.getbuffer()


def _wait(connection: Connection, seconds: float | None, event: int = selectors.EVENT_READ) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(connection.pgconn.socket, event)
        return bool(selector.select(seconds))


def _result(connection: Connection) -> bool:
    pgconn = connection.pgconn
    while pgconn.is_busy():
        _wait(connection, None)
        pgconn.consume_input()
    result = pgconn.get_result()
    if result is not None and result.status == ExecStatus.FATAL_ERROR:
        raise psycopg.errors.error_from_result(result)
    return result is not None


RANGE_BYTES = 64 << 20


def block_ranges(connection: Connection, oid: int) -> list[str]:
    """Conditions on `ctid` that divide a table. The outer ones are open-ended."""
    query = """
        SELECT pg_relation_size(oid) / current_setting('block_size')::int, pg_table_size(oid)
        FROM CAST(%s AS oid) oid
    """
    blocks, total = connection.execute(query, [oid]).fetchall()[0]
    # Before 14, a range of ctids scans the whole table.
    count = math.ceil((total or 1) / RANGE_BYTES) if major(connection) >= 14 else 1
    step = math.ceil((blocks or 1) / count)
    edges = [f"'({block},0)'" for block in range(step, blocks or 1, step)]
    lows = ["true", *(f"ctid >= {edge}" for edge in edges)]
    highs = [*(f"ctid < {edge}" for edge in edges), "true"]
    return [f"{low} AND {high}" for low, high in zip(lows, highs, strict=True)]
