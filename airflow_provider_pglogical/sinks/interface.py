"""What a job needs of a sink. `config.sinks.sink.Sink` is the other half, which the user declares.

A commit takes four steps, and only the last one shows:

    writer.begin  ->  draft.stage  ->  draft.finish  ->  writer.publish
    on the driver     in each task     once              on the driver

All the steps of a small table's draft run in one task, which it shares with other tables. A large
table is staged by many tasks, and finished on the driver.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, Self

import pyarrow as pa

from airflow_provider_pglogical.config.selection import Table
from airflow_provider_pglogical.errors import PglogicalError, TransientError
from airflow_provider_pglogical.kernel.edit import Edit, StoredRows, Within
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Field, Layout


class LostRaceError(TransientError):
    """The table has had another commit since its watermark was read. Nothing was changed."""


@dataclass(frozen=True)
class Commit:
    """One commit to one table. It takes effect only if the table's watermark is `previous`."""

    previous: Watermark | None
    watermark: Watermark
    options: Table
    replace: bool = False  # the edits add all the table's rows, and remove none
    converted: Sequence[Field] = ()  # these have values that were of another type before
    compacts: bool = True  # a writer may merge small files after it, and let old versions go
    erases: bool = False  # it only removes rows, and no file that it leaves may hold them
    # Of a merged table: the watermark to commit after another, if that leaves its rows alone.
    rebase: Callable[[Watermark], Watermark | None] | None = None
    named: int | None = None  # the version that the table of versions has, and which must stay

    @property
    def layout(self) -> Layout:
        return self.watermark.layout

    def onto(self, stored: Watermark | None) -> "Commit":
        """This commit, for a table that is at a watermark. Raises if it has lost to that one."""
        if stored == self.previous:
            return self
        if not (stored and self.rebase and (mark := self.rebase(stored))):
            raise lost_race(self.layout.target)
        return dataclasses.replace(self, previous=stored, watermark=mark)


class Version(NamedTuple):
    """A state of a lake table that readers can ask for."""

    number: int  # an Iceberg snapshot's id, or a Delta version
    watermark: Watermark


class EarlierVersions(NamedTuple):
    """What readers of a lake table can go back to."""

    times: Sequence[datetime]  # of each version
    refs: Sequence[str] = ()  # its tags and branches
    are_shared: bool = False  # so their files are not ours to delete


class Draft(abc.ABC):
    """A commit in the making. It is pickled, so it keeps no state between its steps."""

    needs_driver: ClassVar[bool] = False  # only the driver can plan its scans

    @abc.abstractmethod
    def stored_rows(self) -> StoredRows:
        """The table's rows at `Commit.previous`, which it has.

        After another job's commit it may give any rows, since this draft can then not be published.
        """

    @abc.abstractmethod
    def stage(self, edits: Iterable[Edit]) -> Any:
        """Store one task's edits where no reader sees them. There may be none.

        It holds a bounded part of them in memory, and its result is small.
        """

    def finish(self, staged: Sequence[Any], watermark: Watermark, tasks: Tasks) -> Any:
        """What `publish` needs, given all results of `stage` and the commit's final watermark."""
        return staged

    def discard(self) -> None:  # noqa: B027
        """Remove what was staged, after an error that came before `publish`."""


class SinkWriter(abc.ABC):
    """Writes one sink's tables, for the length of one job.

    A job calls `watermark` for each table that may have work, makes a commit for each that has, and
    then calls `end_batch`; it repeats that until nothing is left. Different tables are used from
    different threads at once, and one table from one thread at a time. Other jobs may be writing
    the same tables meanwhile, and any job may be killed at any point.

    Errors stop one table, except where a method says otherwise. Raise `PglogicalError` for what a
    person must mend and `TransientError` for what a retry can; `plan.failures` judges the rest.
    Any step of a commit may also raise `LostRaceError`, and the job plans again; or
    `DivergedError` if the table does not fit the edits, and the job writes it whole.
    """

    atomic: ClassVar[bool] = False  # the tables of a batch commit together, in `end_batch`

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

    def at_a_glance(self) -> AbstractContextManager[None]:
        """Within this, a merged table is looked at once, whichever members are asked about."""
        return contextlib.nullcontext()

    def begin_batch(self, commits: Collection[Commit]) -> None:  # noqa: B027
        """Learn of all the commits that are about to begin. Their errors wait for `begin`."""

    @abc.abstractmethod
    def begin(self, commit: Commit) -> Draft:
        """Start a commit. It is called for each table in turn, so costly work belongs in a task."""

    @abc.abstractmethod
    def publish(self, commit: Commit, finished: Any) -> None:
        """Commit rows and watermark together, creating the table or altering its columns as needed.

        Ordering: of all commits that start from one watermark, at most one takes effect,
        unless `Commit.onto` lets it follow another and it removes no rows that that has touched.
        Durability: the commit is durable on return, since a receipt follows and lets the log be
        pruned. An atomic writer only prepares here, and nothing shows before `end_batch`.
        After any error or kill, the table has either the old rows and watermark, or the new.
        """

    def end_batch(self, failures: Sequence[Exception]) -> dict[str, Exception]:
        """An atomic writer makes its published commits visible and durable here.

        `failures` are the errors of the batch's other commits. If one of those is to be planned
        again, the rest wait for it, or readers would see a part of a source's transaction.
        Errors are returned, by source table. Every table that is not named has been committed.
        """
        return {}

    def recovers_from(self, target: str, error: Exception) -> bool:
        """Whether it has another way to write a table whose commit failed with this error."""
        return False

    def follow_keys(  # noqa: B027
        self, commit: Commit, moves: Callable[[], Iterable[pa.RecordBatch]]
    ) -> None:
        """Called before a commit whose changes hold updates, for a writer that keeps more of a row.

        An edit does not tell a row that got another key from a new one. `moves` gives those rows,
        as `kernel.moves` describes. It reads the log, so call it in a task.
        """

    @abc.abstractmethod
    def reading(self, target: str) -> AbstractContextManager[tuple[Watermark, StoredRows]]:
        """A table's watermark, and its rows at that watermark, whatever is committed meanwhile.

        Raises `never_written` if the table has no watermark.
        """

    def clean_up_commit(self, watermark: Watermark) -> None:  # noqa: B027
        """Remove what the job that committed this watermark may have left. Errors are ignored."""

    def version(self, target: str) -> Version | None:
        """A lake table's present version, with the watermark of that very one."""
        return None

    def compact(self, target: str, named: int | None = None) -> None:  # noqa: B027
        """Merge a table's small files, and delete those that it no longer needs.

        It changes neither rows nor watermark, and is safe beside writes. The version that the
        table of versions has `named` stays readable.
        """

    def mend(self, target: str, within: Within) -> None:  # noqa: B027
        """Write again the files that hide rows from filtered reads. It is as safe as `compact`."""

    def former_columns(self, target: str) -> set[str]:
        """The columns that a lake table has had in clear, as far as its earlier versions show."""
        return set()

    def earlier_versions(self, target: str) -> EarlierVersions:
        return EarlierVersions(())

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
