"""Consume the slot up to the present, or up to an LSN."""

import logging
import threading
import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.log.definition import DISCARDED
from airflow_provider_pglogical.log.leases import RunLease
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.source.capture import Bounds, Capture

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Captured:
    """What a capture step did. This is its XCom value."""

    start: Position
    end: Position
    windows: int
    lag_bytes: int  # before the capture
    changes: dict[str, int]


def capture(bound: BoundPipeline, bounds: Bounds | None = None) -> Captured:
    with bound.holding_slot() as connection:
        before = bound.log.head()
        start = before.end
        capturer = Capture(bound.pipeline, bound.source, connection, bound.log, bound.hash_key())
        segments = capturer.run(bounds or Bounds())
    head, changes = bound.log.head(), Counter[str]()
    for segment in segments:
        changes.update({name: entry.changes for name, entry in segment.entries.items()})
    for name in head.dropped:
        logger.warning("%s is gone from the source. Its sink tables stay as they are.", name)
    for name, each in head.taken_out.items():
        if each.followed:
            logger.warning(
                "%s has been taken out of the pipeline. So that its sinks miss nothing if it is "
                "put back, the log keeps its changes until %s. exclude_tables ends that at once.",
                *(name, (each.time + bound.pipeline.retention).isoformat(timespec="seconds")),
            )
    for name in before.tables.keys() - {*head.tables, *head.dropped, *head.taken_out}:
        logger.warning("%s left the pipeline. Its sink tables stay as they are.", name)
    for name, definition in head.definitions.items():
        if definition.problem:
            logger.warning("%s: %s %s", name, definition.problem, DISCARDED)
    end = segments[-1].end if segments else start
    return Captured(start, end, len(segments), capturer.now - start.lsn, dict(+changes))


def capture_continuously(bound: BoundPipeline, run_at: datetime, stop: threading.Event) -> Captured:
    """Store a window each `commit_interval`, until `stop` is set or a later run takes over."""
    start = end = bound.log.head().end
    windows, lag, changes = 0, None, Counter[str]()
    interval = bound.pipeline.commit_interval.total_seconds()
    with RunLease(bound.log, "capture", run_at) as lease:
        while not stop.is_set() and lease.take():
            done = capture(bound)
            end, windows = done.end, windows + done.windows
            lag = done.lag_bytes if lag is None else lag
            changes.update(done.changes)
            stop.wait(interval - time.time() % interval)
    return Captured(start, end, windows, lag or 0, dict(changes))
