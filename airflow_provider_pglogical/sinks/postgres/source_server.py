"""Tell whether a sink's database is the source itself, or the primary of a standby source.

A job has only the log to go by. A restored copy has the source's system identifier too, and is a
fair target.
"""

import enum

from airflow_provider_pglogical.log.formats import Segment
from airflow_provider_pglogical.postgres.connection import Connection, scalar

_IDENTITY = "SELECT system_identifier::text, current_database()::text FROM pg_control_system()"
_HAS_SLOT = "SELECT database = current_database() FROM pg_replication_slots WHERE slot_name = %s"
# A standby's primary has all the WAL that was captured, and passes WAL on in some way.
_FEEDS_SOURCE = """
    SELECT timeline_id = %s
       AND CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_lsn() >= %s::pg_lsn END
       AND (EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')
            OR EXISTS (SELECT FROM pg_stat_replication JOIN pg_stat_activity USING (pid)
                       WHERE datid IS NULL)
            OR current_setting('archive_mode') <> 'off')
    FROM pg_control_checkpoint()
"""


class TargetKind(enum.Enum):
    """What a sink's database has to do with the source."""

    UNRELATED = enum.auto()
    COPY = enum.auto()  # it has the source's identifier and name, and no sign of being the source
    SOURCE = enum.auto()  # what is written to it shows in the source


def target_kind(connection: Connection, head: Segment) -> TargetKind:
    source = head.source
    if connection.execute(_IDENTITY).fetchone() != (source.system_id, source.database):
        return TargetKind.UNRELATED
    has_slot = scalar(connection, _HAS_SLOT, source.slot)
    feeds_it = scalar(connection, _FEEDS_SOURCE, source.timeline, str(head.end.lsn))
    return TargetKind.SOURCE if has_slot or feeds_it else TargetKind.COPY
