"""Turn pgoutput's streamed and prepared transactions into plain ones, at their commits.

Whatever reads the result sees protocol version 1: whole transactions, in commit order.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.protocol import arrays, pgoutput
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.spool import Spool
from airflow_provider_pglogical.protocol.window import Window

Batches = Iterator[pa.LargeBinaryArray]


@dataclass
class _Stream:
    """A streamed transaction that has not ended."""

    spool: Spool = field(default_factory=Spool)
    aborted: list[int] = field(default_factory=list)

    def __iter__(self) -> Batches:
        """The messages of the subtransactions that were not aborted, without their xids."""
        for messages in self.spool:
            data, bounds = arrays.buffers(messages)
            origins = arrays.first_bytes(messages) == ord("O")  # the one kind without an xid
            aborted = np.isin(arrays.gather(data, bounds[:-1] + 1, 4), self.aborted)
            bare = pc.binary_replace_slice(messages, 1, 5, b"")
            yield pc.if_else(origins, messages, bare).filter(origins | ~aborted)


class Sequencer:
    """A filter that holds streamed and prepared transactions back until they commit.

    `prepared` holds the undecided prepared transactions by xid, before and after a window.
    A new read gets the streams that are open at the window's edge again in full.
    """

    def __init__(
        self, dialect: Dialect, window: Window, prepared: dict[int, Iterable[pa.LargeBinaryArray]]
    ) -> None:
        self.prepared = prepared
        self.unmatched: list[m.TwoPhase] = []  # commits whose rows were never seen
        self._dialect, self._window = dialect, window
        self._relations: dict[int, bytes] = {}
        self._streams: dict[int, _Stream] = {}
        self._block: _Stream | None = None
        self._preparing: Spool | None = None
        self.unread = arrays.pack([])  # of the batch in which the window closed

    @property
    def inside(self) -> bool:
        return self._block is not None or self._preparing is not None

    def resume(self, earlier: "Sequencer") -> None:
        """Go on in the same stream, which will not send its open transactions again."""
        self._relations, self._streams = earlier._relations, earlier._streams

    def feed(self, messages: pa.LargeBinaryArray) -> Batches:
        start, window = 0, self._window
        marks = np.flatnonzero(arrays.among(arrays.first_bytes(messages), b"SEcAbPpKr"))
        for stop in [*marks.tolist(), len(messages)]:
            if stop > start and not window.closed:
                yield from self._run(messages[start:stop])
                start = stop
            if stop < len(messages) and not window.closed:
                reached = window.reached
                yield from self._control(messages[stop].as_py())
                refused = window.closed and window.reached == reached
                start = stop if refused else stop + 1
        self.unread = messages[start:]

    def _run(self, messages: pa.LargeBinaryArray) -> Batches:
        if self._block is not None:
            self._block.spool.append(messages)
        elif self._preparing is not None:
            # The server describes a relation once, so a prepared transaction takes a copy along,
            # and those that it describes itself hold for later transactions too.
            known = [self._relations.get(i) for i in _ids(messages, b"IUD")]
            self._preparing.append(arrays.pack([data for data in known if data]))
            self._preparing.append(messages)
            yield self._noted(_relations_among(messages))
        else:
            yield self._noted(messages)

    def _noted(self, messages: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
        for data in _relations_among(messages).to_pylist():
            self._relations[int.from_bytes(data[1:5])] = data
        return messages

    def _control(self, data: bytes) -> Batches:
        message = self._dialect.parse(data)
        closes = b"E" if self._block is not None else b"P" if self._preparing is not None else None
        if closes != (data[:1] if data[:1] in b"EP" else None):
            raise ProtocolError("a stream block or a prepare is not closed in turn", data[:1], 0)
        match message:
            case m.StreamStart(xid, first):
                self._block = self._streams[xid] = _Stream() if first else self._stream(xid, data)
            case m.StreamStop():
                self._block = None
            case m.StreamAbort(xid, subxid) if xid == subxid:
                self._streams.pop(xid, None)
            case m.StreamAbort(xid, subxid) if xid in self._streams:
                self._streams[xid].aborted.append(subxid)
            case m.StreamCommit(xid, lsn, end_lsn, time) if self._window.admits(lsn, xid):
                yield arrays.pack([pgoutput.begin(lsn, time, xid)])
                yield from map(self._noted, self._stream(xid, data))
                yield arrays.pack([pgoutput.commit(lsn, end_lsn, time)])
            case m.TwoPhase(kind, lsn, _, _, xid) if self._window.admits(
                lsn, xid if kind == b"K" else None
            ):
                yield from self._two_phase(message, data)
            case m.RollbackPrepared():
                self.prepared.pop(message.xid, None)
                self._window.reach(message.end_lsn)

    def _stream(self, xid: int, data: bytes) -> _Stream:
        if xid not in self._streams:
            raise ProtocolError(f"transaction {xid} has had no first stream block", data[:1], 1)
        return self._streams.pop(xid)

    def _two_phase(self, message: m.TwoPhase, data: bytes) -> Batches:
        if message.kind == b"b":
            self._preparing = Spool()
        elif message.kind == b"K":
            if message.xid not in self.prepared:
                self.unmatched.append(message)
            yield arrays.pack([pgoutput.begin(message.lsn, message.time, message.xid)])
            described = set()
            for messages in self.prepared.pop(message.xid, ()):
                described.update(_ids(messages, b"R"))
                yield messages
            yield arrays.pack([self._relations[i] for i in described if i in self._relations])
            yield arrays.pack([pgoutput.commit(message.lsn, message.end_lsn, message.time)])
        else:
            whole = self._stream(message.xid, data) if self._preparing is None else self._preparing
            self.prepared[message.xid], self._preparing = whole, None
            self._window.reach(message.end_lsn)


def _relations_among(messages: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    return messages.take(np.flatnonzero(arrays.first_bytes(messages) == ord("R")))


def _ids(messages: pa.LargeBinaryArray, kinds: bytes) -> list[int]:
    """The relations that the messages of these kinds name."""
    data, bounds = arrays.buffers(messages)
    starts = bounds[:-1][arrays.among(arrays.first_bytes(messages), kinds)]
    return list(map(int, np.unique(arrays.gather(data, starts + 1, 4))))
