"""Capture: store each window in the log, and only then let the slot go past it."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Self

import pyarrow as pa

from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.errors import GapError, TransientError
from airflow_provider_pglogical.log import bases, data_files, protections, times
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Chunk, Extent, Manifest, Prepared
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.segment_writer import SegmentWriter
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.postgres.connection import Connection, Database
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import to_datetime
from airflow_provider_pglogical.protocol.startup import Agreement
from airflow_provider_pglogical.protocol.window import Window
from airflow_provider_pglogical.source import (
    checks,
    continuity,
    negotiation,
    quiet,
    slot,
    stream,
)
from airflow_provider_pglogical.source.capture_catalog import CaptureCatalog, Following
from airflow_provider_pglogical.source.manifest_builder import ManifestBuilder
from airflow_provider_pglogical.source.pacing import Pacing
from airflow_provider_pglogical.source.protection import memory
from airflow_provider_pglogical.source.protection.windows import WindowMasking
from airflow_provider_pglogical.source.slot_cursor import SlotCursor
from airflow_provider_pglogical.source.window_reader import NoBinaryError, SpillError, WindowReader
from airflow_provider_pglogical.wording import counted

logger = logging.getLogger(__name__)

QUIET_NOTES = timedelta(seconds=4)  # the least time between two notes that nothing has changed


@dataclass(frozen=True)
class Bounds:
    """How far a capture goes, and in what windows."""

    end_lsn: LSN | None = None
    max_changes: int | None = None  # these two bound each window, as far as `Pacing` allows
    max_bytes: int | None = None


@dataclass(frozen=True)
class _StoredTransaction:
    """The messages of a prepared transaction that waits in the log."""

    store: Store
    extents: tuple[Extent, ...]

    def __iter__(self) -> Iterator[pa.LargeBinaryArray]:
        try:
            yield from (data_files.read(self.store, extent)["message"] for extent in self.extents)
        except DamagedError as error:
            raise GapError(f"A prepared transaction cannot be read. {error}") from None


class Capture:
    """One turn at the slot, whose `SlotLock` the connection must hold until the block's end.

    One that is `following` the source is run again and again. It keeps its stream open in between,
    and stores no window that is quiet.
    """

    _agreement: Agreement  # from the first run on

    def __init__(
        self,
        pipeline: Pipeline,
        database: Database,
        connection: Connection,
        log: Log,
        hash_key: str | None,
        following: Following | None = None,
    ) -> None:
        self._pipeline, self._database, self._connection = pipeline, database, connection
        self._log, self._head, self._hash_key = log, log.head(), hash_key
        self._following = following
        self._source = continuity.identify(database, pipeline.slot, self._head)
        self._slot = continuity.catch_up(database, connection, pipeline.slot, log, self._head)
        if self._source != self._head.source:
            # Format 1 stored a base before the log had reached it, so it may lie beyond a fork.
            for base in bases.newest(log).values():
                if base.position > self._head.end:
                    bases.remove(log, base)
        self._cursor = SlotCursor(database, connection, pipeline.slot)
        self._catalog = CaptureCatalog(pipeline, connection, self._source, log, hash_key, following)
        self._is_first_run = True
        if following:
            following.watch.check_protections()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        if error is None:
            self._cursor.release(self._head)
        else:
            self._cursor.close()

    @property
    def now(self) -> LSN:
        """Where the WAL ended when the last run read the catalog."""
        return self._catalog.end

    def run(self, bounds: Bounds) -> Iterator[Manifest]:
        """Capture up to the present. Each segment is yielded once the slot may pass it."""
        self._clocks = slot.read_clocks(self._connection)
        self._check_dates()
        if self._catalog.read(self._head, self._clocks.now) or self._is_first_run:
            self._agree()
        self._new_publications = self._agreement.publications_new_since(self._head.agreement)
        self._is_first_run, may_confirm = False, stream.may_confirm(self._connection)
        end = min(self.now, self.now if bounds.end_lsn is None else bounds.end_lsn)
        pacing = Pacing(
            self._pipeline,
            self._database,
            self._connection,
            self._slot,
            Window(self._head.end.lsn, end, bounds.max_changes),
            bounds.max_bytes,
            streaming=self._agreement.streaming,
            keeps_stream=may_confirm and self._following is not None,
        )
        # Even an empty window is stored: it dates the log, and records the catalog.
        goes_on = self._head.end.lsn < end or end == self.now
        with contextlib.closing(pacing):
            while goes_on:
                window, manifest, writer = self._write_next_window(pacing)
                goes_on = window.end < end and not window.held_back
                # A new stream describes each relation anew, and so shows again what is wrong.
                steady = quiet.is_steady(manifest, self._log.segment(self._head.number))
                keeps_stream = may_confirm and steady and bool(goes_on or self._following)
                if self._following and steady and not goes_on and self._skip(manifest):
                    if not keeps_stream:
                        self._cursor.release(self._head)
                elif self._append(manifest, writer):
                    self._cursor.advance(self._head, keeps_stream=keeps_stream)
                    self._tell(window, pacing, end)
                    yield manifest
                    if goes_on and not self._cursor.has_stream:
                        pacing.advanced(manifest.end.lsn)
                else:
                    break

    def receive(self) -> None:
        """Call this now and then between two runs."""
        self._cursor.receive()

    def _tell(self, window: Window, pacing: Pacing, end: LSN) -> None:
        head, level = self._head, logging.DEBUG if self._following else logging.INFO
        logger.log(
            level,
            "Captured %s to %s over %s: %s; %s bytes of WAL to go",
            *(head.start.lsn, head.end.lsn, pacing.transport),
            *(counted(head.changes, "change"), f"{end - head.end.lsn:,}"),
        )
        if window.held_back:
            logger.log(level, "The next commit is not visible yet, so the next capture takes it")

    def _skip(self, manifest: Manifest) -> bool:
        """Leave out a window if it is quiet, and now and then tell readers that it was."""
        if not quiet.may_be_skipped(manifest, self._head):
            return False
        if manifest.captured_at - self._log.progress(self._head).captured_at >= QUIET_NOTES:
            self._log.note_quiet(self._head, manifest)
        return True

    def _write_next_window(self, pacing: Pacing) -> tuple[Window, Manifest, SegmentWriter]:
        """Write a window's data files. It is read again for as long as that shows a better way."""
        while True:
            window = pacing.window(self._head.end.lsn, self._catalog.tables.visibility)
            selection, dialect = self._catalog.tables.selection, self._agreement.dialect
            masking = WindowMasking(
                selection, dialect, self._hash_key, has_prepared=bool(self._head.prepared)
            )
            try:
                with SegmentWriter(self._log, self._head.number + 1) as writer:
                    manifest = self._write(window, pacing, masking, writer)
            except NoBinaryError as error:
                self._agreement = negotiation.in_text(self._agreement, str(error))
            except SpillError:
                if not pacing.make_room():
                    raise
            else:
                if not masking.unrecorded:
                    return window, manifest, writer
                writer.discard()  # it may have those columns in clear, under other names
                record = memory.with_columns(self._catalog.tables.protections, masking.unrecorded)
                protections.record(self._log, record, manifest.number)
                self._cursor.release(self._head)
                self._catalog.read(self._head, self._clocks.now, afresh=True)

    def _write(
        self, window: Window, pacing: Pacing, masking: WindowMasking, writer: SegmentWriter
    ) -> Manifest:
        head, builder = self._head, self._catalog.builder(self._head, masking)
        stored = {e.xid: _StoredTransaction(self._log.store, e.extents) for e in head.prepared}
        reader = WindowReader(
            self._agreement, window, head.next_ordinal, dict(stored), self._new_publications
        )
        for chunk in filter(None, map(builder.admit, self._cursor.read(reader, pacing, head))):
            writer.add(chunk)
        messages = tuple(
            chunk
            for described, chunk in writer.finish()
            if not (described and builder.add_chunk(described.relation, chunk))
        )
        self._note_unsent(reader, builder)
        prepared = tuple(
            Prepared(xid, each.extents)
            if isinstance(each, _StoredTransaction)
            else Prepared(
                xid, writer.add_prepared(masking.prepared(each, builder.route, window.start))
            )
            for xid, each in reader.sequencer.prepared.items()
        )
        return self._manifest(reader, builder, messages, prepared, writer.attempt)

    def _append(self, manifest: Manifest, writer: SegmentWriter) -> bool:
        """False for an empty window with partitions' DDL, which a later window has a place for."""
        if manifest.start == manifest.end and any(e.leaf_events for e in manifest.tables.values()):
            writer.discard()
            self._cursor.release(self._head)
            return False
        if not self._log.append(manifest):
            writer.discard()
            raise TransientError(f"Another capture wrote segment {manifest.number} first. Retry.")
        writer.keep()
        self._head = manifest
        return True

    def _check_dates(self) -> None:
        clocks, head = self._clocks, self._head
        if self._is_first_run and not clocks.agree:
            logger.warning(
                "The source's clock says %s, and this machine's %s. The log goes by the earlier. "
                "Correct the one that is wrong, or dated runs will lag or fail.",
                *(time.isoformat(timespec="seconds") for time in clocks),
            )
        if misdated := times.misdated(self._log, head, max(clocks)):
            logger.warning(
                "Segments %d to %d were dated by a fast clock. Their changes count as made just "
                "before this capture.",
                *(misdated.first, misdated.last),
            )
            self._head = replace(
                head, reached=misdated.reached, misdated=(misdated, *head.misdated)
            )

    def _agree(self) -> None:
        connection, pipeline = self._connection, self._pipeline
        proposal = negotiation.propose(
            connection, pipeline.name, pipeline.plugin, self._catalog.tables.definitions.values()
        )
        # DDL since the negotiate step may call for other parameters, whose answer the read checks.
        self._agreement = negotiation.settled(connection, self._log, proposal) or proposal

    def _note_unsent(self, reader: WindowReader, builder: ManifestBuilder) -> None:
        """Note the changes that the server may have kept from this window."""
        for commit in reader.sequencer.unmatched:
            if self._may_be_anothers(commit.lsn):
                builder.break_all("a transaction was prepared before capture began", commit.lsn)
        builder.finish(reader, self._connection, self._pipeline.slot)
        if self._head.tables and checks.misses_new_tables(self._connection, self._pipeline):
            for name in self._catalog.tables.definitions.keys() - self._head.tables.keys():
                reason = "this minor version of PostgreSQL may not have sent its first changes"
                builder.tables[name].note_loss(reason, reader.window.start)

    def _may_be_anothers(self, commit_lsn: int) -> bool:
        """Whether an adopted slot's last reader may have been sent this prepared transaction.

        If not, it has no changes, as when it only locked rows. A snapshot outwaits all that were
        prepared before it.
        """
        if self._log.identity.owns_slot or self._head.end.epoch > 1:
            return False
        snapshots = (base.snapshot_position for base in bases.newest(self._log).values())
        return all(position.lsn > commit_lsn for position in snapshots)

    def _manifest(
        self,
        reader: WindowReader,
        builder: ManifestBuilder,
        messages: tuple[Chunk, ...],
        prepared: tuple[Prepared, ...],
        attempt: str | None,
    ) -> Manifest:
        head, tables, agreement = self._head, self._catalog.tables, self._agreement
        if head.agreement and head.agreement.parameters == agreement.parameters:
            agreement = replace(agreement, answer=head.agreement.answer)
        reached, dropped = self._clocks.now, self._catalog.dropped(head)
        if reader.window.end < self.now:
            reached = min(reached, to_datetime(reader.framer.latest_time))
        departed = builder.departed | {name: builder.tables[name] for name in tables.still_followed}
        return Manifest(
            number=head.number + 1,
            start=head.end,
            end=head.end.at(reader.window.end),
            captured_at=self._clocks.now,
            reached=max(head.reached, reached),
            source=self._source,
            next_ordinal=reader.framer.ordinal,
            agreement=negotiation.answered(agreement, reader.framer.startup),
            tables={name: builder.tables[name].build() for name in tables.definitions},
            departed={name: table.build() for name, table in departed.items()},
            dropped=dropped,
            refused={k: v for k, v in tables.refused.items() if k not in dropped},
            messages=messages,
            prepared=prepared,
            attempt=attempt,
            misdated=head.misdated,
            generation=head.generation,
            masked=True,
            taken_out=tables.taken_out,
        )
