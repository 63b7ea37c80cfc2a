"""Start a run when enough changes wait."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

from airflow.sdk import Asset
from airflow.triggers.base import BaseEventTrigger, TriggerEvent

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.config.validation import require_count
from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.hooks.connections import AirflowConnections
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.triggers.conditions import Finding, WatchedSlot
from airflow_provider_pglogical.triggers.polling import off_the_loop


class BacklogTrigger(BaseEventTrigger):
    """An event trigger that fires when enough changes wait in the slot, for an ``AssetWatcher``.

    After it has fired, it stays quiet until those changes have been captured. It does not consume
    the slot. The event holds ``changes``, counted no further than needed, and the server's position
    as ``end_lsn``. See ``docs/monitoring.md``.

    :param pipeline: The pipeline whose slot is watched. Only Airflow passes its stored form,
        when it restores the trigger.
    :param min_changes: How many changes must wait in the slot.
    :param poke_interval: Seconds between checks of the slot.
    """

    def __init__(
        self,
        *,
        pipeline: Pipeline | str | dict[str, Any],
        min_changes: int = 1,
        poke_interval: float = 30,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        require_count("min_changes", min_changes, optional=False)
        if isinstance(pipeline, Pipeline):
            self._slot = WatchedSlot.of(pipeline)
        else:
            stored = json.loads(pipeline) if isinstance(pipeline, str) else pipeline
            self._slot = serialization.restore(WatchedSlot, stored)
        self.min_changes, self.poke_interval = min_changes, poke_interval
        self._fired: Any = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.BacklogTrigger", {
            # Airflow 3.2 does not give a watcher's nested dict back as it was.
            "pipeline": serialization.dumps(self._slot).decode(),
            "min_changes": self.min_changes,
            "poke_interval": self.poke_interval,
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # From Airflow 3.3 on, what it fired for is kept with the assets, and outlives a restart.
        stores = _each_asset(getattr(self, "asset_state_store", None))
        key = f"pglogical_backlog_{self._slot.name}"
        remembered = [await asyncio.to_thread(store.get, key) for store in stores]
        self._fired = max(filter(None, remembered), key=LSN.parse, default=self._fired)
        while True:
            try:
                if finding := await off_the_loop(self._slot.conn_id, self._look):
                    self._fired = finding["end_lsn"]
                    for store in stores:
                        await asyncio.to_thread(store.set, key, self._fired)
                    yield TriggerEvent(finding)
            except PglogicalError as error:
                self.log.warning("%s", error)
            await asyncio.sleep(self.poke_interval)

    def _look(self, connections: AirflowConnections) -> Finding | None:
        backlog = self._slot.backlog(connections)
        slot = backlog.slot
        if self._fired and slot.confirmed_lsn < LSN.parse(self._fired) <= slot.wal_end:
            return None
        count, _ = backlog.count(enough=self.min_changes)
        return (
            {"changes": count, "end_lsn": str(slot.wal_end)} if count >= self.min_changes else None
        )


def _each_asset(stores: Any) -> list[Any]:
    """The state of each asset that shares this trigger.

    Airflow has no public way to list them. `tests/test_private_apis.py` pins this one.
    """
    return [stores[Asset.ref(name=name)] for name in stores._by_name] if stores is not None else []
