"""Capture: store each window in the log, and only then let the slot go past it."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.config.pipeline import Pipeline
from airflow_provider_pglogical.errors import GapError, TransientError
from airflow_provider_pglogical.log import bases, cuts, data_files, protections
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.formats import Chunk, Extent, Manifest, Prepared
from airflow_provider_pglogical.log.log import DamagedError, Log
from airflow_provider_pglogical.log.segment_writer import SegmentWriter
from airflow_provider_pglogical.log.store import Store
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.postgres.connection import Connection, Database, scalar
from airflow_provider_pglogical.protocol.lsn import LSN
from airflow_provider_pglogical.protocol.messages import to_datetime
from airflow_provider_pglogical.protocol.window import Window
from airflow_provider_pglogical.source import (
    advancing,
    checks,
    continuity,
    negotiation,
    read_ahead,
    slot,
    table_reader,
)
from airflow_provider_pglogical.source.leaf_tracker import CatalogReading
from airflow_provider_pglogical.source.manifest_builder import ManifestBuilder
from airflow_provider_pglogical.source.protection import memory
from airflow_provider_pglogical.source.protection.masking import Masker
from airflow_provider_pglogical.source.protection.windows import WindowMasking
from airflow_provider_pglogical.source.read_ahead import ReadAhead
from airflow_provider_pglogical.source.stride import Stride
from airflow_provider_pglogical.source.transports import Batch
from airflow_provider_pglogical.source.window_reader import (
    NoBinaryError,
    SpillError,
    Transport,
    WindowReader,
)

logger = logging.getLogger(__name__)

# (changes, bytes of WAL) per window. Each read starts over at restart_lsn, so the stream, which
# holds nothing on the server, takes larger ones.
DEFAULT_BOUNDS = {"sql": (5_000_000, 1 << 30), "stream": (20_000_000, 16 << 30)}
_CATALOG_READS = 3
_MOST_CHANGES = 2**31 - 1  # that a peek can be asked for
# While its detachment is pending, a partition counts as the root of its own tree.
_IS_ATTACHED = """
    relispartition
    AND NOT (SELECT relispartition FROM pg_class WHERE oid = pg_partition_root(c.oid))
"""
_PARTITIONS = f"""
    SELECT count(*) FROM unnest(%s::oid[], %s::oid[]) AS hidden (oid, root)
    JOIN pg_class c USING (oid)
    WHERE {_IS_ATTACHED} AND (root IS NULL OR root = pg_partition_root(c.oid))
"""
# Relations that cannot have left a table within the slot's backlog, as detaching updates pg_class.
_NEVER_DETACHED = f"""
    SELECT c.oid FROM pg_class c, pg_replication_slots s
    WHERE c.oid = ANY(%s::oid[]) AND slot_name = %s
      AND ({_IS_ATTACHED} OR age(c.xmin) > age(catalog_xmin))
"""


@dataclass(frozen=True)
class Bounds:
    """How far a capture goes, and in what windows."""

    end_lsn: LSN | None = None
    max_changes: int | None = None  # these two bound each window, as far as `Stride` allows
    max_bytes: int | None = None


@dataclass(frozen=True)
class StoredTransaction:
    """The messages of a prepared transaction that waits in the log."""

    store: Store
    extents: tuple[Extent, ...]

    def __iter__(self) -> Iterator[pa.LargeBinaryArray]:
        try:
            yield from (data_files.read(self.store, extent)["message"] for extent in self.extents)
        except DamagedError as error:
            raise GapError(f"A prepared transaction cannot be read. {error}") from None


def prepared_in(log: Log, head: Manifest) -> dict[int, Iterable[pa.LargeBinaryArray]]:
    return {each.xid: StoredTransaction(log.store, each.extents) for each in head.prepared}


def _partitions(definitions: Mapping[str, Definition]) -> dict[str, list[tuple[int, str, int]]]:
    return {
        name: [(leaf.oid, leaf.attachment, leaf.filenode) for leaf in table.leaves]
        for name, table in definitions.items()
        if table.partitioned
    }


class _Unprotected(Exception):
    """The window has shown that another column is protected, so the catalog is to be read again."""


class Capture:
    """One pass up to the present. The connection must hold the slot `exclusively`."""

    def __init__(
        self,
        pipeline: Pipeline,
        database: Database,
        connection: Connection,
        log: Log,
        hash_key: str | None,
    ) -> None:
        self._hash_key = hash_key
        self._pipeline, self._database, self._connection = pipeline, database, connection
        self._log, self._head = log, log.head()
        self._source = continuity.identify(database, pipeline.slot, self._head)
        self._catch_up_slot()
        self._forget_bases_of_another_timeline()
        self._clocks = slot.read_clocks(connection)
        self._check_dates()
        self._read_catalog()
        proposal = negotiation.propose(
            connection, pipeline.name, pipeline.plugin, self._tables.definitions.values()
        )
        # DDL since the negotiate step may call for other parameters, whose answer the read checks.
        self._agreement = negotiation.settled(connection, log, proposal) or proposal
        self._new_publications = proposal.publications_new_since(self._head.agreement)

    def run(self, bounds: Bounds) -> list[Manifest]:
        with contextlib.closing(ReadAhead(self._database, self._pipeline.slot)) as ahead:
            return self._run(bounds, ahead)

    def _run(self, bounds: Bounds, ahead: ReadAhead) -> list[Manifest]:
        end = min(self.now, self.now if bounds.end_lsn is None else bounds.end_lsn)
        segments: list[Manifest] = []
        transport, stride = (
            self._choose_transport(end),
            Stride(self._connection, self._pipeline.slot),
        )
        paired = transport == "sql" and self._may_read_ahead(end, bounds)
        if paired:
            size = read_ahead.paired_size(end - self._head.end.lsn, DEFAULT_BOUNDS["sql"][1])
            bounds = replace(bounds, max_bytes=size)
        # Even an empty window is stored: it dates the log, and records the catalog.
        while self._head.end.lsn < end or (not segments and end == self.now):
            window = self._window(self._head.end.lsn, end, bounds, transport, stride.factor)
            peeked = ahead.take(self._agreement, window)
            if peeked is None:
                ahead.close()
                if paired and stride.factor == 1 and window.end < end:
                    following = self._window(LSN(window.end), end, bounds, transport, 1)
                    ahead.start(self._agreement, following)
            try:
                head = self._store(window, transport, peeked)
            except NoBinaryError as error:
                self._agreement = negotiation.in_text(self._agreement, str(error))
            except _Unprotected:
                self._read_catalog()
            except SpillError:
                if paired:  # two peeks need twice the room
                    paired = False
                    ahead.close()
                elif transport == "sql" and self._pipeline.transport == "auto":
                    transport = "stream"
                elif not stride.shorten():
                    raise
            else:
                if head is None:
                    break
                self._head = head
                advancing.advance(self._database, self._connection, self._pipeline.slot, head)
                segments.append(head)
                logger.info(
                    "Captured %s to %s over %s: %s; %s bytes of WAL to go",
                    *(head.start.lsn, head.end.lsn, transport),
                    "1 change" if head.changes == 1 else f"{head.changes:,} changes",
                    f"{end - head.end.lsn:,}",
                )
                if window.held_back:
                    logger.info(
                        "The next commit is not visible yet, and waits for the next capture"
                    )
                    break
                if peeked is None:  # the copy's spills are not counted on the slot
                    stride.adjust()
        return segments

    def _may_read_ahead(self, end: LSN, bounds: Bounds) -> bool:
        """Not where someone has bounded the load, nor where a copy would read differently."""
        bounded = bounds.max_changes or bounds.max_bytes
        plain = not (self._slot.two_phase or self._agreement.streaming)
        return plain and not bounded and end - self._head.end.lsn >= read_ahead.MIN_BACKLOG

    def _read_catalog(self) -> None:
        """The catalog must be later than every window that it is stored with.

        If partitions have changed, the end is fixed again, so that this capture passes that DDL.
        """
        connection, seen = self._connection, _partitions(self._head.definitions)
        replayed = bool(seen) and continuity.may_have_replayed(connection, self._source, self._head)
        for _ in range(_CATALOG_READS):
            self.now = slot.readable_lsn(connection)
            self._tables = table_reader.published(
                connection, self._pipeline, self._log, self._hash_key, replayed=replayed
            )
            partitions = _partitions(self._tables.definitions)
            if passed := all(seen.get(name, each) == each for name, each in partitions.items()):
                break
            seen = partitions
        protections.record(self._log, self._tables.protections, self._head.number + 1)
        read_at = slot.inserted_lsn(connection)
        removed_by = self.now if passed else read_at
        self._reading = CatalogReading(read_at, removed_by, self._clocks.now, self._knows_leaves)

    @cached_property
    def _histories(self) -> dict[str, TableLog]:
        return table_logs(self._log)

    def _knows_leaves(self, name: str) -> bool:
        table_log = self._histories.get(name)
        base = None if table_log is None or table_log.needs_snapshot else table_log.newest_base
        return base is None or base.leaves is not None

    def _catch_up_slot(self) -> None:
        name, head = self._pipeline.slot, self._head
        released = slot.released(self._connection, name)
        self._slot = continuity.require_slot(self._connection, name, released, head)
        if self._slot.confirmed_lsn < head.end.lsn:
            continuity.require_same_overlap(self._database, self._log, head, self._slot)
            advancing.advance(self._database, self._connection, name, head)

    def _forget_bases_of_another_timeline(self) -> None:
        """Format 1 stored a base before the log had reached it, so it may lie beyond a fork."""
        if self._source != self._head.source:
            for base in bases.newest(self._log).values():
                if base.position > self._head.end:
                    bases.remove(self._log, base)

    def _check_dates(self) -> None:
        clocks, head = self._clocks, self._head
        if not clocks.agree:
            logger.warning(
                "The source's clock says %s, and this machine's %s. The log goes by the earlier. "
                "Correct the one that is wrong, or dated runs will lag or fail.",
                *(time.isoformat(timespec="seconds") for time in clocks),
            )
        if misdated := cuts.misdated(self._log, head, max(clocks)):
            logger.warning(
                "Segments %d to %d were dated by a fast clock. Their changes count as made just "
                "before this capture.",
                *(misdated.first, misdated.last),
            )
            self._head = replace(
                head, reached=misdated.reached, misdated=(misdated, *head.misdated)
            )

    def _choose_transport(self, end: LSN) -> Transport:
        if self._pipeline.transport != "auto":
            return self._pipeline.transport
        start, (_, window_bytes) = self._head.end.lsn, DEFAULT_BOUNDS["sql"]
        pinned = start - (self._slot.restart_lsn or start)
        return "stream" if min(pinned, end - start) > window_bytes else "sql"

    def _window(
        self, start: LSN, end: LSN, bounds: Bounds, transport: Transport, factor: int
    ) -> Window:
        changes, size = DEFAULT_BOUNDS[transport]
        end = min(end, LSN(start + (bounds.max_bytes or size) * factor))
        changes = min((bounds.max_changes or changes) * factor, _MOST_CHANGES)
        return Window(start, end, changes, self._tables.visibility)

    def _store(
        self, window: Window, transport: Transport, peeked: Iterator[Batch] | None
    ) -> Manifest | None:
        """None for an empty window with partitions' DDL, which a later window has a place for."""
        head, log, agreement = self._head, self._log, self._agreement
        reader = WindowReader(
            agreement, window, head.next_ordinal, prepared_in(log, head), self._new_publications
        )
        definitions = self._tables.definitions | self._tables.still_followed
        ignored = self._tables.taken_out.keys() - definitions.keys()
        departed = {*self._departed(), *ignored}
        builder = ManifestBuilder(
            head, definitions, self._reading, agreement.dialect, sorted(departed), ignored
        )
        masker, replays = Masker(agreement.dialect, self._hash_key), bool(head.prepared)
        masking = WindowMasking(builder, self._tables.selection, masker, replays=replays)
        slot.released(self._connection, self._pipeline.slot)
        with SegmentWriter(log, head.number + 1) as writer:
            from_slot = reader.read(self._database, self._pipeline.slot, transport)
            pieces = from_slot if peeked is None else reader.read_peeked(peeked)
            for piece in builder.without_edits(pieces):
                if builder.admit(piece):
                    writer.add(masking.piece(piece))
            messages = tuple(
                chunk
                for described, chunk in writer.finish()
                if not (described and builder.file(described.relation, chunk))
            )
            self._note_strangers(reader, builder)
            prepared = tuple(self._prepared(reader, writer, masking))
            self._require_protected(masking)
            manifest = replace(self._manifest(reader, builder, writer, messages), prepared=prepared)
        if manifest.start == manifest.end and any(e.leaf_events for e in manifest.tables.values()):
            writer.discard()
            return None
        if not log.append(manifest):
            writer.discard()
            raise TransientError(f"Another capture wrote segment {manifest.number} first. Retry.")
        writer.keep()
        return manifest

    def _prepared(
        self, reader: WindowReader, writer: SegmentWriter, masking: WindowMasking
    ) -> Iterator[Prepared]:
        for xid, each in reader.sequencer.prepared.items():
            if isinstance(each, StoredTransaction):
                yield Prepared(xid, each.extents)
            else:
                yield Prepared(
                    xid, writer.add_prepared(masking.prepared(each, reader.window.start))
                )

    def _require_protected(self, masking: WindowMasking) -> None:
        record = self._tables.protections
        for table, column in masking.unseen:
            record = replace(record, pipeline=memory.with_column(record.pipeline, table, column))
        if masking.unseen:
            protections.record(self._log, record, self._head.number + 1)
            raise _Unprotected

    def _note_strangers(self, reader: WindowReader, builder: ManifestBuilder) -> None:
        for commit in reader.sequencer.unmatched:
            if self._may_be_anothers(commit.lsn):
                builder.break_all("a transaction was prepared before capture began", commit.lsn)
        for relation, commit_lsn in reader.oversized:
            builder.note_unusable(relation, "one of its changes was too large to keep", commit_lsn)
        builder.note_leaves(reader.framer, reader.window.end - 1)
        hidden = builder.hidden_partitions(reader.framer)
        if hidden and scalar(self._connection, _PARTITIONS, [*hidden], [*hidden.values()]) < len(
            hidden
        ):
            builder.break_via_root(reader.window.end - 1)
        if suspects := builder.possible_partitions():
            cleared = self._connection.execute(_NEVER_DETACHED, [[*suspects], self._pipeline.slot])
            builder.note_lost_partitions(suspects - {row.oid for row in cleared})
        if self._head.tables and checks.misses_new_tables(self._connection, self._pipeline):
            for name in self._tables.definitions.keys() - self._head.tables.keys():
                reason = "this minor version of PostgreSQL may not have sent its first changes"
                builder.note_loss(name, reason, reader.window.start)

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
        writer: SegmentWriter,
        messages: tuple[Chunk, ...],
    ) -> Manifest:
        head, entries, agreement = self._head, builder.entries(), self._agreement
        departed = {name: entries.pop(name) for name in self._tables.still_followed}
        if head.agreement and head.agreement.parameters == agreement.parameters:
            agreement = replace(agreement, answer=head.agreement.answer)
        reached = self._clocks.now
        if reader.window.end < self.now:
            reached = min(reached, to_datetime(reader.framer.latest_time))
        dropped = tuple(self._dropped(entries.keys()))
        return Manifest(
            number=head.number + 1,
            start=head.end,
            end=head.end.at(reader.window.end),
            captured_at=self._clocks.now,
            reached=max(head.reached, reached),
            source=self._source,
            next_ordinal=reader.framer.ordinal,
            agreement=negotiation.answered(agreement, reader.framer.startup),
            tables=entries,
            dropped=dropped,
            refused={k: v for k, v in self._tables.refused.items() if k not in dropped},
            messages=messages,
            attempt=writer.attempt,
            departed=builder.departed_entries() | departed,
            misdated=head.misdated,
            generation=head.generation,
            masked=True,
            taken_out=self._tables.taken_out,
        )

    def _departed(self) -> list[str]:
        """The dropped tables whose last changes a changelog may still want."""
        head, dropped = self._head, self._dropped(self._tables.definitions)
        pruned_to = self._log.segment(self._log.floor()).end if head.departed else head.end
        kept = (
            name for name, entry in head.departed.items() if entry.last_break.latest > pruned_to
        )
        return sorted({*head.tables, *head.taken_out, *kept}.intersection(dropped))

    def _dropped(self, present: Iterable[str]) -> list[str]:
        gone = {*self._head.tables, *self._head.dropped, *self._head.taken_out} - set(present)
        return sorted(filter(self._is_selected, gone))

    def _is_selected(self, name: str) -> bool:
        entry = self._head.entry(name)
        ancestors = entry.definition.ancestors if entry else ()
        return self._pipeline.selection.options(TableName.parse(name), ancestors) is not None
