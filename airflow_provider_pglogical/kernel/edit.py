"""What passes between the kernel and a sink: stored rows come in, and edits go out.

Rows have the names and types of their table's layout. In a lake they also have `_cdc_rescued`, and
in any other sink each value is PostgreSQL's text. A batch holds about 16 MB at most, or one row.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.protocol.arrays import Mask

ADDRESS = "_cdc_address"  # a bigint by which a writer finds a stored row again
BATCH_BYTES = 16 << 20

# Some members of a merged table: their rows have one of these values in each of these columns.
Within = Mapping[str, Sequence[str]]


class DivergedError(PglogicalError):
    """The table is not as its watermark says, so only writing all its rows again will do."""


class UnfitError(DivergedError):
    """A sink that cannot rescue values has no room for some values of an earlier type."""

    def __init__(self, attnums: frozenset[int]) -> None:
        super().__init__(attnums)
        self.attnums = attnums

    def __str__(self) -> str:
        return "A column's new type refuses one of its old values."


class Edit(NamedTuple):
    """Some of a commit's rows. A commit removes rows first, whichever edits name them.

    `remove` has a row for each stored row that goes. That is its `ADDRESS` if the sink's rows are
    `addressed`. Or else it is the row's key, which may repeat or be absent from the table; and
    without a key it is the whole row, and stands for one copy.
    """

    add: pa.RecordBatch | None = None
    remove: pa.RecordBatch | None = None


@dataclass(frozen=True)
class Lookup:
    """Which stored rows the kernel needs, and which of their columns.

    A scan may give other rows too. So every field but `columns`, `deleted` and `hidden` is a way to
    save work, and a sink uses those that suit it.
    """

    columns: Sequence[str]
    # Tells the wanted rows of a batch by its `tested` columns, so the rest need not be read.
    matches: Callable[[pa.RecordBatch], Mask] | None = None
    tested: Sequence[str] = ()
    null_column: str | None = None  # the wanted rows have NULL here; `matches` tests that too
    keys: pa.Table | None = None  # their values in these columns of the key, if they are few
    bounds: tuple[Any, Any] | None = None  # of their `Layout.first_key`, in the order of its type
    within: Within = field(default_factory=dict)
    # Of `addressed` rows: in place of the live ones, those that their files still hold in vain.
    deleted: bool = False
    # Of `addressed` rows: only those with a value in `columns` that their file's statistics deny.
    hidden: bool = False


Reader = Callable[[], Iterable[pa.RecordBatch]]  # can be pickled; one task's share of a scan


@dataclass(frozen=True)
class StoredRows:
    """A table's rows at its watermark, under the names of that watermark's layout."""

    scan: Callable[[Lookup], Sequence[Reader]]
    count: int  # about how many there are
    size: int  # about how many bytes they take in the sink
    addressed: bool = False  # each batch that is read also has `ADDRESS`
    # The columns that someone else has added. A row that takes another's place gets its values.
    other_columns: Sequence[str] = ()
