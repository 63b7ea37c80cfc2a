"""The jobs of an erasure: search a sink's tables, and remove the rows from them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from cryptography.fernet import Fernet

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.kernel.erasure import stored
from airflow_provider_pglogical.kernel.erasure.sieve import Sieve, Trace
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.kernel.work import Work
from airflow_provider_pglogical.log import erasures, receipts
from airflow_provider_pglogical.log.erasures import Subject
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.table_log import TableLog
from airflow_provider_pglogical.plan import erasure
from airflow_provider_pglogical.plan.failures import failure
from airflow_provider_pglogical.plan.job_specs import EraseJob, Failure, SearchJob, Secrets
from airflow_provider_pglogical.plan.plan import Action, owner
from airflow_provider_pglogical.sinks.interface import (
    Commit,
    EarlierVersions,
    LostRaceError,
    SinkWriter,
)
from airflow_provider_pglogical.spark import writing
from airflow_provider_pglogical.spark.each_table import each_table
from airflow_provider_pglogical.spark.versions import Versions

T = TypeVar("T")
_MAX_SETBACKS, _TRIES_AFTER_ERRORS = 20, 5


@dataclass(frozen=True)
class TableFindings:
    """What one of a sink's tables has of one subject."""

    subject: int  # its place in the job
    target: str
    traces: list[Trace]
    earlier: EarlierVersions
    is_searchable: bool


def seal(value: object, key: str) -> str:
    """Rows' values, in the form in which a job's files have them."""
    return Fernet(key).encrypt(serialization.dumps(value)).decode()


def unseal(kind: type[T], sealed: str, key: str) -> T:
    return serialization.loads(kind, Fernet(key).decrypt(sealed))


def search(tasks: Tasks, log: Log, job: SearchJob, writer: SinkWriter, secrets: Secrets) -> str:
    def findings(number: int, subject: Subject) -> Iterator[TableFindings]:
        for target in job.targets[number]:
            if not ((mark := _own_watermark(log, writer, target)) and mark.table in subject.tables):
                continue
            with writer.reading(target) as (mark, rows):
                sieve = Sieve(subject, secrets.hash_key)
                looking = stored.Search(sieve, mark, of_this_log=mark.log_id == log.identity.id)
                traces = stored.traces_in(looking, rows, tasks)
            earlier = writer.earlier_versions(target)
            yield TableFindings(number, target, traces, earlier, looking.is_possible)

    subjects = enumerate(unseal(list[Subject], job.subjects, secrets.job_key))
    with writer.at_a_glance():
        return seal([each for pair in subjects for each in findings(*pair)], secrets.job_key)


def run(
    tasks: Tasks, log: Log, job: EraseJob, writer: SinkWriter, hash_key: str | None
) -> dict[str, Failure]:
    """An apply job takes the same steps, but only in the tables that the pipeline still follows."""
    index, left, setbacks = erasures.index(log), set(job.targets), Counter[str]()
    failures: dict[str, Failure] = {}

    def begin(target: str) -> tuple[Commit, Work] | None:
        if isinstance(mark := found[target], Exception):
            raise mark
        plan = mark and erasure.removal(TableLog(log, head, floor, mark.table, None), mark, index)
        if not (mark and plan):
            return None
        if plan.action is Action.DROP_VERSIONS:
            writer.erase(mark)
        erases = plan.action is Action.ERASE
        commit = Commit(mark, plan.watermark, Table(mark.table), compacts=False, erases=erases)
        return commit, stored.Erase.of(plan, hash_key)

    while left:
        with writer.at_a_glance():
            found = each_table(left, partial(_own_watermark, log, writer))
        floor, head = log.segment(log.floor()), log.head()  # which no watermark is ahead of
        begun = each_table(left, begin)
        ready = {target: each for target, each in begun.items() if isinstance(each, tuple)}
        outcomes = begun | writing.write(tasks, writer, ready)
        errors = {target: each for target, each in outcomes.items() if isinstance(each, Exception)}
        by_table = writer.end_batch(list(errors.values()))
        marks = {target: commit.watermark for target, (commit, _) in ready.items()}
        errors |= {target: by_table[e.table] for target, e in marks.items() if e.table in by_table}
        receipts.record(log, job.sink, {e.table: e for t, e in marks.items() if t not in errors})
        setbacks.update(errors.keys())
        for target, error in errors.items():
            passes = isinstance(error, LostRaceError) or writer.recovers_from(target, error)
            # A continuous job may be at the same steps, and delete the files that these read.
            tries = _MAX_SETBACKS if passes else _TRIES_AFTER_ERRORS * failure(error).transient
            if setbacks[target] > tries:
                failures[target] = failure(error)
        left = {target for target in left if begun[target] and target not in failures}
    Versions(log, job.sink, writer).publish()
    return failures


def _own_watermark(log: Log, writer: SinkWriter, target: str) -> Watermark | None:
    mark = writer.watermark(target)
    return mark if mark and (mark.log_id == log.identity.id or mark.owner == owner(log)) else None
