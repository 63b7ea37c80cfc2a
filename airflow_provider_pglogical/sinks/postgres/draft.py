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
        with self.database.connect() as connection:
            return self.table.load(connection, self._batches(edits))

    def finish(self, staged: Sequence[Load], watermark: Watermark, tasks: Tasks) -> StagedCommit:
        moved = tasks.each([self.moves], self._stage_moves)[0] if self.moves else None
        return StagedCommit(Staged(self.table, staged), moved)

    def _batches(self, edits: Iterable[Edit]) -> Iterator[pa.RecordBatch]:
        names = {field.name: records.value(field.attnum) for field in self.layout.fields}
        for add, remove in edits:
            if add and remove and self.layout.key:
                remove = _not_among(remove, add)  # an added row takes its key's place in any case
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
            load = table.load(connection, (batch.rename_columns(names) for batch in batches))
            staged = Staged(table, [load])
            staged.analyze(connection)
            return staged


def _not_among(keys: pa.RecordBatch, rows: pa.RecordBatch) -> pa.RecordBatch:
    ids = matching.row_ids(pa.Table.from_batches([keys, rows.select(keys.schema.names)]))
    return keys.filter(np.isin(ids[: len(keys)], ids[len(keys) :], invert=True, kind="table"))
