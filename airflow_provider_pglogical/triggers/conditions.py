"""What sensors wait for. Each is small enough to be handed to the triggerer, and holds no secret.

The steps are imported when a condition is checked, so that parsing a DAG loads no Arrow.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_provider_pglogical import status_text
from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.connections import Connections
from airflow_provider_pglogical.config.edges import parse_edge
from airflow_provider_pglogical.config.pipeline import PgLogical, PgOutput, Pipeline
from airflow_provider_pglogical.config.sinks.sink import Sink
from airflow_provider_pglogical.errors import PglogicalError, TransientError

if TYPE_CHECKING:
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

    def database(self, connections: Connections) -> "Database":
        from airflow_provider_pglogical.postgres.connection import Database

        return Database(self.conn_id, partial(connections.postgres, self.conn_id))

    def backlog(self, connections: Connections) -> "Backlog":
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

    def check(self, connections: Connections) -> Reading:
        try:
            return self._measure(connections)
        except PglogicalError as error:
            if isinstance(error, TransientError) or not self.above:
                raise
            # A slot that is gone, or that nobody may read, is behind by any threshold.
            ages = {} if self.age_seconds is None else {"age_seconds": None}
            return Reading({"lag_bytes": None, **ages, "message": str(error)}, str(error))

    def _measure(self, connections: Connections) -> Reading:
        backlog = self.slot.backlog(connections)
        lag: Finding = {"lag_bytes": backlog.slot.lag_bytes}
        exceeded = self.lag_bytes is not None and backlog.slot.lag_bytes > self.lag_bytes
        text = status_text.lag(self.slot.name, backlog.slot.lag_bytes, self.lag_bytes)
        if self.age_seconds is not None:
            try:
                _, oldest = backlog.count(enough=1)
            except TransientError:
                if not (exceeded and self.above):  # an alert must not wait for a free slot
                    raise
            else:
                age = datetime.now(UTC) - oldest if oldest else None
                lag["age_seconds"] = (age or timedelta(0)).total_seconds()
                exceeded |= lag["age_seconds"] > self.age_seconds
                text += f" {status_text.oldest_change(age, timedelta(seconds=self.age_seconds))}"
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

    def check(self, connections: Connections) -> Reading:
        from airflow_provider_pglogical.source import health

        slot = health.read(self.slot.database(connections), self.slot.name)
        limits = self.max_retained_bytes, self.min_headroom_bytes
        problems = status_text.troubles(slot, *limits)
        finding = serialization.plain(slot) | {"problems": problems, "message": " ".join(problems)}
        return Reading(finding if problems else None, status_text.health(slot, *limits))


@dataclass(frozen=True)
class Fresh(serialization.Tagged):
    """The condition of `FreshnessSensor`."""

    log_uri: str
    conn_id: str | None
    sink: Sink
    table: str
    target: str  # an LSN or a time
    kind: str = field(default="fresh", init=False)

    def check(self, connections: Connections) -> Reading:
        from airflow_provider_pglogical.bound_pipeline import open_log
        from airflow_provider_pglogical.plan import freshness

        target = parse_edge(self.target, "target")
        log = open_log(self.log_uri, self.conn_id, connections)
        reached, watermark, time = freshness.measure(log, self.sink, self.table, target)
        progress = status_text.progress(watermark, time, datetime.now(UTC))
        finding = serialization.plain({"watermark": watermark, "complete_at": time})
        text = status_text.freshness(self.table, self.sink.name, progress, target)
        return Reading(finding if reached else None, text)


Condition = Lag | Unhealthy | Fresh
