"""One table's commit, as far as tasks make it: they read its rows, and stage its edits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from airflow_provider_pglogical.kernel import matching, records
from airflow_provider_pglogical.kernel.edit import Edit, StoredRows
from airflow_provider_pglogical.kernel.moves import DELETED, Moves
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.postgres.connection import Database
from airflow_provider_pglogical.sinks.interface import Draft
from airflow_provider_pglogical.sinks.postgres.staging import REMOVED, Load, Staged, StagingTable

_HELD_KEY_BYTES = 64 << 20


class StagedCommit(NamedTuple):
    """A commit's edits, and the rows that got another key if those are needed."""

    edits: Staged
    moves: Staged | None


@dataclass(frozen=True)
class PostgresDraft(Draft):
    """All its tasks fill one staging table, whose columns are named by attnum."""

    database: Database
    job: str
    layout: Layout
    table: StagingTable
    stored: StoredRows | None
    moves: Moves | None  # for a table with columns of its own

    def stored_rows(self) -> StoredRows:
        assert self.stored
        return self.stored

    def stage(self, edits: Iterable[Edit]) -> Load:
        return self.table.load(self.database, self._batches(edits))

    def finish(self, staged: Sequence[Load], watermark: Watermark, tasks: Tasks) -> StagedCommit:
        moved = tasks.each([self.moves], self._stage_moves)[0] if self.moves else None
        return StagedCommit(Staged(self.table, staged), moved)

    def _batches(self, edits: Iterable[Edit]) -> Iterator[pa.RecordBatch]:
        names = {field.name: records.value(field.attnum) for field in self.layout.fields}
        keys = [field.name for field in self.layout.key_fields]
        for add, remove in _without_needless_removals(edits, keys) if keys else edits:
            if add:
                yield pa.record_batch({names[name]: add[name] for name in names})
            if remove:
                columns = {names[name]: remove[name] for name in remove.schema.names}
                yield pa.record_batch(columns | {REMOVED: pa.repeat(True, len(remove))})

    def _stage_moves(self, read: Moves) -> Staged | None:
        if not (batches := [batch for batch in read() if len(batch)]):
            return None
        names = [REMOVED if name == DELETED else name for name in batches[0].schema.names]
        types = {name: "text" for name in names if name != REMOVED}
        with self.database.connect() as connection:
            table = StagingTable.create(connection, self.job, types)
            load = table.load(self.database, (batch.rename_columns(names) for batch in batches))
            staged = Staged(table, [load])
            staged.analyze(connection)
            return staged


def _without_needless_removals(edits: Iterable[Edit], keys: list[str]) -> Iterator[Edit]:
    """An added row takes its key's place in any case, so the server need not look for it twice."""
    removed: list[pa.RecordBatch] = []
    added: list[pa.RecordBatch] = []
    for add, remove in edits:
        if remove:
            removed.append(remove)
        if add and removed:
            added.append(add.select(keys))
        yield Edit(add)
        if sum(batch.nbytes for batch in removed + added) > _HELD_KEY_BYTES:
            yield from _others(removed, added)
            removed, added = [], []
    yield from _others(removed, added)


def _others(removed: list[pa.RecordBatch], added: list[pa.RecordBatch]) -> Iterator[Edit]:
    if removed:
        keys = pa.Table.from_batches(removed)
        ids = matching.row_ids(pa.Table.from_batches(removed + added))
        others = np.isin(ids[: len(keys)], ids[len(keys) :], invert=True, kind="table")
        yield from (Edit(remove=batch) for batch in keys.filter(others).to_batches())
