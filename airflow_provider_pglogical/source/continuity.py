"""Make sure that the slot continues the log, before anything is read from it."""

from collections.abc import Iterator

import pyarrow as pa

from airflow_provider_pglogical.errors import GapError, TransientError
from airflow_provider_pglogical.log import data_files
from airflow_provider_pglogical.log.formats import Manifest, Source
from airflow_provider_pglogical.log.log import DamagedError, Log
from airflow_provider_pglogical.postgres.connection import Connection, Database, scalar
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import Commit
from airflow_provider_pglogical.protocol.window import Window
from airflow_provider_pglogical.source.leaf_tracker import CatalogReading
from airflow_provider_pglogical.source.manifest_builder import ManifestBuilder
from airflow_provider_pglogical.source.negotiation import in_text
from airflow_provider_pglogical.source.slot import Slot
from airflow_provider_pglogical.source.window_reader import WindowReader

_PUBLICATIONS = "publication_names"
# Recovery resets the statistics, and a clean restart does not. Aurora refuses the replay functions.
_RECOVERED = "SELECT pg_is_in_recovery() OR coalesce(stats_reset > %s, true) FROM pg_stat_bgwriter"


def source_of(sender: Connection, slot: str) -> Source:
    """Which server a replication connection leads to."""
    system_id, timeline, _, database = sender.execute("IDENTIFY_SYSTEM").fetchall()[0]
    return Source(system_id, int(timeline), database, slot)


def identify(database: Database, slot: str, head: Manifest | None = None) -> Source:
    """Which server this is. With `head`, also require that it shares the log's history."""
    with database.connect(replication=True) as connection:
        source = source_of(connection, slot)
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


def require_slot(connection: Connection, name: str, slot: Slot | None, head: Manifest) -> Slot:
    end = head.end.lsn
    if slot is None:
        raise GapError(f"Slot {name} is gone, and with it the changes from {end} on.")
    if slot.lost:
        raise GapError(
            f"The server gave up slot {name} ({slot.lost}): {end} to {slot.wal_end} is missing."
        )
    if slot.confirmed_lsn > end:
        raise GapError(
            f"Slot {name} was advanced or made again by someone else: "
            f"{end} to {slot.confirmed_lsn} is missing."
        )
    if slot.wal_end < end:
        if scalar(connection, "SELECT pg_is_in_recovery()"):
            raise TransientError(f"The standby is at {slot.wal_end}, and {end} is needed. Retry.")
        raise GapError(
            f"The server's WAL ends before the log does, as after a restore: "
            f"it lacks {slot.wal_end} to {end}."
        )
    return slot


def require_same_overlap(database: Database, log: Log, head: Manifest, slot: Slot) -> None:
    """A slot falls back in a crash, but also in a restore, after which the WAL differs."""
    segments = list(_overlapping(log, head, slot.confirmed_lsn))
    if not segments or not head.agreement:
        return
    start, end = max(slot.confirmed_lsn, segments[-1].start.lsn), head.end.lsn
    stored: set[tuple[int, int]] = set()
    # The publication for append-only tables may be newer than these changes, and then cannot be
    # asked for. The other tables are compared without it.
    oldest = segments[-1].agreement or head.agreement
    same = oldest.parameters.get(_PUBLICATIONS) == head.agreement.parameters.get(_PUBLICATIONS)
    entries = [each for segment in segments for each in segment.entries.items()]
    unasked = {name for name, entry in entries if entry.definition.append_only and not same}
    damaged = set()  # these stop in their sinks, and must not stop capture too
    for name, entry in (each for each in entries if each[0] not in unasked):
        try:
            for chunk in entry.chunks:
                commits_of_chunk = _commits(
                    data_files.read(log.store, chunk.extent, columns=[0, 1])
                )
                stored.update(commit for commit in commits_of_chunk if commit[0] >= start)
        except DamagedError:
            damaged.add(name)
    followed = {
        name: entry.definition
        for name, entry in head.tables.items()
        if name not in damaged
        and name not in unasked
        and all(
            name in s.tables and s.tables[name].last_break == entry.last_break for s in segments
        )
    }
    # The changes of these partitions were not always kept as their tables'.
    unsteady = {event.leaf for entry in head.tables.values() for event in entry.leaf_breaks}
    agreement = in_text(oldest if unasked else head.agreement, "only commits are compared")
    # Capture has judged already whether a publication may be missing in this range.
    window = Window(slot.confirmed_lsn, end)
    reader = WindowReader(agreement, window, new_publications=agreement.publications)
    commits: list[Commit] = []
    reader.framer.commits = commits
    reading = CatalogReading(end, end, head.captured_at, lambda _: False)
    builder = ManifestBuilder(head, followed, reading, agreement.dialect)
    sent = {
        commit
        for piece in builder.without_edits(reader.read(database, slot.name, "stream"))
        if piece.described
        and builder.follows(piece.described.relation)
        and piece.described.relation.id not in unsteady
        for commit in _commits(piece.changes)
        if commit[0] >= start
    }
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


def _commits(changes: pa.RecordBatch) -> set[tuple[int, int]]:
    columns = ["commit_lsn", "commit_time"]
    distinct = pa.table(changes.select(columns)).group_by(columns).aggregate([])
    return set(zip(*(distinct[name].to_pylist() for name in columns), strict=True))
