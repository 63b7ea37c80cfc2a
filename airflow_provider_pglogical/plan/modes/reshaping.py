"""The next layout of a table whose stored rows must be kept."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace

from airflow_provider_pglogical.log import cdc_columns
from airflow_provider_pglogical.log.definition import Definition
from airflow_provider_pglogical.log.layout import Field, Layout

_FIRST_FREE_ATTNUM = 2000  # PostgreSQL's end at 1600


def renumbered(old: Layout, new: Layout) -> Layout:
    """`old`, under the attnums of `new`. If another table has taken the name, those go by names."""
    return old if old.relation == new.relation else by_names(old, new)


def by_names(old: Layout, new: Layout) -> Layout:
    """`old`, with the attnum that each of its names has in `new`, or else with a free one."""
    by_name, free = {f.name: f.attnum for f in new.fields}, itertools.count(_FIRST_FREE_ATTNUM)
    attnums = {f.attnum: by_name.get(f.name) or next(free) for f in old.fields}
    if all(was == now for was, now in attnums.items()):
        return old
    fields = tuple(replace(field, attnum=attnums[field.attnum]) for field in old.fields)
    return replace(old, fields=fields, key=tuple(attnums[attnum] for attnum in old.key))


def with_dropped_columns(wanted: Layout, old: Layout, definition: Definition) -> Layout:
    """Keep the columns that the source has dropped, unless they are excluded."""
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


def with_room_for_old_values(wanted: Layout, old: Layout, unfit: Collection[int]) -> Layout:
    """PostgreSQL cannot rescue a value, so a column whose new type refuses an old one is text.

    `unfit` are those that have just done so. They stay text until the source retypes them again.
    """
    as_text = {
        (f.attnum, f.base_oid, f.shape) for f in renumbered(old, wanted).fields if f.type == "text"
    }
    fields = (
        replace(f, type="text")
        if f.attnum in unfit or (f.attnum, f.base_oid, f.shape) in as_text
        else f
        for f in wanted.fields
    )
    return replace(wanted, fields=tuple(fields))
