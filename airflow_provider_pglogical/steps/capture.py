"""Consume the slot up to the present, or up to an LSN."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from airflow_provider_pglogical.bound_pipeline import BoundPipeline
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.log.definition import DISCARDED
from airflow_provider_pglogical.log.formats import Manifest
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
    windows, changes = 0, Counter[str]()
    with bound.holding_slot() as connection:
        head = before = bound.log.head()
        with Capture(bound.pipeline, bound.source, connection, bound.log, bound.hash_key()) as own:
            for head in own.run(bounds or Bounds()):
                windows += 1
                changes.update(changes_in(head))
    for text in warnings(bound.pipeline, before, head):
        logger.warning("%s", text)
    return Captured(before.end, head.end, windows, own.now - before.end.lsn, dict(changes))


def changes_in(segment: Manifest) -> dict[str, int]:
    changed = ((name, entry) for name, entry in segment.entries.items() if entry.last_lsn)
    return {name: count for name, entry in changed if (count := entry.changes)}


def warnings(pipeline: Pipeline, before: Manifest, head: Manifest) -> Iterator[str]:
    """Of the tables that capture does not follow."""
    for name in head.dropped:
        yield f"{name} is gone from the source. Its sink tables stay as they are."
    for name, each in head.taken_out.items():
        if each.followed:
            until = (each.time + pipeline.retention).isoformat(timespec="seconds")
            yield (
                f"{name} has been taken out of the pipeline. So that its sinks miss nothing if it "
                f"is put back, the log keeps its changes until {until}. exclude_tables ends that "
                "at once."
            )
    for name in before.tables.keys() - {*head.tables, *head.dropped, *head.taken_out}:
        yield f"{name} left the pipeline. Its sink tables stay as they are."
    for name, definition in head.definitions.items():
        if definition.problem:
            yield f"{name}: {definition.problem} {DISCARDED}"
