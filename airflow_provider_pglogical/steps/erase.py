"""Erase some rows, with all their versions, from the log and from every sink.

1. `erasure.finding` learns which keys the rows had and when, and that the source has none of them.
2. The erasure is recorded. From then on every job removes the rows from a table before it does
   anything else there, and `resume` finishes what a kill has left.
3. The log's files that hold the rows are written again. A job that needs those must wait.
4. A job on each sink removes the rows, and then the tables' earlier versions.
5. The record loses its clear keys, and gets its receipt.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.validation import require
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.kernel.erasure.sieve import Sieve
from airflow_provider_pglogical.log import erasures
from airflow_provider_pglogical.log.erasures import Erasure, ErasureReceipt, Subject
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.plan.failures import failure, raise_failures
from airflow_provider_pglogical.plan.job_specs import EraseJob, Failure
from airflow_provider_pglogical.postgres.connection import Connection, try_lock
from airflow_provider_pglogical.steps.erasure import log_files, receipt
from airflow_provider_pglogical.steps.erasure.finding import Finding, Hunt
from airflow_provider_pglogical.steps.erasure.subjects import SinkTables
from airflow_provider_pglogical.waiting import wait_until

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 120


def erase(
    bound: BoundPipeline, columns: Mapping[str, str], values: Iterable[object], *, dry_run: bool
) -> ErasureReceipt:
    """Erase the rows that have had any of these values in each table's column."""
    texts, log, began_at = _texts(values), bound.log, datetime.now(UTC)
    bound.obey_newest_declaration()
    with bound.source.connect() as connection:
        _wait_for(connection, log, "Another task is rewriting the log", "rewrite")
        if not dry_run and not erasures.index(log).is_finished:
            _warn(_carry_out(bound, connection)[1])
        finding = Finding(bound, connection, columns, texts)
        if not dry_run:
            _keep_snapshots_out(connection, log, [each.subject for each in finding.hunts])
        finding.run()
        planned = receipt.of(bound, finding, columns)
        if dry_run:
            return planned
        is_partial = bool(planned.untraced and log.floor())
        subjects = tuple(_to_record(each, is_partial=is_partial) for each in finding.hunts)
        erasures.begin(log, Erasure(subjects, planned, began_at))
        done, failures = _carry_out(bound, connection)
    raise_failures(failures)
    return done


def resume(bound: BoundPipeline) -> None:
    """Finish an erasure whose task has died, if there is one."""
    log = bound.log
    with bound.source.connect() as connection:
        if try_lock(connection, "rewrite", log.identity.id) and not erasures.index(log).is_finished:
            _warn(_carry_out(bound, connection)[1])


def _texts(values: Iterable[object]) -> list[str]:
    listed = list(values)
    require(listed, "There is no value to erase. Give at least one.")
    for number, value in enumerate(listed, 1):
        require(
            value is not None and str(value).strip() and not isinstance(value, list | tuple | dict),
            f"Value {number} of {len(listed)} is empty, or is several. Give each by itself.",
        )
    return [f"\\x{each.hex()}" if isinstance(each, bytes) else str(each) for each in listed]


def _to_record(hunt: Hunt, *, is_partial: bool) -> Subject:
    """`is_partial` says that the versions which had some value may all have been forgotten."""
    subject, traces = hunt.subject, (trace for each in hunt.traces.values() for trace in each)
    needed = {trace.value for trace in traces if trace.key is None and trace.value is not None}
    sweeps = is_partial and not (subject.keyed and subject.column in subject.key)
    return replace(subject, values=tuple(sorted(needed)), sweeps=sweeps)


def _carry_out(
    bound: BoundPipeline, connection: Connection
) -> tuple[ErasureReceipt, dict[str, Failure]]:
    """The last erasure, as far as it is not done. A sink that fails catches up by itself later."""
    log, hash_key = bound.log, bound.hash_key()
    index = erasures.index(log)
    erasure = erasures.read(log, index.count)
    logger.info("Erasure %d: removing its rows from the log and the sinks", index.count)
    if index.rewriting:
        _keep_snapshots_out(connection, log, erasure.subjects)
        names = {name for each in erasure.subjects for name in each.tables}
        log_files.delete_leftovers(log, names, index.rewriting, erasure.began_at)
        log_files.LogFiles(log).rewrite([Sieve(each, hash_key) for each in erasure.subjects])
        erasures.end_rewriting(log)
    failures, sinks = dict[str, Failure](), SinkTables(bound)
    for sink in bound.pipeline.sinks:
        try:
            if targets := sinks.targets(sink.name, list(index.latest)):
                own = bound.run(EraseJob(sink, targets), dict[str, Failure], sink)
                failures |= {f"{target} in sink {sink.name}": e for target, e in own.items()}
        except PglogicalError as error:
            failures[f"sink {sink.name}"] = failure(error)
    left = [f"For now, {name}, until its next run or another erasure." for name in failures]
    beyond_reach = [*erasure.receipt.beyond_reach, *left]
    done = replace(erasure.receipt, beyond_reach=beyond_reach, finished_at=datetime.now(UTC))
    log.store.put(erasures.receipt_path(index.count), f"{receipt.text(done)}\n".encode())
    erasures.finish(log, replace(erasure, receipt=done), hash_key)
    return done, failures


def _keep_snapshots_out(connection: Connection, log: Log, subjects: Sequence[Subject]) -> None:
    """One that is under way may have read the rows, and counts on the log to name their end."""
    for name in (name for each in subjects for name in each.tables):
        _wait_for(connection, log, f"A snapshot of {name} is under way", "snapshot", name)


def _wait_for(connection: Connection, log: Log, obstacle: str, lock: str, *more: str) -> None:
    if not wait_until(lambda: try_lock(connection, lock, log.identity.id, *more), PATIENCE_SECONDS):
        raise TransientError(f"{obstacle}. Retry once it is done.")


def _warn(failures: Mapping[str, Failure]) -> None:
    for name, each in failures.items():
        logger.warning("%s still has rows that were erased: %s", name, each.message)
