"""A lake table as Parquet files, and what each format must say about them."""

import abc
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap64

MAX_HELD_BYTES = 256 << 20  # of rows that wait in memory for their files
ROW_GROUP_BYTES = 32 << 20  # in memory. A lookup by key decodes whole row groups.
TASK_BYTES = 32 << 20  # of files, compressed, that one task reads
PIECE_BYTES = 128 << 10  # a smaller file is no quicker to write again


class DataFile(NamedTuple):
    """A data file of one version of a table."""

    path: str
    size: int
    rows: int  # deleted ones included
    deleted: int  # how many of them are, as far as the metadata tells
    partition: Hashable  # files that have the same may be merged
    entry: Any  # the format's own record of the file and its deletes


class Statistics(NamedTuple):
    """What is known of a column's values in a file or a row group. None stands for unknown."""

    low: Any = None
    high: Any = None
    nulls: int | None = None


@dataclass
class FileChanges:
    """What a commit does to a table's files."""

    added: list[Any] = field(default_factory=list)  # results of `write_file`
    removed: list[DataFile] = field(default_factory=list)
    # The files that stay but lose rows, each with its result of `write_deletes`.
    deletes: list[tuple[DataFile, Any]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.deletes)

    @classmethod
    def joined(cls, parts: Iterable["FileChanges"]) -> "FileChanges":
        whole = cls()
        for part in parts:
            whole.added += part.added
            whole.removed += part.removed
            whole.deletes += part.deletes
        return whole


class TableFiles(abc.ABC):
    """Reads and writes one table's files. Tasks are sent it, so it holds no list of them."""

    schema: pa.Schema  # rows are read and written with these names and types
    copy_on_write: bool  # a file that loses rows is written again
    outdated = False  # the commit must write every file again, as they do not fit `schema`
    target_bytes = MAX_HELD_BYTES  # how much goes in one file, measured in memory
    group_bytes = ROW_GROUP_BYTES

    def is_hot(self, file: DataFile) -> bool:
        """Whether a file is likely to be written again soon, and so is better kept small."""
        return False

    def row_groups(self, file: DataFile) -> int:
        with self.open(file.path) as stream:
            return int(pq.read_metadata(stream).num_row_groups)

    @abc.abstractmethod
    def open(self, path: str) -> AbstractContextManager[Any]:
        """A seekable stream of a data file."""

    @abc.abstractmethod
    def sources(self, file: DataFile, stored: pa.Schema) -> Mapping[str, str | pa.Scalar]:
        """Each column's name in a file of this schema, or its one value there. Others are NULL."""

    @abc.abstractmethod
    def statistics(self, file: DataFile, name: str) -> Statistics:
        """What a lookup may rely on. It uses only the bounds of integers and text."""

    @abc.abstractmethod
    def stated(self, file: DataFile, name: str) -> Statistics:
        """All that the metadata tells readers of a column, right or wrong. Times are integers."""

    @abc.abstractmethod
    def deleted(self, file: DataFile) -> BitMap64:
        """The positions of a file's deleted rows."""

    @abc.abstractmethod
    def partition_values(self, rows: pa.Table) -> Sequence[pa.Array | pa.ChunkedArray]:
        """Each row's value of each partition field."""

    @abc.abstractmethod
    def write_file(self, rows: pa.Table, partition: Sequence[pa.Scalar]) -> Any:
        """Write rows of one partition with `parquet.write`, and describe the file."""

    @abc.abstractmethod
    def write_deletes(self, file: DataFile, positions: BitMap64) -> Any:
        """Record that these rows of a file go too, beside those that are `deleted`."""
