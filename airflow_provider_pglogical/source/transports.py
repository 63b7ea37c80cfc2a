"""The two ways to read a slot. Neither moves it unless asked to."""

import struct
import time
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from psycopg.errors import Diagnostic

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Connection, literal
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.identifiers import quote
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.startup import Agreement

_COPY_HEADER, _COPY_ROW_HEADER, _XLOG_DATA_HEADER = 19, 6, 25
_PATIENCE_SECONDS = 0.02


class Batch(NamedTuple):
    """Messages of the plugin, without the transport's headers."""

    messages: pa.LargeBinaryArray
    sent_to: int = 0  # the server has nothing more below this LSN
    skipped: Sequence[str] = ()  # its warnings so far of publications that it did not find
    is_all: bool = False  # it holds all that had arrived


Batches = Generator[Batch, None, None]


def peek_call(slot: str, agreement: Agreement, end: LSN | None, limit: int | None) -> str:
    options = [literal(text) for pair in agreement.parameters.items() for text in pair]
    bounds = ["NULL" if bound is None else literal(bound) for bound in (end, limit)]
    return f"pg_logical_slot_peek_binary_changes({', '.join([literal(slot), *bounds, *options])})"


def peek(
    connection: Connection, slot: str, agreement: Agreement, end: LSN, limit: int | None
) -> Batches:
    """The SQL interface. With `limit`, it stops at the first commit after that many messages."""
    connection.execute("SET work_mem = '64MB'")  # the server holds the result, and spills beyond
    skipped = _watch_publications(connection)
    query = f"SELECT data FROM {peek_call(slot, agreement, end, limit)}"
    copy.start(connection, f"COPY ({query}) TO STDOUT (FORMAT binary)")
    count, first = 0, True
    for rows in filter(len, copy.batches(connection, clip=True)):
        data, bounds = arrays.buffers(rows)
        if first:
            bounds, first = np.concatenate([[_COPY_HEADER], bounds[1:]]), False
        if bounds[-1] - bounds[-2] == 2:  # the trailer
            bounds = bounds[:-1]
        count += len(bounds) - 1
        rows = arrays.from_offsets(data, bounds)
        yield Batch(pc.binary_replace_slice(rows, 0, _COPY_ROW_HEADER, b""), skipped=skipped)
    if limit is None or count < limit:
        yield Batch(arrays.pack([]), end, skipped)


def stream(connection: Connection, slot: str, agreement: Agreement, confirm: int = 0) -> Batches:
    """START_REPLICATION. It never ends by itself. With `confirm`, it moves the slot there."""
    skipped = _watch_publications(connection)
    # A slow store must not cost the connection while a file is being written.
    connection.execute("SET wal_sender_timeout = '15min'")
    options = ", ".join(f"{quote(k)} {literal(v)}" for k, v in agreement.parameters.items())
    command = f"START_REPLICATION SLOT {quote(slot)} LOGICAL {LSN(confirm)} ({options})"
    copy.start(connection, command)
    if confirm:
        send_feedback(connection, confirm)
    asked = 0.0
    for frames in copy.batches(connection, patience=_PATIENCE_SECONDS, clip=True):
        data, bounds = arrays.buffers(frames)
        keepalive = arrays.first_bytes(frames) == ord("k")
        sent_to = arrays.gather(data, bounds[:-1][keepalive] + 1, 8).max(initial=0)
        if time.monotonic() - asked > 0.2:
            send_feedback(connection, confirm)
            asked = time.monotonic()
        messages = pc.binary_replace_slice(frames.filter(~keepalive), 0, _XLOG_DATA_HEADER, b"")
        yield Batch(messages, int(sent_to), skipped, frames.nbytes < copy.BATCH_BYTES)
    raise TransientError(f"The server ended the stream of slot {slot}. Retry when it is back.")


def _watch_publications(connection: Connection) -> list[str]:
    """From 18, pgoutput only warns of a publication that was missing, and leaves its changes out.

    The returned list grows as such warnings arrive.
    """
    warnings: list[str] = []

    def note(notice: Diagnostic) -> None:
        if notice.source_function == "LoadPublications":  # its text may be translated
            warnings.append(notice.message_primary or "")

    connection.execute("SET client_min_messages = warning")
    connection.add_notice_handler(note)
    return warnings


def send_feedback(connection: Connection, flushed: int) -> None:
    """Ask for a keepalive. A `flushed` of 0 confirms nothing.

    The slot is advanced once the window is stored. A reader without a flush position also never
    counts as a synchronous standby, for which the application's commits would wait.
    """
    connection.pgconn.put_copy_data(struct.pack(">cQQQq?", b"r", flushed, flushed, 0, 0, True))
    connection.pgconn.flush()
