"""COPY out of the server, with little work per row, and of large tables in ranges of blocks."""

import io
import math
import re
import selectors
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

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
RANGE_BYTES = 64 << 20  # on disk, of the blocks that one COPY reads
_HEADER_BYTES = 64  # more than any transport puts before a message
_GATHERING_SECONDS = 0.001
_BYTEA = re.compile(rb"\\x[0-9a-f]{64,}+")  # as text; a short one makes no difference
_SIZES = """
    SELECT oid, pg_relation_size(oid) / current_setting('block_size')::int, pg_table_size(oid)
    FROM unnest(%s::oid[]) oid
"""


def start(connection: Connection, command: str) -> None:
    connection.pgconn.send_query(command.encode())
    while connection.pgconn.flush():
        _wait(connection, None, selectors.EVENT_WRITE)
    _result(connection)


def batches(
    connection: Connection, patience: float | None = None, *, clip: bool = False
) -> Iterator[pa.LargeBinaryArray]:
    """The rows of a started COPY. With `patience`, a batch waits for no more than so many seconds.

    With `clip`, a row that is too large is no error. Its end is cut off, but it is still too large.
    """
    pgconn = connection.pgconn
    receive: Any = pgconn.get_copy_data
    size = 0
    while size >= 0:
        data, offsets, total = bytearray(), [0], 0
        note, due = offsets.append, None if patience is None else time.monotonic() + patience
        while total < BATCH_BYTES:
            size, row = receive(1)
            if size == 0:
                pgconn.consume_input()
                size, row = receive(1)
            if size > 0:
                data += row
                note(total := total + size)
            elif size < 0 or (due and time.monotonic() >= due):
                break
            elif due and total:  # a server that wakes us for each message is slow, and so are we
                time.sleep(_GATHERING_SECONDS)
            else:
                _wait(connection, patience)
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


class Size(NamedTuple):
    """A table's blocks, and its bytes on disk with its large values."""

    blocks: int = 0
    bytes: int = 0

    def divided(self, connection: Connection, range_bytes: int) -> tuple[int, int | None]:
        """How many ranges of about this size it has, and the blocks in each. None is for all."""
        step = math.ceil(self.blocks / math.ceil((self.bytes or 1) / range_bytes))
        # Before 14, a range of ctids scans the whole table.
        if major(connection) < 14 or step >= self.blocks:
            return 1, None
        return math.ceil(self.blocks / step), step


def sizes(connection: Connection, oids: Iterable[int]) -> dict[int, Size]:
    rows = connection.execute(_SIZES, [list(oids)])
    return {oid: Size(blocks or 0, size or 0) for oid, blocks, size in rows}


def block_range(step: int | None, number: int) -> str:
    """The condition on `ctid` for one of a table's ranges."""
    if step is None:
        return "true"
    return f"ctid >= '({number * step},0)' AND ctid < '({(number + 1) * step},0)'"


def block_ranges(connection: Connection, oid: int) -> list[str]:
    """Conditions that divide the rows that a table has by now."""
    count, step = sizes(connection, [oid])[oid].divided(connection, RANGE_BYTES)
    return [block_range(step, number) for number in range(count)]
