"""The job that applies each window as it arrives in the log, until its task ends it."""

import contextlib
import importlib
import time
from collections.abc import Iterator
from dataclasses import replace

from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.plan import instructions, taken_out
from airflow_provider_pglogical.plan.instructions import Instructions, JobFolder
from airflow_provider_pglogical.plan.job_specs import ApplyReport, ContinuousJob, Secrets
from airflow_provider_pglogical.sinks.interface import SinkWriter
from airflow_provider_pglogical.spark.apply import Apply
from airflow_provider_pglogical.spark.writers import open_writer
from airflow_provider_pglogical.waiting import wait_until

RETRY_SECONDS = 30  # for a table that has failed, or that another job is writing
_WARM_SECONDS = 40  # Spark ends a Python worker that has idled for a minute
_WARM_WORKERS = 2
_POLLS_PER_INTERVAL = 20  # of the head, while windows are arriving


class ContinuousApply:
    """One continuous job on one sink. Each batch is an `Apply` up to the log's head."""

    def __init__(self, tasks: Tasks, folder: JobFolder, job: ContinuousJob, secrets: Secrets):
        self._tasks, self._folder, self._log = tasks, folder, folder.log
        self._interval, self._first_secrets = job.interval_seconds, secrets
        self._report = ApplyReport()
        self._opened = contextlib.ExitStack()
        self._open_for: object = None  # what the writer was opened for
        self._made_for: object = None  # what `_batch` was made for, beside that
        self._taken_out: object = None  # of the head whose taken-out tables have been applied
        self._retry_at: float | None = None
        self._warm_at = 0.0

    def run(self) -> ApplyReport:
        self._keep_warm()
        self._folder.say_ready()
        wait_until(lambda: bool(self._folder.instructions()), instructions.TERM.total_seconds())
        with self._opened:
            for told, head in self._batches():
                self._apply(told, head)
        return self._report

    def _batches(self) -> Iterator[tuple[Instructions, Manifest]]:
        """Wait for each reason to apply: a new window or declaration, a retry, or the end."""
        told, told_at = self._folder.instructions(), time.monotonic()
        applied, began_at = None, 0.0
        while told and not told.is_last:
            head, now = self._log.head(), time.monotonic()
            wanted = head.number, told.job.sink, told.job.selection
            if wanted != applied or (self._retry_at and self._retry_at <= now):
                applied, began_at = wanted, now
                yield told, head
                self._warm_at = time.monotonic()
            else:
                self._keep_warm()
                is_busy = now - began_at < 2 * self._interval
                time.sleep(self._interval / (_POLLS_PER_INTERVAL if is_busy else 1))
            if time.monotonic() - told_at >= self._interval:
                told, told_at = self._folder.instructions(), time.monotonic()
        if told:
            yield told, self._log.head()

    def _apply(self, told: Instructions, head: Manifest) -> None:
        job, secrets = told.job, self._first_secrets.renewed(told.secrets)
        end = job.end if told.is_last else head.end
        if (wanted := (job.sink, secrets)) != self._open_for:
            self._open(job.sink, secrets)
            self._open_for = wanted
        if (job.selection, job.tables) != self._made_for:
            self._made_for = job.selection, job.tables
            self._batch = Apply(self._tasks, self._log, job, self._writer, secrets.hash_key)
        is_last_try = told.is_last and job.tables is None
        if self._retry_at and (is_last_try or self._retry_at <= time.monotonic()):
            self._report.failures, self._retry_at = {}, None
        is_done = True
        if head.taken_out != self._taken_out:
            for last in taken_out.last_jobs(self._log, replace(job, end=end)):
                apply = Apply(self._tasks, self._log, last, self._writer, secrets.hash_key)
                is_done &= apply.run_batch(last.end, self._report)
        is_done &= self._batch.run_batch(end, self._report)
        if self._report.failures or not is_done:
            self._retry_at = self._retry_at or time.monotonic() + RETRY_SECONDS
        self._taken_out = None if self._retry_at else head.taken_out

    def _open(self, sink: Sink, secrets: Secrets) -> None:
        """Replace the writer, since the sink is declared otherwise or has newer secrets."""
        self._opened.close()
        self._log.store.renew(secrets.storage)
        writer = open_writer(self._tasks, self._log, sink, secrets)
        self._writer: SinkWriter = self._opened.enter_context(writer)
        self._made_for = None

    def _keep_warm(self) -> None:
        """Have Python workers running, with the kernel imported, before a window needs them."""
        if not self._warm_at or time.monotonic() - self._warm_at > _WARM_SECONDS:
            modules = ["airflow_provider_pglogical.spark.writing"] * _WARM_WORKERS
            self._tasks.each(modules, lambda name: importlib.import_module(name) and None)
            self._warm_at = time.monotonic()
