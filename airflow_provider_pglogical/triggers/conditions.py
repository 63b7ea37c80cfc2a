"""What sensors wait for. Each is small enough to be handed to the triggerer, and holds no secret.

The steps are imported when a condition is checked, so that parsing a DAG loads no Arrow.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.pipeline import PgLogical, PgOutput, Pipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.steps.wording import duration, moment, size

if TYPE_CHECKING:
    from airflow_provider_pglogical.config.connections import Connections
    from airflow_provider_pglogical.postgres.connection import Database
    from airflow_provider_pglogical.source.backlog import Backlog

Finding = dict[str, Any]


class Reading(NamedTuple):
    """One look at a condition."""

    finding: Finding | None  # None unless the condition is met
    text: str  # what was measured, beside each threshold


@dataclass(frozen=True)
class WatchedSlot:
    """As much of a pipeline as it takes to look at its slot."""

    pipeline: str
    conn_id: str
    name: str
    plugin: PgOutput | PgLogical

    @classmethod
    def of(cls, pipeline: Pipeline) -> "WatchedSlot":
        return cls(pipeline.name, pipeline.conn_id, pipeline.slot, pipeline.plugin)

    def database(self, connections: "Connections") -> "Database":
        from airflow_provider_pglogical.postgres.connection import Database

        return Database(self.conn_id, partial(connections.postgres, self.conn_id))

    def backlog(self, connections: "Connections") -> "Backlog":
        from airflow_provider_pglogical.source import backlog

        return backlog.find(self.database(connections), self.pipeline, self.name, self.plugin)


@dataclass(frozen=True)
class Lag(serialization.Tagged):
    """The condition of `SlotLagSensor`."""

    slot: WatchedSlot
    above: bool
    lag_bytes: int | None = None
    age_seconds: float | None = None
    kind: str = field(default="lag", init=False)

    @property
    def conn_id(self) -> str:
        return self.slot.conn_id

    def check(self, connections: "Connections") -> Reading:
        try:
            return self._measure(connections)
        except PglogicalError as error:
            if isinstance(error, TransientError) or not self.above:
                raise
            # A slot that is gone, or that nobody may read, is behind by any threshold.
            ages = {} if self.age_seconds is None else {"age_seconds": None}
            return Reading({"lag_bytes": None, **ages, "message": str(error)}, str(error))

    def _measure(self, connections: "Connections") -> Reading:
        backlog = self.slot.backlog(connections)
        lag: Finding = {"lag_bytes": backlog.slot.lag_bytes}
        exceeded = self.lag_bytes is not None and backlog.slot.lag_bytes > self.lag_bytes
        text = f"Slot {self.slot.name} lags by {size(backlog.slot.lag_bytes)} of WAL"
        text += f"{_threshold('lag_bytes', self.lag_bytes)}."
        if self.age_seconds is not None:
            try:
                _, oldest = backlog.count(enough=1)
            except TransientError:  # an alert must not wait for a free slot
                if exceeded and self.above:
                    return Reading(lag | {"message": text}, text)
                raise
            age = datetime.now(UTC) - oldest if oldest else timedelta(0)
            lag["age_seconds"] = age.total_seconds()
            exceeded |= lag["age_seconds"] > self.age_seconds
            text += f" Its oldest change is {duration(age)} old" if oldest else " No change waits"
            text += f" (threshold age: {duration(timedelta(seconds=self.age_seconds))})."
        return Reading(lag | {"message": text} if exceeded == self.above else None, text)


@dataclass(frozen=True)
class Unhealthy(serialization.Tagged):
    """The condition of `SlotHealthSensor`."""

    slot: WatchedSlot
    max_retained_bytes: int | None = None
    min_headroom_bytes: int | None = None
    kind: str = field(default="unhealthy", init=False)

    @property
    def conn_id(self) -> str:
        return self.slot.conn_id

    def check(self, connections: "Connections") -> Reading:
        from airflow_provider_pglogical.source import health

        slot = health.read(self.slot.database(connections), self.slot.name)
        problems = slot.problems(self.max_retained_bytes, self.min_headroom_bytes)
        headroom = "unlimited" if slot.headroom_bytes is None else size(slot.headroom_bytes)
        text = slot.detail or (
            f"Slot {slot.name} retains {size(slot.retained_bytes or 0)} of WAL"
            f"{_threshold('max_retained_bytes', self.max_retained_bytes)}. Its headroom is "
            f"{headroom}{_threshold('min_headroom_bytes', self.min_headroom_bytes)}."
        )
        finding = serialization.plain(slot) | {"problems": problems, "message": " ".join(problems)}
        return Reading(finding if problems else None, text)


@dataclass(frozen=True)
class Fresh(serialization.Tagged):
    """The condition of `FreshnessSensor`."""

    log_uri: str
    conn_id: str | None
    sink: Sink
    table: str
    target: str  # an LSN or a time
    kind: str = field(default="fresh", init=False)

    def check(self, connections: "Connections") -> Reading:
        from airflow_provider_pglogical.bound_pipeline import open_log
        from airflow_provider_pglogical.steps import freshness
        from airflow_provider_pglogical.steps.ranges import parse_edge

        target = parse_edge(self.target, "target")
        log = open_log(self.log_uri, self.conn_id, connections)
        reached, watermark, time = freshness.measure(log, self.sink, self.table, target)
        state = f"has the watermark {watermark.lsn}" if watermark else "is not loaded yet"
        if time:
            age = duration(datetime.now(UTC) - time)
            state = f"is complete up to {moment(time)}, {age} ago, and {state}"
        wanted = moment(target) if isinstance(target, datetime) else target
        finding = serialization.plain({"watermark": watermark, "complete_at": time})
        text = f"{self.table} in {self.sink.name} {state} (target: {wanted})."
        return Reading(finding if reached else None, text)


def _threshold(name: str, count: int | None) -> str:
    return "" if count is None else f" (threshold {name}: {size(count)})"


Condition = Lag | Unhealthy | Fresh
