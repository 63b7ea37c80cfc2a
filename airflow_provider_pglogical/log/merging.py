"""Merge the small segments of a continuous capture, so that a week of them is quick to read.

Segments are taken in blocks of a fixed size. One document, which is written once, stands for a
block from then on. Its segments stay for a day more, for the jobs that have planned with them.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_pglogical.errors import TransientError
from airflow_provider_pglogical.log import bases, data_files, indexing
from airflow_provider_pglogical.log.data_files import Attempt
from airflow_provider_pglogical.log.documents import DamagedError
from airflow_provider_pglogical.log.formats import Chunk
from airflow_provider_pglogical.log.indexing import Changes, MergedBlock, StoredManifest
from airflow_provider_pglogical.log.log import READS_AT_ONCE, Log, merged_path
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.threads import side_by_side

logger = logging.getLogger(__name__)

SMALL_BYTES = 4 << 20  # of a segment's changes
LONGEST = timedelta(hours=6)  # a block that took longer is no burden, and is better pruned in parts
_SETTING = attrgetter("end.epoch", "source", "agreement", "masked", "definition_files", "misdated")
_MEANING = attrgetter("attnums", "leaf", "attnums_by_name", "key")


class _Piece(NamedTuple):
    """A chunk with its rows. One without a table has the segment's other messages."""

    table: str | None
    chunk: Chunk
    rows: pa.RecordBatch


def due(log: Log) -> range:
    """The last numbers of the blocks that are yet to be merged."""
    head, size = log.head().number, indexing.BLOCK
    if head < 2 * size:
        return range(0)
    done = max([indexing.block_of(log.floor()), *log.merged_blocks()])
    return range(done + size, head - size + 1, size)


def merge(log: Log, block: int) -> int:
    """Merge a block, and return how many segments fewer it has.

    Nothing may rewrite the log's data files meanwhile, since the copies would escape it.
    """
    first, attempts = block - indexing.BLOCK + 1, list[Attempt]()
    segments: list[StoredManifest] = []
    if log.stored(block).captured_at - log.stored(first).captured_at <= LONGEST:
        try:
            starts = {base.position for base in bases.current(log)}
            for run in _runs(log.originals(range(first, block + 1)), starts):
                segments.append(_merged(log, run, attempts) if run[1:] else run[0])
        except DamagedError as error:  # which must stop only the tables that need that file
            logger.warning("Segments %d to %d are not merged. %s", first, block, error)
            segments = []
    if any(log.store.get(each.path) is None for each in attempts):
        raise TransientError("Merged files were deleted as those of a dead task. Retry.")
    stands = log.create(merged_path(block), MergedBlock(tuple(segments))) and bool(segments)
    for attempt in attempts:
        (attempt.keep if stands else attempt.discard)(log)
    return sum(each.merged for each in segments) if stands else 0


def _runs(
    segments: Sequence[StoredManifest], starts: set[Position]
) -> Iterator[list[StoredManifest]]:
    """Divide a block where its segments cannot be read alike, and around those that are large.

    A run also ends at each base's position in `starts`, so that later changes have other chunks.
    """
    if len(segments) < indexing.BLOCK:  # it is being pruned
        return
    run: list[StoredManifest] = []
    digests: dict[str, str] = {}
    for segment in segments:
        own = {name: each.definition for name, each in segment.changes.items()}
        if run and not (
            _SETTING(segment) == _SETTING(run[-1])
            and all(digests.get(name, digest) == digest for name, digest in own.items())
            and not any(run[-1].start <= each <= run[-1].end for each in starts)
            and _is_small(segment)
            and _is_small(run[-1])
        ):
            yield run
            run, digests = [], {}
        run.append(segment)
        digests |= own
    yield run


def _is_small(segment: StoredManifest) -> bool:
    """One of an earlier release never counts, as its definitions or its masks may yet change."""
    return segment.masked and sum(chunk.extent.size for _, chunk in _chunks(segment)) < SMALL_BYTES


def _chunks(segment: StoredManifest) -> list[tuple[str | None, Chunk]]:
    of_tables = [(name, chunk) for name, each in segment.changes.items() for chunk in each.chunks]
    return [*of_tables, *((None, chunk) for chunk in segment.messages)]


def _merged(log: Log, run: Sequence[StoredManifest], attempts: list[Attempt]) -> StoredManifest:
    """One segment with the changes of all. It has the last one's number, and its tables' states."""
    attempts.append(attempt := Attempt(Attempt.new_id(), segment=run[-1].number, merges=True))
    attempt.begin(log)
    chunks: dict[str | None, list[Chunk]] = defaultdict(list)
    waiting, size = list[_Piece](), 0
    for at in range(0, len(run), READS_AT_ONCE):
        some = run[at : at + READS_AT_ONCE]
        for pieces in side_by_side(partial(_read, log), some, READS_AT_ONCE):
            waiting += pieces
            size += sum(each.chunk.extent.size for each in pieces)
        if waiting and (size >= data_files.FILE_BYTES or some[-1] is run[-1]):
            for table, chunk in _write(log, attempt, waiting):
                chunks[table].append(chunk)
            waiting, size = [], 0
    by_table: dict[str, list[Changes]] = defaultdict(list)
    for segment in run:
        for name, each in segment.changes.items():
            by_table[name].append(each)
    changes = {
        name: replace(
            parts[0],
            chunks=tuple(chunks[name]),
            truncations=tuple(each for part in parts for each in part.truncations),
            leaf_events=tuple(each for part in parts for each in part.leaf_events),
        )
        for name, parts in by_table.items()
    }
    return replace(
        run[-1],
        start=run[0].start,
        began=run[0].began,
        merged=len(run) - 1,
        attempt=attempt.id,
        changes=changes,
        messages=tuple(chunks[None]),
    )


def _read(log: Log, segment: StoredManifest) -> list[_Piece]:
    chunks = _chunks(segment)
    batches = data_files.read_all(log.store, [chunk.extent for _, chunk in chunks])
    return [_Piece(*each, rows) for each, rows in zip(chunks, batches, strict=True) if len(rows)]


def _write(log: Log, attempt: Attempt, pieces: list[_Piece]) -> Iterator[tuple[str | None, Chunk]]:
    """Store one chunk for all pieces that share a table, a Relation message and its meaning."""
    groups: dict[object, list[_Piece]] = defaultdict(list)
    for piece in pieces:
        relation = tuple((piece.rows.schema.metadata or {}).items())
        groups[piece.table, relation, _MEANING(piece.chunk)].append(piece)
    tables = [pa.Table.from_batches(each.rows for each in group) for group in groups.values()]
    extents = data_files.write(log.store, attempt.id, tables)
    for group, extent in zip(groups.values(), extents, strict=True):
        chunks = [each.chunk for each in group]
        whole = replace(
            chunks[0],
            extent=extent,
            last_lsn=max(each.last_lsn for each in chunks),
            inserts=sum(each.inserts for each in chunks),
            updates=sum(each.updates for each in chunks),
            deletes=sum(each.deletes for each in chunks),
        )
        yield group[0].table, whole
