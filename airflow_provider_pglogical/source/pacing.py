"""Divide a capture's backlog into windows, and choose how each is read."""

import math
from collections.abc import Iterator
from typing import Any

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.errors import GapError
from airflow_provider_pglogical.postgres.connection import Connection, Database, major
from airflow_provider_pglogical.protocol.framer import FramedChunk
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.window import Visibility, Window
from airflow_provider_pglogical.source import read_ahead
from airflow_provider_pglogical.source.slot import Slot
from airflow_provider_pglogical.source.window_reader import Transport, WindowReader

# (changes, bytes of WAL) per window. Each read starts over at restart_lsn, so the stream, which
# holds nothing on the server, takes larger ones.
DEFAULT_BOUNDS = {"sql": (5_000_000, 1 << 30), "stream": (20_000_000, 16 << 30)}
_MOST_CHANGES = 2**31 - 1  # that a peek can be asked for
# What did not fit the decoder's memory went to its disk, or to us ahead of its commit.
_OVERFLOW = """
    (SELECT spill_bytes + stream_bytes FROM pg_stat_replication_slots WHERE slot_name = s.slot_name)
"""
_DECODER = """
    SELECT restart_lsn::text, {} AS overflow_bytes, confirmed_flush_lsn - restart_lsn
               > pg_size_bytes(current_setting('logical_decoding_work_mem')) AS may_overflow
    FROM pg_replication_slots s WHERE slot_name = %s
"""


class Pacing:
    """The windows that take one capture through `backlog`, whose `max_changes` bounds each.

    Each read starts over at the slot's `restart_lsn`, which stays before a transaction until that
    has been confirmed. While it stays, and the server keeps spilling, each window is twice as large
    as the last, whatever the bounds. All reads then decode about three times what one would.
    A capture that `keeps_stream` open for later backlogs peeks only at a large one.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        database: Database,
        connection: Connection,
        slot: Slot,
        backlog: Window,
        max_bytes: int | None,
        *,
        streaming: bool,
        keeps_stream: bool = False,
    ) -> None:
        self._database, self._connection, self._slot = database, connection, slot.name
        self._end, self._max_changes, self._max_bytes = backlog.end, backlog.max_changes, max_bytes
        self._growth, self._may_grow, self._decoder = 1, True, self._read_decoder()
        self._ahead, self._was_ahead = read_ahead.ReadAhead(database, slot.name), False
        size, (_, peek_size) = backlog.end - backlog.start, DEFAULT_BOUNDS["sql"]
        read_again = backlog.start - LSN.parse(self._decoder.restart_lsn or str(backlog.start))
        cheaper: Transport = "stream" if min(read_again, size) > peek_size else "sql"
        if keeps_stream and size < max(read_again, read_ahead.MIN_BACKLOG):
            cheaper = "stream"
        self._may_switch = pipeline.transport == "auto"
        self.transport: Transport = cheaper if pipeline.transport == "auto" else pipeline.transport
        # Not where someone has bounded the load, nor where a copy would read differently.
        barred = backlog.max_changes or max_bytes or slot.two_phase or streaming
        self._in_pairs = self.transport == "sql" and size >= read_ahead.MIN_BACKLOG and not barred
        # A small window comes first, so that a sink can start while the large ones are decoded.
        leads = self._in_pairs and read_again < read_ahead.MIN_BACKLOG
        self._lead_end = backlog.start + (read_ahead.MIN_BACKLOG // 4 if leads else 0)
        if self._in_pairs:  # equal windows, and an even number of them
            size = backlog.end - self._lead_end
            self._max_bytes = math.ceil(size / (2 * math.ceil(size / (2 * peek_size))))

    def window(self, start: int, visibility: Visibility | None) -> Window:
        changes, size = DEFAULT_BOUNDS[self.transport]
        end = min(self._end, LSN(start + (self._max_bytes or size) * self._growth))
        end = LSN(self._lead_end) if start < self._lead_end else end
        changes = min((self._max_changes or changes) * self._growth, _MOST_CHANGES)
        return Window(start, end, changes, visibility)

    def peek(self, reader: WindowReader) -> Iterator[FramedChunk]:
        window, peeked = reader.window, self._ahead.take(reader.agreement, reader.window)
        self._was_ahead = peeked is not None
        if peeked is not None:
            return reader.read_peeked(peeked)
        self._ahead.close()
        if self._in_pairs and self._growth == 1 and self._lead_end < window.end < self._end:
            self._ahead.start(reader.agreement, self.window(window.end, window.visibility))
        return reader.read(self._database, self._slot, "sql")

    def advanced(self, lsn: LSN) -> None:
        """Size the next window, once the slot has been moved past one."""
        if lsn >= self._end or self._was_ahead:  # a copy's spills are not counted on the slot
            return
        before, now = self._decoder, self._read_decoder()
        counted = now.overflow_bytes is not None
        overflowed = now.overflow_bytes != before.overflow_bytes if counted else now.may_overflow
        repeats = overflowed and now.restart_lsn == before.restart_lsn
        self._growth, self._decoder = 2 * self._growth if repeats and self._may_grow else 1, now

    def make_room(self) -> bool:
        """Ask less of a server that could not hold a peek. False if there is no way left."""
        if self._in_pairs:  # two peeks need twice the room
            self._in_pairs = False
            self._ahead.close()
        elif self.transport == "sql" and self._may_switch:
            self.transport, self._was_ahead = "stream", False
        elif self._growth > 1:
            self._growth, self._may_grow = 1, False
        else:
            return False
        return True

    def close(self) -> None:
        self._ahead.close()

    def _read_decoder(self) -> Any:
        query = _DECODER.format(_OVERFLOW if major(self._connection) >= 14 else "NULL")
        if (row := self._connection.execute(query, [self._slot]).fetchone()) is None:
            raise GapError(f"Slot {self._slot} was dropped while it was being read.")
        return row
