"""One stream, cut into batches and windows in any way, gives each change once."""

import random
import struct

import pytest

from airflow_provider_pglogical.protocol import arrays, framer, pgoutput
from airflow_provider_pglogical.protocol.startup import PGOUTPUT, Agreement
from airflow_provider_pglogical.protocol.window import Visibility, Window
from airflow_provider_pglogical.source.transports import Batch
from airflow_provider_pglogical.source.window_reader import WindowReader

RELATION = b"R\0\0\0\1public\0t\0d\0\0"
INSERT = b"I\0\0\0\1N\0\0"
STEP, COUNT = 10, 200  # transaction n commits at n * STEP


def transactions(chance):
    """Messages, and each change's commit LSN, time, xid and position."""
    messages, changes = [RELATION], []
    for xid in range(1, COUNT):
        lsn, rows, kind = xid * STEP, chance.choice([0, 1, 1, 3]), chance.random()
        changes += [(lsn, lsn + 1, xid, index) for index in range(rows)]
        if kind < 0.1:  # its block comes before the last transaction
            number = struct.pack(">I", xid)
            block = [b"S" + number + b"\1", *[INSERT[:1] + number + INSERT[1:]] * rows, b"E"]
            at = max((i for i, each in enumerate(messages) if each[:1] == b"B"), default=1)
            messages[at:at] = block
            messages.append(struct.pack(">cIxQQq", b"c", xid, lsn, lsn + 5, lsn + 1))
        else:
            body = [RELATION] * (kind > 0.9) + [INSERT] * rows
            messages += [pgoutput.begin(lsn, lsn + 1, xid), *body]
            messages.append(pgoutput.commit(lsn, lsn + 5, lsn + 1))
    return messages, changes


def windows(messages, seed):
    """Each window's end and changes. Some are cut short by a count, or by a hidden commit."""
    chance, size = random.Random(seed), random.Random(seed).choice([7, 60, 1000])
    batches = [Batch(arrays.pack(messages[i : i + size])) for i in range(0, len(messages), size)]
    batches.append(Batch(arrays.pack([]), 1 << 40))
    found, last, start = [], None, 0
    while start < COUNT * STEP:
        hidden = frozenset([start // STEP + chance.randrange(2, 90)])
        end, most = start + chance.randrange(1, 60 * STEP), chance.choice([None, 1, 25])
        window = Window(start, end, most, Visibility(COUNT, hidden))
        reader = WindowReader(Agreement(PGOUTPUT, {}), window, last.framer.ordinal if last else 0)
        if last:
            reader.resume(last)
        rest = iter(batches)
        rows = [row for chunk in reader.frame(rest) for row in chunk.changes.to_pylist()]
        assert all(start <= row["commit_lsn"] < window.end for row in rows)
        assert hidden.isdisjoint(row["xid"] for row in rows)
        found.append((window.end, reader.framer.latest_time, rows))
        batches, last, start = [reader.unread, *rest], reader, window.end
    return found


@pytest.mark.parametrize("seed", range(12))
def test_windows_of_one_stream_are_as_if_each_message_were_parsed(monkeypatch, seed):
    messages, changes = transactions(random.Random(seed))
    found = windows(messages, seed)
    rows = [row for _, _, each in found for row in each]
    assert [(r["commit_lsn"], r["commit_time"], r["xid"], r["position"]) for r in rows] == changes
    assert [row["ordinal"] for row in rows] == list(range(len(rows)))
    monkeypatch.setattr(framer, "_FEW_MARKS", len(messages))
    assert windows(messages, seed) == found
