"""Work that needs no fold, since each row that it writes comes from one other."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import output, records, routing
from airflow_provider_pglogical.kernel.changelog import Changelog
from airflow_provider_pglogical.kernel.conversion import with_nearest_values
from airflow_provider_pglogical.kernel.counts import Counts
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.edit import ADDRESS, Edit, Lookup, Reader, StoredRows
from airflow_provider_pglogical.kernel.output import Output
from airflow_provider_pglogical.kernel.redaction import Redaction
from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.kernel.work import Outcome, Stage, Work
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import RESCUED, Layout
from airflow_provider_pglogical.log.table_log import LoggedChunk
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Mask


@dataclass(frozen=True)
class Append(Work):
    """Add a row per change to a changelog."""

    changelog: Changelog
    chunks: Sequence[LoggedChunk]
    replace: bool

    @property
    def size(self) -> int:
        return sum(map(_size, self.chunks))

    def run(
        self, stored: StoredRows | None, stage: Stage, tasks: Tasks, *, spread: bool
    ) -> Outcome:
        limit = routing.task_bytes(self.size) if spread else self.size + 1
        groups = packed(self.chunks, _size, limit) or [[]]
        results = tasks.each(list(enumerate(groups)), partial(self._append, stage))
        return Outcome([each for each, _ in results], Counts.total(each for _, each in results))

    def _append(self, stage: Stage, task: tuple[int, list[LoggedChunk]]) -> tuple[Any, Counts]:
        operations, (number, chunks) = Counter[str](), task

        def counted(rows: pa.RecordBatch) -> pa.RecordBatch:
            found = rows["_cdc_operation"].value_counts().to_pylist()
            operations.update({each["values"]: each["counts"] for each in found})
            return rows

        changes = (counted(rows) for chunk in chunks for rows in self.changelog.rows(chunk))
        staged = stage(map(Edit, chain(changes, () if number else self.changelog.markers())))
        skipped = ["they were in a damaged file, so it gets a gap row"] * operations["gap"]
        inserts, updates, deletes = (operations[name] for name in ("insert", "update", "delete"))
        return staged, Counts(inserts, updates, deletes, skipped=skipped)


@dataclass(frozen=True)
class Redact(Work):
    """Write a changelog's rows again, with the protected values hashed or left out."""

    redaction: Redaction
    layout: Layout
    replace = reads_stored = True

    def run(
        self, stored: StoredRows | None, stage: Stage, tasks: Tasks, *, spread: bool
    ) -> Outcome:
        assert stored
        names = [field.name for field in self.layout.fields] + [RESCUED] * self.layout.typed

        def edit(rows: pa.RecordBatch) -> Edit:
            return Edit(self.redaction.rows(rows.select(names)))

        return _each_batch(stored.scan(Lookup(names)), edit, stage, tasks)


@dataclass(frozen=True)
class Convert(Work):
    """Put the nearest values where formats 1 and 2 left NULL for rescued ones.

    No version begins or ends, since the source's values are still the same.
    """

    decoder: Decoder
    layout: Layout
    synced_at: int | None
    replace: bool
    reads_stored = True

    def run(
        self, stored: StoredRows | None, stage: Stage, tasks: Tasks, *, spread: bool
    ) -> Outcome:
        assert stored
        others = () if self.replace else stored.other_columns
        names = [*records.column_types(self.layout), *others]
        lookup = Lookup(names) if self.replace else Lookup(names, _has_rescued, [RESCUED])
        edit = partial(self._edit, Output(self.layout, None, stored.addressed, others))
        return _each_batch(stored.scan(lookup), edit, stage, tasks)

    def _edit(self, halves: Output, rows: pa.RecordBatch) -> Edit:
        if not len(rows := rows if self.replace else rows.filter(_has_rescued(rows))):
            return Edit()
        old, size = records.from_rows(rows, self.layout), len(rows)
        new = with_nearest_values(old, size, self.decoder)
        now = {cdc_columns.SYNCED_AT: pa.repeat(pa.scalar(self.synced_at, pa.int64()), size)}
        for name, times in output.as_records(self.layout, now).items():
            new[name] = pc.if_else(_has_rescued(rows), times, old[name])
        added = records.to_rows(new, self.layout, size)
        for name in halves.other_columns:
            added = added.append_column(name, rows[name])
        if halves.addressed:
            old[ADDRESS] = rows[ADDRESS]
        return Edit(added, None if self.replace else halves.identified(old, size))


def _each_batch(
    readers: Sequence[Reader], edit: Callable[[pa.RecordBatch], Edit], stage: Stage, tasks: Tasks
) -> Outcome:
    def edits(batches: Iterable[pa.RecordBatch]) -> Iterator[Edit]:
        return map(edit, filter(len, batches))

    return Outcome(tasks.each(readers, lambda read: stage(edits(read()))), Counts())


def _has_rescued(rows: pa.RecordBatch) -> Mask:
    return arrays.mask(rows[RESCUED].is_valid())


def _size(logged: LoggedChunk) -> int:
    return logged.chunk.extent.size
