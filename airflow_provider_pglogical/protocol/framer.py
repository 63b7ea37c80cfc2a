"""Framing: give each change its transaction and its relation, without looking at its values."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.errors import ProtocolError
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol import messages as m
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.pglogical import PgLogicalDialect
from airflow_provider_pglogical.protocol.plain_transactions import PlainTransactions
from airflow_provider_pglogical.protocol.window import Window

CHANGES = pa.schema(
    [
        ("commit_lsn", pa.int64()),
        ("commit_time", pa.int64()),
        ("xid", pa.int64()),
        ("position", pa.int64()),  # within the transaction
        ("ordinal", pa.int64()),  # within the log
        ("origin", pa.string()),
        ("message", pa.large_binary()),
    ]
)
_FEW_MARKS = 16  # are parsed in less time than NumPy takes to begin


class Described(NamedTuple):
    """A Relation message, as sent and as decoded."""

    data: bytes
    relation: m.Relation


class FramedChunk(NamedTuple):
    """A chunk in memory: changes to one relation, in commit order.

    Truncate and logical messages come in chunks without a relation.
    """

    described: Described | None
    changes: pa.RecordBatch


class Framer:
    """A reader of plain transactions, which sorts their changes into chunks by relation.

    The batches that it is fed may end anywhere.
    """

    def __init__(self, dialect: Dialect, window: Window, ordinal: int = 0) -> None:
        self.ordinal = self._first_ordinal = ordinal
        self.startup: m.Startup | None = None
        self.latest_time = 0
        self.commits: list[m.Commit] | None = None  # set a list to have them collected
        self._dialect, self._window = dialect, window
        self._pglogical = isinstance(dialect, PgLogicalDialect)
        self.relations: dict[int, Described] = {}
        # Every Relation message, with the id of the one that came just before it, if one did.
        self.descriptions: set[tuple[m.Relation, int | None]] = set()
        self._just_described: int | None = None
        self._origins: dict[str | None, int] = {None: 0}
        self._begin: m.Begin | None = None
        self._origin = self._index = self._previous_kind = 0
        # Rows of: size, start, commit LSN, time, xid, index in the transaction, ordinal, origin.
        self._runs: list[Any] = []
        self.unread = arrays.pack([])  # of the batch in which the window closed

    @property
    def inside(self) -> bool:
        return self._begin is not None

    @property
    def lsn(self) -> LSN:
        """The place to name in an error."""
        window = self._window
        return LSN(self._begin.commit_lsn if self._begin else max(window.start, window.reached))

    def resume(self, earlier: "Framer") -> None:
        """Go on in the same stream, which says these things only once."""
        self.startup, self.relations = earlier.startup, earlier.relations

    def feed(self, messages: pa.LargeBinaryArray) -> Iterator[FramedChunk]:
        data, bounds = arrays.buffers(messages)
        kinds = arrays.first_bytes(messages)
        marks = np.flatnonzero(~arrays.among(kinds, b"IUD"))
        plain = None
        if len(marks) > _FEW_MARKS and self.commits is None:
            plain = PlainTransactions(messages, marks, self._dialect, self._window)
        start = mark = 0
        while mark < len(marks) and not self._window.closed:
            index = int(marks[mark])
            if index > start:
                self._run(start, index, kinds)
            if plain and (taken := self._take_series(plain, marks, mark)):
                mark += 2 * taken
                start = int(marks[mark - 1]) + 1
                continue
            raw, reached = data[bounds[index] : bounds[index + 1]].tobytes(), self._window.reached
            message = self._dialect.parse(raw)
            if isinstance(message, m.Relation):
                known = self.relations.get(message.id)
                if known is None or known.data != raw:
                    yield from self._chunks(messages, kinds)
                self.relations[message.id] = Described(raw, message)
                self.descriptions.add((message, self._just_described))
                self._just_described = message.id
            else:
                self._control(message, index, kinds)
            self._previous_kind = raw[0]
            refused = self._window.closed and self._window.reached == reached
            start, mark = index if refused else index + 1, mark + 1
        if self._window.closed:
            self.unread = messages[start:]
        elif start < len(messages):
            self._run(start, len(messages), kinds)
        yield from self._chunks(messages, kinds)

    def _take_series(self, plain: PlainTransactions, marks: arrays.Ints, first: int) -> int:
        """Note the plain transactions from this mark on, and return their number."""
        if not plain.is_plain[first] or self._begin or (self._pglogical and not self.startup):
            return 0
        most = self._window.max_changes  # the transaction that reaches it closes the window
        series = plain.series(first, most and most - 1 - self.ordinal + self._first_ordinal)
        if not len(series):
            return 0
        rows, times, zeros = plain.rows[series], plain.time[series], np.zeros_like(series)
        ordinals, lsns = self.ordinal + rows.cumsum() - rows, plain.commit_lsn[series]
        if total := int(rows.sum()):
            runs = rows, marks[series] + 1, lsns, times, plain.xid[series], zeros, ordinals, zeros
            self._runs.append(np.column_stack(runs))
            self.ordinal, self._just_described = self.ordinal + total, None
        self.latest_time, self._previous_kind = max(self.latest_time, int(times.max())), ord("C")
        self._window.reach(int(plain.end_lsn[series].max()))
        return len(series)

    def _control(self, message: m.Message, index: int, kinds: arrays.Ints) -> None:
        def misplaced(fault: str) -> ProtocolError:
            return ProtocolError(fault, bytes([kinds[index]]), 0)

        match message:
            case m.Begin() | m.Commit() if message.time not in m.TIMES:
                raise misplaced("a commit time lies outside the years 1 to 9999")
            case m.Begin():
                if self._begin:
                    raise misplaced("a transaction begins inside another")
                if self._pglogical and not self.startup:
                    raise misplaced("the startup message must come first")
                if self._window.admits(message.commit_lsn, message.xid):
                    self._begin, self._origin, self._index = message, 0, 0
            case m.Commit():
                if not self._begin or self._begin.commit_lsn != message.commit_lsn:
                    raise misplaced("a commit does not match its begin")
                self._commit(message)
            case m.Origin():
                if not self._begin or (self._pglogical and self._previous_kind != ord("B")):
                    raise misplaced("an origin must follow a begin")
                self._origin = self._origins.setdefault(message.name, len(self._origins))
            case m.LogicalMessage(transactional=False) if not self._begin:
                # Its LSN is its record's end. It stands in the log as a transaction of its own.
                self._window.make_room(message.lsn, len(message.prefix) + len(message.content))
                if self._window.admits(message.lsn - 1):
                    self._begin = m.Begin(message.lsn - 1, self.latest_time, 0)
                    self._origin = self._index = 0
                    self._run(index, index + 1, kinds)
                    self._begin = None
                    self._window.reach(message.lsn)
            case m.Truncate() | m.LogicalMessage():
                self._run(index, index + 1, kinds)
            case m.Startup():
                if self.startup:
                    raise misplaced("a second startup message")
                self.startup = message
            case m.Type():
                pass  # types come from the catalog, which knows more about them
            case _:
                raise misplaced("a streaming or two-phase message inside a transaction")

    def _commit(self, commit: m.Commit) -> None:
        self._begin, self.latest_time = None, max(self.latest_time, commit.time)
        if self.commits is not None:
            self.commits.append(commit)
        window = self._window
        window.reach(commit.end_lsn)
        if window.max_changes and self.ordinal - self._first_ordinal >= window.max_changes:
            window.close_early()

    def _run(self, start: int, stop: int, kinds: arrays.Ints) -> None:
        """Note that these messages are the open transaction's next changes."""
        self._previous_kind, self._just_described = 0, None
        if not self._begin:
            raise ProtocolError("a change outside a transaction", bytes([kinds[start]]), 0)
        if not (self._dialect.local_only and self._origin):
            self._runs.append(
                (stop - start, start, *self._begin, self._index, self.ordinal, self._origin)
            )
            self._index += stop - start
            self.ordinal += stop - start

    def _chunks(self, messages: pa.LargeBinaryArray, kinds: arrays.Ints) -> Iterator[FramedChunk]:
        """Hand over the noted changes, by the relations as they are described now."""
        if not self._runs:
            return
        runs, self._runs = np.vstack(self._runs, dtype=np.int64).T, []
        sizes = runs[0]
        step = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        index, lsn, time, xid, in_transaction, ordinal, origin = np.repeat(runs[1:], sizes, axis=1)
        index += step
        columns = [lsn, time, xid, in_transaction + step, ordinal + step]
        data, bounds = arrays.buffers(messages)
        ids = arrays.gather(data, bounds[index] + self._dialect.relation_offset, 4)
        ids[bounds[index + 1] - bounds[index] < self._dialect.relation_offset + 4] = -2
        ids[~arrays.among(kinds[index], b"IUD")] = -1
        origins = pa.array(list(self._origins), pa.string())
        order = np.argsort(ids, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(ids[order])) + 1):
            first = rows[0]
            described = self.relations.get(int(ids[first]))
            if described is None and ids[first] != -1:
                fault = "a row is cut short, or comes before its relation's metadata"
                raise ProtocolError(fault, bytes([kinds[index[first]]]), 1, LSN(lsn[first]))
            values = [column[rows] for column in columns]
            values += [origins.take(origin[rows]), messages.take(index[rows])]
            yield FramedChunk(described, pa.record_batch(values, schema=CHANGES))
