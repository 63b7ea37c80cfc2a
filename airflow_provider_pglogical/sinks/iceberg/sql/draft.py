"""A commit of the SQL writer, as far as tasks make it: they spool its edits."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow.compute as pc

from airflow_provider_pglogical.kernel.edit import Edit, StoredRows
from airflow_provider_pglogical.kernel.tasks import Tasks
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.sinks.iceberg.sql.spool import SharedSpool, SpoolFile, SpoolWriter
from airflow_provider_pglogical.sinks.interface import Draft


class Spooled(NamedTuple):
    """Edits in a spool."""

    spool: SharedSpool
    added: Sequence[SpoolFile] = ()
    removed: Sequence[SpoolFile] = ()
    bounds: Sequence[int] = ()  # of the removed rows' first key column, if that is an integer


@dataclass(frozen=True)
class SqlDraft(Draft):
    spool: SharedSpool
    layout: Layout
    stored: Callable[[], StoredRows] | None = None  # has the session, so it stays on the driver

    needs_driver = True

    def __reduce__(self) -> tuple[Any, ...]:
        return SqlDraft, (self.spool, self.layout)

    def stored_rows(self) -> StoredRows:
        assert self.stored
        return self.stored()

    def stage(self, edits: Iterable[Edit]) -> Spooled:
        added, removed, bounds = SpoolWriter(self.spool), SpoolWriter(self.spool), list[int]()
        key = next(iter(self.layout.key_fields), None)
        for add, remove in edits:
            if add:
                added.add(add)
            if remove:
                removed.add(remove)
                if key and key.type in ("int", "bigint"):
                    bounds = _extremes([*bounds, *pc.min_max(remove[key.name]).as_py().values()])
        return Spooled(self.spool, added.flush(), removed.flush(), bounds)

    def finish(self, staged: Sequence[Spooled], watermark: Watermark, tasks: Tasks) -> Spooled:
        return Spooled(
            self.spool,
            [file for each in staged for file in each.added],
            [file for each in staged for file in each.removed],
            _extremes([value for each in staged for value in each.bounds]),
        )

    def discard(self) -> None:
        self.spool.close()


def _extremes(values: list[int]) -> list[int]:
    return [min(values), max(values)] if values else []
