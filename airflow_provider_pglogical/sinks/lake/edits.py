"""From a commit's edits to the files that it adds and removes: `Draft.stage` and `Draft.finish`."""

import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from airflow_provider_pglogical.kernel.edit import ADDRESS, Edit
from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.log.layout import RESCUED, Layout
from airflow_provider_pglogical.sinks.interface import Commit
from airflow_provider_pglogical.sinks.lake import scan
from airflow_provider_pglogical.sinks.lake.files import (
    PIECE_BYTES,
    TASK_BYTES,
    DataFile,
    FileChanges,
    TableFiles,
)

_PIECES = 16
_Names = (
    dict[str, str] | None
)  # the new name of each key of `_cdc_rescued` that stays, if any changes


class Staged(NamedTuple):
    """What one task has made of its edits."""

    added: list[Any]
    removed: dict[int, BitMap64]  # positions, by their file's number


def stage(files: TableFiles, edits: Iterable[Edit]) -> Staged:
    """Write the rows that are added, and note those that go."""
    removed: dict[int, BitMap64] = defaultdict(BitMap64)

    def additions() -> Iterator[pa.RecordBatch]:
        for add, remove in edits:
            if remove is not None and len(remove):
                addresses = np.sort(remove[ADDRESS].to_numpy())
                numbers, positions = np.divmod(addresses, 1 << scan.POSITION_BITS)
                distinct, starts = np.unique(numbers, return_index=True)
                for number, own in zip(distinct, np.split(positions, starts[1:]), strict=True):
                    removed[int(number)] |= BitMap64(array.array("Q", own.tobytes()))
            if add is not None:
                yield add

    return Staged(list(write(files, additions())), removed)


def finish(
    files: TableFiles,
    live: Iterable[DataFile],
    staged: Sequence[Staged],
    commit: Commit,
    tasks: Tasks,
) -> FileChanges:
    """Take the removed rows out of the files that were scanned. `files` has the new layout."""
    added = FileChanges([file for each in staged for file in each.added])
    if commit.replace or not commit.previous:
        return FileChanges(added.added, list(live))
    names = rescued_names(commit.previous.layout, commit.layout)
    removed: dict[int, BitMap64] = defaultdict(BitMap64)
    for each in staged:
        for number, positions in each.removed.items():
            removed[number] |= positions
    every_file = files.outdated or names is not None
    if not (removed or every_file):
        return added
    touched = [(f, removed[n]) for n, f in scan.numbered(live) if n in removed or every_file]
    shares = packed(touched, lambda each: each[0].size, TASK_BYTES)
    remove = partial(_remove, files, names, erases=commit.erases)
    # Starting tasks takes longer than writing a few deletes.
    is_light = (
        len(touched) <= 64 and sum(len(at) for f, at in touched if len(at) < f.rows) < 1 << 21
    )
    if is_light and not (every_file or files.copy_on_write or commit.erases):
        return FileChanges.joined([added, remove(touched)])
    return FileChanges.joined([added, *tasks.each(shares, remove)])


def write(
    files: TableFiles, batches: Iterable[pa.RecordBatch], most_rows: int | None = None
) -> Iterator[Any]:
    """Write rows that have the table's names. Columns that they lack are NULL."""
    held, size = [], 0
    for batch in filter(len, batches):
        names = set(batch.schema.names)
        columns = [
            batch[field.name].cast(field.type)
            if field.name in names
            else pa.nulls(len(batch), field.type)
            for field in files.schema
        ]
        held.append(pa.record_batch(columns, files.schema))
        if (size := size + held[-1].nbytes) >= files.target_bytes:
            yield from _write_pieces(files, pa.Table.from_batches(held), most_rows)
            held, size = [], 0
    if held:
        yield from _write_pieces(files, pa.Table.from_batches(held), most_rows)


def rewrite(files: TableFiles, group: Sequence[DataFile]) -> FileChanges:
    """Replace files by new ones with their live rows."""
    rows = (columns for file in group for _, columns in scan.read(files, file, files.schema.names))
    return FileChanges(list(write(files, map(pa.record_batch, rows))), list(group))


def rescued_names(old: Layout, new: Layout) -> _Names:
    """The new name of each column that stays. None unless any was renamed or dropped."""
    names = {field.attnum: field.name for field in new.fields}
    kept = {field.name: names[field.attnum] for field in old.fields if field.attnum in names}
    return None if all(kept.get(field.name) == field.name for field in old.fields) else kept


def _piece_rows(files: TableFiles, file: DataFile, removed: BitMap64) -> int | None:
    """A hot file that loses rows in few places is cut up, so that later commits write less."""
    if (pieces := min(file.size // (2 * PIECE_BYTES), _PIECES)) < 2 or not files.is_hot(file):
        return None
    rows = -(-file.rows // pieces)
    touched = np.unique(np.frombuffer(removed.to_array(), np.int64) // rows)
    return rows if 0 < len(touched) <= pieces // 2 else None


def _write_pieces(files: TableFiles, rows: pa.Table, most_rows: int | None) -> Iterator[Any]:
    for start in range(0, len(rows), most_rows or len(rows)):
        yield from _write_partitions(files, rows.slice(start, most_rows))


def _write_partitions(files: TableFiles, rows: pa.Table) -> Iterator[Any]:
    """One file at a time, however many partitions the rows have."""
    if not (values := files.partition_values(rows)):
        yield files.write_file(rows, [])
        return
    fields = [str(index) for index in range(len(values))]
    numbered = pa.table([*values, np.arange(len(rows))], [*fields, "row"])
    groups = numbered.group_by(fields, use_threads=False).aggregate([("row", "list")])
    # Taking rows from a table joins its batches, so this does that only once.
    rows, start = rows.take(groups["row_list"].combine_chunks().flatten()), 0
    for index, members in enumerate(groups["row_list"]):
        partition = [groups[field][index] for field in fields]
        yield files.write_file(rows.slice(start, len(members)), partition)
        start += len(members)


def _remove(
    files: TableFiles, names: _Names, touched: Sequence[tuple[DataFile, BitMap64]], *, erases: bool
) -> FileChanges:
    """Where it `erases`, the rows at some of these positions may be deleted already."""
    changes = FileChanges()
    for file, positions in touched:
        left = file.rows - len(positions)
        if not left or (not erases and left <= file.deleted and left == len(files.deleted(file))):
            changes.removed.append(file)
        elif (
            files.outdated
            or (positions and (files.copy_on_write or erases))
            or _has_rescued(files, file, names)
        ):
            remaining = _remaining(files, file, positions, names)
            changes.added += write(files, remaining, _piece_rows(files, file, positions))
            changes.removed.append(file)
        elif positions:
            changes.deletes.append((file, files.write_deletes(file, positions)))
    return changes


def _has_rescued(files: TableFiles, file: DataFile, names: _Names) -> bool:
    """Whether a file has rescued values, whose keys may be the old names."""
    batches = () if names is None else scan.read(files, file, [RESCUED])
    return any(columns[RESCUED].null_count < len(at) for at, columns in batches)


def _remaining(
    files: TableFiles, file: DataFile, removed: BitMap64, names: _Names
) -> Iterator[pa.RecordBatch]:
    gone = np.frombuffer(removed.to_array(), np.int64)
    for at, columns in scan.read(files, file, files.schema.names):
        if names is not None and (rescued := columns[RESCUED]).null_count < len(at):
            maps = (
                [(names[k], v) for k, v in row or () if k in names] for row in rescued.to_pylist()
            )
            columns[RESCUED] = pa.array([pairs or None for pairs in maps], rescued.type)
        near = gone[slice(*gone.searchsorted([at[0], at[-1] + 1]))]
        yield pa.record_batch(columns).filter(~np.isin(at, near))
