"""Find a batch's ordinary transactions all at once, so that a small one costs no Python."""

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.dialect import Dialect
from airflow_provider_pglogical.protocol.messages import TIMES
from airflow_provider_pglogical.protocol.window import Window

_COMMIT_BYTES = 26  # its kind, its flags, its LSN, its end and its time


class PlainTransactions:
    """The transactions that are a Begin, rows and a Commit, all sound and well within the window.

    Every other message is left to be parsed, which also says what is wrong with it. `marks` are the
    places of the messages that are no rows. The arrays here have an item for each mark, which
    describes the transaction that begins there.
    """

    def __init__(
        self, messages: pa.LargeBinaryArray, marks: arrays.Ints, dialect: Dialect, window: Window
    ) -> None:
        data, bounds = arrays.buffers(messages)
        following = np.concatenate([marks[1:], marks[-1:]])
        begin, commit, header = bounds[marks], bounds[following], dialect.begin_header
        fields = begin + len(header)
        self.rows = following - marks - 1
        self.commit_lsn = arrays.gather(data, fields, 8)
        self.time = arrays.gather(data, fields + 8, 8)
        self.xid = arrays.gather(data, fields + 16, 4)
        self.end_lsn = arrays.gather(data, commit + 10, 8)
        is_plain = (
            (bounds[marks + 1] == fields + 20)
            & (bounds[following + 1] == commit + _COMMIT_BYTES)
            & (arrays.gather(data, begin, len(header)) == int.from_bytes(header))
            & (arrays.gather(data, commit, 2) == int.from_bytes(b"C\0"))
            & (arrays.gather(data, commit + 2, 8) == self.commit_lsn)
            & (arrays.gather(data, commit + 18, 8) == self.time)
            & (self.time >= TIMES.start)
            & (self.time < TIMES.stop)
            & (self.commit_lsn >= 0)
            & (self.commit_lsn < self.end_lsn)
            & (self.end_lsn < window.end)
        )
        if window.visibility:
            is_plain &= ~window.visibility.hidden(self.xid)
        self.is_plain: arrays.Mask = is_plain
        has_successor = np.zeros(len(marks), np.bool_)
        has_successor[:-2] = is_plain[2:] & (self.rows[1:-1] == 0)
        self._last_of_series = np.flatnonzero(is_plain & ~has_successor)

    def series(self, first: int, most_rows: int | None) -> arrays.Ints:
        """The marks of those that follow each other from this one on, with so many rows in all."""
        last = self._last_of_series[np.searchsorted(self._last_of_series, first)]
        series = np.arange(first, last + 1, 2)
        return series if most_rows is None else series[self.rows[series].cumsum() <= most_rows]
