"""Carry out the plans that depend on a sink's stored rows."""

import logging
from dataclasses import replace

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from airflow_provider_pglogical.kernel import stamping
from airflow_provider_pglogical.kernel.decoder import ChunkSlice, Decoder
from airflow_provider_pglogical.kernel.records import COPIES, TOMBSTONE, RecordSchema, value
from airflow_provider_pglogical.kernel.stamping import Stamping
from airflow_provider_pglogical.kernel.statistics import ChangeStatistics
from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.plan.modes import reshaping
from airflow_provider_pglogical.plan.plan import Plan
from airflow_provider_pglogical.sinks.interface import Commit, SinkWriter, lost_race
from airflow_provider_pglogical.spark import shuffle_fold
from airflow_provider_pglogical.spark.edit import Edit
from airflow_provider_pglogical.spark.replay import BROADCAST_KEYS
from airflow_provider_pglogical.spark.stamped import stored, survey
from airflow_provider_pglogical.spark.stamped.events import Events
from airflow_provider_pglogical.spark.stamped.folds import ADDED, REMOVED, Fold

logger = logging.getLogger(__name__)


def reshape(writer: SinkWriter, plan: Plan, commit: Commit, decoder: Decoder) -> None:
    new, old = commit.layout, plan.stored_layout
    if old is None:  # the writer alters the columns in place
        writer.write(commit.of(Edit(RecordSchema(new))))
        return
    with writer.reading(new.target) as (mark, rows):
        require_unchanged(mark, commit)
        rows = stored.reshaped(stored.as_records(rows, old), old, new, decoder)
        columns = decoder.definition.by_attnum
        added = [columns[f.attnum] for f in new.source_fields if f.attnum not in old.attnums]
        filled = any(column.missing is not None for column in added)
        if cdc_columns.SYNCED_AT in new.attnums and (reshaping.converted(new, old) or filled):
            rows = rows.withColumn(value(cdc_columns.SYNCED_AT), synced_at(commit))
        writer.write(commit.of(Edit(stored.schema_of(new), rows, replace=True)))


def track(
    spark: SparkSession, writer: SinkWriter, plan: Plan, commit: Commit, decoder: Decoder
) -> tuple[Plan, ChangeStatistics]:
    """Return the plan with the watermark that it came to, and what it did."""
    span, layout = plan.span, commit.layout
    leaves = {
        ChunkSlice(
            chunk.extent, chunk.attnums or (), dialect, span.start.lsn, span.end.lsn
        ): chunk.leaf
        for chunk, dialect, _ in span.chunks
    }
    seen = survey.take(spark, decoder, list(leaves), plan)
    for part, error in seen.unreadable.items():
        logger.warning("%s lacks some changes, which cannot be read: %s", layout.target, error)
        del leaves[part]
    if seen.latest is not None:
        mark = replace(plan.watermark, latest=stamping.as_time(seen.latest))
        plan, commit = replace(plan, watermark=mark), replace(commit, watermark=mark)
    decoder = replace(decoder, stamping=Stamping(held=seen.held))
    events = Events(spark, decoder, stored.schema_of(decoder.layout), plan, leaves, seen)
    whole = bool(plan.removals or plan.stored_layout)
    first_keys = None if whole else seen.first_keys
    with writer.reading(layout.target, first_keys) as (mark, rows):
        require_unchanged(mark, commit)
        before = stored.as_records(rows, layout)
        needless = seen.counted.appends and bool(layout.key) and not (whole or plan.incomplete)
        narrowed = first_keys is not None and len(layout.source_key) == 1
        frame = events.frame(None if needless else stored.live(before, layout), narrowed=narrowed)
        result = _folded(frame, events, commit).persist()
        try:
            edit = _edit(result, stored.schema_of(layout), seen.counted)
            writer.write(commit.of(_whole_table(edit, before) if plan.stored_layout else edit))
        finally:
            result.unpersist()
    return plan, seen.counted


def _folded(frame: DataFrame, events: Events, commit: Commit) -> DataFrame:
    fold, layout = Fold(events.schema, events.in_order), commit.layout
    if cdc_columns.VALID_TO not in layout.attnums:
        return fold.last_states(frame, synced_at(commit))
    columns = {c.attnum: c.name for c in events.plan.table_log.definition.mirrored}
    own = [field.attnum for field in layout.source_fields]
    untracked = [n for n in own if columns.get(n) in commit.options.untracked_columns]
    return fold.versions(frame, untracked, [n for n in own if n not in columns])


def _edit(result: DataFrame, schema: RecordSchema, counted: ChangeStatistics) -> Edit:
    layout = schema.layout
    integer = layout.typed and layout.key and layout.key_fields[0].type in ("int", "bigint")
    key = F.col(schema.keys[0]) if integer else F.lit(0)
    ((added, removed, rewritten, low, high),) = result.agg(
        F.count_if(ADDED),
        F.count_if(REMOVED),
        F.count("*"),
        *(edge(F.when(F.col(REMOVED), key)) for edge in (F.min, F.max)),
    ).collect()
    counted.rewritten, remove = rewritten, result.where(REMOVED)
    if layout.key:
        remove = remove.select(*schema.keys)
    else:
        ends = (value(n) for n in layout.attnums & {cdc_columns.VALID_TO, cdc_columns.ENDED_BY})
        as_stored = {name: F.lit(None).cast(schema.types[name]) for name in ends}
        remove = shuffle_fold.net_copies(
            remove.withColumns(as_stored | {TOMBSTONE: F.lit(True)}), schema
        )
        remove = shuffle_fold.removed_copies(remove)
    return Edit(
        schema,
        result.where(ADDED).select(*schema.values) if added else None,
        remove if removed else None,
        key_bounds=(low, high) if integer and removed else None,
        few=removed <= BROADCAST_KEYS,
        statistics=counted,
    )


def _whole_table(edit: Edit, before: DataFrame) -> Edit:
    """The same edit, for a writer that cannot make it in place."""
    schema, rows = edit.record_schema, before
    if edit.remove is not None and schema.keys:
        rows = before.join(edit.remove, schema.keys, "left_anti")
    elif edit.remove is not None:
        removed = shuffle_fold.added_copies(edit.remove.select(*schema.values, COPIES))
        both = before.withColumn(TOMBSTONE, F.lit(False)).unionByName(
            removed.withColumn(TOMBSTONE, F.lit(True))
        )
        rows = shuffle_fold.added_copies(shuffle_fold.net_copies(both, schema))
    rows = rows.select(*schema.values)
    return Edit(schema, rows if edit.add is None else rows.unionByName(edit.add), replace=True)


def synced_at(commit: Commit) -> Column:
    assert commit.watermark.latest
    time = F.timestamp_micros(F.lit(stamping.microseconds(commit.watermark.latest)))
    return time if commit.layout.typed else F.concat(time.cast("string"), F.lit("+00"))


def require_unchanged(mark: Watermark, commit: Commit) -> None:
    if mark != commit.previous:
        raise lost_race(commit.layout.target)
