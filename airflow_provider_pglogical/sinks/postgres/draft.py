"""One table's commit, as far as tasks make it: they read its rows, and stage its edits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.edit import Edit, StoredRows
from airflow_provider_pglogical.kernel.moves import DELETED, Moves
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.interface import Draft
from airflow_provider_pglogical.sinks.postgres.pool import Pool
from airflow_provider_pglogical.sinks.postgres.staging import Load, Staged


class StagedCommit(NamedTuple):
    """A commit's edits, and the rows that got another key if those are needed."""

    edits: Staged
    moves: Staged | None


@dataclass(frozen=True)
class PostgresDraft(Draft):
    """It stages columns under the names that records give them."""

    pool: Pool
    batch_id: str
    layout: Layout
    stored: StoredRows | None
    moves: Moves | None  # for a table with columns of its own

    def stored_rows(self) -> StoredRows:
        assert self.stored
        return self.stored

    def stage(self, edits: Iterable[Edit]) -> Load:
        names = {field.name: records.value(field.attnum) for field in self.layout.fields}

        def renamed(rows: pa.RecordBatch | None) -> pa.RecordBatch | None:
            return rows and rows.rename_columns([names[name] for name in rows.schema.names])

        return Load.of((Edit(*map(renamed, edit)) for edit in edits), self.pool, self.batch_id)

    def finish(self, staged: Sequence[Load], watermark: Watermark, tasks: Tasks) -> StagedCommit:
        moved = tasks.each([self.moves], self._stage_moves)[0] if self.moves else None
        columns = [records.value(field.attnum) for field in self.layout.fields]
        return StagedCommit(Staged(columns, staged), moved)

    def _stage_moves(self, read: Moves) -> Staged | None:
        """Those that end in a delete count as removed."""
        halves = [(each.drop_columns(DELETED), each[DELETED]) for each in read() if len(each)]
        if not halves:
            return None
        edits = (Edit(rows.filter(pc.invert(gone)), rows.filter(gone)) for rows, gone in halves)
        return Staged(halves[0][0].schema.names, [Load.of(edits, self.pool, self.batch_id)])
