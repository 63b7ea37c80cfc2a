"""Sensors, each in poke, reschedule and deferrable mode."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, NoReturn

from airflow.sdk import BaseSensorOperator, Context, PokeReturnValue
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, TaskDeferralError

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.validation import require_count, require_type
from airflow_provider_pglogical.errors import ConfigurationError, PglogicalError, TransientError
from airflow_provider_pglogical.hooks.connections import AirflowConnections
from airflow_provider_pglogical.triggers import conditions
from airflow_provider_pglogical.triggers.conditions import Condition, WatchedSlot
from airflow_provider_pglogical.triggers.polling import ConditionTrigger
from airflow_provider_pglogical.ui.link import StatusLink, Use


class _Sensor(BaseSensorOperator):
    """A sensor that waits for a `Condition`, and returns that condition's finding for XCom."""

    def __init__(
        self, *, pipeline: Pipeline, deferrable: bool | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        default = conf.getboolean("operators", "default_deferrable", fallback=False)
        self.pipeline, self.deferrable = pipeline, default if deferrable is None else deferrable
        StatusLink.attach(self, Use(pipeline.name, "sensor"))

    def condition(self, context: Context) -> Condition:
        raise NotImplementedError

    def poke(self, context: Context) -> PokeReturnValue:
        finding = None
        try:
            finding, text = self.condition(context).check(AirflowConnections())
            self.log.info("%s", text)
        except TransientError as error:
            self.log.warning("%s", error)
        except PglogicalError as error:
            self._fail(str(error))
        return PokeReturnValue(finding is not None, finding)

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        if result := self.poke(context):
            return result.xcom_value
        return self.defer(
            trigger=ConditionTrigger(
                serialization.plain(self.condition(context)), self.poke_interval
            ),
            method_name="execute_complete",
            timeout=timedelta(seconds=self.timeout),
        )

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        if "error" in event:
            self._fail(event["error"])
        return event["found"]

    def resume_execution(
        self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context
    ) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except AirflowSkipException as skip:
            if self.soft_fail and isinstance(crash := skip.__cause__, TaskDeferralError):
                raise crash from None
            raise

    def _fail(self, message: str) -> NoReturn:
        """`soft_fail` is for a wait that runs out. After an error, a skip would hide it."""
        self.soft_fail = False
        raise AirflowFailException(message) from None


class SlotLagSensor(_Sensor):
    """Wait until the slot's lag is above a threshold, or below it.

    Give it ``lag_bytes``, ``age`` or both. It does not consume the slot. Returns the lag that it
    measured, and a ``message`` that says it in words. A missing or lost slot, or a refused login,
    counts as above any threshold. See ``docs/monitoring.md``.

    :param pipeline: The pipeline whose slot is watched.
    :param lag_bytes: A threshold for the bytes of WAL between the slot's position and the server's.
    :param age: A threshold for the age of the oldest change that waits in the slot. With no change
        waiting, the age is zero.
    :param until: ``"above"`` waits until either threshold is exceeded, and ``"below"`` until
        neither is.
    :param deferrable: Wait in the triggerer, and hold no worker slot. By default, Airflow's
        ``[operators] default_deferrable``.
    """

    def __init__(
        self,
        *,
        lag_bytes: int | None = None,
        age: timedelta | None = None,
        until: Literal["above", "below"] = "above",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if lag_bytes is None and age is None:
            raise ConfigurationError("SlotLagSensor has no threshold. Give it lag_bytes or age.")
        require_count("lag_bytes", lag_bytes, least=0)
        require_type("age", age, timedelta | None, "a timedelta")
        if until not in ("above", "below"):
            raise ConfigurationError(f"until is {until!r}, but must be 'above' or 'below'.")
        self.lag_bytes, self.age, self.until = lag_bytes, age, until

    def condition(self, context: Context) -> Condition:
        seconds = None if self.age is None else self.age.total_seconds()
        return conditions.Lag(
            WatchedSlot.of(self.pipeline), self.until == "above", self.lag_bytes, seconds
        )


class SlotHealthSensor(_Sensor):
    """Wait until the slot is in trouble: missing, lost, unreachable, or past a threshold.

    It succeeds on trouble, so put the alert downstream of it. A refused login is trouble too.
    Returns the slot's state, and its problems as sentences, which ``message`` joins. See
    ``docs/monitoring.md``.

    :param pipeline: The pipeline whose slot is watched.
    :param max_retained_bytes: The most WAL that the slot may keep on the server. By default, there
        is no limit.
    :param min_headroom_bytes: The least WAL that the server must still be able to write before
        ``max_slot_wal_keep_size`` makes it give up the slot. By default, there is no limit.
    :param deferrable: Wait in the triggerer, and hold no worker slot. By default, Airflow's
        ``[operators] default_deferrable``.
    """

    def __init__(
        self,
        *,
        max_retained_bytes: int | None = None,
        min_headroom_bytes: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_count("max_retained_bytes", max_retained_bytes, least=0)
        require_count("min_headroom_bytes", min_headroom_bytes, least=0)
        self.max_retained_bytes, self.min_headroom_bytes = max_retained_bytes, min_headroom_bytes

    def condition(self, context: Context) -> Condition:
        slot = WatchedSlot.of(self.pipeline)
        return conditions.Unhealthy(slot, self.max_retained_bytes, self.min_headroom_bytes)


class FreshnessSensor(_Sensor):
    """Wait until a sink's table holds every commit before an LSN or a time.

    It reads only the log, and connects to neither the source nor the sink. Returns the table's
    watermark. See ``docs/monitoring.md``.

    :param pipeline: The pipeline that copies the table.
    :param table: The source table, such as ``public.orders``.
    :param sink: The sink's name. Needed if the pipeline has several.
    :param target: An LSN or a time. By default, the end of the run's data interval, or its
        ``run_after`` if it has none. (templated)
    :param deferrable: Wait in the triggerer, and hold no worker slot. By default, Airflow's
        ``[operators] default_deferrable``.
    """

    template_fields: Sequence[str] = ("target",)

    def __init__(
        self,
        *,
        table: str,
        sink: str | None = None,
        target: str | datetime | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        name = TableName.parse(table)
        is_merged = self.pipeline.sink(sink).has_merged(self.pipeline.selection, name)
        if not (is_merged or self.pipeline.selection.options(name)):
            raise ConfigurationError(
                f"Pipeline {self.pipeline.name} does not follow {name}. Name one of its tables."
            )
        if not (is_merged or self.pipeline.sink(sink).takes(str(name))):
            raise ConfigurationError(
                f"Sink {self.pipeline.sink(sink).name} does not take {name}. Name another sink."
            )
        self.table, self.sink, self.target = str(name), self.pipeline.sink(sink).name, target

    def condition(self, context: Context) -> Condition:
        pipeline = self.pipeline
        target = self.target or context.get("data_interval_end") or context["dag_run"].run_after
        sink = pipeline.sink(self.sink)
        return conditions.Fresh(
            pipeline.log_uri, pipeline.storage_conn_id, sink, self.table, str(target)
        )
