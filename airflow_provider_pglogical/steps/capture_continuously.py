"""Store a window each commit interval, and lend the slot to whichever task asks for it."""

import contextlib
import logging
import threading
import time
from collections import Counter
from datetime import datetime, timedelta

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.log.leases import RunLease
from airflow_provider_pglogical.postgres.connection import Connection, Database
from airflow_provider_pglogical.source.capture import Bounds, Capture
from airflow_provider_pglogical.source.capture_catalog import Following
from airflow_provider_pglogical.source.catalog_watch import CatalogWatch
from airflow_provider_pglogical.source.slot import SlotLock
from airflow_provider_pglogical.steps import setup
from airflow_provider_pglogical.steps.capture import Captured, changes_in, warnings
from airflow_provider_pglogical.waiting import wait_until
from airflow_provider_pglogical.wording import counted, duration

logger = logging.getLogger(__name__)

PATIENCE = timedelta(minutes=30)  # with a source or a store that keeps failing
REPORT_SECONDS = 60
CHECK_SECONDS = 5  # of the lease and the declaration; also the longest wait before another try
_POLL_SECONDS = 0.1  # for other tasks that want the slot


def capture_continuously(bound: BoundPipeline, run_at: datetime, stop: threading.Event) -> Captured:
    """Capture until `stop` is set, or a later run takes over."""
    with RunLease(bound.log, "capture", run_at) as lease:
        return _ContinuousCapture(bound, lease, stop).run()


class _ContinuousCapture:
    """One task's captures, over all its connections and all its turns at the slot."""

    def __init__(self, bound: BoundPipeline, lease: RunLease, stop: threading.Event) -> None:
        self._bound, self._lease, self._stop = bound, lease, stop
        self._interval = bound.pipeline.commit_interval.total_seconds()
        self._head, self._is_relieved = bound.log.head(), False
        self._start = self._head.end
        self._lag: int | None = None
        self._windows, self._changes, self._warned = 0, Counter[str](), set[str]()
        self._checked_at = self._reported_at = time.monotonic()
        self._reported = 0, 0  # windows and changes
        self._failing_since: float | None = None

    def run(self) -> Captured:
        while not self._is_over:
            try:
                source = self._bound.source.remembered()
                with source.connect() as connection:
                    self._take_turns(source, connection)
            except TransientError as error:
                self._outlast(error)
        changes = dict(self._changes)
        return Captured(self._start, self._head.end, self._windows, self._lag or 0, changes)

    @property
    def _is_over(self) -> bool:
        return self._is_relieved or self._stop.is_set()

    def _keep_lease(self) -> bool:
        self._checked_at, self._is_relieved = time.monotonic(), not self._lease.take()
        return not self._is_over

    def _outlast(self, error: TransientError) -> None:
        """Wait before the next try, the longer the more have failed."""
        now = time.monotonic()
        if self._failing_since is None or now - self._reported_at >= REPORT_SECONDS:
            logger.warning("Capture is interrupted, and keeps trying. %s", error)
            self._failing_since, self._reported_at = self._failing_since or now, now
        if now - self._failing_since >= PATIENCE.total_seconds():
            raise error
        self._stop.wait(min(CHECK_SECONDS, max(_POLL_SECONDS, (now - self._failing_since) / 2)))
        with contextlib.suppress(TransientError):
            self._keep_lease()

    def _take_turns(self, source: Database, connection: Connection) -> None:
        bound, watch = self._bound, CatalogWatch(connection, self._bound.log)
        following = Following(watch, lambda: setup.publish_holding_slot(bound, connection))
        lock = SlotLock(connection, bound.pipeline.slot)
        bound.obey_newest_declaration()
        watch.read(bound.pipeline, bound.hash_key())  # while the last run is still at work
        while self._keep_lease():
            if lock.take(timeout=3 * _POLL_SECONDS):
                bound.obey_newest_declaration()
                key = bound.hash_key()
                with Capture(bound.pipeline, source, connection, bound.log, key, following) as own:
                    self._follow(own, lock)
                lock.release()
                wait_until(lambda: not lock.is_wanted(), timeout=2)

    def _follow(self, capture: Capture, lock: SlotLock) -> None:
        """Capture on the beat, for as long as this turn lasts."""
        pipeline = self._bound.pipeline

        def must_leave() -> bool:
            if time.monotonic() - self._checked_at >= CHECK_SECONDS and self._keep_lease():
                self._bound.obey_newest_declaration()
            return self._is_over or self._bound.pipeline != pipeline or lock.is_wanted()

        while True:
            # The beat is the clock's, so that it stays the same across turns and runs.
            beat = time.monotonic() + self._interval - time.time() % self._interval
            for segment in capture.run(Bounds()):
                self._count(segment, capture)
                if must_leave():
                    return
            self._failing_since = None
            self._report(capture)
            while not (leaves := must_leave()) and beat - time.monotonic() > _POLL_SECONDS:
                capture.receive()
                self._stop.wait(min(_POLL_SECONDS, beat - time.monotonic()))
            if leaves or self._stop.wait(beat - time.monotonic()):
                return

    def _count(self, segment: Manifest, capture: Capture) -> None:
        self._lag = capture.now - segment.start.lsn if self._lag is None else self._lag
        self._windows, self._failing_since = self._windows + 1, None
        self._changes.update(changes_in(segment))
        for text in warnings(self._bound.pipeline, self._head, segment):
            if text not in self._warned:
                logger.warning("%s", text)
                self._warned.add(text)
        self._head = segment

    def _report(self, capture: Capture) -> None:
        if (seconds := time.monotonic() - self._reported_at) >= REPORT_SECONDS:
            windows, changes = self._reported
            self._reported = self._windows, self._changes.total()
            self._reported_at += seconds
            logger.info(
                "Captured %s in %s within %s, up to %s",
                counted(self._changes.total() - changes, "change"),
                counted(self._windows - windows, "window"),
                *(duration(timedelta(seconds=seconds)), capture.now),
            )
