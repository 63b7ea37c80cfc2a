"""A member's commit in the making. Its edits are staged in the draft of the merged table."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from airflow_provider_pglogical.kernel.edit import Edit, StoredRows
from airflow_provider_pglogical.sinks.interface import Draft
from airflow_provider_pglogical.sinks.merged.rows import Membership


class Staged(NamedTuple):
    """What the table's draft has made of one task's edits, and how many rows those add in all."""

    result: Any
    growth: int


@dataclass(frozen=True)
class SharedDraft:
    """The merged table's draft. A task lists the table's files once, for all its members."""

    draft: Draft

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedDraft, (self.draft,)

    @cached_property
    def stored_rows(self) -> StoredRows:
        return self.draft.stored_rows()


@dataclass(frozen=True)
class MemberDraft(Draft):
    """What a member stages counts only once it is published, so its failure spoils no other's."""

    shared: SharedDraft
    before: Membership | None  # as its rows are stored
    after: Membership
    rows: int

    @property
    def needs_driver(self) -> bool:  # type: ignore[override]
        return self.shared.draft.needs_driver

    def stored_rows(self) -> StoredRows:
        assert self.before
        return self.before.stored(self.shared.stored_rows, self.rows)

    def stage(self, edits: Iterable[Edit]) -> Staged:
        growth = 0

        def widened() -> Iterator[Edit]:
            nonlocal growth
            for edit in edits:
                growth += len(edit.add or ()) - len(edit.remove or ())
                yield self.after.widened(edit)

        return Staged(self.shared.draft.stage(widened()), growth)


Finished = Sequence[Staged]
