"""The steps of a commit that run in tasks. The driver parses no manifest of a small table."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, NamedTuple

from airflow_provider_pglogical.kernel.edit import Edit, Lookup, Reader, StoredRows
from airflow_provider_pglogical.kernel.records import column_types
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.iceberg.arrow.data_files import IcebergFiles
from airflow_provider_pglogical.sinks.iceberg.arrow.tables import Version
from airflow_provider_pglogical.sinks.iceberg.arrow.transaction import Transaction
from airflow_provider_pglogical.sinks.interface import Commit, Draft, lost_race
from airflow_provider_pglogical.sinks.lake import history, leftovers, scan
from airflow_provider_pglogical.sinks.lake.edits import Staged, finish, stage
from airflow_provider_pglogical.sinks.lake.files import FileChanges


class Outline(NamedTuple):
    """What the driver knows of a table's rows from its metadata's JSON."""

    rows: int = 0
    size: int = 0
    columns: Sequence[str] = ()


class Finished(NamedTuple):
    """A commit that is ready for `Table.publish`."""

    staged: Any
    discard: Callable[[], None]
    # Of a merged table: stages the same files again, to follow another pipeline's commit.
    restage: Callable[[Version, Watermark], Any] | None = None


@dataclass(frozen=True)
class IcebergDraft(Draft):
    """Each process that it is sent to works out the same transaction for itself."""

    version: Version
    outline: Outline
    commit: Commit
    is_patient: bool = False  # its files wait for it, however long other pipelines commit first
    tag: str = field(default_factory=leftovers.new_tag)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def stored_rows(self) -> StoredRows:
        layout = (self.commit.previous or self.commit.watermark).layout
        ours = column_types(layout) | column_types(self.commit.layout)
        theirs = [name for name in self.outline.columns if name not in ours]
        rows, size, _ = self.outline
        return StoredRows(self._scan, rows, size, addressed=True, other_columns=theirs)

    def stage(self, edits: Iterable[Edit]) -> Staged:
        return stage(self._evolved.files, edits)

    def finish(self, staged: Sequence[Any], watermark: Watermark, tasks: Tasks) -> Finished:
        transaction = self._evolved
        files, listing = transaction.files, transaction.listing
        changes = finish(files, listing, staged, self.commit, tasks)
        restage = partial(self._restaged, changes) if watermark.layout.is_merged else None
        return Finished(transaction.stage(changes, watermark), self.discard, restage)

    def discard(self) -> None:
        with contextlib.suppress(Exception):
            self._evolved.discard()

    def _restaged(self, changes: FileChanges, version: Version, watermark: Watermark) -> Any:
        planned, transaction = self._evolved.metadata, Transaction(version, self.tag)
        transaction.evolve(self.commit)
        now, touched = transaction.metadata, [*changes.removed, *(f for f, _ in changes.deletes)]
        live = {file.path: file for file in transaction.listing} if touched else {}
        is_alike = (now.schema(), now.spec()) == (planned.schema(), planned.spec())
        # Another pipeline's writer may have deleted its files by now.
        is_late = now.last_updated_ms - self._planned_at >= history.READER_SECONDS * 1000
        if (
            (is_late and not self.is_patient)
            or not is_alike
            or any(live.get(file.path) != file for file in touched)
        ):
            raise lost_race(self.commit.layout.target)
        return transaction.stage(changes, watermark)

    @property
    def _planned_at(self) -> int:
        base = self._transaction.base
        return base.last_updated_ms if base else 0

    def _scan(self, lookup: Lookup) -> list[Reader]:
        return self._scanner(lookup)

    @cached_property
    def _scanner(self) -> Callable[[Lookup], list[Reader]]:
        return scanner(self._transaction, (self.commit.previous or self.commit.watermark).layout)

    @cached_property
    def _transaction(self) -> Transaction:
        return Transaction(self.version, self.tag, fenced=not self.is_patient)

    @cached_property
    def _evolved(self) -> Transaction:
        self._transaction.evolve(self.commit)
        return self._transaction


def scanner(transaction: Transaction, layout: Layout) -> Callable[[Lookup], list[Reader]]:
    """Scan the version that a transaction starts from, which has this layout."""
    if transaction.base is None:
        return lambda _: []
    files = IcebergFiles.named_as(layout, transaction.base, transaction.io)
    return scan.Scan(files, transaction.listing, layout)
