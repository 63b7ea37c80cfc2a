"""A table that changes at random, with the chunks that capture would store for it."""

import itertools
import random
import struct
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_pglogical.kernel.decoder import ChunkSlice
from airflow_provider_pglogical.log import bases, data_files
from airflow_provider_pglogical.log.definition import Column, Definition
from airflow_provider_pglogical.log.formats import Chunk
from airflow_provider_pglogical.plan.plan import Removal
from airflow_provider_pglogical.protocol import oids
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import UNIX_OFFSET
from airflow_provider_pglogical.protocol.pgoutput import PgOutputDialect

UNCHANGED = object()
TYPES = [oids.INT4, oids.TEXT, oids.DATE, oids.TEXT, oids.INT4]
# The third and the fourth column count as TOASTed. A lake must rescue infinity.
VALUES = [None, ["a", "b", None], ["2020-01-01", "infinity", None], ["x", "y", ""], ["1", "2"]]


class Commit(NamedTuple):
    lsn: int
    time: int
    rows: list  # all of them, afterwards
    touched: set  # keys


class Source:
    """Rows are tuples of texts, and lie in the leaf that their id's parity names."""

    def __init__(self, seed, store, *, keyed):
        self.chance, self.store, self.keyed = random.Random(seed), store, keyed
        self.rows, self.commits, self.width = [], [], 4
        self.chunk_sizes = [6, 1000, 1000]
        self.ids = range(self.chance.choice([3, 8, 30]))
        self.lsn, self.time, self._ordinals = 100, 10**15, itertools.count()
        self._changes, self._removals, self._touched = [], [], set()

    @property
    def definition(self):
        columns = (Column(n, f"c{n}", oid, "", oid, -1) for n, oid in enumerate(TYPES, 1))
        return Definition("s.t", 1, tuple(columns)[: self.width], 5, (1,) * self.keyed, ())

    def transaction(self, *, sent=True):
        self.lsn += 10
        self.time += self.chance.randint(-3, 10)  # so commit times sometimes go back
        before, lengths = list(self.rows), (len(self._changes), len(self._removals))
        statements = [self._insert] * 10 + [self._update] * 16 + [self._delete] * 4
        for _ in range(self.chance.choice([1, 1, 3, 12])):
            self.chance.choice([*statements, self._truncate])()
        if not sent:
            del self._changes[lengths[0] :], self._removals[lengths[1] :]
            self._touched = {row[0] for row in set(before) ^ set(self.rows)}
        self.commits.append(Commit(self.lsn, self.time, list(self.rows), self._touched))
        self._touched = set()

    def window(self):
        """The chunks and the removals since the last window. Leaves' chunks overlap in time."""
        changes, removals, self._changes, self._removals = self._changes, self._removals, [], []
        parts, size = [], self.chance.choice(self.chunk_sizes)
        for start in range(0, len(changes), size):
            for leaf, width in itertools.product((0, 1), (4, 5)):
                if own := [c[2:] for c in changes[start : start + size] if c[:2] == (leaf, width)]:
                    parts.append(self._chunk(own, leaf, width))
        return parts, removals

    def base(self, rows):
        columns = zip(*(row[: self.width] for row in rows), strict=True)
        batch = pa.record_batch({str(n): pa.array(c, pa.string()) for n, c in enumerate(columns)})
        return list(bases.write_parts(self.store, "a", self.definition, [batch]))

    def removal(self, operation, ordinal=None, leaves=None):
        time = datetime.fromtimestamp(self.time // 10**6, UTC)
        time = time.replace(microsecond=self.time % 10**6)
        return Removal(operation, self.lsn, time, ordinal, leaves)

    def _free_id(self):
        taken = {row[0] for row in self.rows} if self.keyed else ()
        return self.chance.choice([str(n) for n in self.ids if str(n) not in taken] or [None])

    def _values(self):
        values = [self.chance.choice(each[: 3 if self.keyed else 1]) for each in VALUES[1:]]
        return [*values[: self.width - 1], *[None] * (5 - self.width)]

    def _insert(self):
        if key := self._free_id():
            self.rows.append(row := (key, *self._values()))
            self.send(b"I", None, row)

    def _delete(self):
        if self.rows:
            self.send(b"D", self.rows.pop(self.chance.randrange(len(self.rows))), None)

    def _update(self):
        if not self.rows:
            return
        key = self.chance.random() < 0.3 and self._free_id()
        old = self.rows.pop(self.chance.randrange(len(self.rows)))
        kept = [self.chance.random() < 0.6 for _ in old[1:]]
        values = (
            was if keep else now
            for was, keep, now in zip(old[1:], kept, self._values(), strict=True)
        )
        self.rows.append(new := (key or old[0], *values))
        if int(old[0]) % 2 != int(new[0]) % 2:
            self.send(b"D", old, None)
            self.send(b"I", None, new)
            return
        toasted = [n for n in (2, 3) if self.keyed and kept[n - 1] and old[n]]
        sent = tuple(UNCHANGED if n in toasted else value for n, value in enumerate(new))
        self.send(b"U", old if key or not self.keyed else None, sent)

    def _truncate(self):
        leaves = self.chance.choice([None, frozenset([0]), frozenset([1])])
        self.rows = [row for row in self.rows if leaves and int(row[0]) % 2 not in leaves]
        self._removals.append(self.removal("truncate", next(self._ordinals), leaves))

    def send(self, kind, old, new):
        message = kind + struct.pack(">I", 1)
        if old:
            message += (
                b"K" + self._tuple((old[0], *[None] * 4)) if self.keyed else b"O" + self._tuple(old)
            )
        if new:
            message += b"N" + self._tuple(new)
            self._touched.add(new[0])
        place = self.lsn, self.time - UNIX_OFFSET, next(self._ordinals)
        self._changes.append((int((old or new)[0]) % 2, self.width, *place, message))

    def _tuple(self, row):
        def field(value):
            if value is None or value is UNCHANGED:
                return b"n" if value is None else b"u"
            return b"t" + struct.pack(">I", len(value)) + value.encode()

        return struct.pack(">H", self.width) + b"".join(map(field, row[: self.width]))

    def _chunk(self, changes, leaf, width):
        lsns, times, ordinals, messages = zip(*changes, strict=True)
        table = pa.table({"commit_lsn": lsns, "commit_time": times, "ordinal": ordinals})
        table = table.append_column("message", pa.array(messages, pa.large_binary()))
        (extent,) = data_files.write(self.store, "a", [table])
        counts = (sum(each.startswith(kind) for each in messages) for kind in (b"I", b"U", b"D"))
        chunk = Chunk(extent, lsns[0], lsns[-1], *counts, tuple(range(1, width + 1)), leaf)
        return ChunkSlice(chunk, PgOutputDialect(), LSN(0), LSN(1 << 60))
