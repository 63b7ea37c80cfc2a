"""One commit to a merged table, which carries the commits of all its members in a batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from airflow_provider_pglogical.config.names import TableName
from airflow_provider_pglogical.errors import ConfigurationError
from airflow_provider_pglogical.kernel.moves import Moves
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Layout
from airflow_provider_pglogical.log.member_pages import Member
from airflow_provider_pglogical.log.shares import Share
from airflow_provider_pglogical.plan import merged_layout
from airflow_provider_pglogical.plan.modes import mode_of
from airflow_provider_pglogical.plan.modes.departure import PURGED
from airflow_provider_pglogical.plan.plan import owner
from airflow_provider_pglogical.sinks.interface import Commit, Draft, lost_race
from airflow_provider_pglogical.sinks.merged import rows
from airflow_provider_pglogical.sinks.merged.draft import Finished, MemberDraft, SharedDraft
from airflow_provider_pglogical.sinks.merged.roster import Roster
from airflow_provider_pglogical.sinks.merged.rows import Membership
from airflow_provider_pglogical.sinks.merged.table import MergedTable, is_same_shape

_SWEEP_EVERY = 1024  # commits of one pipeline


class MergedCommit:
    """It takes effect if its members are still at their watermarks, whoever else has committed.

    `commits` are by the members' schemas. Those that cannot take part are in `refused`.
    """

    def __init__(self, table: MergedTable, roster: Roster, commits: Mapping[str, Commit]) -> None:
        self.table, self._roster = table, roster
        self.refused: dict[str, Exception] = {
            schema: lost_race(commit.layout.target)
            for schema, commit in commits.items()
            if roster.watermark(schema) != commit.previous
        }
        self._commits = {s: commit for s, commit in commits.items() if s not in self.refused}
        self._replaces = roster.mark is None  # all the table's rows
        self._layout = self._admit() if self._commits else None
        self._shared: SharedDraft | None = None
        self.published: dict[str, tuple[Commit, Finished]] = {}
        self._shares: dict[Share | None, Share] = {}  # what it makes of each that it has found
        self._members: dict[str, Member] = {}

    def _admit(self) -> Layout:
        """The layout that the members call for. Those for which it has no room are refused."""
        roster, commits = self._roster, self._commits
        stored = roster.mark.layout if roster.mark else None
        schemas = {commit.watermark.table: schema for schema, commit in commits.items()}
        layouts = {
            name: commits[schema].layout
            for name, schema in schemas.items()
            if not (stored and commits[schema].watermark.unbroken_since == PURGED)
        }
        witness = partial(roster.witness, besides=commits.keys())
        layout, problems = merged_layout.union(layouts, stored, witness)
        rewritten = {s for s, commit in commits.items() if commit.replace or _leaves(commit)}
        is_all = roster.holders <= rewritten and not any(e.columns for e in roster.others.values())
        # A migration to another type or key has reached the last member.
        if problems and is_all and not (fresh := merged_layout.union(layouts)).problems:
            self._replaces = True
            return fresh.layout
        for name, problem in problems.items():
            self.refused[schemas[name]] = ConfigurationError(problem)
            del commits[schemas[name]]
        for commit in commits.values():
            if (
                commit.previous
                and commit.previous.layout.partition_by != commit.layout.partition_by
            ):
                layout = merged_layout.partitioned_as(layout, commit.layout)
        return layout

    @property
    def obstacle(self) -> tuple[Watermark, Layout] | None:
        """The table's watermark, and a layout that it must get first. New columns need none."""
        mark, layout = self._roster.mark, self._layout
        if not (mark and layout and self._commits) or self._replaces:
            return None
        is_retyped = layout.converted_from(mark.layout)
        is_changed = is_retyped or layout.partition_by != mark.layout.partition_by
        return (mark, layout) if is_changed else None

    def begin(self, moves: Mapping[str, Moves]) -> None:
        if self.obstacle or self._roster.merged.pending:
            raise lost_race(self.table.name)
        if not self._commits:
            return
        commit = self._commit(self._roster, None)
        own = [
            partial(self._place(s).moves, read) for s, read in moves.items() if s in self._commits
        ]
        if own:
            self.table.writer.follow_keys(commit, partial(_all_of, own))
        self._shared = SharedDraft(self.table.writer.begin(commit))

    def draft(self, schema: str) -> MemberDraft:
        if schema in self.refused:
            raise self.refused[schema]
        assert self._shared
        roster, previous, before = self._roster, self._commits[schema].previous, None
        if previous and roster.mark:
            before = Membership(roster.pipeline, previous.layout, roster.mark.layout)
        count = roster.members[schema].rows if previous else 0
        return MemberDraft(self._shared, before, self._place(schema), count)

    def publish(self) -> None:
        """Give the sink's writer what the members have published."""
        if not self._shared:
            return
        table, roster, draft = self.table, self._roster, self._shared.draft
        try:
            if self.published and self._replaces and not roster.holders <= self.published.keys():
                raise lost_race(table.name)
            if not self.published:
                draft.discard()
                return
            self._members = dict(self._new_members())
            staged = [each.result for _, finished in self.published.values() for each in finished]
            staged += self._cleared(draft)
            commit = self._commit(roster, self._share_after(roster))
            finished = draft.finish(staged, commit.watermark, table.tasks)
        except Exception:
            draft.discard()
            raise
        table.writer.publish(
            replace(commit, rebase=None if self._replaces else self._onto), finished
        )

    def tidy(self) -> None:
        """After the batch: drop the columns that no member has any more, and old pages."""
        if not self._shares:
            return
        share, used = next(reversed(self._shares.values())), self._roster.others.values()
        assert self._layout
        if merged_layout.only(self._layout, _columns([share, *used])) != self._layout:
            self.table.settled()
        if share.commit % _SWEEP_EVERY == 0:
            self.table.pages.sweep(share.pages)

    def _place(self, schema: str) -> Membership:
        assert self._layout
        return Membership(self._roster.pipeline, self._commits[schema].layout, self._layout)

    def _new_members(self) -> Iterator[tuple[str, Member]]:
        for schema in self._orphans():
            yield schema, Member.of(self._roster.members[schema].watermark, 0, is_gone=True)
        for schema, (commit, finished) in self.published.items():
            had = self._roster.members[schema].rows if commit.previous and not commit.replace else 0
            count = had + sum(each.growth for each in finished)
            yield schema, Member.of(commit.watermark, count, is_gone=_leaves(commit))

    def _orphans(self) -> set[str]:
        """Members of a mirror that the source lost while no log followed it."""
        layout, log = self._layout, self.table.log
        if not (self._roster.is_inferred and layout and layout.key and mode_of(layout).rebuildable):
            return set()
        return self._roster.holders - {TableName.parse(name).schema for name in log.head().entries}

    def _cleared(self, draft: Draft) -> list[Any]:
        """Stage the removal of the stored rows of each member whose edits add all its rows."""
        replaced = {schema for schema, (commit, _) in self.published.items() if commit.replace}
        roster, schemas = self._roster, (replaced | self._orphans()) & self._roster.holders
        if self._replaces or not (schemas and roster.mark and self._shared):
            return []
        shares = rows.removals(
            self._shared.stored_rows, roster.mark.layout, roster.pipeline, schemas
        )
        return self.table.tasks.each(shares, lambda edits: draft.stage(edits()))

    def _share_after(self, roster: Roster) -> Share:
        """Write the members' page."""
        old, log = roster.share, self.table.log
        if old not in self._shares:
            members = {**roster.members, **self._members}
            if roster.is_inferred or not old:
                pages = self.table.pages.add((), members)
            else:
                pages = self.table.pages.add(old.pages, self._members)
            columns = {name for each in {m.columns for m in members.values()} for name in each}
            position = max(commit.watermark.position for commit, _ in self.published.values())
            number = old.commit + 1 if old else 1
            self._shares[old] = Share(
                log.identity.id, owner(log), position, number, pages, tuple(sorted(columns))
            )
        return self._shares[old]

    def _commit(self, roster: Roster, share: Share | None) -> Commit:
        layout, merged = self._layout, roster.merged
        assert layout
        if share:
            shares = merged.shares | {roster.pipeline: share}
            used = merged_layout.only(layout, _columns(shares.values()))
            merged = replace(merged, shares=shares, pending=None if used == layout else used)
        commits = self._commits.values()
        return replace(
            self.table.commit_of(roster.mark, layout, merged),
            replace=self._replaces,
            compacts=all(each.compacts for each in commits),
            named=next((each.named for each in commits if each.named is not None), None),
            erases=any(each.erases for each in commits),
        )

    def _onto(self, stored: Watermark) -> Watermark | None:
        """`Commit.rebase`."""
        assert self._roster.mark
        if not is_same_shape(stored, self._roster.mark):
            return None
        now, then = self.table.roster_at(stored), self._roster
        if any(now.members.get(schema) != then.members.get(schema) for schema in self._members):
            return None
        return self._commit(now, self._share_after(now)).watermark


def _leaves(commit: Commit) -> bool:
    """Whether the member has departed, and leaves no row behind."""
    is_purge = commit.watermark.unbroken_since == PURGED
    return is_purge and (mode_of(commit.layout).rebuildable or not commit.previous)


def _columns(shares: Iterable[Share]) -> set[str]:
    return {name for share in shares for name in share.columns}


def _all_of(moves: Sequence[Moves]) -> Iterator[pa.RecordBatch]:
    return (batch for read in moves for batch in read())
