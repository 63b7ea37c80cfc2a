"""The layout of a merged table: whose each row is, and the union of its members' columns.

Columns meet by name, since their numbers differ between members. The table numbers them anew.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.layout import Field, Layout
from airflow_provider_pglogical.plan.common_types import common

_WAY_OUT = "Make the two alike, or give this one a table of its own with Table(rename_to=...)."
Witness = Callable[[str], str | None]  # names someone whose rows have this column


class Union(NamedTuple):
    """A merged table's layout, and why some members have no room in it, by their names."""

    layout: Layout
    problems: dict[str, str]


class _Conflict(Exception):
    """What a member has, what the table has, and the column that shows it."""


def union(
    members: Mapping[str, Layout], stored: Layout | None = None, witness: Witness = lambda _: None
) -> Union:
    """What is stored stands. Of members that exclude one another, the more usual one gets in."""
    usual = Counter(trait for each in members.values() for trait in _traits(each))
    names = sorted(members, key=lambda n: (-min(map(usual.__getitem__, _traits(members[n]))), n))
    layout, problems = stored or _begun_by(members[names[0]]), {}
    bringers: dict[str, str] = {}
    for name in names:
        try:
            layout = _joined(layout, members[name])
        except _Conflict as conflict:
            own, tables, column = conflict.args
            other = witness(column) or bringers.get(column)
            source = f", for the rows of {other}" if other else ""
            problems[name] = f"It has {own}, but {layout.target} has {tables}{source}. {_WAY_OUT}"
        else:
            bringers = dict.fromkeys((f.name for f in members[name].fields), name) | bringers
    return Union(layout, problems)


def only(layout: Layout, used: Collection[str]) -> Layout:
    """Without the columns that no member has any more. Those of a key or a partitioning stay."""
    if not used:
        return layout
    kept = {*used, *layout.partition_columns, *cdc_columns.MEMBER.values()}
    fields = tuple(f for f in layout.fields if f.name in kept or f.attnum in layout.key)
    names = {"", *(field.name for field in fields)}
    comments = {name: text for name, text in layout.comments.items() if name in names}
    return replace(layout, fields=fields, comments=comments)


def partitioned_as(layout: Layout, member: Layout) -> Layout:
    """In a lake, each file has the rows of one member, so none is read or written for another."""
    own = tuple(cdc_columns.MEMBER.values()) if layout.typed else ()
    return replace(
        layout,
        partition_by=(*own, *member.partition_by),
        partition_columns=(*own, *member.partition_columns),
    )


def _traits(member: Layout) -> list[object]:
    return [frozenset(_key(member)), *((field.name, field.type) for field in member.fields)]


def _key(layout: Layout) -> list[str]:
    return [field.name for field in layout.key_fields if field.attnum not in cdc_columns.MEMBER]


def _begun_by(member: Layout) -> Layout:
    own = (
        Field(attnum, name, cdc_columns.TYPES[attnum][not member.typed])
        for attnum, name in cdc_columns.MEMBER.items()
    )
    layout = Layout(
        member.table,
        (*own, *member.fields),
        (*cdc_columns.MEMBER, *member.key) if member.key else (),
        member.typed,
        mode=member.mode,
        hash_key_id=member.hash_key_id,
        comments=member.comments,
        nearest=member.nearest,
    )
    return partitioned_as(layout, member)


def _joined(layout: Layout, member: Layout) -> Layout:
    if set(key := _key(layout)) != set(own_key := _key(member)):
        texts = (f"the key ({', '.join(each)})" if each else "no key" for each in (own_key, key))
        raise _Conflict(*texts, (key or [layout.source_fields[0].name])[0])
    fields, comments = {field.name: field for field in layout.fields}, dict(layout.comments)
    for field in member.fields:
        if (present := fields.get(field.name)) is None:
            fields[field.name] = _new_field(field, fields, layout, member)
            comments |= {n: text for n, text in member.comments.items() if n == field.name}
        elif present.attnum in cdc_columns.MEMBER:
            raise _Conflict(f"a column {field.name!r}", "one of its own by that name", "")
        elif wider := common(present, field, typed=layout.typed):
            fields[field.name] = wider
        else:
            own = f"column {field.name!r} as {field.type}"
            raise _Conflict(own, f"it as {present.type}", field.name)
    ordered = sorted(fields.values(), key=_group)
    return replace(layout, fields=tuple(ordered), comments=comments)


def _new_field(field: Field, fields: Mapping[str, Field], layout: Layout, member: Layout) -> Field:
    if field.attnum >= cdc_columns.FIRST:
        return field
    theirs = fields.keys() - {each.name for each in member.fields} if layout.typed else ()
    if namesake := next((name for name in theirs if name.lower() == field.name.lower()), None):
        own = f"a column {field.name!r}"
        raise _Conflict(own, f"that name as {namesake!r}", namesake)
    numbers = (each.attnum for each in fields.values() if each.attnum < cdc_columns.FIRST)
    return replace(field, attnum=max(numbers, default=0) + 1)


def _group(field: Field) -> int:
    """Whose a row is comes first, and the other `_cdc_*` columns come last."""
    return 0 if field.attnum in cdc_columns.MEMBER else 1 + (field.attnum >= cdc_columns.FIRST)
