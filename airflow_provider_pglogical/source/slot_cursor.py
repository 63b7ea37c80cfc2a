"""A capture's place in the slot: reading a window over either transport, and moving past it."""

from collections.abc import Iterator

from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.postgres.connection import Connection, Database
from airflow_provider_pglogical.protocol.framer import FramedChunk
from airflow_provider_pglogical.source import continuity, slot, standbys
from airflow_provider_pglogical.source.pacing import Pacing
from airflow_provider_pglogical.source.stream import Stream
from airflow_provider_pglogical.source.window_reader import WindowReader


class SlotCursor:
    """A reader of one slot, which may keep its stream open from one window to the next.

    `head` is always the log's newest segment, which the slot never passes.
    """

    def __init__(self, database: Database, connection: Connection, name: str) -> None:
        self._database, self._connection, self._name = database, connection, name
        self._stream: Stream | None = None

    @property
    def has_stream(self) -> bool:
        return self._stream is not None

    def read(self, reader: WindowReader, pacing: Pacing, head: Manifest) -> Iterator[FramedChunk]:
        """The messages of the window that follows the head."""
        wanted = (pacing.transport, reader.agreement)
        if self._stream and ("stream", self._stream.agreement) != wanted:
            self.release(head)
        if not self._stream:
            slot.released(self._connection, self._name)
        if pacing.transport == "sql":
            return pacing.peek(reader)
        if reader.window.start >= reader.window.end:
            return iter(())
        if not self._stream:
            self._stream = Stream(
                self._database, self._name, reader.agreement, self._wait_for_standbys
            )
        return self._stream.read(reader)

    def receive(self) -> None:
        """Take in what has arrived, so that the server goes on decoding between windows."""
        if self._stream:
            self._stream.receive()

    def advance(self, head: Manifest, *, keeps_stream: bool) -> None:
        """Let the slot go up to a new head."""
        if self._stream and keeps_stream:
            self._stream.confirm(head.end.lsn)
        else:
            self.close()
            continuity.advance(self._database, self._connection, self._name, head)

    def release(self, head: Manifest) -> None:
        """End the stream, and leave the slot at the head, whatever came of its last feedback."""
        if self._stream:
            self.advance(head, keeps_stream=False)

    def close(self) -> None:
        """End the stream, and leave the slot where it is."""
        if self._stream:
            self._stream.close()
            self._stream = None

    def _wait_for_standbys(self) -> None:
        """A WAL sender reads ahead as far as it can, and waits for them to have that."""
        standbys.wait_for(self._connection, self._name, slot.flushed_lsn(self._connection))
