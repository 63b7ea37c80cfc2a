"""Compact lake tables, expire their old snapshots, and mend the files of earlier releases."""

from datetime import UTC, datetime

from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.receipts import Compaction
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import CompactJob, Failure
from airflow_provider_pglogical.sinks.interface import SinkWriter
from airflow_provider_pglogical.spark.each_table import each_table


def run(log: Log, job: CompactJob, writer: SinkWriter) -> dict[str, Failure]:
    receipt = receipts.read(log, job.sink)
    marks, mended = receipt.watermarks, {n for n, last in receipt.compacted.items() if last.mended}

    def maintain(name: str) -> None:
        if marks[name].has_old_files and name not in mended:
            writer.mend(marks[name].layout.target)
        if not job.only_mends:
            writer.compact(marks[name].layout.target)

    outcomes = each_table(job.tables, maintain)
    now = datetime.now(UTC)
    done = {n: Compaction(marks[n].commit, now, mended=True) for n in outcomes if not outcomes[n]}
    receipts.record(log, job.sink, compacted=done)
    return {name: failure(error) for name, error in outcomes.items() if error}
