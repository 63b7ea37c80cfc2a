"""Carry out a small edit within one task: find its rows, and write its files and manifests."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_pglogical.kernel import records
from airflow_provider_pglogical.kernel.matching import Matcher, row_ids
from airflow_provider_pglogical.kernel.memory_fold import MemoryEdit
from airflow_provider_pglogical.kernel.records import COPIES
from airflow_provider_pglogical.log.layout import RESCUED
from airflow_provider_pglogical.protocol import arrays
from airflow_provider_pglogical.protocol.arrays import Ints
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import LiveFile
from airflow_provider_pglogical.sinks.iceberg.arrow.draft import Draft
from airflow_provider_pglogical.sinks.iceberg.arrow.manifests import FileChanges
from airflow_provider_pglogical.sinks.iceberg.arrow.tables import Version
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.interface import Commit, DivergedError
from airflow_provider_pglogical.sinks.lake.frames import column_names, present_batch

_Hits = list[tuple[LiveFile, Ints]]  # files, each with the positions of the rows that go


def stage(version: Version, commit: Commit, edit: MemoryEdit) -> Any:
    """None if the table's files turn out to need the SQL writer, which the driver must decide."""
    with contextlib.suppress(UnsupportedError):
        return _stage(Draft(version), commit, edit)
    return None


def _stage(draft: Draft, commit: Commit, edit: MemoryEdit) -> Any:
    draft.evolve(commit, emptied=edit.replace)
    with draft.staging():
        hits = [] if edit.replace else list(_hits(draft, edit))
        parts = [draft.rows.add(_new_rows(draft, edit, hits))]
        parts += [draft.rows.delete(file, positions) for file, positions in hits]
        return draft.stage(FileChanges.joined(parts), commit.watermark)


def _hits(draft: Draft, edit: MemoryEdit) -> Iterator[tuple[LiveFile, Ints]]:
    """Where the rows to remove are. If rescued values get new names, every file is visited."""
    layout, every_file = edit.record_schema.layout, draft.rows.rescued_names is not None
    if edit.remove is None:
        yield from (
            (file, np.zeros(0, np.int64)) for file in (draft.live_files if every_file else ())
        )
        return
    if layout.key:
        names, wanted = [field.name for field in layout.key_fields], edit.remove
        copies = np.full(len(wanted), np.iinfo(np.int64).max)  # a key goes wherever it is
    else:
        (batch,) = edit.remove.combine_chunks().to_batches()
        names, wanted = column_names(layout), pa.table(present_batch(batch, edit.record_schema))
        copies = batch[COPIES].to_numpy().copy()
    matcher, bounds = Matcher(wanted), edit.statistics.key_bounds
    for file in draft.live_files:
        positions = [np.zeros(0, np.int64)]
        if bounds is None or file.may_hold(draft.rows.files.fields[names[0]], bounds):
            for at, batch in draft.rows.read(file, names):
                rows, equals = matcher.find(batch.columns)
                goes = _occurrence(equals) < copies[equals]
                np.subtract.at(copies, equals[goes], 1)
                positions.append(at[rows[goes]])
        if len(hit := np.concatenate(positions)) or every_file:
            yield file, hit


def _occurrence(values: Ints) -> Ints:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values), np.int64)
    counts[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return counts


def _new_rows(draft: Draft, edit: MemoryEdit, hits: _Hits) -> Iterator[pa.RecordBatch]:
    """The rows to add. Those that lack a value come as the rows that they replace are read."""
    schema = edit.record_schema
    if edit.add is None:
        return
    lacking = np.zeros(len(edit.add), np.bool_)
    for attnum in schema.unchanged:
        lacking |= arrays.mask(edit.add[records.unchanged(attnum)])
    whole = edit.add.filter(~lacking) if schema.unchanged else edit.add
    yield from (present_batch(batch, schema) for batch in whole.to_batches())
    if schema.unchanged:
        (waiting,) = edit.add.filter(lacking).combine_chunks().to_batches()
        yield from (present_batch(batch, schema) for batch in _filled(draft, edit, waiting, hits))


def _filled(
    draft: Draft, edit: MemoryEdit, waiting: pa.RecordBatch, hits: _Hits
) -> Iterator[pa.RecordBatch]:
    """These records, with their unchanged values taken from the table's rows."""
    layout = edit.record_schema.layout
    start_keys = pa.table(waiting.select([records.start_key(attnum) for attnum in layout.key]))
    ids = row_ids(start_keys)
    matcher = Matcher(start_keys.take(np.unique(ids, return_index=True)[1]))
    keys = [field.name for field in layout.key_fields]
    large = [field for field in layout.fields if field.attnum in edit.record_schema.unchanged]
    done = np.zeros(len(waiting), np.bool_)
    for file, _ in hits:
        for _, stored in draft.rows.read(file, [*keys, *(field.name for field in large), RESCUED]):
            rows, equals = matcher.find([stored[name] for name in keys])
            row_by_id = np.full(len(waiting), -1)
            row_by_id[equals] = rows
            ready = (row_by_id[ids] >= 0) & ~done
            done |= ready
            new, old = waiting.filter(ready), stored.take(row_by_id[ids[ready]])
            columns = dict(zip(new.schema.names, new.columns, strict=True))
            for field in large:
                flags = new[records.unchanged(field.attnum)]
                earlier = {
                    records.value(field.attnum): old[field.name],
                    records.rescued(field.attnum): _rescued_text(old[RESCUED], field.name),
                }
                for name, values in earlier.items():
                    columns[name] = pc.if_else(flags, values, new[name].cast(values.type))
            yield pa.record_batch(columns)
    if not done.all():
        raise DivergedError(f"{layout.target} lacks a row whose large value is needed.")


def _rescued_text(rescued: pa.MapArray, name: str) -> pa.Array:
    return pc.map_lookup(rescued, pa.scalar(name, rescued.type.key_type), "first")
