"""Receipts: what Airflow knows of the sinks, without a JVM or a catalog client."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from airflow_provider_pglogical import clock
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log

WHOLE_SINK = "*"  # in a receipt's errors, beside the names of tables


@dataclass(frozen=True)
class Compaction:
    """When a sink's table was last compacted, and after which of our commits."""

    commit: int
    at: datetime
    mended: bool = False  # its files from before format 3 have been checked


@dataclass(frozen=True)
class Receipt:
    """What a sink had when a job last looked. The sink may be further on."""

    destination: str
    watermarks: dict[str, Watermark] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    compacted: dict[str, Compaction] = field(default_factory=dict)
    checked_at: datetime | None = None  # when all its tables were last looked at; None if suspect
    went_back: tuple[str, ...] = ()  # mirrors that no longer have what `watermarks` says
    totals: dict[str, dict[str, int]] = field(default_factory=dict)  # counts of all jobs, by table
    versioned: str = ""  # a digest of the watermarks for which a lake's versions were published


def read(log: Log, sink: Sink) -> Receipt:
    """A sink's receipt. It is empty if there is none, or if the sink now points elsewhere."""
    destination = serialization.digest([sink.kind, sink.mode, sink.address])
    stored = log.read_often(Receipt, _path(sink))
    return stored if stored and stored.destination == destination else Receipt(destination)


def record(
    log: Log,
    sink: Sink,
    watermarks: Mapping[str, Watermark] = {},
    errors: Mapping[str, str] = {},
    compacted: Mapping[str, Compaction] = {},
    counts: Mapping[str, Mapping[str, int]] = {},
    checked_at: datetime | None = None,
    versioned: str | None = None,
) -> None:
    """Add what a job has seen or done to a sink's receipt.

    Two jobs may overwrite each other here, which only leaves a lower bound lower.
    """
    old = read(log, sink)
    newer = {
        name: mark
        for name, mark in watermarks.items()
        if name not in old.watermarks or old.watermarks[name].position <= mark.position
    }
    state = {name: error for name, error in old.errors.items() if name not in watermarks}
    _update(
        log,
        sink,
        old,
        watermarks=old.watermarks | newer,
        errors={**state, **errors},
        compacted={**old.compacted, **compacted},
        checked_at=checked_at or old.checked_at,
        versioned=old.versioned if versioned is None else versioned,
        went_back=tuple(name for name in old.went_back if name not in newer),
        totals=old.totals
        | {name: Counter(old.totals.get(name)) + Counter(more) for name, more in counts.items()},
    )


def record_outcome(log: Log, sink: Sink, failure: str | None) -> None:
    """Note why an apply failed as a whole, or that it did not."""
    old = read(log, sink)
    errors = {name: error for name, error in old.errors.items() if name != WHOLE_SINK}
    _update(log, sink, old, errors=errors | ({WHOLE_SINK: failure} if failure else {}))


def went_back(mark: Watermark | None, receipt: Watermark) -> bool:
    """Whether a table lacks what it once had. Some commits, like an erasure, keep its LSN."""
    if mark is None or mark.is_unknown:
        return True
    return (mark.position, mark.commit) < (receipt.position, receipt.commit)


def record_rollback(
    log: Log, sink: Sink, marks: Mapping[str, Watermark | None], *, reloaded: bool
) -> None:
    """Note that these tables went back to these watermarks. The rest of the sink may have too."""
    if reloaded:  # each is loaded again, at least as far as it had been
        request_audit(log, sink, marks)
        return
    old = read(log, sink)  # each goes on from where it stands
    truth = {name: mark for name, mark in {**old.watermarks, **marks}.items() if mark}
    others = tuple(name for name in old.went_back if name not in marks)
    _update(log, sink, old, watermarks=truth, went_back=others, checked_at=None)


def request_audit(log: Log, sink: Sink, lost: Collection[str]) -> None:
    """Have the next job look at all tables. Until then, the `lost` ones count as unloaded."""
    old = read(log, sink)
    _update(log, sink, old, went_back=tuple(sorted({*old.went_back, *lost})), checked_at=None)


def to_look_at(receipt: Receipt, tables: Collection[str], *, whole_sink: bool) -> set[str]:
    """Those of `tables` that a job must look at in the sink, even if they have no changes."""
    if whole_sink and not clock.within_a_day(receipt.checked_at):
        return set(tables)
    return {name for name in tables if name in receipt.errors or name in receipt.went_back}


def _update(log: Log, sink: Sink, old: Receipt, **changes: Any) -> None:
    if (new := replace(old, **changes)) != old:
        log.put(_path(sink), new)


def _path(sink: Sink) -> str:
    return f"receipts/{sink.name}.json"
