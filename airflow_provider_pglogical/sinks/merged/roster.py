"""Which of a pipeline's members a merged table has, and their watermarks. This needs no Spark."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_pglogical.errors import PglogicalError
from airflow_provider_pglogical.log.formats import Watermark
from airflow_provider_pglogical.log.layout import Place
from airflow_provider_pglogical.log.log import Log
from airflow_provider_pglogical.log.member_pages import Member, Pages
from airflow_provider_pglogical.log.shares import Merged, Share
from airflow_provider_pglogical.plan.plan import owner
from airflow_provider_pglogical.sinks.access import SinkAccess


@dataclass(frozen=True)
class Roster:
    """A merged table at one of its watermarks, as one pipeline sees it."""

    pipeline: str
    mark: Watermark | None = None  # the table's own
    members: Mapping[str, Member] = field(default_factory=dict)  # by schema
    is_inferred: bool = False  # from the table's rows, so no page has these members yet

    @property
    def merged(self) -> Merged:
        return merged_of(self.mark)

    @property
    def share(self) -> Share | None:
        return self.merged.shares.get(self.pipeline)

    @property
    def holders(self) -> set[str]:
        """The members whose rows it has."""
        return {schema for schema, member in self.members.items() if member.columns}

    @property
    def others(self) -> dict[str, Share]:
        return {name: each for name, each in self.merged.shares.items() if name != self.pipeline}

    def watermark(self, schema: str) -> Watermark | None:
        return self.members[schema].watermark if schema in self.members else None

    def witness(self, column: str, besides: Collection[str] = ()) -> str | None:
        """For people: someone whose rows have this column."""
        own = (m for s, m in self.members.items() if column in m.columns and s not in besides)
        theirs = (f"pipeline {name}" for name, e in self.others.items() if column in e.columns)
        return member.watermark.table if (member := next(own, None)) else next(theirs, None)


def merged_of(mark: Watermark | None) -> Merged:
    """A rollback that leaves the table's watermark unknown puts every pipeline's share in doubt."""
    merged = mark.merged if mark and mark.merged else Merged()
    if not (mark and mark.is_unknown):
        return merged
    shares = {name: replace(each, doubted=mark.commit) for name, each in merged.shares.items()}
    return replace(merged, shares=shares)


def recorded(log: Log, pages: Pages, mark: Watermark | None) -> Roster | None:
    """None if its pages do not tell which rows the table has. Raises if it is not for merging."""
    roster = Roster(log.identity.pipeline, mark)
    if mark and not mark.merged:
        raise PglogicalError(
            f"{mark.layout.target} in the sink mirrors {mark.table} alone, and is no merged table. "
            "Choose another name with Table(merge_into=...), or drop that table."
        )
    if not (mark and (share := roster.share)):
        return roster
    if share.log_id != log.identity.id and share.owner != owner(log):
        raise PglogicalError(
            f"{mark.layout.target} in the sink has rows of another pipeline that is also called "
            f"{roster.pipeline}. Give each pipeline that merges into it a name of its own."
        )
    members = None if share.doubted else pages.members(share.pages)
    return None if members is None else replace(roster, members=members)


def read_watermarks(
    access: SinkAccess[Any], log: Log, targets: Collection[str]
) -> dict[str, Watermark | None]:
    """`SinkAccess.read_watermarks`, for members too. One that is in doubt has none."""
    places = {target: Place.parse(target) for target in targets}
    marks = access.read_watermarks({place.table for place in places.values()})
    merged = {place.table for place in places.values() if place.member}.intersection(marks)
    rosters = {t: recorded(log, Pages(log, access.sink.name, t), marks[t]) for t in merged}
    found: dict[str, Watermark | None] = {}
    for target, (table, member) in places.items():
        if table in marks:
            roster = rosters.get(table)
            of_member = roster.watermark(member) if roster and member else None
            found[target] = of_member if member else marks[table]
    return found
