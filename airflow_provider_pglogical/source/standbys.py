"""The standbys of `synchronized_standby_slots` (17+), which a failover slot must not pass."""

import logging
import time

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.postgres.connection import Connection, major
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.waiting import wait_until

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 1800
_BEHIND = r"""
    SELECT name[1], s.slot_type = 'physical' AS is_physical, s.active, s.restart_lsn::text
    FROM regexp_matches(lower(current_setting('synchronized_standby_slots')), '\w+', 'g') name
    LEFT JOIN pg_replication_slots s ON s.slot_name = name[1]
    WHERE (SELECT failover FROM pg_replication_slots WHERE slot_name = %s)
      AND NOT pg_is_in_recovery()
      AND (s.slot_type = 'physical' AND s.invalidation_reason IS NULL AND s.restart_lsn >= %s)
          IS NOT TRUE
"""


def behind(connection: Connection, slot: str, lsn: LSN) -> list[str]:
    """A description of each standby that keeps this slot from being read up to here."""
    if major(connection) < 17:
        return []
    return [
        f"the standby of slot {row.name} (at {row.restart_lsn or 'no LSN'}, "
        f"{'connected' if row.active else 'not connected'})"
        if row.is_physical
        else f"the standby of slot {row.name} (there is no such physical slot)"
        for row in connection.execute(_BEHIND, [slot, str(lsn)])
    ]


def wait_for(connection: Connection, slot: str, lsn: LSN) -> None:
    """Return once they all have this LSN. The server would wait too, but for ever and silently."""
    deadline, seconds = time.monotonic() + PATIENCE_SECONDS, 2
    while not wait_until(lambda: not behind(connection, slot, lsn), timeout=seconds):
        text = (
            f"Slot {slot} waits for {' and '.join(behind(connection, slot, lsn)) or 'a standby'} "
            f"to reach {lsn}. Bring the standby back, or have a DBA take its slot out of "
            "synchronized_standby_slots."
        )
        if time.monotonic() > deadline:
            raise TransientError(f"{text} Then retry.")
        logger.warning("%s", text)
        seconds = 60
