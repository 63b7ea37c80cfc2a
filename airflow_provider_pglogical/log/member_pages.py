"""The watermarks of a merged table's members, which are too many to store with each commit.

They are in pages: files of the log that never change. A page is written before the commit whose
watermark names it, so it counts exactly when that commit's rows do.
"""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property

from airflow_provider_pglogical.config import serialization
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.log import Log

_KEPT = timedelta(days=1)  # so that a rollback finds the watermarks of its version


@dataclass(frozen=True)
class Member:
    """What is known of one member. Its watermark stays text until it is asked for."""

    state: str
    columns: tuple[str, ...]  # in which it may have values; none if it has no rows to keep
    rows: int  # about how many

    @classmethod
    def of(cls, mark: Watermark, rows: int, *, is_gone: bool = False) -> "Member":
        columns = () if is_gone else tuple(each.name for each in mark.layout.fields)
        return cls(serialization.dumps(mark).decode(), columns, max(rows, 0))

    @cached_property
    def watermark(self) -> Watermark:
        return serialization.loads(Watermark, self.state)


@dataclass(frozen=True)
class Page:
    """Some members, by their schemas. A later page's take the place of an earlier one's."""

    members: dict[str, Member] = field(default_factory=dict)


class Pages:
    """Those of one merged table in one sink."""

    def __init__(self, log: Log, sink: str, table: str) -> None:
        self._log, self._folder = log, f"members/{serialization.digest([sink, table])}"
        self._read: dict[str, Page | None] = {}

    def members(self, paths: Sequence[str]) -> dict[str, Member] | None:
        """None if a page is gone."""
        read = self._read
        self._read = read = {p: read.get(p) or self._log.read_replaceable(Page, p) for p in paths}
        members: dict[str, Member] = {}
        for page in read.values():
            if page is None:
                return None
            members |= page.members
        return members

    def add(self, paths: Sequence[str], members: Mapping[str, Member]) -> tuple[str, ...]:
        """The new page takes in the last ones of about its size, so that they stay few."""
        kept, new = list(paths), dict(members)
        while kept and (last := self._read.get(kept[-1])) and len(last.members) <= 2 * len(new):
            new = last.members | new
            kept.pop()
        path = f"{self._folder}/{uuid.uuid4().hex}.json"
        self._log.put(path, Page(new))
        self._read = self._read | {path: Page(new)}
        return (*kept, path)

    def sweep(self, in_use: Collection[str]) -> None:
        before, store = datetime.now(UTC) - _KEPT, self._log.store
        old = (path for path, written in store.list(self._folder).items() if written < before)
        store.delete(path for path in old if path not in in_use)
