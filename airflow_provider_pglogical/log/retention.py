"""What the log may let go of, and the deleting of it. Every step can be cut short and repeated."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from airflow_provider_pglogical.log import bases, data_files, indexing, snapshot_progress
from airflow_provider_pglogical.log.formats import Base, Manifest, Segment
from airflow_provider_pglogical.log.indexing import MergedBlock, StoredManifest
from airflow_provider_pglogical.log.log import READS_AT_ONCE, Log, merged_path, segment_path
from airflow_provider_pglogical.log.store import SCRATCH
from airflow_provider_pglogical.log.table_log import TableLog, table_logs
from airflow_provider_pglogical.protocol.lsn import Position
from airflow_provider_pglogical.threads import side_by_side

T = TypeVar("T")
ORIGINALS_KEPT = timedelta(days=1)
_ABANDONED = timedelta(days=3)


def horizon(log: Log, head: Manifest, before: datetime, needed_from: Position | None) -> Manifest:
    """The last segment that was captured before this time, and has no change that is needed.

    A snapshot that is under way needs those since its start, however long it takes.
    """
    starts = (each.position for each in data_files.attempts(log) if each.is_snapshot)
    kept = min(filter(None, [needed_from, *starts]), default=None)

    def needed(segment: Segment) -> bool:
        return segment.captured_at >= before or bool(kept and segment.end > kept)

    floor = log.floor()
    if floor == head.number or needed(log.stored(floor + 1)):
        return log.segment(floor)
    first = log.search(head, needed)
    return log.segment(log.before(first, floor).number) if needed(first) else first


def prune(log: Log, floor: Manifest) -> None:
    """Delete the segments up to `floor`, whose changes no table may still need."""
    if floor.number > log.floor():
        log.raise_floor(floor.number)
    elif floor.number < 2 or log.store.get(segment_path(floor.number - 1)) is None:
        return  # an earlier call has left nothing either
    _delete_unshared(log, floor.number)
    undecided = _prepared_files(floor)
    _prune_merged(log, floor.number, undecided)
    older = [p for p in sorted(log.list("segments"))[1:] if p < segment_path(floor.number)]

    def delete_data(path: str) -> None:
        if segment := log.read(Segment, path):
            _delete_data(log, segment.attempt, _prepared_files(segment), keep=undecided)

    delete_data(segment_path(floor.number))
    for at in range(0, len(older), indexing.BLOCK):
        _for_each(delete_data, paths := older[at : at + indexing.BLOCK])
        _delete_in_order(log, paths)
    _expire(log, "runs", floor.captured_at)


def _prune_merged(log: Log, floor: int, undecided: set[str]) -> None:
    for block in (each for each in log.merged_blocks() if each <= indexing.block_of(floor)):
        merged = log.read(MergedBlock, merged_path(block)) or MergedBlock()
        for segment in (each for each in merged.segments if each.number <= floor):
            _delete_data(log, segment.attempt, _prepared_files(segment), keep=undecided)
        if block < floor:
            log.store.delete([merged_path(block)])


def delete_originals(log: Log) -> None:
    """Delete the segments that were merged so long ago that no job can still be reading them."""
    long_ago, floor = datetime.now(UTC) - ORIGINALS_KEPT, log.floor()
    due: list[StoredManifest] = []
    for block in (each for each, at in reversed(log.merged_blocks().items()) if at < long_ago):
        stored = log.read(MergedBlock, merged_path(block)) or MergedBlock()
        merged = [each for each in stored.segments if each.merged and each.number > floor]
        if merged and not log.has_originals(merged[-1]):
            break  # they go oldest first
        due += reversed(merged)
    for segment in reversed(due):
        _delete_originals(log, segment, floor)


def _delete_originals(log: Log, merged: StoredManifest, floor: int) -> None:
    originals = log.originals(range(max(floor + 1, merged.numbers.start), merged.number + 1))
    keep = _prepared_files(merged)
    _for_each(lambda each: _delete_data(log, each.attempt, set(), keep), originals)
    indexes = {each.index for each in originals if each.index} - {merged.index}
    own = [
        path
        for path in indexes
        if indexing.written_by(path) >= max(floor + 1, merged.numbers.start)
    ]
    _delete_in_order(log, [*own, *(segment_path(each.number) for each in originals)])


def _delete_in_order(log: Log, paths: list[str]) -> None:
    """The last goes last, so that it shows whether any is left."""
    _for_each(lambda path: log.store.delete([path]), paths[:-1])
    log.store.delete(paths[-1:])


def _for_each(work: Callable[[T], None], items: Iterable[T]) -> None:
    list(side_by_side(work, items, READS_AT_ONCE))


def _prepared_files(segment: Segment) -> set[str]:
    return {extent.file for each in segment.prepared for extent in each.extents}


def _delete_data(log: Log, attempt: str | None, files: set[str], keep: set[str]) -> None:
    """Delete an attempt's folder, and the folders of the files that it took over from others."""
    folders = {file.rpartition("/")[0] for file in files}
    for folder in folders | ({data_files.folder(attempt)} if attempt else set()):
        log.store.delete_folder(folder, keep=keep)


def _delete_unshared(log: Log, floor: int) -> None:
    """Delete the index and definition files that the oldest kept manifest does not refer to.

    No later manifest does either. That also holds for those of a capture that died or lost a race.
    """
    stored = log.stored(floor)
    named = {stored.index, *stored.definition_files}
    for folder in indexing.FOLDERS:
        paths = log.list(folder).keys() - named
        log.store.delete(path for path in paths if indexing.written_by(path) <= floor)


def sweep(log: Log, is_outdated: Callable[[data_files.Attempt], bool] = lambda _: False) -> None:
    """Delete the files of dead or outdated attempts, and the bases that nothing can use."""
    long_ago = datetime.now(UTC) - _ABANDONED
    attempts, stored = data_files.attempts(log), sorted(log.list("bases"))
    bases.forget_listing(log)
    tables = table_logs(log)
    for attempt, began in attempts.items():
        idle = began < long_ago and not _written_since(log, attempt, long_ago)
        is_over = idle or is_outdated(attempt)
        _resolve(log, attempt, tables.get(attempt.table or ""), abandoned=is_over)
    snapshot_progress.sweep(log)
    live = {bases.path_of(base): base for each in tables.values() for base in _in_use(each)}
    in_use = {file for base in live.values() for file in base.files}
    if unused := [path for path in stored if path not in live]:
        bases.note_change(log)  # so nobody goes on with one of these, if this task dies
    for path in unused:
        if base := log.read_replaceable(Base, path):
            _delete_data(log, base.attempt, base.files, keep=in_use)
        log.store.delete([path])
        log.store.delete_if_empty(path.rpartition("/")[0])
    if unused:
        bases.note_change(log)
    bases.update_index(log)
    _expire(log, "jobs", long_ago)
    if not log.head().taken_out:  # whose last changes are applied as they were declared
        log.store.delete(sorted(log.list("declarations"))[:-1])
    _expire(log, SCRATCH, datetime.now(UTC) - timedelta(hours=1))


def _in_use(table_log: TableLog) -> Iterator[Base]:
    """A partial base lasts until a newer whole one, or until a rebase has passed it."""
    if whole := table_log.newest_base:
        yield whole
        held = [each.base for each in table_log.held_leaves(table_log.head.end).values()]
        for base in table_log.partial_bases:
            if base.position > whole.position or any(base is each for each in held):
                yield base


def _written_since(log: Log, attempt: data_files.Attempt, time: datetime) -> bool:
    return any(at >= time for at in log.store.list(data_files.folder(attempt.id)).values())


def _resolve(
    log: Log, attempt: data_files.Attempt, table_log: TableLog | None, *, abandoned: bool
) -> None:
    """Keep an attempt's files if something refers to them, or delete them if nothing ever will."""
    if attempt.segment is not None and attempt.merges:
        block = log.read(MergedBlock, merged_path(indexing.block_of(attempt.segment)))
        if block and any(each.attempt == attempt.id for each in block.segments):
            attempt.keep(log)
        elif block or abandoned:
            attempt.discard(log)
        return
    if attempt.segment is not None:
        overtaken = attempt.segment <= log.head().number
        winner = log.read(Segment, segment_path(attempt.segment))
        if winner and winner.attempt == attempt.id:
            attempt.keep(log)
        elif overtaken:
            attempt.discard(log)
        return
    stored = table_log.stored_bases if table_log else []
    own = f"{data_files.folder(attempt.id)}/"
    files = {file for base in stored for file in base.files if file.startswith(own)}
    if files or any(base.attempt == attempt.id for base in stored):
        attempt.keep(log, only=files)
    elif abandoned or (attempt.table and not table_log) or _is_overtaken(attempt, stored):
        attempt.discard(log)


def _is_overtaken(attempt: data_files.Attempt, stored: list[Base]) -> bool:
    """A table has one snapshot at a time, so a later one ends it, even if that is partial."""
    assert attempt.snapshot_position and attempt.position
    meant = attempt.snapshot_position, attempt.position
    rivals = (base for base in stored if attempt.is_snapshot or not base.partial)
    return any((base.snapshot_position, base.position) >= meant for base in rivals)


def _expire(log: Log, folder: str, before: datetime) -> None:
    log.store.delete(path for path, written in log.list(folder).items() if written < before)
