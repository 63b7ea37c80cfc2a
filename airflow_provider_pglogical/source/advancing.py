"""Move the slot forward, in the way that is safe on this server."""

from airflow_provider_pglogical.errors import GapError
from airflow_provider_pglogical.log.formats import Manifest
from airflow_provider_pglogical.postgres.connection import Connection, Database
from airflow_provider_pglogical.source import checks, negotiation, slot, standbys, transports
from airflow_provider_pglogical.source.window_reader import explaining


def advance(database: Database, connection: Connection, name: str, head: Manifest) -> None:
    """Let the slot go past a segment that is in the log."""
    if checks.is_outdated(connection):
        _confirm_over_stream(database, connection, name, head)
    else:
        slot.advance(connection, name, head.end.lsn)


def _confirm_over_stream(
    database: Database, connection: Connection, name: str, head: Manifest
) -> None:
    """Here pg_replication_slot_advance can let vacuum remove catalog rows that an open transaction
    is yet to be decoded by. A WAL sender keeps them, at the cost of decoding the window again."""

    def is_behind() -> bool:
        own = slot.read(connection, name)
        return own is not None and own.confirmed_lsn < head.end.lsn

    slot.released(connection, name)
    if not is_behind():
        return
    standbys.wait_for(connection, name, slot.flushed_lsn(connection))
    assert head.agreement
    agreement, passed = negotiation.in_text(head.agreement, "nothing is read"), False
    try:
        with (
            database.connect(replication=True, encoding=agreement.client_encoding) as sender,
            explaining(agreement, "stream"),
        ):
            # restart_lsn and catalog_xmin follow only as the sender passes through that WAL.
            for batch in transports.stream(sender, name, agreement, confirm=head.end.lsn):
                passed |= len(batch.messages) > 0 or batch.sent_to >= head.end.lsn
                if passed and not is_behind():
                    break
    except GapError:  # about later changes, which the read that reaches them will report
        if is_behind():
            raise
    slot.released(connection, name)
