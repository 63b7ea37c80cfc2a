"""Wait for a condition in the triggerer."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from airflow.sdk import BaseHook, Connection
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.hooks.connections import AirflowConnections
from airflow_provider_pglogical.triggers.conditions import Condition

T = TypeVar("T")
_FIELDS = ("conn_id", "conn_type", "host", "schema", "login", "password", "port", "extra")


class _Parsed(Connection):
    """A connection whose extra can be read without telling the supervisor to mask it again."""

    @property
    def extra_dejson(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.extra or "{}"))
        except ValueError:  # Airflow takes that for empty too
            return {}


@dataclass
class _Fetched(AirflowConnections):
    """Connections of which the only one needed has been fetched already, on the event loop."""

    connection: _Parsed | None

    def find(self, conn_id: str) -> Any:
        return self.connection

    def mask(self, secret: str) -> None:
        """Airflow masked the connection's secrets when it fetched it."""


async def off_the_loop(conn_id: str | None, work: Callable[[AirflowConnections], T]) -> T:
    """Run blocking work on a thread, with the one connection that it needs.

    All triggers share one channel to their supervisor. In Airflow 3.2, a request breaks it if it is
    cancelled halfway, or comes from a plain thread. So the work itself sends none, and it runs on a
    thread of asgiref's, which passes those of other providers' hooks to the event loop.
    """
    connection = None
    with contextlib.suppress(AirflowNotFoundException):
        if conn_id:
            found = await asyncio.shield(BaseHook.aget_connection(conn_id))
            connection = _Parsed(**{name: getattr(found, name) for name in _FIELDS})
    return await sync_to_async(work, thread_sensitive=False)(_Fetched(connection))


class ConditionTrigger(BaseTrigger):
    """The trigger of a deferred sensor. It checks the sensor's condition until that is met."""

    def __init__(self, condition: dict[str, Any], interval: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.condition, self.interval = condition, interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.ConditionTrigger", {
            "condition": self.condition,
            "interval": self.interval,
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        condition: Condition = serialization.restore(Condition, self.condition)  # type: ignore[arg-type]
        while True:
            try:
                finding, text = await off_the_loop(condition.conn_id, condition.check)
                self.log.info("%s", text)
                if finding is not None:
                    yield TriggerEvent({"found": finding})
                    return
            except TransientError as error:
                self.log.warning("%s", error)
            except PglogicalError as error:
                yield TriggerEvent({"error": str(error)})
                return
            await asyncio.sleep(self.interval)
