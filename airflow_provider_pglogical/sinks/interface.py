"""What a job needs of a sink's writer. `sink.Sink` is the other half, which the user declares."""

import abc
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.kernel.memory_fold import MemoryEdit
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.spark.edit import Edit

_TINY_BYTES = 512 << 10  # a driver holds one such edit for each table of a batch


class LostRaceError(TransientError):
    """The table has had another commit since its watermark was read. Nothing was changed."""


class DivergedError(PglogicalError):
    """The table is not as its watermark says, so only the whole table from the log will do."""


@dataclass(frozen=True)
class Commit:
    """One commit to one table. It takes effect only if the table's watermark is `previous`."""

    previous: Watermark | None
    watermark: Watermark
    options: Table

    @property
    def layout(self) -> Layout:
        return self.watermark.layout

    def of(self, edit: Edit) -> "Write":
        return Write(self.previous, self.watermark, self.options, edit)


@dataclass(frozen=True)
class Write(Commit):
    """A commit, with the edit that it is to make."""

    edit: Edit


class SmallWrite(NamedTuple):
    """A write in two halves, so that many small tables can share one Spark job.

    `in_task` is pickled, and gets the whole edit on an executor. Spark may run it twice, so nothing
    that it does may show yet. `on_driver` gets its small result, and keeps the promises of
    `SinkWriter.write`. If that result is None, the job calls `write` instead.
    """

    in_task: Callable[[MemoryEdit], Any]
    on_driver: Callable[[Any], None]

    @classmethod
    def through_driver(
        cls, spark: SparkSession, commit: Commit, write: Callable[[Write], None]
    ) -> "SmallWrite":
        """For a writer that needs DataFrames. Tiny edits share at least the job that folds them."""
        return cls(_if_tiny, lambda edit: write(commit.of(Edit.of(spark, edit))))


def _if_tiny(edit: MemoryEdit) -> MemoryEdit | None:
    size = sum(rows.get_total_buffer_size() for rows in (edit.add, edit.remove) if rows)
    return edit if size <= _TINY_BYTES else None


class SinkWriter(abc.ABC):
    """Writes one sink's tables, for the length of one job.

    A job calls `watermark` for each table that may have work, `write` for each that has, and then
    `commit`; and it repeats that until nothing is left. Different tables are used from different
    threads at once, and one table from one thread at a time. Other jobs may be writing the same
    tables meanwhile, and any job may be killed at any point.

    Errors stop one table, except where a method says otherwise. Raise `PglogicalError` for what a
    person must mend and `TransientError` for what a retry can; `planning.failures` judges the rest.
    """

    atomic: ClassVar[bool] = False  # the tables of a batch commit together, in `commit`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        # After an interrupt, cleaning up could hang as the job did. The next job does it.
        if error is None or isinstance(error, Exception):
            self.close()

    @abc.abstractmethod
    def watermark(self, target: str) -> Watermark | None:
        """The watermark of the table's rows as they are now. None if no rows are ours.

        It reflects every commit that has returned, in any job. After a rollback it is the older
        watermark, or one that `is_unknown`, and never the newer. It changes no row, but may finish
        the bookkeeping of a commit whose job died.
        """

    @abc.abstractmethod
    def write(self, write: Write) -> None:
        """Commit rows and watermark together, creating the table or altering its columns as needed.

        Ordering: of all writes that start from one watermark, at most one takes effect.
        Durability: the commit is durable on return, since a receipt follows and lets the log be
        pruned. An atomic writer only prepares here, and nothing shows before `commit`.
        Errors: `LostRaceError` if the watermark is no longer `write.previous`; the job plans again.
        `DivergedError` if the table does not fit the edit; the job loads it whole. After any error
        or kill, the table has either the old rows and watermark, or the new.
        """

    def follow_keys(self, commit: Commit, moves: Callable[[], DataFrame]) -> None:  # noqa: B027
        """Called before a write whose changes hold updates, for a writer that keeps more of a row.

        An edit does not tell a row that got another key from a new one. `moves` gives those rows,
        as `spark.key_changes.moves` describes, at the cost of a Spark job.
        """

    def small_write(self, commit: Commit) -> SmallWrite | None:
        """A quicker way than `write` for an edit that fits one task, if the writer has one."""
        return None

    def commit(self) -> dict[str, Exception]:
        """End a batch. An atomic writer makes its prepared writes visible and durable here.

        Errors are returned, by source table, and mean what they mean in `write`. Every table that
        is not named has been committed.
        """
        return {}

    @abc.abstractmethod
    def reading(
        self, target: str, first_keys: pa.Array | None = None
    ) -> AbstractContextManager[tuple[Watermark, DataFrame]]:
        """A table's watermark, and its rows at that watermark, whatever is committed meanwhile.

        The rows have the layout's names, and are text unless the sink is typed. Raises
        `never_written` if the table has no watermark. Given `first_keys`, it should leave out the
        rows that have another value in the first key column.
        """

    def clean_up_commit(self, watermark: Watermark) -> None:  # noqa: B027
        """Remove what the job that committed this watermark may have left. Errors are ignored."""

    def compact(self, target: str) -> None:  # noqa: B027
        """Merge a table's small files, and delete those that it no longer needs.

        It changes neither rows nor watermark, and is safe beside writes.
        """

    def mend(self, target: str) -> None:  # noqa: B027
        """Write again the faulty files of earlier releases. It is as safe as `compact`."""

    def former_columns(self, target: str) -> set[str]:
        """The columns that a lake table has had in clear, as far as its earlier versions show."""
        return set()

    def erase(self, watermark: Watermark) -> None:  # noqa: B027
        """Delete every earlier version of a lake table that is at this watermark, with its files.

        Raises `LostRaceError` if it is at another. Calling it again finishes what a kill left.
        """

    def close(self) -> None:  # noqa: B027
        """Remove what was only needed while writing. An error here fails the whole job."""


def lost_race(target: str) -> LostRaceError:
    return LostRaceError(f"{target} has had another commit. Retry.")


def foreign_rows(table: str, way_out: str = "Or drop that table.") -> PglogicalError:
    return PglogicalError(
        f"{table} holds rows that no pipeline wrote, and they would be lost. "
        f"Choose another name with Table(rename_to=...). {way_out}"
    )


def never_written(target: str) -> PglogicalError:
    return PglogicalError(f"The sink has no table {target} of this pipeline. Run apply first.")
