"""Keep the slot in step with the log: it must continue the log, and then moves up to its head."""

from collections.abc import Iterator

import pyarrow as pa

from airflow_provider_pglogical.errors import GapError, TransientError
from airflow_provider_pglogical.log import data_files, erasures
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Manifest, Source
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.postgres.connection import Connection, Database, scalar
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import Commit
from airflow_provider_pglogical.protocol.window import Window
from airflow_provider_pglogical.source import checks, slot, standbys, transports
from airflow_provider_pglogical.source.manifest_builder import wanted_by
from airflow_provider_pglogical.source.negotiation import in_text
from airflow_provider_pglogical.source.slot import Slot
from airflow_provider_pglogical.source.window_reader import WindowReader, explaining

# Recovery resets the statistics, and a clean restart does not. Aurora refuses the replay functions.
_RECOVERED = "SELECT pg_is_in_recovery() OR coalesce(stats_reset > %s, true) FROM pg_stat_bgwriter"


def source_of(sender: Connection, slot_name: str) -> Source:
    """Which server a replication connection leads to."""
    system_id, timeline, _, database = sender.execute("IDENTIFY_SYSTEM").fetchall()[0]
    return Source(system_id, int(timeline), database, slot_name)


def identify(database: Database, slot_name: str, head: Manifest | None = None) -> Source:
    """Which server this is. With `head`, also require that it shares the log's history."""
    with database.connect(replication=True) as connection:
        source = source_of(connection, slot_name)
        if head is None or source == head.source:
            return source
        was = head.source
        if not source.same_database(was):
            raise GapError(
                f"The log was captured from database {was.database} of system {was.system_id}, "
                f"but connection {database.conn_id!r} leads to {source.database} of system "
                f"{source.system_id}. "
                "Correct the connection, unless the database has really moved, as in an upgrade."
            )
        fork = _forks(connection, source.timeline).get(was.timeline)
    if fork is None or fork < head.end.lsn:
        raise GapError(
            f"The log follows timeline {was.timeline} up to {head.end.lsn}, but the server is on "
            f"timeline {source.timeline}, which "
            + (f"lacks {fork} to {head.end.lsn}." if fork else "does not descend from it.")
        )
    return source


def may_have_replayed(connection: Connection, source: Source, head: Manifest) -> bool:
    """Whether the server is a standby, or may have been promoted or crashed since `head`."""
    return source != head.source or scalar(connection, _RECOVERED, head.captured_at)


def _forks(connection: Connection, timeline: int) -> dict[int, LSN]:
    """Where each earlier timeline was left."""
    if timeline == 1:
        return {}
    result = connection.execute(f"TIMELINE_HISTORY {timeline}").pgresult
    assert result
    lines = (line.split() for line in (result.get_value(0, 1) or b"").splitlines())
    return {int(w[0]): LSN.parse(w[1].decode()) for w in lines if w and w[0].isdigit()}


def require_slot(connection: Connection, name: str, own: Slot | None, head: Manifest) -> Slot:
    end = head.end.lsn
    if own is None:
        raise GapError(f"Slot {name} is gone, and with it the changes from {end} on.")
    if own.lost:
        raise GapError(
            f"The server gave up slot {name} ({own.lost}): {end} to {own.wal_end} is missing."
        )
    if own.confirmed_lsn > end:
        raise GapError(
            f"Slot {name} was advanced or made again by someone else: "
            f"{end} to {own.confirmed_lsn} is missing."
        )
    if own.wal_end < end:
        if scalar(connection, "SELECT pg_is_in_recovery()"):
            raise TransientError(f"The standby is at {own.wal_end}, and {end} is needed. Retry.")
        raise GapError(
            f"The server's WAL ends before the log does, as after a restore: "
            f"it lacks {own.wal_end} to {end}."
        )
    return own


def catch_up(
    database: Database, connection: Connection, name: str, log: Log, head: Manifest
) -> Slot:
    """Check the slot, and move it to the head if it lies before that. Return it as it was found."""
    own = require_slot(connection, name, slot.released(connection, name), head)
    if own.confirmed_lsn < head.end.lsn:
        _require_same_overlap(database, log, head, own)
        advance(database, connection, name, head)
    return own


def advance(database: Database, connection: Connection, name: str, head: Manifest) -> None:
    """Let the slot go past a segment that is in the log.

    On an outdated server, pg_replication_slot_advance can let vacuum remove catalog rows that an
    open transaction is yet to be decoded by. A WAL sender keeps them, but decodes the window again.
    """
    if not checks.is_outdated(connection):
        slot.advance(connection, name, head.end.lsn)
        return

    def is_behind(own: Slot | None) -> bool:
        return own is not None and own.confirmed_lsn < head.end.lsn

    if not is_behind(slot.released(connection, name)):
        return
    standbys.wait_for(connection, name, slot.flushed_lsn(connection))
    assert head.agreement
    agreement, passed = in_text(head.agreement, "nothing is read"), False
    try:
        with (
            database.connect(replication=True, encoding=agreement.client_encoding) as sender,
            explaining(agreement, "stream"),
        ):
            # restart_lsn and catalog_xmin follow only as the sender passes through that WAL.
            for batch in transports.stream(sender, name, agreement, confirm=head.end.lsn):
                passed |= len(batch.messages) > 0 or batch.sent_to >= head.end.lsn
                if passed and not is_behind(slot.read(connection, name)):
                    break
    except GapError:  # about later changes, which the read that reaches them will report
        if is_behind(slot.read(connection, name)):
            raise
    slot.released(connection, name)


def _require_same_overlap(database: Database, log: Log, head: Manifest, own: Slot) -> None:
    """A slot falls back in a crash, but also in a restore, after which the WAL differs."""
    segments = list(_overlapping(log, head, own.confirmed_lsn))
    if not segments or not head.agreement:
        return
    start, end = max(own.confirmed_lsn, segments[-1].start.lsn), head.end.lsn
    # The publication for append-only tables may be newer than these changes, and then cannot be
    # asked for. The other tables are compared without it.
    oldest = segments[-1].agreement or head.agreement
    same = oldest.publications == head.agreement.publications
    entries = [each for segment in segments for each in segment.entries.items()]
    unasked = {name for name, entry in entries if entry.definition.append_only and not same}
    stored: set[tuple[int, int]] = set()
    left_out = unasked | erasures.tables_since(log, head.end.at(start))
    for name, entry in (each for each in entries if each[0] not in unasked):
        try:
            for chunk in entry.chunks:
                stored |= _commits(data_files.read(log.store, chunk.extent, columns=[0, 1]), start)
        except DamagedError:  # it stops in its sinks, and must not stop capture too
            left_out.add(name)
    unbroken = {
        place: entry.definition
        for name, entry in head.tables.items()
        if not (name in left_out or entry.definition.problem)
        and all(
            name in s.tables and s.tables[name].last_break == entry.last_break for s in segments
        )
        for place in entry.definition.places
    }
    # The changes of these partitions were not always kept as their tables'.
    broken = {event.leaf for entry in head.tables.values() for event in entry.leaf_breaks}
    agreement = in_text(oldest if unasked else head.agreement, "only commits are compared")
    # Capture has judged already whether a publication may be missing in this range.
    window = Window(own.confirmed_lsn, end)
    reader = WindowReader(agreement, window, new_publications=agreement.publications)
    commits: list[Commit] = []
    reader.framer.commits = commits
    sent: set[tuple[int, int]] = set()
    for framed in reader.read(database, own.name, "stream"):
        relation = framed.described.relation if framed.described else None
        if relation and relation.place in unbroken and relation.id not in broken:
            sent |= _commits(wanted_by(unbroken[relation.place], framed).changes, start)
    if not sent <= stored <= {(commit.commit_lsn, commit.time) for commit in commits}:
        raise GapError(
            f"From {start} to {end}, the server now has other transactions than the log, "
            "as after a restore."
        )


def _overlapping(log: Log, head: Manifest, confirmed: LSN) -> Iterator[Manifest]:
    for number in range(head.number, log.floor(), -1):
        segment = log.segment(number)
        if segment.end <= head.end.at(confirmed) or not segment.agreement:
            return
        yield segment


def _commits(changes: pa.RecordBatch, start: int) -> set[tuple[int, int]]:
    """The LSN and time of each commit, from `start` on."""
    columns = ["commit_lsn", "commit_time"]
    distinct = pa.table(changes.select(columns)).group_by(columns).aggregate([])
    commits = zip(*(distinct[name].to_pylist() for name in columns), strict=True)
    return {(lsn, time) for lsn, time in commits if lsn >= start}
