"""Jobs for the changes that were captured of tables before they were taken out of the pipeline."""

from collections.abc import Iterator
from dataclasses import replace

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.log import declarations
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan.job_specs import ApplyJob


def last_jobs(log: Log, job: ApplyJob) -> Iterator[ApplyJob]:
    """The jobs to run before `job`, each with the last declaration that had its tables."""
    head = log.head()
    if not (head.taken_out and job.sink.keeps_past and job.tables is None):
        return
    left = {name: head.departed[name].definition.ancestors for name in head.taken_out}
    for earlier in declarations.newest_first(log):
        sink = next((each for each in earlier.sinks if each.name == job.sink.name), None)
        had = [
            name for name in left if earlier.selection.options(TableName.parse(name), left[name])
        ]
        if sink and (taken := [name for name in had if sink.takes(name, left[name])]):
            end = min(job.end, max(head.taken_out[name].position for name in taken))
            own = replace(job.sink, tables=sink.tables)
            yield ApplyJob(own, earlier.selection, min(job.start, end), end, tables=tuple(taken))
        left = {name: ancestors for name, ancestors in left.items() if name not in had}
