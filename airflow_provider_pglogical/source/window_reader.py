"""Read one window from the slot, through either transport and with either plugin."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

import psycopg
import pyarrow as pa
from psycopg import errors

from airflow_provider_pglogical.errors import GapError, PglogicalError, ProtocolError
from airflow_provider_pglogical.postgres import copy
from airflow_provider_pglogical.postgres.connection import Database, answer, is_transient
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.framer import FramedChunk, Framer
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import Relation
from airflow_provider_pglogical.protocol.sequencer import Sequencer
from airflow_provider_pglogical.protocol.startup import PGOUTPUT, Agreement, objection
from airflow_provider_pglogical.protocol.window import Window
from airflow_provider_pglogical.source import standbys, transports
from airflow_provider_pglogical.source.slot import copy_slot, flushed_lsn

Transport = Literal["sql", "stream"]
_NO_ROOM = errors.ConfigurationLimitExceeded, errors.DiskFull
_NO_UTF8 = errors.UntranslatableCharacter, errors.CharacterNotInRepertoire


class NoBinaryError(PglogicalError):
    """A value in the window has no binary form."""


class SpillError(PglogicalError):
    """The server has no room for a peek's result."""


class WindowReader:
    """One read of a window. The slot must stand at the window's start.

    `new_publications` were not asked for before, so it is no loss if they are newer than a change.
    """

    def __init__(
        self,
        agreement: Agreement,
        window: Window,
        ordinal: int = 0,
        prepared: dict[int, Iterable[pa.LargeBinaryArray]] | None = None,
        new_publications: Collection[str] = (),
    ) -> None:
        self._new_publications = new_publications
        self.agreement, self.window = agreement, window
        self.framer = Framer(agreement.dialect, window, ordinal)
        self.sequencer = Sequencer(agreement.dialect, window, prepared or {})
        self.oversized: list[tuple[Relation, int]] = []  # rows that were left out, by their commits
        self.unread = transports.Batch(arrays.pack([]))  # what `frame` got beyond the window

    def resume(self, earlier: "WindowReader") -> None:
        """Take over what the reader of the last window has learnt from the same stream."""
        self._new_publications = earlier._new_publications  # its warnings stay, too
        self.framer.resume(earlier.framer)
        self.sequencer.resume(earlier.sequencer)

    def read(self, database: Database, slot: str, transport: Transport) -> Iterator[FramedChunk]:
        if self.window.start >= self.window.end:
            return
        # Each read has its own connection: neither plugin starts afresh on a used one.
        streams = transport == "stream"
        with (
            database.connect(replication=streams) as connection,
            explaining(self.agreement, transport),
        ):
            # A WAL sender reads ahead as far as it can, and waits for the standbys to have that.
            reach = flushed_lsn(connection) if streams else LSN(self.window.end)
            standbys.wait_for(connection, slot, reach)
            connection.execute("SET client_encoding = %s", [self.agreement.client_encoding])
            if streams:
                batches = transports.stream(connection, slot, self.agreement)
            else:
                # A count would never let a peek get past a large transaction that is still open.
                limit = None if self.agreement.streaming else self.window.max_changes
                self.window.max_changes = None
                batches = transports.peek(
                    connection, slot, self.agreement, LSN(self.window.end), limit
                )
            yield from self.frame(batches)

    def read_peeked(self, batches: Iterable[transports.Batch]) -> Iterator[FramedChunk]:
        """Read a peek of this window that was begun elsewhere, and has obeyed its bounds."""
        self.window.max_changes = None
        with explaining(self.agreement, "sql"):
            yield from self.frame(batches)

    def read_copy(self, database: Database, slot: str) -> Iterator[FramedChunk]:
        """Read a temporary copy of the slot, which gets in no capture's way."""
        encoding = self.agreement.client_encoding
        with database.connect(replication=True, encoding=encoding) as connection:
            name = copy_slot(connection, slot)
            with explaining(self.agreement, "stream"):
                yield from self.frame(transports.stream(connection, name, self.agreement))

    def frame(self, batches: Iterable[transports.Batch]) -> Iterator[FramedChunk]:
        try:
            for batch in batches:
                messages = batch.messages
                self._require_publications(batch.skipped)
                sequenced = self.agreement.plugin == PGOUTPUT
                for plain in self.sequencer.feed(messages) if sequenced else [messages]:
                    chunks = list(self.framer.feed(plain))
                    self._check_startup()
                    for chunk in chunks:
                        yield from self._within_limit(chunk)
                inside = self.framer.inside or self.sequencer.inside
                if self.window.closed or (batch.sent_to >= self.window.end and not inside):
                    unread = pa.concat_arrays([self.framer.unread, self.sequencer.unread])
                    self.unread = batch._replace(messages=unread)
                    return
            if self.framer.inside or self.sequencer.inside:
                raise ProtocolError("the messages end inside a transaction", b"", 0)
        except ProtocolError as error:
            error.lsn = error.lsn or self.framer.lsn
            raise
        self.window.close_early()

    def _require_publications(self, warnings: Iterable[str]) -> None:
        for warning in set(warnings):
            named = (name for name in self.agreement.publications if name in warning)
            if max(named, key=len, default="") not in self._new_publications:
                raise GapError(
                    f"The server left out changes that wait in the slot: {warning}. That "
                    "publication was missing, or had another name, when they were made."
                )

    def _within_limit(self, chunk: FramedChunk) -> Iterator[FramedChunk]:
        too_large = copy.too_large(chunk.changes["message"])
        if chunk.described and too_large.any():
            last = chunk.changes["commit_lsn"].filter(too_large)[-1].as_py()
            self.oversized.append((chunk.described.relation, last))
            chunk = chunk._replace(changes=chunk.changes.filter(~too_large))
        if len(chunk.changes):
            yield chunk

    def _check_startup(self) -> None:
        if self.framer.startup:
            require_acceptable(self.agreement, self.framer.startup.answer)


@contextlib.contextmanager
def explaining(agreement: Agreement, transport: Transport) -> Iterator[None]:
    """Tell apart the errors that another way of reading avoids, and those that none does."""
    try:
        yield
    except psycopg.Error as error:
        said = error.diag.message_primary
        if agreement.binary and isinstance(error, errors.UndefinedFunction):
            raise NoBinaryError(said) from None
        if transport == "sql" and isinstance(error, _NO_ROOM):
            raise SpillError(
                f"The server could not hold a peek: {said}. "
                "Use transport='stream' or 'auto', or smaller windows."
            ) from None
        if isinstance(error, _NO_UTF8):
            raise GapError(
                f"The slot holds text that has no form in UTF-8: {said}. "
                "Correct that value at the source."
            ) from None
        if is_transient(error) or isinstance(error, errors.InsufficientPrivilege):
            raise
        # The server decodes by the catalog of the past, so mending the cause is not enough.
        raise GapError(
            f"The server cannot decode what waits in the slot: {answer(error)}. First remove "
            "the cause, such as a row filter that fails, two column lists for one table, or "
            "a value too large to send."
        ) from None


def require_acceptable(agreement: Agreement, answer: dict[str, str]) -> None:
    if refusal := objection(agreement.parameters, answer):
        raise PglogicalError(
            f"Negotiation with pglogical_output failed: {refusal}. Asked: {agreement.parameters}. "
            f"Answered: {answer}. Install pglogical 2 on the server, or use PgOutput()."
        )
