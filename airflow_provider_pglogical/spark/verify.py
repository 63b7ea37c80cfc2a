"""Compare a sink with fresh snapshots of the source, at one position per table."""

import logging
from dataclasses import replace

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.kernel.comparison import Compare, hidden_rows
from airflow_provider_pglogical.kernel.decoder import Decoder
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Base
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.replay import Replay, whole_table
from airflow_provider_pglogical.log.table_log import table_logs
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import Comparison, VerifyJob, VerifyReport
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.options import layout_of
from airflow_provider_pglogical.sinks.interface import SinkWriter
from airflow_provider_pglogical.spark.apply import Apply
from airflow_provider_pglogical.spark.each_table import each_table

logger = logging.getLogger(__name__)


def run(
    tasks: Tasks, log: Log, job: VerifyJob, writer: SinkWriter, hash_key: str | None = None
) -> VerifyReport:
    report = VerifyReport(failures=Apply(tasks, log, job.apply, writer, hash_key).run().failures)
    snapshots = {each.definition.name: each for each in job.snapshots}

    def verify(name: str) -> Comparison:
        return _verify(tasks, log, job, writer, snapshots[name], hash_key)

    with writer.at_a_glance():
        outcomes = each_table(snapshots.keys() - report.failures.keys(), verify)
    for name, outcome in outcomes.items():
        if isinstance(outcome, Exception):
            report.failures[name] = failure(outcome)
        else:
            report.tables[name] = outcome
    return report


def _verify(
    tasks: Tasks, log: Log, job: VerifyJob, writer: SinkWriter, snapshot: Base, hash_key: str | None
) -> Comparison:
    name, mode = snapshot.definition.name, mode_of(job.apply.sink)

    def wanted(definition: Definition) -> Layout:
        return layout_of(job.apply.sink, job.apply.selection, definition, hash_key)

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
        position, definition = max(mark.position, snapshot.position), table_log.definition
        decoder = Decoder(log.store, definition, _source_part(mark.layout, definition), hash_key)
        source = Replay(snapshot, table_log.span(snapshot.position, position))
        compare = Compare(decoder, mark.layout, position, source)
        hidden = hidden_rows(rows, [field.name for field in mark.layout.fields], tasks)
        found = compare.run(rows, tasks)
        if found.equal or not table_log.base or table_log.base.position > position:
            return replace(found, hidden=hidden)
        try:  # to tell whether a repair would write other rows than the source's
            found = compare.run(rows, tasks, whole_table(table_log, position))
        except Exception as error:  # which must not hide the difference that was found
            logger.warning("%s cannot be read from the log: %s", name, failure(error).message)
        return replace(found, log_differs=None if found.equal else found.log_differs, hidden=hidden)


def _source_part(layout: Layout, definition: Definition) -> Layout:
    """Without `_cdc_*` columns, and without those that the source has dropped."""
    fields = tuple(field for field in layout.fields if field.attnum in definition.by_attnum)
    return replace(layout, fields=fields, key=layout.source_key)
