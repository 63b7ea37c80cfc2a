"""The next layout of a table whose stored rows must be kept."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.layout import Field, Layout

_FIRST_FREE_ATTNUM = 2000  # PostgreSQL's end at 1600
# Each of PostgreSQL's types takes the values of those before it.
_WIDENINGS = (
    ("smallint", "integer", "bigint", "numeric"),
    ("real", "double precision"),
    ("date", "timestamp without time zone", "timestamp with time zone"),
)


def renumbered(old: Layout, new: Layout) -> Layout:
    """`old`, under the attnums of `new`. If another table has taken the name, those go by names."""
    if old.relation == new.relation:
        return old
    by_name, free = {f.name: f.attnum for f in new.fields}, itertools.count(_FIRST_FREE_ATTNUM)
    attnums = {f.attnum: by_name.get(f.name) or next(free) for f in old.fields}
    if all(was == now for was, now in attnums.items()):
        return old
    fields = tuple(replace(field, attnum=attnums[field.attnum]) for field in old.fields)
    return replace(old, fields=fields, key=tuple(attnums[attnum] for attnum in old.key))


def with_dropped_columns(wanted: Layout, old: Layout, definition: Definition) -> Layout:
    """A column that was dropped stays. One that is excluded goes, with all its values."""
    names = {field.name.lower() for field in wanted.fields}

    def dropped() -> Iterator[Field]:
        for field in old.source_fields:
            excluded = field.name in definition.excluded or (
                field.name in wanted.withheld and not field.hashed
            )
            gone = field.attnum not in {*definition.by_attnum, *definition.excluded.values()}
            if gone and not excluded:
                name = field.name
                while name.lower() in names:
                    name = f"{name[:40]}_dropped_{field.attnum}"
                names.add(name.lower())
                yield replace(field, name=name)

    fields = sorted([*wanted.source_fields, *dropped()], key=lambda field: field.attnum)
    own = (field for field in wanted.fields if field.attnum >= cdc_columns.FIRST)
    hashed = any(field.hashed for field in fields)
    hash_key_id = wanted.hash_key_id or (old.hash_key_id if hashed else "")
    return replace(wanted, fields=(*fields, *own), hash_key_id=hash_key_id)


def with_room_for_old_values(wanted: Layout, old: Layout) -> Layout:
    """PostgreSQL has nowhere to rescue a value, so a column that might refuse one becomes text."""
    if wanted.typed:
        return wanted
    before = {field.attnum: field.type for field in old.fields}
    fields = (
        field if _holds(field.type, before.get(field.attnum)) else replace(field, type="text")
        for field in wanted.fields
    )
    return replace(wanted, fields=tuple(fields))


def converted(new: Layout, old: Layout) -> list[Field]:
    """The fields whose stored values are not of their new kind."""

    def kind(field: Field) -> object:
        return field.type, field.hashed, field.rounded, field.currency

    before = {field.attnum: kind(field) for field in old.fields}
    return [f for f in new.fields if before.get(f.attnum) not in (None, kind(f))]


def _holds(new: str, old: str | None) -> bool:
    if old in (None, new):
        return True
    assert old
    (base, limits), (old_base, old_limits) = _parts(new), _parts(old)
    if limits:  # a length or a precision, and perhaps a scale
        alike = base == old_base and len(limits) == len(old_limits)
        whole, old_whole = (each[0] - sum(each[1:]) for each in (limits, old_limits or limits))
        return alike and whole >= old_whole and limits[-1] >= old_limits[-1]
    wider = any(old_base in kinds[: kinds.index(base)] for kinds in _WIDENINGS if base in kinds)
    return wider or base in (old_base, "text", "character varying")


def _parts(kind: str) -> tuple[str, list[int]]:
    modifier = re.search(r"\(([-\d,]+)\)", kind)
    limits = list(map(int, modifier[1].split(","))) if modifier else []
    return kind.replace(modifier[0], "") if modifier else kind, limits
