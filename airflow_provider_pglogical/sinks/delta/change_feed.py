"""The change data feed: files with the rows that a commit deletes and inserts.

Without them, readers would take every row of a rewritten file for deleted and inserted again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.sinks.delta.files import DeltaFiles, data_file
from airflow_provider_pglogical.sinks.delta.log import Action, Fields
from airflow_provider_pglogical.sinks.lake import edits, scan
from airflow_provider_pglogical.sinks.lake.files import TASK_BYTES, DataFile

FOLDER, _TYPE = "_change_data", "_change_type"
_Source = tuple[DataFile, BitMap64 | None]  # an old file and its deleted rows, or a new file


def write(
    files: DeltaFiles, live: Sequence[DataFile], staged: Sequence[edits.Staged], tasks: Tasks
) -> list[Action]:
    removed: dict[int, BitMap64] = defaultdict(BitMap64)
    for each in staged:
        for number, positions in each.removed.items():
            removed[number] |= positions
    if not removed:  # readers then go by the added files
        return []
    sources: list[_Source] = [(f, removed[n]) for n, f in scan.numbered(live) if n in removed]
    sources += [(data_file(files.store, add), None) for each in staged for add in each.added]
    shares = packed(sources, lambda source: source[0].size, TASK_BYTES)
    kept = ("path", "partitionValues", "size")
    return [
        ("cdc", {key: file[key] for key in kept} | {"dataChange": False})
        for share in tasks.each(shares, partial(_write, files))
        for file in share
    ]


def _write(files: DeltaFiles, sources: Sequence[_Source]) -> list[Fields]:
    schema = files.schema.append(pa.field(_TYPE, pa.string()))
    feed = replace(files, schema=schema, described=(), tag=f"{FOLDER}/{files.tag}")
    return list(edits.write(feed, (rows for each in sources for rows in _changed(files, *each))))


def _changed(files: DeltaFiles, file: DataFile, gone: BitMap64 | None) -> Iterator[pa.RecordBatch]:
    positions = np.frombuffer((gone or BitMap64()).to_array(), np.int64)
    for at, columns in scan.read(files, file, files.schema.names):
        kind = pa.repeat("insert" if gone is None else "delete", len(at))
        rows = pa.record_batch(columns | {_TYPE: kind})
        yield rows if gone is None else rows.filter(np.isin(at, positions))
