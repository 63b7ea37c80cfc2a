"""Compact lake tables, expire their old snapshots, and mend the files of earlier releases."""

from datetime import UTC, datetime

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import receipts
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.receipts import Compaction
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import CompactJob, Failure
from airflow_provider_pglogical.sinks.interface import SinkWriter
from airflow_provider_pglogical.spark.each_table import each_table
from airflow_provider_pglogical.spark.versions import Versions


def run(log: Log, job: CompactJob, writer: SinkWriter) -> dict[str, Failure]:
    receipt = receipts.read(log, job.sink)
    marks, mended = receipt.watermarks, {n for n, last in receipt.compacted.items() if last.mended}

    versions = Versions(log, job.sink, writer)
    named = versions.named()

    def compact(name: str) -> None:
        target = marks[name].layout.table if name in marks else name
        if named is None:
            raise TransientError(f"{versions.target} cannot be read, and says what to keep. Retry.")
        writer.compact(target, named.get(target))

    def maintain(name: str) -> None:
        if marks[name].has_old_files and name not in mended:
            writer.mend(marks[name].layout.target, {})
        if not job.only_mends:
            compact(name)

    with writer.at_a_glance():
        outcomes = each_table(job.tables, maintain)
    versions.publish(compacted=job.tables)
    before, named = named or {}, versions.named()
    if versions.target and not job.only_mends:
        # What the last set kept can expire now.
        freed = {target for target in before if named and before[target] != named.get(target)}
        again = [n for n in job.tables if not outcomes[n] and marks[n].layout.table in freed]
        with writer.at_a_glance():
            outcomes |= each_table([*again, versions.target], compact)
    now = datetime.now(UTC)
    done = {n: Compaction(marks[n].commit, now, mended=True) for n in job.tables if not outcomes[n]}
    receipts.record(log, job.sink, compacted=done)
    return {name: failure(error) for name, error in outcomes.items() if error}
