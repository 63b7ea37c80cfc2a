"""Have the server decode the next window while this one is read and stored.

A slot has one decoder, and a peek sends nothing before it has decoded everything. So a backlog is
taken in pairs of windows: the first from the slot, and the second from a temporary copy of it.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from concurrent.futures import Future, wait

import psycopg

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.postgres.connection import Connection, Database, scalar
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.startup import Agreement
from airflow_provider_pglogical.protocol.window import Window
from airflow_provider_pglogical.source import slot, standbys, transports
from airflow_provider_pglogical.source.transports import Batch
from airflow_provider_pglogical.threads import in_background

logger = logging.getLogger(__name__)

MIN_BACKLOG = 128 << 20  # of WAL; below it, a second decoder saves less than a second

_FREE_SLOTS = """
    SELECT current_setting('max_replication_slots')::int - count(*) FROM pg_replication_slots
"""


class ReadAhead:
    """One peek that is under way on a copy of the slot. Whatever goes wrong only costs time."""

    def __init__(self, database: Database, slot_name: str) -> None:
        self._database, self._slot = database, slot_name
        self._open = contextlib.ExitStack()
        self._asked: tuple[Agreement, Window] | None = None
        self._peek: Future[Iterator[Batch]] | None = None

    def start(self, agreement: Agreement, window: Window) -> None:
        """The slot must not move before this returns."""
        self.close()
        with _optional():
            connect = self._database.connect(encoding=agreement.client_encoding)
            connection = self._open.enter_context(connect)
            spare = scalar(connection, _FREE_SLOTS) > 1  # the last is left to those who need it
            # A copy is no failover slot, so the server would not hold it back for a standby.
            if spare and not standbys.behind(connection, self._slot, LSN(window.end)):
                copy = slot.copy_slot(connection, self._slot)
                peek = in_background(lambda: _decoded(connection, copy, agreement, window))
                self._open.callback(_stop, connection, peek)
                self._asked, self._peek = (agreement, window), peek

    def take(self, agreement: Agreement, window: Window) -> Iterator[Batch] | None:
        """This window's messages, if it is the one that was read ahead. They come only once."""
        if self._peek and self._asked == (agreement, window):
            self._asked = None
            with _optional():
                return self._peek.result()
        return None

    def close(self) -> None:
        self._asked = self._peek = None
        self._open.close()


def _decoded(
    connection: Connection, copy: str, agreement: Agreement, window: Window
) -> Iterator[Batch]:
    # Where this can move the copy's catalog_xmin too far, that of the slot itself still holds.
    connection.execute("SELECT pg_replication_slot_advance(%s, %s)", [copy, str(LSN(window.start))])
    batches = transports.peek(connection, copy, agreement, LSN(window.end), window.max_changes)
    return itertools.chain(list(itertools.islice(batches, 1)), batches)


def _stop(connection: Connection, peek: Future[Iterator[Batch]]) -> None:
    """A connection must not be closed under the thread that uses it."""
    while not peek.done():
        with _optional():
            connection.cancel_safe()
        wait([peek], timeout=1)


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    try:
        yield
    except (psycopg.Error, PglogicalError) as error:
        logger.info("Not reading ahead: %s", error)
