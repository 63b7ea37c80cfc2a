"""Carry out an edit of any size over many tasks. Its keys meet the files in a Spark join."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel.lake_types import arrow_type
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.protocol.arrays import Ints
from airflow_provider_pglogical.sinks.iceberg.arrow import evolution, mending
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import DataFiles, LiveFile
from airflow_provider_pglogical.sinks.iceberg.arrow.draft import Draft, RowFiles
from airflow_provider_pglogical.sinks.iceberg.arrow.manifests import FileChanges
from airflow_provider_pglogical.sinks.iceberg.errors import UnsupportedError
from airflow_provider_pglogical.sinks.interface import Write
from airflow_provider_pglogical.sinks.lake import frames
from airflow_provider_pglogical.spark import executors

_FILE, _POSITION = "_cdc_file", "_cdc_place"
_TASK_BYTES = 64 << 20  # of files, compressed


def changes(spark: SparkSession, draft: Draft, write: Write) -> FileChanges:
    """Have executors write the files of an edit."""
    edit, rows = write.edit, draft.rows
    deletes = not edit.replace and (edit.remove is not None or rows.rescued_names is not None)
    parts = _delete(spark, draft, write) if deletes else []
    schema = edit.record_schema
    theirs = {} if edit.replace else _their_columns(rows.files, write.layout)
    if schema.unchanged or (edit.remove is not None and (theirs or not schema.keys)):
        files = within(draft, write.layout, edit.key_bounds)
        stored = partial(read, spark, rows.files, files, write.layout, theirs=theirs)
        added = frames.rows_to_add(spark, write, stored)
        parts += executors.consume(added, rows.add)
    elif edit.add is not None:
        parts += executors.consume(
            edit.add,
            lambda batches: rows.add(frames.present_batch(each, schema) for each in batches),
        )
    return FileChanges.joined(parts)


def compaction(spark: SparkSession, draft: Draft) -> FileChanges:
    """Have executors rewrite each partition's files that are small, or have deleted rows."""
    rows, partitions = draft.rows, defaultdict(list)
    small = rows.files.target_bytes // 16  # rows take several times less room on disk
    for file in draft.live_files:
        if file.data.file_size_in_bytes < small or _mostly_worn(file):
            partitions[file.data.spec_id, repr(file.data.partition)].append(file)
    groups = [
        group
        for files in partitions.values()
        for group in executors.packed(files, _size, _TASK_BYTES)
        if len(group) > 1 or group[0].deletes
    ]
    tasks = executors.packed(groups, lambda group: sum(map(_size, group)), _TASK_BYTES)
    return FileChanges.joined(
        executors.each(spark, tasks, lambda task: FileChanges.joined(map(rows.rewrite, task)))
    )


def mended(spark: SparkSession, draft: Draft) -> FileChanges:
    """Have executors rewrite the faulty files of earlier releases."""
    rows, bucketed = draft.rows, mending.decimal_buckets(draft.metadata)

    def mend(files: list[LiveFile]) -> FileChanges:
        faulty = (file for file in files if mending.is_faulty(rows.files, bucketed, file))
        return FileChanges.joined(rows.rewrite([file]) for file in faulty)

    tasks = executors.packed(filter(mending.may_be_faulty, draft.live_files), _size, _TASK_BYTES)
    return FileChanges.joined(executors.each(spark, tasks, mend))


def merge_deletes(spark: SparkSession, draft: Draft, rewritten: FileChanges) -> FileChanges:
    """Give each file that stays, and has several delete files, one in their place."""
    files, gone = draft.rows.files, set(rewritten.removed)
    worn = [file for file in draft.live_files if len(file.deletes) > 1 and file.data not in gone]

    def merge(file: LiveFile) -> FileChanges:
        return FileChanges([files.write_deletes(file.data, np.flatnonzero(~files.alive(file)))])

    merged = FileChanges.joined(executors.each(spark, worn, merge, tasks=8))
    replaced = gone | {file.data for file in worn}
    shared = {each for f in draft.live_files if f.data not in replaced for each in f.deletes}
    merged.removed = list({each for file in worn for each in file.deletes} - shared)
    return merged


def read(
    spark: SparkSession,
    source: DataFiles | RowFiles,
    files: Sequence[LiveFile],
    layout: Layout,
    names: Sequence[str] | None = None,
    first_keys: pa.Array | None = None,
    theirs: Mapping[str, str] = {},
) -> DataFrame:
    """These files' live rows. With `names`, only those columns, beside each row's place."""
    types = frames.column_types(layout) | {**theirs}
    chosen = list(names or types)
    kinds = [types[name] for name in chosen] + (["bigint", "bigint"] if names else [])
    labels = [f"c{index}" for index in range(len(kinds))]

    def batches(task: list[tuple[int, LiveFile]]) -> Iterator[pa.RecordBatch]:
        for number, file in task:
            for positions, batch in source.read(file, chosen):
                place = [np.full(len(batch), number), positions] if names else []
                columns = (batch[name].cast(arrow_type(types[name])) for name in chosen)
                rows = pa.record_batch([*columns, *place], labels)
                if first_keys is not None:
                    rows = rows.filter(pc.is_in(batch[layout.key_fields[0].name], first_keys))
                yield rows

    tasks = executors.packed(list(enumerate(files)), lambda each: _size(each[1]), _TASK_BYTES)
    schema = ", ".join(f"{label} {kind}" for label, kind in zip(labels, kinds, strict=True))
    frame = executors.produce(spark, tasks, batches, schema)
    return frame.toDF(*chosen, *((_FILE, _POSITION) if names else ()))


def within(draft: Draft, layout: Layout, bounds: tuple[int, int] | None) -> list[LiveFile]:
    """The files that may hold a key whose first column lies within these bounds."""
    if bounds is None:
        return draft.live_files
    key = draft.rows.files.fields[layout.key_fields[0].name]
    return [file for file in draft.live_files if file.may_hold(key, bounds)]


def _delete(spark: SparkSession, draft: Draft, write: Write) -> list[FileChanges]:
    rows, layout = draft.rows, write.layout
    every_file = rows.rescued_names is not None
    if not (
        files := draft.live_files if every_file else within(draft, layout, write.edit.key_bounds)
    ):
        return []
    # A position that no row has makes a task visit its file.
    places = spark.range(len(files) if every_file else 0).select(
        F.col("id").alias(_FILE), F.lit(-1)
    )
    if write.edit.remove is not None:
        names = [field.name for field in layout.key_fields] or frames.column_names(layout)
        stored = read(spark, rows, files, layout, names).alias("t")
        removed, condition = frames.removal(write.edit)
        places = (
            stored.join(removed, F.expr(condition), "left_semi")
            .select(_FILE, _POSITION)
            .union(places)
        )

    def delete(batches: Iterable[pa.RecordBatch]) -> FileChanges:
        by_file: dict[int, list[Ints]] = defaultdict(list)
        for batch in batches:
            numbers, positions = (column.to_numpy() for column in batch.columns)
            for number in np.unique(numbers):
                by_file[number].append(positions[(numbers == number) & (positions >= 0)])
        return FileChanges.joined(
            rows.delete(files[n], np.concatenate(at)) for n, at in by_file.items()
        )

    tasks = len(executors.packed(files, _size, _TASK_BYTES))
    return executors.consume(places.repartition(tasks, _FILE), delete)


def _their_columns(files: DataFiles, layout: Layout) -> dict[str, str]:
    """The types of the columns that someone else has added to the table."""
    types = {}
    for name in files.fields.keys() - frames.column_types(layout).keys():
        kind = files.fields[name].field_type
        if not (kind.is_primitive and (spelling := evolution.lake_type(kind))):
            raise UnsupportedError(f"someone has added a column of type {kind}")
        types[name] = spelling
    return types


def _mostly_worn(file: LiveFile) -> bool:
    """As Iceberg's own compaction has it: three in ten of the file's rows are deleted."""
    return 10 * sum(each.record_count for each in file.deletes) >= 3 * file.data.record_count


def _size(file: LiveFile) -> int:
    return file.data.file_size_in_bytes
