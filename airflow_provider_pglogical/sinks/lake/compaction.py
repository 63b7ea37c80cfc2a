"""Merge a table's small files, and write again those that have lost many rows."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import accumulate

from airflow_provider_pglogical.kernel.tasks import Tasks, packed
from airflow_provider_pglogical.sinks.lake import edits
from airflow_provider_pglogical.sinks.lake.files import (
    PIECE_BYTES,
    TASK_BYTES,
    DataFile,
    FileChanges,
    TableFiles,
)

_TINY = 64 << 10  # all files up to this size count as equally small
_CROWD = 8  # small files, which a writer merges without waiting for `maintain`
_WORN = 0.3  # the share of deleted rows at which Iceberg's own compaction rewrites a file


def groups(files: TableFiles, live: Iterable[DataFile]) -> list[list[DataFile]]:
    """The files to rewrite together.

    A file is merged only with others that together are as large. So a row is written again a few
    times in its life, and not at each compaction.
    """
    partitions: dict[Hashable, list[DataFile]] = defaultdict(list)
    for file in live:
        if _is_worn(file) or _is_small(files, file):
            partitions[file.partition].append(file)
    chosen = []
    for candidates in partitions.values():
        candidates.sort(key=_weight)
        totals = accumulate(map(_weight, candidates))
        fits = (total >= 2 * _weight(file) for file, total in zip(candidates, totals, strict=True))
        count = max((number for number, fit in enumerate(fits, 1) if fit), default=0)
        chosen += packed(candidates[:count], _size, TASK_BYTES)
        chosen += [[file] for file in candidates[count:]]
    return [group for group in chosen if len(group) > 1 or _is_worn(group[0])]


def pressing(files: TableFiles, live: Iterable[DataFile]) -> list[list[DataFile]]:
    """The groups that a writer rewrites between its commits: crowds, and files that are worn.

    Its next commit waits for that, so they are one task's work at most.
    """
    chosen = groups(files, live)
    counts = Counter(file.partition for group in chosen for file in group)
    urgent = (g for g in chosen if counts[g[0].partition] >= _CROWD or any(map(_is_worn, g)))
    return next(iter(packed(sorted(urgent, key=_total), _total, TASK_BYTES)), [])


def rewritten(
    files: TableFiles, chosen: Sequence[Sequence[DataFile]], tasks: Tasks
) -> list[FileChanges]:
    """The changes for each group. Each holds for as long as its files lose no more rows."""
    shares = packed(chosen, _total, TASK_BYTES)
    return [each for share in tasks.each(shares, partial(_rewrite, files)) for each in share]


def _rewrite(files: TableFiles, share: Sequence[Sequence[DataFile]]) -> list[FileChanges]:
    return [edits.rewrite(files, group) for group in share]


def _is_small(files: TableFiles, file: DataFile) -> bool:
    """Rows take several times less room on disk. Row groups tell if it is very many times less."""
    if file.size >= files.target_bytes // 16 or (file.size > PIECE_BYTES and files.is_hot(file)):
        return False
    full_groups = files.row_groups(file) - 1 if file.size > _TINY else 0
    return full_groups * files.group_bytes < files.target_bytes // 2


def _is_worn(file: DataFile) -> bool:
    return file.deleted >= _WORN * file.rows


def _weight(file: DataFile) -> int:
    return max(file.size, _TINY)


def _total(group: Sequence[DataFile]) -> int:
    return sum(map(_size, group))


def _size(file: DataFile) -> int:
    return file.size
