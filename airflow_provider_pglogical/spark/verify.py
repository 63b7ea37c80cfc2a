"""Compare a sink with fresh snapshots of the source, at one position per table."""

import logging
from dataclasses import replace
from functools import partial

from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.replay import whole_table
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import Comparison, VerifyJob, VerifyReport
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.options import layout_of
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.sinks.interface import SinkWriter
from airflow_provider_pglogical.sinks.lake import frames
from airflow_provider_pglogical.spark import comparison, counterparts, exchange, session
from airflow_provider_pglogical.spark.apply import Apply
from airflow_provider_pglogical.spark.each_table import each_table
from airflow_provider_pglogical.spark.edit import Edit
from airflow_provider_pglogical.spark.replay import SparkReplay
from airflow_provider_pglogical.spark.stamped import stored

logger = logging.getLogger(__name__)


def run(
    spark: SparkSession, log: Log, job: VerifyJob, writer: SinkWriter, hash_key: str | None = None
) -> VerifyReport:
    report = VerifyReport(failures=Apply(spark, log, job.apply, writer, hash_key).run().failures)
    snapshots = {each.definition.name: each for each in job.snapshots}
    session.size_shuffles(spark, max(each.size for each in job.snapshots))

    def verify(name: str) -> Comparison:
        return _verify(spark, log, job, writer, snapshots[name], hash_key)

    for name, outcome in each_table(snapshots.keys() - report.failures.keys(), verify).items():
        if isinstance(outcome, Exception):
            report.failures[name] = failure(outcome)
        else:
            report.tables[name] = outcome
    return report


def _verify(
    spark: SparkSession,
    log: Log,
    job: VerifyJob,
    writer: SinkWriter,
    snapshot: Base,
    hash_key: str | None,
) -> Comparison:
    name = snapshot.definition.name
    mode = mode_of(job.apply.sink)
    wanted = partial(layout_of, job.apply.sink, job.apply.selection, hash_key=hash_key)
    with writer.reading(wanted(snapshot.definition).target) as (mark, rows):
        table_log = table_logs(log).get(name)
        if (
            not table_log
            or not table_log.is_whole
            or table_log.settled > snapshot.snapshot_position
            or table_log.span(snapshot.position, mark.position).leaf_events
            or mark.layout
            != mode.carried(wanted(table_log.definition), mark.layout, table_log.definition)
            or mode.complete_until(table_log, mark) < snapshot.position
        ):
            raise TransientError(
                "It was altered during the comparison, or waits for a base. Retry."
            )
        # If another run has moved the sink past the snapshot, the snapshot follows it by the log.
        position = max(mark.position, snapshot.position)
        layout = _source_part(mark.layout, table_log.definition)
        replay = SparkReplay(
            spark, Decoder(log.store, table_log.definition, layout, hash_key=hash_key)
        )
        edit = replay.table(snapshot, table_log.span(snapshot.position, position))
        if layout != mark.layout:
            live = stored.live(stored.as_records(rows, mark.layout), mark.layout)
            rows = frames.present(live, stored.schema_of(layout))
        source = _rows(edit)
        found = comparison.compare(source, _comparable(rows, source, table_log), layout, position)
        if not found.equal and table_log.definition.unique_columns:
            source = _as_inserted(replay, table_log, source, position)
            found = comparison.compare(
                source, _comparable(rows, source, table_log), layout, position
            )
    if found.equal:
        return found
    return replace(found, log_differs=_log_differs(replay, table_log, source, position))


def _log_differs(
    replay: SparkReplay, table_log: TableLog, source: DataFrame, position: Position
) -> bool | None:
    """Whether a repair would write other rows than the source's. None if that cannot be told."""
    try:
        if (logged := _logged(replay, table_log, position)) is None:
            return None
        logged = _comparable(logged, source, table_log)
        return not comparison.are_equal(source, logged, replay.decoder.layout)
    except Exception as error:  # which must not hide the difference that was found
        logger.warning("%s cannot be read from the log: %s", table_log.name, failure(error).message)
        return None


def _comparable(rows: DataFrame, source: DataFrame, table_log: TableLog) -> DataFrame:
    """An append-only table may also have rows that the source no longer has."""
    if table_log.definition.append_only:
        return counterparts.having(rows, source, [source.columns])
    return rows


def _as_inserted(
    replay: SparkReplay, table_log: TableLog, source: DataFrame, position: Position
) -> DataFrame:
    """An append-only table gets no updates, so the log says what each of its keys should have."""
    unique = table_log.definition.unique_columns
    key = [field.name for field in replay.decoder.layout.fields if field.attnum in unique]
    if len(key) < len(unique) or (logged := _logged(replay, table_log, position)) is None:
        return source
    rounds = [source.columns, key]
    unknown = counterparts.lacking(source, logged, rounds)
    return counterparts.having(logged, source, rounds).unionByName(unknown)


def _logged(replay: SparkReplay, table_log: TableLog, position: Position) -> DataFrame | None:
    """The table as the log has it at this position, if it still does."""
    if not table_log.base or table_log.base.position > position:
        return None
    first, *others = whole_table(table_log, position)
    return _rows(exchange.with_layers(replay, replay.table(*first), (), others))


def _rows(whole_table: Edit) -> DataFrame:
    assert whole_table.add is not None
    return frames.present(whole_table.add, whole_table.record_schema)


def _source_part(layout: Layout, definition: Definition) -> Layout:
    """Without stamps, and without the columns that the source has dropped."""
    fields = tuple(field for field in layout.fields if field.attnum in definition.by_attnum)
    return replace(layout, fields=fields, key=layout.source_key)
