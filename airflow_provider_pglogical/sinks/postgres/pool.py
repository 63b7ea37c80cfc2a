"""Connections to the target that are used again, since a new one costs more than a small batch."""

import contextlib
import selectors
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.rows import RowFactory, namedtuple_row

from airflow_provider_pglogical.postgres.connection import Connection, Database

IDLE_SECONDS = 10  # nobody tells Spark's workers that a job has ended


@dataclass(frozen=True)
class Pool:
    """One writer's connections. It can be pickled, and each process then keeps its own."""

    database: Database
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @contextlib.contextmanager
    def connection(self) -> Iterator[Connection]:
        """It must be left as it was found. After an error it is closed."""
        kept = next((e for e in self._idle() if e.is_open()), None) or _Kept(self)
        with kept.stack:
            yield kept.connection
            kept.stack = kept.stack.pop_all()
        kept.last_used = time.monotonic()
        _idle.append(kept)

    def close(self) -> None:
        for kept in self._idle():
            kept.stack.close()

    def _idle(self) -> Iterator["_Kept"]:
        """The last used first, so that spare ones expire."""
        return (kept for kept in _idle[::-1] if kept.pool_id == self.id and kept.take())


class _Kept:
    """A connection that closes itself once it has been idle for long."""

    def __init__(self, pool: Pool) -> None:
        self.pool_id, self.last_used = pool.id, time.monotonic()
        self.stack, closed = contextlib.ExitStack(), threading.Event()
        self.connection = self.stack.enter_context(pool.database.connect())
        self.connection.prepare_threshold = 0  # only for `prepared`
        self.stack.callback(closed.set)
        threading.Thread(target=self._expire, args=[closed], daemon=True).start()

    def take(self) -> bool:
        """False if it is not idle, as when another thread has just taken it."""
        try:
            _idle.remove(self)
        except ValueError:
            return False
        return True

    def is_open(self) -> bool:
        """A server says nothing to an idle connection, unless it ends it. It is then closed."""
        with selectors.PollSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            if selector.select(0):
                self.stack.close()
        return not self.connection.closed

    def _expire(self, closed: threading.Event) -> None:
        while not closed.wait(IDLE_SECONDS):
            if time.monotonic() - self.last_used > IDLE_SECONDS and self.take():
                self.stack.close()


_idle: list[_Kept] = []


def prepared(
    connection: Connection,
    query: str,
    values: Sequence[object] | Mapping[str, object],
    rows: RowFactory[Any] = namedtuple_row,
) -> psycopg.Cursor[Any]:
    """Run a query that comes for each table and batch. A pool's connection plans it only once."""
    return psycopg.Cursor(connection, row_factory=rows).execute(query, values)
