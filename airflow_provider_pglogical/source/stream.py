"""A stream of the slot that stays open from one window to the next."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator

import psycopg

from airflow_provider_pglogical.postgres.connection import Connection, Database, scalar
from airflow_provider_pglogical.protocol.framer import FramedChunk
from airflow_provider_pglogical.protocol.startup import Agreement
from airflow_provider_pglogical.source import transports
from airflow_provider_pglogical.source.transports import Batch
from airflow_provider_pglogical.source.window_reader import WindowReader, explaining

_AHEAD_BYTES = 64 << 20  # that are received before their window is read
_STALL_SECONDS = 2
_MAY_BE_SYNCHRONOUS = """
    SELECT strpos(names, '*') > 0 OR strpos(names, lower(current_setting('application_name'))) > 0
    FROM lower(current_setting('synchronous_standby_names')) names WHERE names <> ''
"""


def may_confirm(connection: Connection) -> bool:
    """Whether a stream can move the slot, and still not be taken for a synchronous standby."""
    return not scalar(connection, _MAY_BE_SYNCHRONOUS)


class Stream:
    """START_REPLICATION, with what it has sent beyond the last window.

    The slot must stand at the first window's start. `wait_for_server` is called before the stream
    begins, and whenever it stalls.
    """

    def __init__(
        self,
        database: Database,
        slot: str,
        agreement: Agreement,
        wait_for_server: Callable[[], None],
    ) -> None:
        wait_for_server()
        self.agreement, self._wait_for_server = agreement, wait_for_server
        self._open = contextlib.ExitStack()
        connect = database.connect(replication=True, encoding=agreement.client_encoding)
        self._connection = self._open.enter_context(connect)
        self._batches = transports.stream(self._connection, slot, agreement)
        self._received: deque[Batch] = deque()
        self._error: psycopg.Error | None = None  # which came after those
        self._last: WindowReader | None = None

    def read(self, reader: WindowReader) -> Iterator[FramedChunk]:
        """Read the window that follows the last, to its end."""
        if self._last:
            reader.resume(self._last)
        with explaining(self.agreement, "stream"):
            yield from reader.frame(self._arriving())
        self._received.appendleft(reader.unread)
        self._last = reader

    def receive(self) -> None:
        """Take in what has arrived, so that the server goes on decoding between windows."""
        size = sum(batch.messages.nbytes for batch in self._received)
        try:
            while not self._error and size < _AHEAD_BYTES:
                batch = next(self._batches)
                self._received.append(batch)
                size += batch.messages.nbytes
                if batch.is_all:
                    break
        except psycopg.Error as error:
            self._error = error

    def confirm(self, lsn: int) -> None:
        """Only ever call this with the end of a segment that is in the log."""
        if not self._error:
            transports.send_feedback(self._connection, lsn)

    def close(self) -> None:
        self._open.close()

    def _arriving(self) -> Iterator[Batch]:
        while self._received:
            yield self._received.popleft()
        if self._error:
            raise self._error
        moved_at = time.monotonic()
        while True:
            yield (batch := next(self._batches))
            if len(batch.messages):
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > _STALL_SECONDS:
                self._wait_for_server()
                moved_at = time.monotonic()
